"""Clients that stall or vanish hold up no swap, no other client and no old version's memory."""

import contextlib
import json
import socket
import struct
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from tritonclient.grpc import service_pb2

from tests.support.checks import refused
from tests.support.daemon import until
from tests.support.modules import Mlp, save_holder, save_model
from tests.support.sanitizers import measures_memory
from tests.support.surface import rest_request, try_route
from tests.support.wire import admin_pb, predict_request

SIZE = 8 << 20  # floats; far more than a socket holds


def frame(kind, flags, stream, payload=b""):
    return struct.pack(">I", len(payload))[1:] + struct.pack(">BBI", kind, flags, stream) + payload


def grpc_call(path, message, cut=0):
    """The bytes of an HTTP/2 call that never grants room for its reply."""
    headers = {":method": "POST", ":scheme": "http", ":path": path, ":authority": "localhost"}
    headers |= {"content-type": "application/grpc", "te": "trailers"}
    block = b"".join(
        b"\0" + bytes([len(k)]) + k.encode() + bytes([len(v)]) + v.encode()
        for k, v in headers.items()
    )
    data = message.SerializeToString()
    data = struct.pack(">BI", 0, len(data)) + data[: len(data) - cut]
    start = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(4, 0, 0) + frame(4, 1, 0)
    return start + frame(1, 4, 1, block) + frame(0, 0 if cut else 1, 1, data)


def http_call(body, cut=0):
    head = "POST /v2/models/m/infer HTTP/1.1\r\nHost: localhost\r\n"
    head += f"Content-Length: {len(body) + cut}\r\n\r\n"
    return (head + body).encode()


@pytest.mark.parametrize("vanishes", [False, True])
def test_stalled_at_every_stage(serve, models, state, vanishes):
    save_holder(
        models / "m", {"table": torch.zeros(SIZE)}, "keep_warm: 0\nretention: {max_versions: 2}"
    )
    daemon = serve("--workers", 1, "--drain-timeout", "1s")
    predict, infer = predict_request("m", {}), service_pb2.ModelInferRequest(model_name="m")
    binary = json.dumps({"inputs": [], "parameters": {"binary_data_output": True}})
    unread = [
        (daemon.address, grpc_call("/torchd.v1.Inference/Predict", predict)),
        (daemon.address, grpc_call("/inference.GRPCInferenceService/ModelInfer", infer)),
        (daemon.address, grpc_call("/inference.GRPCInferenceService/ModelStreamInfer", infer)),
        (daemon.http_address, http_call(binary)),
    ]
    pull = admin_pb.DownloadStateDictRequest(model="m")
    push = admin_pb.UploadStateDictRequest(start={"model": "m"})
    unfinished = [
        *(
            (address, b"")
            for address in (daemon.address, daemon.http_address, daemon.metrics_address)
        ),
        (daemon.address, b"PRI * HTTP/2.0"),
        (daemon.address, grpc_call("/torchd.v1.Inference/Predict", predict, cut=1)),
        (daemon.address, grpc_call("/torchd.v1.Inference/PredictStream", predict, cut=1)),
        (daemon.address, grpc_call("/torchd.v1.Admin/UploadStateDict", push, cut=1)),
        (daemon.address, grpc_call("/torchd.v1.Admin/DownloadStateDict", pull)),
        (daemon.address, grpc_call("/torchd.v1.Admin/WatchEvents", admin_pb.WatchEventsRequest())),
        (daemon.http_address, http_call("")[:30]),
        (daemon.http_address, http_call("{", cut=9)),
    ]
    with contextlib.ExitStack() as stack:
        for address, data in (unread + unfinished) * 3:
            client = stack.enter_context(socket.create_connection(address.split(":")))
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            client.sendall(data)
        until(
            lambda: daemon.metric("torchd_requests_total", model="m", code="OK") == 3 * len(unread)
        )
        if vanishes:
            stack.close()

        for value in (1.0, 2.0, 3.0):
            daemon.push("m", {"table": torch.full((SIZE,), value)})
            assert_close(daemon.predict("m")["table"], torch.full((SIZE,), value))
        assert daemon.ctl("rollback", "m")["version"] == 3
        assert try_route(daemon, "GET /v2/models/m/ready")[0] == 200
        until(lambda: [each["version"] for each in daemon.ctl("memory")["versions"]] == [3])
        assert not list((state / "staging").iterdir())
        daemon.stop()


@measures_memory
@pytest.mark.parametrize(
    "way",
    [
        "torchd.v1.Inference/Predict",
        "torchd.v1.Inference/PredictStream",
        "inference.GRPCInferenceService/ModelInfer",
        "inference.GRPCInferenceService/ModelStreamInfer",
        "http",
    ],
)
def test_unread_replies_are_dropped_past_a_limit(serve, models, way):
    save_holder(models / "m", {"table": torch.zeros(SIZE // 4)})
    daemon = serve("--max-queued-size", "32MiB", "--max-pool-size", "16MiB")
    infer = service_pb2.ModelInferRequest(model_name="m")
    address = daemon.address
    data = grpc_call(f"/{way}", predict_request("m", {}) if "torchd" in way else infer)
    if way == "http":
        binary = {"inputs": [], "parameters": {"binary_data_output": True}}
        address, data = daemon.http_address, http_call(json.dumps(binary))
    before = daemon.status("RssAnon")
    with contextlib.ExitStack() as stack:
        for _ in range(40):
            stack.enter_context(socket.create_connection(address.split(":"))).sendall(data)
        until(lambda: daemon.metric("torchd_requests_total", model="m", code="OK") == 40)
        daemon.wait_for_log("dropping those of slow clients")
        until(lambda: daemon.status("RssAnon") - before < 150 << 20, 20)
        assert daemon.predict("m")["table"].shape == (SIZE // 4,)


def is_all_read(client):
    """Whether the kernel holds no byte of this connection, at either end."""
    ends = {f"{port:04X}" for _, port in (client.getsockname(), client.getpeername())}
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    queues = [row[4] for row in rows if {row[1][-4:], row[2][-4:]} == ends]
    return queues == ["00000000:00000000"] * 2


def test_a_stalled_body_gives_way_to_others(serve, models, x):
    save_model(models / "m", Mlp())
    daemon = serve("--max-message-size", "1MiB", "--max-queued-size", "1MiB")
    infer, large = "POST /v2/models/m/infer", rest_request(x) | {"id": "i" * 100_000}
    with socket.create_connection(daemon.http_address.split(":"), timeout=30) as stalled:
        stalled.sendall(http_call(" " * (2**20 - 9), cut=9))
        until(lambda: is_all_read(stalled))
        assert try_route(daemon, infer, rest_request(x))[0] == 200
        until(lambda: try_route(daemon, infer, large)[0] == 200, 30)
        assert stalled.recv(1) == b""


def test_slow_downloads_and_watches_are_limited_and_keep_no_push_out(serve, models):
    save_holder(models / "m", {"table": torch.zeros(SIZE // 8)})
    daemon = serve()
    daemon.push("m", {"table": torch.ones(SIZE // 8)})
    pull = admin_pb.DownloadStateDictRequest(model="m")
    watch = admin_pb.WatchEventsRequest(history=1)
    with contextlib.ExitStack() as stack:
        for _ in range(16):
            client = stack.enter_context(socket.create_connection(daemon.address.split(":")))
            client.sendall(grpc_call("/torchd.v1.Admin/DownloadStateDict", pull))
        until(lambda: sum(name == "torchd-download" for name, *_ in daemon.threads()) == 16)
        for _ in range(64):
            stack.callback((call := daemon.admin.WatchEvents(watch)).cancel)
            next(call)
        for one_more in (daemon.admin.DownloadStateDict(pull), daemon.admin.WatchEvents(watch)):
            with refused("RESOURCE_EXHAUSTED", "too many"):
                next(one_more)
        assert daemon.push("m", {"table": torch.zeros(SIZE // 8)}).version == 3
