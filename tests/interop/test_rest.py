"""REST as people write it by hand, and the HTTP under it."""

import gzip
import http.client
import json
import re
import select
import signal
import socket
import subprocess
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from tests.support.daemon import until
from tests.support.load import under_load
from tests.support.modules import Gated, Mlp, save_model
from tests.support.programs import need
from tests.support.sanitizers import measures_memory

INFER = "/v2/models/mlp/infer"


def connect(daemon):
    return http.client.HTTPConnection(daemon.http_address, timeout=60)


def call(daemon, path, body=None, method="POST", **headers):
    connection = connect(daemon)
    body = json.dumps(body) if isinstance(body, dict | list) else body
    connection.request(
        method, path, body, {key.replace("_", "-"): value for key, value in headers.items()}
    )
    response = connection.getresponse()
    try:
        return response.status, json.load(response)
    finally:
        connection.close()


def request(x, **changes):
    return {
        "inputs": [
            {"name": "x", "datatype": "FP32", "shape": list(x.shape), "data": x.tolist()} | changes
        ]
    }


def raw(body):
    text = json.dumps(body)
    head = f"POST {INFER} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(text)}"
    return f"{head}\r\n\r\n{text}".encode()


def open_socket(daemon):
    host, port = daemon.http_address.split(":")
    return socket.create_connection((host, int(port)), timeout=60)


def output_of(reply):
    (output,) = reply["outputs"]
    return torch.tensor(output["data"]).reshape(output["shape"])


def test_data_may_be_flat_nested_or_whole_numbers_and_json_as_editors_save_it(daemon):
    x = torch.arange(8.0).reshape(2, 4)
    nulls = request(x, parameters=None) | {"id": None, "outputs": None, "parameters": None}
    for body in [
        request(x),
        request(x, data=list(range(8))) | {"id": '"data": [\\'},
        json.dumps(request(x)).replace('"data"', '"d\\u0061ta"'),
        nulls,
        b"\xef\xbb\xbf" + json.dumps(request(x), indent=2).replace("\n", "\r\n").encode(),
        iter([json.dumps(request(x)).encode()[:20], json.dumps(request(x)).encode()[20:]]),
    ]:
        status, reply = call(daemon, INFER, body)
        assert (status, reply["model_name"], reply["model_version"]) == (200, "mlp", "1")
        assert_close(output_of(reply), Mlp()(x))


def test_curl_with_a_large_body(daemon, tmp_path):
    x = torch.randn(30000, 4)
    (tmp_path / "request.json").write_text(json.dumps(request(x)))
    command = [need("curl"), "-sv", "--noproxy", "*", "-d", f"@{tmp_path}/request.json"]
    result = subprocess.run(
        [*command, daemon.http_address + INFER], capture_output=True, check=True
    )
    assert b"HTTP/1.1 100 Continue" in result.stderr
    assert_close(output_of(json.loads(result.stdout)), Mlp()(x))


@measures_memory
def test_a_json_tensor_takes_a_few_times_its_texts_size(serve, models):
    save_model(models / "mlp", Mlp(), "max_request_size: 1KB")
    daemon = serve()

    def peak():
        status = Path(f"/proc/{daemon.process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) * 1024

    before, count = peak(), 2**24
    body = json.dumps(request(torch.ones(0), shape=[count], data="*")).replace(
        '"*"', f"[{'0,' * (count - 1)}0]"
    )
    assert f"inputs take {4 * count} bytes" in call(daemon, INFER, body)[1]["error"]
    assert peak() - before < 6 * len(body)


def test_bodies_share_a_budget(serve, models, x):
    save_model(models / "mlp", Mlp())
    daemon = serve("--max-message-size", "1MB", "--max-queued-size", "1MB")
    large = request(x) | {"id": "i" * 600_000}
    with open_socket(daemon) as slow:
        slow.sendall(raw(large)[:-1])
        until(lambda: call(daemon, INFER, large)[0] == 429 or select.select([slow], [], [], 0)[0])
        assert daemon.get("/v2/health/live")[0] == 200
    until(lambda: call(daemon, INFER, large)[0] == 200)


def test_each_mistake_has_its_status_and_names_its_cause(serve, models, x):
    save_model(models / "mlp", Mlp())
    daemon = serve("--max-message-size", "1MB")
    in_bytes = json.dumps(request(x, data=None, parameters={"binary_data_size": 32})).encode()
    length = {"Inference_Header_Content_Length": len(in_bytes)}
    for body, headers, status, message in [
        ("", {}, 400, "not valid JSON"),
        ("[" * 100_000, {}, 400, "nested too deeply"),
        (b'{"inputs": "\xff"}', {}, 400, "not valid JSON"),
        ({"instances": [1]}, {}, 400, "a request is like"),
        ({"inputs": [[1]]}, {}, 400, "each with a 'name'"),
        (request(x, datatype="float"), {}, 400, "input 'x': there is no datatype 'float'"),
        (request(x, shape=[-1, 4]), {}, 400, "negative"),
        (request(x, shape=[2**40, 2**40]), {}, 400, "input 'x'"),
        (request(x, shape=[3, 4]), {}, 400, "needs 12 numbers, but there are 8"),
        (request(x, data=[[1], [2, 3]]), {}, 400, "a list of 2 numbers does not fit the shape"),
        (request(x, data=x.T.tolist()), {}, 400, "a list of 2 numbers does not fit the shape"),
        (request(x, data=[{}] * 8), {}, 400, "an element is an object"),
        (request(x, data=[None] * 8), {}, 400, "element 0 is 'null'"),
        (json.dumps(request(x))[:-4], {}, 400, "not valid JSON"),
        (json.dumps(request(x)).replace("]]", ",]]"), {}, 400, "not valid JSON"),
        (request(x) | {"other": [0] * 200_000}, {}, 400, "more than 100000 values"),
        (request(x, datatype="INT8", data=[300] * 8), {}, 400, "element 0 is '300'"),
        (request(x, datatype="INT64", data=[0.5] * 8), {}, 400, "cannot hold"),
        (request(x, datatype="BYTES"), {}, 400, "must be strings"),
        (request(x) | {"id": 7}, {}, 400, "'id' must be a string"),
        (request(x) | {"parameters": {"timeout": "1s"}}, {}, 400, "'timeout' must be"),
        (in_bytes + bytes(31), length, 400, "at most the 31 bytes"),
        (in_bytes + bytes(33), length, 400, "last 1 bytes of the body belong to no input"),
        (in_bytes[:9], length, 400, "must be the JSON's length"),
        (bytes(4_000_000), {}, 413, "--max-message-size"),
        (
            gzip.compress(bytes(4_000_000)),
            {"Content_Encoding": "gzip"},
            400,
            "unpacks to more than",
        ),
        (gzip.compress(b"{}")[:-3], {"Content_Encoding": "gzip"}, 400, "not one whole gzip"),
        (request(x), {"Content_Encoding": "br"}, 501, "neither gzip nor deflate"),
        (request(x), {"Cookie": "a" * 40_000}, 431, "headers are larger"),
    ]:
        got, reply = call(daemon, INFER, body, **headers)
        assert (got, message in reply["error"]) == (status, True), reply
    assert call(daemon, "/v2/models/%ff%22/infer", request(x))[0] == 404
    assert call(daemon, "/v2/models", method="GET") == (200, {"models": ["mlp"]})
    assert call(daemon, "/explanations/mlp", request(x))[0] == 404
    assert call(daemon, INFER, method="GET") == (405, {"error": "use POST"})
    assert call(daemon, "/v2/repository/models/mlp/unload", method="GET")[0] == 405
    with open_socket(daemon) as plain:
        plain.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        assert b"gRPC has a port of its own" in plain.makefile("rb").read()
    assert call(daemon, INFER, in_bytes + bytes(32), **length)[0] == 200


def test_pipelined_requests_are_answered_in_order_after_the_client_stops_sending(daemon):
    rows = torch.randn(5, 1, 4)
    with open_socket(daemon) as plain:
        plain.sendall(b"".join(raw(request(x)) for x in rows))
        plain.shutdown(socket.SHUT_WR)
        replies = plain.makefile("rb").read().split(b"HTTP/1.1 200 OK")[1:]
    answers = [output_of(json.loads(reply.split(b"\r\n\r\n")[1])) for reply in replies]
    assert_close(torch.stack(answers), Mlp()(rows))


@pytest.fixture
def blocked(serve, models, gate, x):
    """A daemon whose one worker is busy until the gate opens."""
    save_model(models / "gated", Gated())
    save_model(models / "mlp", Mlp(), "max_queue: 1")
    daemon = serve("--workers", 1)
    daemon.blocker = daemon.call("gated", {"x": x, "gate": gate.path})
    until(gate.entered)
    return daemon


def test_a_waiting_request_holds_up_no_one_and_leaves_the_queue_with_its_client(blocked, x):
    with open_socket(blocked) as waiting, open_socket(blocked) as stalled:
        stalled.sendall(raw(request(x))[:-10])
        waiting.sendall(raw(request(x)))
        until(lambda: blocked.metric("torchd_queue_depth", model="mlp") == 1)
        assert blocked.get("/v2/health/live") == (200, '{"live":true}')
        assert call(blocked, INFER, request(x))[0] == 429
    until(lambda: blocked.metric("torchd_requests_total", model="mlp", code="CANCELLED") == 1)


def test_a_drain_finishes_the_accepted_request_and_refuses_new_ones(blocked, gate, x):
    accepted = connect(blocked)
    accepted.request("POST", INFER, json.dumps(request(x)))
    until(lambda: blocked.metric("torchd_queue_depth", model="mlp") == 1)
    blocked.process.send_signal(signal.SIGTERM)
    until(lambda: call(blocked, INFER, request(x)) == (503, {"error": "torchd is stopping"}))
    gate.open()
    assert_close(output_of(json.load(accepted.getresponse())), Mlp()(x))
    assert blocked.process.wait(60) == 0
    accepted.close()


def test_one_connection_follows_each_swap(daemon, x):
    modules = {seed + 1: Mlp(seed) for seed in range(6)}
    connection = connect(daemon)
    with under_load(daemon, "mlp", modules):
        for version in range(2, 7):
            daemon.push("mlp", modules[version].state_dict())
            connection.request("POST", INFER, json.dumps(request(x)))
            reply = json.load(connection.getresponse())
            assert reply["model_version"] == str(version)
            assert_close(output_of(reply), modules[version](x))
    connection.close()


def test_a_web_page_cannot_make_admin_calls(daemon):
    unload = "/v2/repository/models/mlp/unload"
    assert call(daemon, unload, Origin="http://page.example")[0] == 403
    assert call(daemon, unload, Host="page.example:8000")[0] == 403
    assert "events" not in call(daemon, "/status.json", method="GET", Host="page.example")[1]
    assert daemon.get("/v2/models/mlp/ready")[0] == 200
    for host in ("localhost", "LOCALHOST:8000", "[::1]", "[::1]:8000"):
        assert call(daemon, unload, Host=host)[0] == 200
    assert daemon.get("/v2/models/mlp/ready") == (503, '{"name":"mlp","ready":false}')
