"""The protocol's messages, made from descriptors that the build compiles.

Generated modules would tie the package to one range of protobuf releases. The pool is private, so
a program can load its own stubs of the same protos too.
"""

import functools
import threading
from collections.abc import Iterator
from importlib import resources
from typing import Any, TypeAlias

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from torchd._errors import InvalidArgumentError

Message: TypeAlias = Any

_first_use = threading.Lock()


def _with_nested(descriptors: Any) -> Iterator[Any]:
    for descriptor in descriptors:
        yield descriptor
        yield from _with_nested(descriptor.nested_types)


class _Schema:
    def __init__(self) -> None:
        self.pool: Any = descriptor_pool.DescriptorPool()
        # Every class is kept: protobuf 4 crashes on a field whose class has been collected.
        self.classes: dict[str, Any] = {}
        compiled = resources.files("torchd").joinpath("_schema.binpb").read_bytes()
        for file in descriptor_pb2.FileDescriptorSet.FromString(compiled).file:
            self.pool.AddSerializedFile(file.SerializeToString())
            outermost = self.pool.FindFileByName(file.name).message_types_by_name.values()
            for descriptor in _with_nested(outermost):
                self.classes[descriptor.full_name] = message_factory.GetMessageClass(descriptor)


_load = functools.cache(_Schema)


def _schema() -> _Schema:
    with _first_use:  # messages of two pools do not mix
        return _load()


def message(name: str, /, **fields: Any) -> Message:
    """A message of the type `name`. A field that is None is left unset."""
    cls = _schema().classes[f"torchd.v1.{name}"]
    try:
        return cls(**fields)
    except (TypeError, ValueError):
        for field, value in fields.items():  # protobuf does not say which one it refused
            try:
                cls(**{field: value})
            except (TypeError, ValueError) as error:
                raise InvalidArgumentError(f"{field} cannot be {value!r:.200}: {error}") from None
        raise


def method(name: str) -> tuple[str, Any]:
    """The path of a method such as "Admin.Rollback", and the class of its replies."""
    service, _, short = name.partition(".")
    found = _schema().pool.FindServiceByName(f"torchd.v1.{service}").methods_by_name[short]
    return f"/torchd.v1.{service}/{short}", _schema().classes[found.output_type.full_name]


def enum_name(owner: Message, field: str) -> str:
    """The name of an enum field's value, or its number if only a newer daemon knows it."""
    number = getattr(owner, field)
    value = owner.DESCRIPTOR.fields_by_name[field].enum_type.values_by_number.get(number)
    return str(number if value is None else value.name)
