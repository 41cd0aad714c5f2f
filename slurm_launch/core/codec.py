"""Records to and from JSON. Unknown keys are ignored, so a format can grow."""

import json
import types
from collections.abc import Callable, Mapping
from enum import Enum
from functools import cache
from typing import Any, ClassVar, NamedTuple, TypeVar, cast, dataclass_transform, get_args, get_origin

T = TypeVar("T")
Decoder = Callable[[Any], Any]
to_json = json.JSONEncoder(separators=(",", ":")).encode


@dataclass_transform()
class Record:
    """A light dataclass, whose instances compare and hash by identity.

    Every rank defines all messages, and a named tuple takes 20 times as long to define.
    """

    _fields: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls) -> None:
        cls._fields = tuple(cls.__annotations__)
        setattr(cls, "__match_args__", cls._fields)  # noqa: B010 - mypy forbids the assignment

    def __init__(self, *values: object, **named: object) -> None:
        vars(self).update(zip(self._fields, values, strict=False), **named)
        if missing := [name for name in self._fields if not hasattr(self, name)]:
            raise TypeError(f"it lacks {', '.join(missing)}")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({vars(self)})"


def _fields(record: Any) -> dict[str, Any]:
    return {name: _plain(getattr(record, name)) for name in record._fields}


def _plain(value: Any) -> Any:
    if isinstance(value, Enum) and not isinstance(value, str):
        return value.name.lower()
    if hasattr(value, "_fields"):
        return _fields(value)
    return list(map(_plain, value)) if isinstance(value, tuple) else value


def encode(record: "NamedTuple | Record", **extra: object) -> bytes:
    """One line of ASCII, whatever the strings hold."""
    return to_json(extra | _fields(record)).encode() + b"\n"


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
    if isinstance(kind, type) and issubclass(kind, Enum) and not issubclass(kind, str):
        return {name.lower(): member for name, member in kind.__members__.items()}.__getitem__
    if isinstance(kind, type) and issubclass(kind, (int, float, str)):
        return cast(Decoder, kind)
    return lambda data: data
