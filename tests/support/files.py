"""Checkpoints as the real libraries write and read them."""

import io
import json
import struct

import safetensors.torch
import torch
from huggingface_hub import save_torch_state_dict

from tests.support.wire import bytes_of


def saved(what, **options):
    buffer = io.BytesIO()
    torch.save(what, buffer, **options)
    return buffer.getvalue()


def write(path, tensors, metadata=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    copies = {name: tensor.clone().contiguous() for name, tensor in tensors.items()}
    safetensors.torch.save_file(copies, path, metadata)
    return path


def write_shards(folder, tensors, size=100, **options):
    folder.mkdir(parents=True, exist_ok=True)
    save_torch_state_dict(dict(tensors), folder, max_shard_size=size, **options)
    return folder


def header_of(data):
    return json.loads(data[8 : 8 + struct.unpack("<Q", data[:8])[0]])


def metadata_of(data):
    return header_of(data).get("__metadata__", {})


def as_r_writes(tensors, kind, requires_grad=(), r_object=None, version=3):
    """The layout of R's torch_save: the caller's order, an unpadded header, complex as bytes."""
    names = {torch.complex32: "chalf", torch.complex64: "cfloat", torch.complex128: "cdouble"}
    header, data, special = {}, b"", {}
    if r_object:
        tensors = tensors | {"__robj__": torch.tensor(list(r_object), dtype=torch.uint8)}
    for name, tensor in tensors.items():
        raw = bytes_of(tensor)
        if tensor.is_complex():
            shape = tensor.shape[0] if tensor.dim() == 1 else list(tensor.shape)
            special[name] = {"shape": shape, "dtype": names[tensor.dtype]}
            tensor = torch.zeros(len(raw), dtype=torch.uint8)
        entry = header_of(safetensors.torch.save({"t": tensor.contiguous()}))["t"]
        header[name] = entry | {"data_offsets": [len(data), len(data) + len(raw)]}
        data += raw
    about = {
        "type": kind,
        "version": version,
        "requires_grad": dict.fromkeys(requires_grad, True) or [],
        "special_dtype": special or [],
    }
    text = json.dumps(header | {"__metadata__": {"__r__": json.dumps(about)}}).encode()
    return struct.pack("<Q", len(text)) + text + data


def exactly(tensors):
    """For comparing dicts of tensors bit for bit."""
    return {name: (t.dtype, t.shape, bytes_of(t)) for name, t in tensors.items()}
