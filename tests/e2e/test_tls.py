"""TLS and mutual TLS on both ports, and renewing them."""

import http.client
import json
import shutil
import ssl
import subprocess

import pytest
import torch
from grpc_health.v1 import health_pb2, health_pb2_grpc
from torch.testing import assert_close

from tests.support.credentials import Authority, bearer, write_access
from tests.support.daemon import until, with_any_ports
from tests.support.modules import Gated, Mlp, save_model
from tests.support.paths import BIN
from tests.support.surface import RPCS, rest_request, try_route, try_rpc
from tests.support.wire import inference_grpc, outputs_of, predict_request

INFER = "POST /v2/models/mlp/infer"
UNLOAD = "POST /v2/repository/models/mlp/unload"


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path / "ours")


@pytest.fixture
def serve_tls(serve, models, authority):
    save_model(models / "mlp", Gated())
    cert, key = authority.issue("torchd")
    return lambda *flags: serve("--tls-cert", cert, "--tls-key", key, *flags)


def assert_predicts(daemon, x, authority, identity=None):
    with authority.channel(daemon, identity) as channel:
        reply = inference_grpc.InferenceStub(channel).Predict(predict_request("mlp", {"x": x}))
    assert_close(outputs_of(reply)["output"], Mlp()(x))
    _, text = try_route(daemon, INFER, rest_request(x), context=authority.context(identity))
    assert_close(torch.tensor(json.loads(text)["outputs"][0]["data"]), Mlp()(x).flatten())


def assert_no_handshake(daemon, authority, identity=None):
    with authority.channel(daemon, identity) as channel:
        assert try_rpc(channel, "GetModel", "mlp") == "UNAVAILABLE"
    with pytest.raises((ssl.SSLError, ConnectionError)):
        try_route(daemon, "GET /v2", context=authority.context(identity))


def test_both_ports_speak_tls_and_tell_a_plain_client_so(serve_tls, authority, x):
    daemon = serve_tls()
    assert_predicts(daemon, x, authority)
    assert_predicts(daemon, torch.randn(50_000, 4), authority)
    assert daemon.ctl("--server-ca", authority.cert, "list")["models"][0]["name"] == "mlp"
    assert "may need TLS" in daemon.refusal("list")
    assert "certificate" in daemon.refusal("--tls", "list").lower()
    assert daemon.get("/v2") == (400, '{"error":"this port has TLS; use https://"}')


def test_mutual_tls_lets_in_only_its_certificates_and_the_probes(serve_tls, authority, tmp_path, x):
    daemon = serve_tls("--tls-client-ca", authority.cert)
    member = authority.issue("member")
    assert_predicts(daemon, x, authority, member)
    assert_no_handshake(daemon, authority, Authority(tmp_path / "theirs").issue("member"))

    with authority.channel(daemon) as channel:
        codes = {name: try_rpc(channel, name, "mlp") for name in RPCS}
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert codes == dict.fromkeys(RPCS, "UNAUTHENTICATED") | {
        "ServerLive": "OK",
        "ServerReady": "OK",
    }
    assert health.status == health.SERVING
    for route in (INFER, UNLOAD, "GET /status.json", "GET /v2/models"):
        assert try_route(daemon, route, context=authority.context())[0] == 401
    for probe in ("/v2/health/live", "/v2/health/ready"):
        assert try_route(daemon, f"GET {probe}", context=authority.context())[0] == 200
        assert daemon.get(probe, daemon.metrics_address)[0] == 200

    # A browser shows its certificate for any page that asks.
    from_a_page = {"Origin": "https://page.example"}
    assert try_route(daemon, UNLOAD, None, from_a_page, authority.context(member))[0] == 403
    files = "--server-ca", authority.cert, "--client-cert", member.cert, "--client-key", member.key
    daemon.ctl(*files, "unload", "mlp")
    daemon.wait_for_log(r"\[by 'member' at 127.0.0.1]")


def test_a_certificate_has_the_roles_of_its_names(serve_tls, authority, tmp_path):
    entries = {
        "web": {"certificate": "web", "roles": "predict"},
        "mesh": {"certificate": "spiffe://cluster/ops", "roles": "admin"},
        "ops": {"roles": "admin"},
    }
    access = write_access(tmp_path / "access", **entries)
    daemon = serve_tls("--tls-client-ca", authority.cert, "--access-file", access)
    web, mesh = authority.issue("web"), authority.issue("x", names="URI:spiffe://cluster/ops")
    for identity, token, code, status in (
        (web, (), "PERMISSION_DENIED", 403),
        (authority.issue("unlisted"), (), "PERMISSION_DENIED", 403),
        (None, bearer("ops"), "UNAUTHENTICATED", 401),
        (web, bearer("ops"), "OK", 200),
        (mesh, (), "OK", 200),
    ):
        with authority.channel(daemon, identity) as channel:
            assert try_rpc(channel, "UnloadModel", "mlp", token) == code
        assert try_route(daemon, UNLOAD, None, token, authority.context(identity))[0] == status


def test_new_files_are_taken_once_they_belong_together(serve_tls, authority, tmp_path, x):
    clients = shutil.copyfile(authority.cert, tmp_path / "clients.pem")
    daemon = serve_tls("--tls-client-ca", clients)
    old, successor = authority.issue("old"), Authority(tmp_path / "next")
    renewed, new = successor.issue("torchd"), successor.issue("new")
    with authority.channel(daemon, old) as open_channel:
        assert try_rpc(open_channel, "GetModel", "mlp") == "OK"
        shutil.copyfile(renewed.cert, authority.folder / "torchd.pem")
        daemon.wait_for_log("kept the TLS files as before: .* is not the key of")
        assert_predicts(daemon, x, authority, old)

        shutil.copyfile(successor.cert, clients)
        shutil.copyfile(renewed.key, authority.folder / "torchd.key")

        def is_renewed():
            with successor.channel(daemon, new) as channel:
                return try_rpc(channel, "GetModel", "mlp") == "OK"

        until(is_renewed)
        assert_predicts(daemon, x, successor, new)
        assert_no_handshake(daemon, successor, old)
        assert try_rpc(open_channel, "GetModel", "mlp") == "OK"


def test_an_intermediate_authority_can_vouch_for_clients(serve_tls, authority, tmp_path, x):
    intermediate = Authority(tmp_path / "team", authority)
    daemon = serve_tls("--tls-client-ca", intermediate.cert)
    assert_predicts(daemon, x, authority, intermediate.issue("member"))
    assert_no_handshake(daemon, authority, authority.issue("outsider"))


def test_a_renewal_that_is_not_valid_yet_waits(serve_tls, authority, x):
    daemon = serve_tls()
    authority.issue("torchd", "-not_before", "20990101000000Z", "-not_after", "21000101000000Z")
    daemon.wait_for_log("kept the TLS files as before: .* is not valid yet")
    assert_predicts(daemon, x, authority)


def test_a_client_that_leaves_has_its_run_stopped(serve_tls, authority, gate, x):
    daemon = serve_tls()
    body = rest_request(x)
    body["inputs"].append({"name": "gate", "datatype": "BYTES", "shape": [1], "data": [gate.path]})
    connection = http.client.HTTPSConnection(daemon.http_address, context=authority.context())
    connection.request(*INFER.split(), json.dumps(body))
    until(gate.entered)
    connection.close()
    until(lambda: daemon.metric("torchd_requests_total", code="CANCELLED"))


def test_unusable_files_stop_the_start(models, state, authority, tmp_path):
    (cert, key), other = authority.issue("torchd"), authority.issue("other")
    expired = authority.issue(
        "expired", "-not_before", "20200101000000Z", "-not_after", "20200102000000Z"
    )
    locked = tmp_path / "locked.key"
    subprocess.check_call(
        ["openssl", "pkey", "-in", key, "-out", locked, "-aes128", "-passout", "pass:word"]
    )
    for flags, phrase in (
        (["--tls-cert", cert], "requires --tls-key"),
        (["--tls-client-ca", cert], "requires --tls-cert"),
        (["--tls-cert", cert, "--tls-key", other.key], "is not the key of"),
        (["--tls-cert", key, "--tls-key", key], "holds no PEM certificate"),
        (["--tls-cert", cert, "--tls-key", locked], "an encrypted one"),
        (["--tls-cert", expired.cert, "--tls-key", expired.key], "has expired"),
        (["--tls-cert", cert, "--tls-key", key, "--tls-client-ca", ""], "names no file"),
        (["--access-file", ""], "names no file"),
    ):
        command = [BIN / "torchd", *with_any_ports([models, "--state-dir", state, *flags])]
        result = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert result.returncode != 0
        assert phrase in result.stderr
