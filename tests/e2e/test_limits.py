"""Input past each stated limit is refused by name, within a cap on memory and on CPU time."""

import contextlib
import functools
import gzip
import io
import json
import queue
import resource
import socket
import struct
import zipfile
import zlib

import psutil
import pytest
import torch
from torch.testing import assert_close

from tests.support.checks import contents_of, refused
from tests.support.daemon import until
from tests.support.modules import Mlp, save_model
from tests.support.sanitizers import SANITIZED
from tests.support.surface import try_route
from tests.support.wire import admin_pb, inference_pb, predict_request, value_pb

MIB = 1 << 20
INFER = "POST /v2/models/mlp/infer"
Part = admin_pb.UploadModelRequest


@pytest.fixture
def capped(serve, models, state, x):
    save_model(models / "mlp", Mlp())
    daemon = serve("--allow-module-upload", "--max-message-size", "64MiB")
    resource.prlimit(daemon.process.pid, resource.RLIMIT_CPU, (30, 30))
    resident, stored = daemon.reset_peak_memory(), contents_of(state)
    yield daemon
    assert SANITIZED or daemon.status("VmHWM") - resident < 512 * MIB
    assert_close(daemon.predict("mlp", x=x)["output"], Mlp()(x))
    until(lambda: contents_of(state) == stored)


def create(daemon, files):
    parts = [Part(start={"model": "new"})]
    for name, data in files.items():
        parts.append(Part(file={"name": name}))
        parts += [Part(data=data[i : i + MIB]) for i in range(0, len(data), MIB)]
    daemon.admin.UploadModel(iter(parts))


def safetensors_file(header):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text


def empty_tensor(shape=(0,)):
    return {"dtype": "F32", "shape": shape, "data_offsets": [0, 0]}


class PiecewiseDeflate:
    """Compresses each piece alone, and a repeated piece only once. A GiB would take seconds."""

    @staticmethod
    @functools.lru_cache(maxsize=1)
    def compress(piece):
        deflate = zlib.compressobj(wbits=-15)
        return deflate.compress(piece) + deflate.flush(zlib.Z_FULL_FLUSH)

    @staticmethod
    def flush():
        return zlib.compress(b"", wbits=-15)


def gzipped(pieces):
    checksum = functools.reduce(lambda so_far, piece: zlib.crc32(piece, so_far), pieces, 0)
    body = b"".join(map(PiecewiseDeflate.compress, pieces)) + PiecewiseDeflate.flush()
    return gzip.compress(b"")[:10] + body + struct.pack("<II", checksum, sum(map(len, pieces)))


def repacked(archive, ending, pieces):
    """With other contents for one member, and compressed."""
    out = io.BytesIO()
    with (
        zipfile.ZipFile(io.BytesIO(archive)) as old,
        zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            with new.open(name, "w") as member:
                member._compressor = PiecewiseDeflate
                member.writelines(pieces if name.endswith(ending) else [old.read(name)])
    return out.getvalue()


def saved(value):
    out = io.BytesIO()
    torch.save(value, out)
    return out.getvalue()


def doubling_lists():
    value = [0]
    for _ in range(30):
        value = [value, value]
    return saved({"lists": value})


CHECKPOINTS = {
    "header size": (lambda: struct.pack("<Q", 100_000_001) + b"{" * 99, "header length"),
    "header nesting": (
        lambda: safetensors_file(b'{"a":' + b"[" * 10**6 + b"]" * 10**6 + b"}"),
        "not valid JSON",
    ),
    "tensors": (
        lambda: safetensors_file({f"t{i}": empty_tensor() for i in range(250_001)}),
        "may have 250000",
    ),
    "most tensors": (
        lambda: safetensors_file({f"t{i}": empty_tensor() for i in range(250_000)}),
        "first.weight",
    ),
    "rank": (
        lambda: safetensors_file({"t": empty_tensor([0] * 10**6)}),
        "dimensions; the limit is 64",
    ),
    "index nesting": (lambda: b'{"weight_map": ' + b"[" * 10**6, "nested too deeply"),
    "pickle nesting": (
        lambda: repacked(
            saved({}), "data.pkl", [b"\x80\x02", b"]" * 10**6, b"a" * (10**6 - 1), b"."]
        ),
        "nested 32 deep",
    ),
    "pickle size": (
        lambda: repacked(saved({}), "data.pkl", [b"\x80\x02", b"]" * 10**7, b"."]),
        "over 4000000 objects",
    ),
    "pickle sharing": (doubling_lists, "expand to over 1.0 GiB"),
    "zip expansion": (
        lambda: repacked(saved(Mlp().state_dict()), "data/0", [bytes(MIB)] * 1024),
        "expands to over",
    ),
    # "version" is never read, so this gets as far as not fitting, within the cap on memory.
    "zip expansion, where LibTorch would read first": (
        lambda: repacked(saved({"t": torch.zeros(1)}), "version", [bytes(MIB)] * 1024),
        "first.weight",
    ),
    "stride 0": (lambda: saved({"t": torch.zeros(1).expand(2**40)}), "expand to over"),
}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint(capped, name):
    make, phrase = CHECKPOINTS[name]
    with refused("INVALID_ARGUMENT", phrase):
        capped.push("mlp", make())


LAUGHS = (
    "samples:\n- x: [&a0 [1, 1]" + "".join(f", &a{i + 1} [*a{i}, *a{i}]" for i in range(28)) + "]"
)
CONFIGS = {
    "nesting": ("samples: " + "[" * 10**5, "not valid YAML"),
    "aliases": (LAUGHS, "too large or too deep"),
    "a stray comma": ("{samples: []},", "line 1: not valid YAML: stray punctuation"),
    "a cycle": ("samples: [{x: &a [*a]}]", "too large or too deep"),
    "size": ("samples: [{x: [" + "0," * (2 * MIB) + "]}]", "limit of 4.0 MiB"),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_a_config(capped, models, name):
    text, phrase = CONFIGS[name]
    with refused("INVALID_ARGUMENT", phrase):
        create(
            capped,
            {"model.pt": (models / "mlp/model.pt").read_bytes(), "torchd.yaml": text.encode()},
        )


def test_a_module(capped, models):
    module, zeros = (models / "mlp/model.pt").read_bytes(), [bytes(MIB)] * 1024
    for files, phrase in (
        ({"model.pt": repacked(module, "data/0", zeros)}, "expands to over"),
        ({"model.pt": repacked(module, "version", zeros)}, "expands to over"),
        ({"config.json": b'{"a":' * 10**6}, "nested too deeply"),
        ({"config.json": b"[" + b"0," * (8 * MIB) + b"0]"}, "limit of 16.0 MiB"),
    ):
        with refused("INVALID_ARGUMENT", phrase):
            create(capped, files)
    with refused("RESOURCE_EXHAUSTED", "at most 400 files"):
        create(capped, {f"{i}": b"" for i in range(401)})


def test_a_grpc_request(capped, x):
    with refused("RESOURCE_EXHAUSTED", "larger than max"):
        capped.predict("mlp", x=torch.zeros(16 * MIB + 1))
    with refused("RESOURCE_EXHAUSTED", "metadata"):
        capped.inference.Predict(predict_request("mlp", {"x": x}), metadata=[("a", "b" * 40_000)])
    capped.inference.Predict(predict_request("mlp", {"x": x}), metadata=[("a", "b" * 30_000)])
    with refused("INVALID_ARGUMENT", "4096"):
        capped.inference.Predict(inference_pb.PredictRequest(model="mlp", inputs=[{}] * 10**6))
    with refused("INVALID_ARGUMENT", "dimensions; the limit is 64"):
        capped.predict(
            "mlp", x=value_pb.Tensor(dtype="DTYPE_F32", shape=[1] * 10**6, data=bytes(4))
        )


def test_a_rest_request(capped):
    one = {"name": "x", "datatype": "FP32", "shape": [1], "data": [0]}
    deep = json.dumps({"inputs": [one]}).replace("[0]", "[" * 10**6 + "]" * 10**6)
    for body, headers, status, phrase in (
        (None, {"Content-Length": 2**40}, 413, "larger than 64.0 MiB"),
        (None, {"a": "b" * 40_000}, 431, "larger than 32.0 KiB"),
        (gzipped([bytes(MIB)] * 1024), {"Content-Encoding": "gzip"}, 400, "unpacks to more"),
        ('{"parameters":' + "[" * 10**6, {}, 400, "JSON"),
        (deep, {}, 400, "input 'x'"),
        ({"inputs": [one] * 5000}, {}, 400, "4096"),
        ({"inputs": [one | {"shape": [1] * 65}]}, {}, 400, "dimensions; the limit is 64"),
        ({"inputs": [one | {"shape": [2**40]}]}, {}, 400, "input 'x'"),
        ({"inputs": [one], "parameters": {"a": [0] * 10**7}}, {}, 400, "values"),
    ):
        answer = try_route(capped, INFER, body, headers)
        assert (answer[0], phrase in answer[1]) == (status, True), answer


def test_uploads_at_once(capped):
    parts = queue.SimpleQueue()

    def stalled():
        yield admin_pb.UploadStateDictRequest(start={"model": "mlp"})
        parts.get()

    uploads = [capped.admin.UploadStateDict.future(stalled()) for _ in range(16)]
    until(lambda: capped.ctl("memory")["open_uploads"] == 16)
    with refused("RESOURCE_EXHAUSTED", "too many"):
        capped.push("mlp", Mlp(1).state_dict())
    for upload in uploads:
        upload.cancel()
        parts.put(None)


@pytest.mark.parametrize("port", ["address", "http_address"])
def test_connections(capped, port):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 1 << 16), most))
    host, number = getattr(capped, port).split(":")
    process = psutil.Process(capped.process.pid)
    before = process.num_fds()

    def accepted():
        sockets = process.connections()
        return sum(each.laddr.port == int(number) for each in sockets if each.raddr)

    with contextlib.ExitStack() as stack:
        for _ in range(4096):
            stack.enter_context(socket.create_connection((host, number)))
        until(lambda: accepted() == 4096)
        excess = stack.enter_context(socket.create_connection((host, number), timeout=30))
        with contextlib.suppress(ConnectionResetError):
            assert excess.recv(1) == b""
    until(lambda: process.num_fds() < before + 10)
