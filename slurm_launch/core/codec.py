"""Frozen dataclasses to and from JSON. Unknown keys are ignored, so a format can grow."""

import dataclasses
import json
import types
from collections.abc import Callable
from enum import Enum
from functools import cache
from typing import Any, TypeVar, cast, get_args, get_origin

T = TypeVar("T")
Decoder = Callable[[Any], Any]


def _plain(value: Any) -> Any:
    if isinstance(value, Enum):
        return value.name.lower()
    return {name: getattr(value, name) for name in value.__dataclass_fields__}


def encode(value: object) -> bytes:
    """One line of ASCII, whatever the strings hold."""
    return json.dumps(value, default=_plain, separators=(",", ":")).encode() + b"\n"


def encode_tagged(value: object, **extra: object) -> bytes:
    return encode({"type": type(value).__name__, **extra, **_plain(value)})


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
    if origin is dict:
        value = _decoder(arguments[1])
        return lambda data: {key: value(item) for key, item in data.items()}
    if origin is types.UnionType and arguments[1:] == (type(None),):
        present = _decoder(arguments[0])
        return lambda data: None if data is None else present(data)
    if dataclasses.is_dataclass(kind):
        build: Any = kind
        fields = [(field.name, _decoder(cast(Any, field.type))) for field in dataclasses.fields(kind)]
        return lambda data: build(**{name: read(data[name]) for name, read in fields if name in data})
    if isinstance(kind, type) and issubclass(kind, Enum):
        return lambda data: kind[data.upper()]
    if kind in (int, float, str, bool):
        return cast(Decoder, kind)
    return lambda data: data
