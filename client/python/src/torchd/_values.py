"""Python's values, to and from the protocol's flat list of named ones."""

import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from torchd import _tensors
from torchd._errors import InvalidArgumentError
from torchd._schema import Message, enum_name, message

_SCALARS = {bool: "bool_value", int: "int_value", float: "float_value", str: "string_value"}


def members_of(value: object) -> list[tuple[Any, Any]] | None:
    """A container's members, by key, field name or index. None for any other value."""
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return list(zip(value._fields, value, strict=True))
    return list(enumerate(value)) if isinstance(value, list | tuple) else None


def flatten(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(key, bool) or not isinstance(key, str | int | np.integer):
            owner = f"input {prefix[:-1]!r}" if prefix else "the inputs' dict"
            raise InvalidArgumentError(f"{owner} has the key {key!r}; expected a str or an int")
        name, members = f"{prefix}{key}", members_of(value)
        if members is None:
            yield name, value
        elif members:
            yield from flatten(dict(members), f"{name}.")
        else:
            yield f"{name}.*", None


def encode(target: Message, name: str, value: Any, large: float = math.inf) -> memoryview | None:
    """Fills an empty Value. A tensor's data of `large` bytes or more is returned instead."""
    target.name = name
    if name.partition(".")[0] == "image" and isinstance(value, bytes | bytearray | os.PathLike):
        data = Path(value).read_bytes() if isinstance(value, os.PathLike) else value
        value = np.frombuffer(data, np.uint8)
    if _tensors.is_tensor(value):
        dtype, shape = _tensors.type_of(value, f"input {name!r}")
        target.tensor.CopyFrom(message("Tensor", dtype=f"DTYPE_{dtype.name}", shape=shape))
        if _tensors.byte_size(value) >= large:
            return memoryview(_tensors.view_bytes(value).data)
        target.tensor.data = _tensors.to_bytes(value)
        return None
    if isinstance(value, np.generic) and value.dtype.kind in "biuf":
        value = value.item()
    if value is None:
        return None
    field = next((field for cls, field in _SCALARS.items() if isinstance(value, cls)), None)
    if field is None and name.partition(".")[0] == "image":
        raise InvalidArgumentError(
            f"input {name!r} is a {type(value).__name__}; expected a file's bytes or its Path"
        )
    if field is None:
        raise InvalidArgumentError(
            f"input {name!r} is a {type(value).__name__}; expected an array, a tensor, an int, a "
            "float, a bool, a str or None, or a list, tuple or dict of them"
        )
    try:
        setattr(target, field, value)
    except ValueError as error:
        raise InvalidArgumentError(f"input {name!r} cannot be sent: {error}") from None
    return None


def decode(value: Message, apart: memoryview | None, framework: _tensors.Framework) -> Any:
    """`apart` is the tensor's data, if the Value lacks it."""
    field = value.WhichOneof("value")
    if field != "tensor":
        return getattr(value, field) if field else None
    data = np.frombuffer(value.tensor.data if apart is None else apart, np.uint8)
    dtype = enum_name(value.tensor, "dtype").removeprefix("DTYPE_")
    return _tensors.from_bytes(data, dtype, value.tensor.shape, framework, f"output {value.name!r}")
