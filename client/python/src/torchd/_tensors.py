"""Arrays and tensors, to and from the row-major, little-endian bytes of the wire and of files."""

import importlib
import importlib.util
import math
import sys
from collections.abc import Hashable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from torchd._errors import InvalidArgumentError, UnimplementedError

Framework: TypeAlias = Literal["numpy", "torch"]
Bytes: TypeAlias = NDArray[np.uint8]


class DType(NamedTuple):
    name: str  # on the wire and in safetensors
    library_name: str  # in torch, and in NumPy or ml_dtypes if either has it
    size: int
    in_numpy: bool = True


DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("BOOL", "bool", 1),
        DType("F4", "float4_e2m1fn_x2", 1, in_numpy=False),
        DType("U8", "uint8", 1),
        DType("I8", "int8", 1),
        DType("F8_E5M2", "float8_e5m2", 1, in_numpy=False),
        DType("F8_E4M3", "float8_e4m3fn", 1, in_numpy=False),
        DType("F8_E8M0", "float8_e8m0fnu", 1, in_numpy=False),
        DType("F8_E4M3FNUZ", "float8_e4m3fnuz", 1, in_numpy=False),
        DType("F8_E5M2FNUZ", "float8_e5m2fnuz", 1, in_numpy=False),
        DType("I16", "int16", 2),
        DType("U16", "uint16", 2),
        DType("F16", "float16", 2),
        DType("BF16", "bfloat16", 2, in_numpy=False),
        DType("I32", "int32", 4),
        DType("U32", "uint32", 4),
        DType("F32", "float32", 4),
        DType("C64", "complex64", 8),
        DType("F64", "float64", 8),
        DType("I64", "int64", 8),
        DType("U64", "uint64", 8),
        DType("C32", "complex32", 4, in_numpy=False),
        DType("C128", "complex128", 16),
    )
}
BY_LIBRARY_NAME = {dtype.library_name: dtype for dtype in DTYPES.values()}


def _torch() -> Any:
    return importlib.import_module("torch")


def is_torch(value: object) -> bool:
    # Whoever has a tensor has imported torch.
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_tensor(value: object) -> bool:
    return isinstance(value, np.ndarray) or is_torch(value)


def has_torch() -> bool:
    return importlib.util.find_spec("torch") is not None


def check_framework(framework: Framework | None) -> None:
    if framework not in (None, "numpy", "torch"):
        raise InvalidArgumentError(f'framework is {framework!r}; expected "numpy" or "torch"')
    if framework == "torch" and not has_torch():
        raise InvalidArgumentError('framework is "torch", but torch is not installed')


def _obstacle(tensor: Any) -> str | None:
    if not is_torch(tensor):
        return "a masked array; use filled()" if hasattr(tensor, "filled") else None
    if _torch().nn.parameter.is_lazy(tensor):
        return "not initialised yet; run the module once"
    if tensor.is_meta:
        return "on the meta device, and has no values"
    if tensor.is_nested:
        return "a nested tensor; pad it"
    if tensor.layout != _torch().strided:
        return f"laid out as {tensor.layout}; use to_dense()"
    if tensor.is_quantized:
        return "quantized; use dequantize()"
    if hasattr(tensor, "full_tensor"):
        return "sharded over processes; use full_tensor()"
    return None


def type_of(tensor: Any, subject: str) -> tuple[DType, list[int]]:
    """The dtype and the shape that the wire gives it. `subject` names it in errors."""
    if obstacle := _obstacle(tensor):
        raise InvalidArgumentError(f"{subject} is {obstacle}")
    name = str(tensor.dtype).removeprefix("torch.") if is_torch(tensor) else tensor.dtype.name
    if name not in BY_LIBRARY_NAME:
        raise InvalidArgumentError(f"{subject} has the dtype {tensor.dtype}, which torchd lacks")
    dtype, shape = BY_LIBRARY_NAME[name], list(tensor.shape)
    if dtype.name == "F4":  # torch counts pairs
        if not shape:
            raise InvalidArgumentError(f"{subject} is a pair of F4 values, and needs a dimension")
        shape[-1] *= 2
    return dtype, shape


def byte_size(tensor: Any) -> int:
    width = tensor.element_size() if is_torch(tensor) else tensor.itemsize
    return int(math.prod(tensor.shape) * width)


def identity_of(tensor: Any) -> Hashable:
    """Equal for tensors that are the same view of the same memory."""
    if not is_torch(tensor):
        return tensor.ctypes.data, tensor.dtype, tensor.shape, tensor.strides
    memory = tensor.device, tensor.data_ptr() or id(tensor)  # a wrapper subclass has no address
    return memory, tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()


def copy_into(target: Bytes, tensor: Any) -> None:
    """`target` has the tensor's size in bytes, and is aligned for its dtype."""
    if not target.size:
        return
    if is_torch(tensor):
        typed = _torch().frombuffer(target, dtype=tensor.dtype).view(tensor.shape)
        source = tensor.detach()
        if tensor.element_size() == 1 and tensor.is_floating_point():  # some have no kernels
            typed, source = typed.view(_torch().uint8), source.view(_torch().uint8)
        typed.copy_(source)
    else:
        dtype = tensor.dtype.newbyteorder("<") if tensor.dtype.byteorder == ">" else tensor.dtype
        target.view(dtype).reshape(tensor.shape)[...] = tensor


def _copy_of(tensor: Any) -> Bytes:
    target = np.empty(byte_size(tensor), np.uint8)
    copy_into(target, tensor)
    return target


def to_bytes(tensor: Any) -> bytes:
    if not is_torch(tensor) and tensor.dtype.byteorder != ">":
        return bytes(tensor.tobytes())
    return bytes(_copy_of(tensor).data)


def view_bytes(tensor: Any) -> Bytes:
    """As `to_bytes`, but shares memory where it can. The tensor must have at least two elements."""
    if not is_torch(tensor):
        if tensor.flags.c_contiguous and tensor.dtype.byteorder != ">":
            return np.asarray(tensor).reshape(-1).view(np.uint8)
        return _copy_of(tensor)
    torch, tensor = _torch(), tensor.detach()
    is_plain = type(tensor) is torch.Tensor and not tensor.is_conj() and not tensor.is_neg()
    # Some of autograd's zeros have no memory.
    if is_plain and tensor.is_cpu and tensor.is_contiguous() and tensor.data_ptr():
        # After Tensor.numpy(), the caller could never resize the tensor.
        return np.from_dlpack(tensor.view(-1).view(torch.uint8))
    return _copy_of(tensor)


def _numpy_dtype(dtype: DType, subject: str) -> Any:
    if dtype.in_numpy:
        return np.dtype(dtype.library_name)
    try:
        return np.dtype(getattr(importlib.import_module("ml_dtypes"), dtype.library_name))
    except (ImportError, AttributeError):
        other = "" if dtype.name in ("F4", "C32") else ", or install ml_dtypes"
        raise UnimplementedError(
            f'{subject} is {dtype.name}, which NumPy lacks; pass framework="torch"{other}'
        ) from None


def from_bytes(
    data: Bytes, dtype_name: str, shape: Sequence[int], framework: Framework, subject: str
) -> Any:
    """A writable array or tensor, which shares `data` where it can."""
    if dtype_name not in DTYPES:
        raise UnimplementedError(f"{subject} has the dtype {dtype_name}, which this client lacks")
    dtype, shape = DTYPES[dtype_name], list(shape)
    if not data.flags.writeable or data.ctypes.data % dtype.size:
        data = data.copy()
    if framework == "numpy":
        return data.view(_numpy_dtype(dtype, subject)).reshape(shape)
    torch = _torch()
    if not hasattr(torch, dtype.library_name):
        raise UnimplementedError(f"{subject} is {dtype.name}, which this release of torch lacks")
    if dtype.name == "F4":
        shape[-1] //= 2
    own = getattr(torch, dtype.library_name)
    if not data.size:
        return torch.empty(shape, dtype=own, device="cpu")
    return torch.frombuffer(data, dtype=own).view(shape)
