"""Stock gRPC stubs, generated from the protos, and tensors to and from their messages."""

import importlib
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from tests.support.paths import ROOT


def protoc(*arguments):
    protos = [str(path) for path in (ROOT / "proto/torchd").rglob("*.proto")]
    # In a process of its own: beside LibTorch's protobuf it hangs.
    command = [sys.executable, "-m", "grpc_tools.protoc", f"-I{ROOT / 'proto'}"]
    subprocess.run([*command, *arguments, *protos], check=True)


def _generate(*names):
    """The stubs go in a package called `stock`, since `torchd` is the Python client."""
    with tempfile.TemporaryDirectory() as out:
        protoc(f"--python_out={out}", f"--grpc_python_out={out}")
        package = Path(out, "torchd").rename(Path(out, "stock"))
        for file in package.rglob("*.py"):
            file.write_text(file.read_text().replace("\nfrom torchd.", "\nfrom stock."))
        sys.path.insert(0, out)
        modules = [importlib.import_module(f"stock.v1.{name}") for name in names]
        sys.path.remove(out)
        return modules


value_pb, model_pb, inference_pb, inference_grpc, admin_pb, admin_grpc = _generate(
    "value_pb2", "model_pb2", "inference_pb2", "inference_pb2_grpc", "admin_pb2", "admin_pb2_grpc"
)

DTYPES = {
    "BOOL": torch.bool,
    "F4": torch.float4_e2m1fn_x2,
    "U8": torch.uint8,
    "I8": torch.int8,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "I16": torch.int16,
    "U16": torch.uint16,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I32": torch.int32,
    "U32": torch.uint32,
    "F32": torch.float32,
    "C64": torch.complex64,
    "F64": torch.float64,
    "I64": torch.int64,
    "U64": torch.uint64,
}
WIRE_DTYPES = DTYPES | {"C32": torch.complex32, "C128": torch.complex128}
NAMES = {dtype: name for name, dtype in WIRE_DTYPES.items()}
SCALARS = {bool: "bool_value", int: "int_value", float: "float_value", str: "string_value"}


def bytes_of(tensor):
    if tensor.numel() == 0:
        return b""
    return (
        tensor.detach()
        .resolve_conj()
        .resolve_neg()
        .contiguous()
        .reshape(-1)
        .view(torch.uint8)
        .numpy()
        .tobytes()
    )


def of_kind(tensor, kind):
    """A value for `encode`."""
    message = encode("", tensor).tensor
    message.kind = kind
    return message


def encode(name, value):
    if value is None:
        return value_pb.Value(name=name)
    if type(value) in SCALARS:
        return value_pb.Value(name=name, **{SCALARS[type(value)]: value})
    if isinstance(value, torch.Tensor):
        shape = list(value.shape)
        if value.dtype == DTYPES["F4"]:
            shape[-1] *= 2
        value = value_pb.Tensor(
            dtype=f"DTYPE_{NAMES[value.dtype]}", shape=shape, data=bytes_of(value)
        )
    return value_pb.Value(name=name, tensor=value)


def decode(value):
    kind = value.WhichOneof("value")
    if kind != "tensor":
        return getattr(value, kind) if kind else None
    name = value_pb.DType.Name(value.tensor.dtype).removeprefix("DTYPE_")
    shape = list(value.tensor.shape)
    if name == "F4":
        shape[-1] //= 2
    if not value.tensor.data:
        return torch.empty(shape, dtype=WIRE_DTYPES[name])
    return torch.frombuffer(bytearray(value.tensor.data), dtype=WIRE_DTYPES[name]).reshape(shape)


def predict_request(model, inputs, **fields):
    values = [encode(name, value) for name, value in inputs.items()]
    return inference_pb.PredictRequest(model=model, inputs=values, **fields)


def outputs_of(response):
    return {value.name: decode(value) for value in response.outputs}


def kinds_of(response):
    return {value.name: value.tensor.kind for value in response.outputs}
