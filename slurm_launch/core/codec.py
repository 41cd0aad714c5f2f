"""Records to and from JSON. Unknown keys are ignored, so a format can grow."""

import json
import types
from collections.abc import Callable, Mapping
from enum import Enum
from functools import cache
from typing import Any, ClassVar, NamedTuple, TypeVar, cast, dataclass_transform, get_args, get_origin

T = TypeVar("T")
Decoder = Callable[[Any], Any]
to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


@dataclass_transform()
class Record:
    """A light dataclass, whose instances compare and hash by identity.

    Every rank defines all messages, and a named tuple takes 20 times as long to define.
    """

    _fields: ClassVar[tuple[str, ...]]
    _required: ClassVar[frozenset[str]]

    def __init_subclass__(cls) -> None:
        cls._fields = tuple(cls.__annotations__)
        cls._required = frozenset(name for name in cls._fields if not hasattr(cls, name))
        setattr(cls, "__match_args__", cls._fields)  # noqa: B010 - mypy forbids the assignment

    def __init__(self, *values: object, **named: object) -> None:
        vars(self).update(zip(self._fields, values, strict=False), **named)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({vars(self)})"


def _fields(record: Any) -> dict[str, Any]:
    return {name: _plain(getattr(record, name)) for name in record._fields}


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, (str, int, float)):  # A StrEnum too, which is written as its value.
        return value
    if isinstance(value, Enum):
        return value.name.lower()
    if not isinstance(value, (tuple, Record)):
        return value
    if isinstance(value, Record) or hasattr(value, "_fields"):
        return _fields(value)
    return list(map(_plain, value))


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
    if isinstance(kind, type) and issubclass(kind, Record):
        return record_decoder(kind)
    if hasattr(kind, "_fields"):
        fields = {name: _decoder(annotation) for name, annotation in kind.__annotations__.items()}
        return lambda data: kind(**{name: fields[name](item) for name, item in data.items() if name in fields})
    if isinstance(kind, type) and issubclass(kind, Enum) and not issubclass(kind, str):
        return {name.lower(): member for name, member in kind.__members__.items()}.__getitem__
    if isinstance(kind, type) and issubclass(kind, (int, float, str)):
        return cast(Decoder, kind)
    return lambda data: data


def record_decoder(kind: type[Record]) -> Decoder:
    """Every rank sends a record for each test, so this sets the fields directly, which is faster than `__init__`."""
    fields = {name: _decoder(annotation) for name, annotation in kind.__annotations__.items()}

    def decode_record(data: dict[str, Any]) -> Record:
        if not data.keys() >= kind._required:
            raise TypeError(f"it lacks {', '.join(kind._required - data.keys())}")
        record = object.__new__(kind)
        for name, item in data.items():
            if name in fields:
                setattr(record, name, fields[name](item))
        return record

    return decode_record
