"""Fills the classes of `torchd.replies` from messages, as their annotations say."""

import dataclasses
import datetime
import functools
import re
import types
import typing
from typing import Any, TypeVar

from torchd._schema import Message, enum_name

_T = TypeVar("_T")
_EPOCH = datetime.datetime.fromtimestamp(0, datetime.timezone.utc)
_hints = functools.cache(typing.get_type_hints)


def parse(cls: type[_T], source: Message) -> _T:
    hints = _hints(typing.cast(Any, cls))
    return cls(**{name: _field(hint, source, name) for name, hint in hints.items()})


def _field(hint: Any, source: Message, name: str) -> Any:
    field, value = source.DESCRIPTOR.fields_by_name[name], getattr(source, name)
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):  # with None, which also stands for a plain 0
        if not (source.HasField(name) if field.has_presence else value):
            return None
        return _field(arguments[0], source, name)
    if origin is tuple:
        return tuple(_value(arguments[0], member) for member in value)
    if origin is dict:
        return {key: _value(arguments[1], value[key]) for key in sorted(value)}
    if field.enum_type is None:
        return _value(hint, value)
    text = enum_name(source, name)
    if field.enum_type.name == "DType":
        return text.removeprefix("DTYPE_")
    prefix = re.sub("(?<=.)(?=[A-Z])", "_", field.enum_type.name).lower()
    return text.lower().removeprefix(f"{prefix}_")


def _value(hint: Any, value: Any) -> Any:
    if hint in (datetime.datetime, datetime.timedelta):
        span = datetime.timedelta(seconds=value.seconds, microseconds=value.nanos // 1000)
        return span if hint is datetime.timedelta else _EPOCH + span
    return (
        parse(hint, value) if dataclasses.is_dataclass(hint) and isinstance(hint, type) else value
    )
