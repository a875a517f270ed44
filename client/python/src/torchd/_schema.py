"""The protocol's messages, made from descriptors that the build compiles.

Generated modules would tie the package to one range of protobuf releases. The pool is private, so
a program can load its own stubs of the same protos too.
"""

import functools
from importlib import resources
from typing import Any, TypeAlias

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from torchd._errors import InvalidArgumentError

Message: TypeAlias = Any


@functools.cache
def _pool() -> Any:
    pool: Any = descriptor_pool.DescriptorPool()
    compiled = resources.files("torchd").joinpath("_schema.binpb").read_bytes()
    for file in descriptor_pb2.FileDescriptorSet.FromString(compiled).file:
        pool.AddSerializedFile(file.SerializeToString())
    return pool


@functools.cache
def _class(full_name: str) -> Any:
    return message_factory.GetMessageClass(_pool().FindMessageTypeByName(full_name))


def message(name: str, /, **fields: Any) -> Message:
    """A message of the type `name`. A field that is None is left unset."""
    cls = _class(f"torchd.v1.{name}")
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
    found = _pool().FindServiceByName(f"torchd.v1.{service}").methods_by_name[short]
    return f"/torchd.v1.{service}/{short}", _class(found.output_type.full_name)


def enum_name(owner: Message, field: str) -> str:
    """The name of an enum field's value, or its number if only a newer daemon knows it."""
    number = getattr(owner, field)
    value = owner.DESCRIPTOR.fields_by_name[field].enum_type.values_by_number.get(number)
    return str(number if value is None else value.name)
