"""Records, which are named tuples, to and from JSON. Unknown keys are ignored, so a format can grow."""

import json
import types
from collections.abc import Callable, Mapping
from enum import Enum
from functools import cache
from typing import Any, NamedTuple, TypeVar, cast, get_args, get_origin

T = TypeVar("T")
Decoder = Callable[[Any], Any]
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def _fields(record: Any) -> dict[str, Any]:
    return dict(zip(record._fields, map(_plain, record), strict=True))


def _plain(value: Any) -> Any:
    if isinstance(value, Enum):
        return value.name.lower()
    if not isinstance(value, tuple):
        return value
    return _fields(value) if hasattr(value, "_fields") else list(map(_plain, value))


def encode(record: NamedTuple, **extra: object) -> bytes:
    """One line of ASCII, whatever the strings hold."""
    return _to_json(extra | _fields(record)).encode() + b"\n"


def decode(kind: type[T], data: object) -> T:
    """Raises ValueError for data of another shape."""
    try:
        return cast(T, _decoder(cast(Any, kind))(data))
    except (TypeError, KeyError, AttributeError) as error:
        raise ValueError(f"not a {kind.__name__}: {error}") from None


@cache
def _decoder(kind: Any) -> Decoder:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is tuple:
        element = _decoder(arguments[0])
        return lambda data: tuple(map(element, data))
    if origin in (dict, Mapping):
        value = _decoder(arguments[1])
        return lambda data: {key: value(item) for key, item in data.items()}
    if origin is types.UnionType and arguments[1:] == (type(None),):
        present = _decoder(arguments[0])
        return lambda data: None if data is None else present(data)
    if hasattr(kind, "_fields"):
        fields = {name: _decoder(annotation) for name, annotation in kind.__annotations__.items()}
        return lambda data: kind(**{name: fields[name](item) for name, item in data.items() if name in fields})
    if isinstance(kind, type) and issubclass(kind, Enum):
        return lambda data: kind[data.upper()]
    if kind in (int, float, str, bool):
        return cast(Decoder, kind)
    return lambda data: data
