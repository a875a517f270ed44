"""Tokens and roles, on every front end, and the record of who changed what."""

import base64
import hashlib
import json
import os
import queue
import subprocess

import grpc
import pytest
import safetensors.torch
import tritonclient.grpc
import tritonclient.http
from torch.testing import assert_close

from tests.support.checks import contents_of, refused
from tests.support.credentials import bearer, token_of, write_access
from tests.support.daemon import until, with_any_ports
from tests.support.modules import Mlp, save_model
from tests.support.paths import BIN
from tests.support.surface import RPCS, rest_request, try_route, try_rpc
from tests.support.wire import admin_pb, predict_request

ROLES = {"predict", "read", "push", "admin"}
OPERATORS = {"read", "push"}
PROBES = {"ServerLive", "ServerReady", "GET /v2/health/live", "GET /v2/health/ready"}
# The roles that are enough, besides admin. An RPC that is not listed is the admin's alone.
ENOUGH = {
    "Predict PredictStream ModelInfer ModelStreamInfer": {"predict"},
    "GetModel ModelReady ModelMetadata ModelConfig ModelStatistics": ROLES,
    "ServerMetadata RepositoryIndex": ROLES,
    "ListModels ListVersions WatchEvents GetMemory GetFleet": OPERATORS,
    "DownloadStateDict ExportModule InspectModule DiffVersions": {"read"},
    "UploadStateDict ListChunks ChooseFiles": {"push"},
}
ROUTES = {
    "POST /v2/models/{}/infer": {"predict"},
    "POST /v2/models/{}/versions/1/infer": {"predict"},
    **{f"GET /v2/models/{{}}{rest}": ROLES for rest in ("", "/ready", "/config", "/stats")},
    **dict.fromkeys(["GET /v2", "GET /v2/models", "GET /v2/models/stats"], ROLES),
    **dict.fromkeys(["POST /v2/repository/index", "GET /", "GET /status.json"], ROLES),
    "POST /v2/repository/models/{}/load": set(),
    "POST /v2/repository/models/{}/unload": set(),
    "GET /v2/health/live": set(),
    "GET /v2/health/ready": set(),
}
NEEDS = {name: set() for name in RPCS} | ROUTES
NEEDS |= {name: roles for names, roles in ENOUGH.items() for name in names.split()}
LISTS = {"ListModels", "RepositoryIndex", "ServerMetadata", "POST /v2/repository/index"}
LISTS |= {"GET /v2", "GET /v2/models", "GET /v2/models/stats"}


@pytest.fixture
def access(tmp_path):
    entries = {role: {"roles": role} for role in ROLES}
    return write_access(
        tmp_path / "access.yaml", **entries, team={"roles": "admin", "models": ["ours"]}
    )


@pytest.fixture
def guarded(serve, models, access):
    save_model(models / "mlp", Mlp())
    save_model(models / "ours", Mlp())
    return serve("--access-file", access, "--allow-module-upload", "--log-requests", "all")


def outcomes(daemon, metadata, model="mlp"):
    """For each call, how it was refused, or "in"."""
    found = {}
    for name in NEEDS:
        if name in RPCS:
            found[name] = try_rpc(daemon.channel, name, model, metadata)
        else:
            status, _ = try_route(daemon, name.format(model), headers=metadata)
            found[name] = {401: "UNAUTHENTICATED", 403: "PERMISSION_DENIED"}.get(status, "")
    assert not {"UNAVAILABLE", "INTERNAL", "UNKNOWN"} & set(found.values()), found
    return {
        name: code if code in ("UNAUTHENTICATED", "PERMISSION_DENIED") else "in"
        for name, code in found.items()
    }


def expect(allowed, refusal="PERMISSION_DENIED"):
    return {name: "in" if name in PROBES or name in allowed else refusal for name in NEEDS}


def ctl(daemon, name, *arguments):
    return daemon.run_ctl(*arguments, env=os.environ | {"TORCHD_TOKEN": token_of(name)})


@pytest.mark.parametrize(
    "header",
    [
        None,
        "Bearer wrong",
        f"Bearer {token_of('admin')[:-1]}",
        f"Bearer {token_of('admin')}0",
        "Bearer",
        token_of("admin"),
    ],
)
def test_a_stranger_gets_only_the_health_probes(guarded, state, header):
    before = contents_of(state)
    assert outcomes(guarded, [("authorization", header)] if header else []) == expect(
        (), "UNAUTHENTICATED"
    )
    assert contents_of(state) == before
    assert "secret" not in guarded.log()


@pytest.mark.parametrize("role", sorted(ROLES))
def test_a_role_allows_exactly_its_calls(guarded, role):
    allowed = {name for name, roles in NEEDS.items() if role in {*roles, "admin"}}
    assert outcomes(guarded, bearer(role)) == expect(allowed)
    assert "secret" not in guarded.log() + guarded.get("/metrics", guarded.metrics_address)[1]


def test_a_token_for_one_model_reaches_and_lists_no_other(guarded):
    assert outcomes(guarded, bearer("team")) == expect(LISTS)
    listings = [try_route(guarded, name, headers=bearer("team"))[1] for name in LISTS - set(RPCS)]
    listings.append(ctl(guarded, "team", "list").stdout)
    assert not any("mlp" in text for text in listings)
    assert sum("ours" in text for text in listings) == 4
    assert try_rpc(guarded.channel, "WatchEvents", "", bearer("team")) == "PERMISSION_DENIED"
    whole_daemon = {"UploadModel", "GetMemory", "GET /", "GET /status.json"}
    assert outcomes(guarded, bearer("team"), "ours") == expect(NEEDS.keys() - whole_daemon)


def test_a_stream_cannot_move_to_another_model(guarded, x):
    requests = [predict_request(name, {"x": x}) for name in ("ours", "mlp")]
    replies = guarded.inference.PredictStream(iter(requests), metadata=bearer("team"))
    assert next(replies).model == "ours"
    with pytest.raises(grpc.RpcError, match="open another"):
        next(replies)


def test_a_stream_ends_when_its_token_is_revoked(guarded, access, x):
    requests, request = queue.SimpleQueue(), predict_request("mlp", {"x": x})
    replies = guarded.inference.PredictStream(iter(requests.get, None), metadata=bearer("predict"))
    requests.put(request)
    assert next(replies).model == "mlp"
    write_access(access, other={"roles": "predict"})
    guarded.wait_for_log("reloaded the access file")
    requests.put(request)
    with refused("UNAUTHENTICATED"):
        next(replies)
    requests.put(None)


def test_pushing_alone_learns_nothing_of_the_stored_files(guarded):
    def listed(name):
        request = admin_pb.ListChunksRequest(model="mlp", with_modules=True)
        return guarded.admin.ListChunks(request, metadata=bearer(name)).files

    assert not listed("push")
    part = admin_pb.UploadStateDictRequest
    parts = [
        part(start=part.Start(model="mlp")),
        part(range={"sha256": listed("admin")[0].sha256, "size": 3}),
        part(sha256="0" * 64),
    ]
    with refused("PERMISSION_DENIED", "the role read"):
        guarded.admin.UploadStateDict(iter(parts), metadata=bearer("push"))


def test_a_refused_admin_call_with_a_body_is_logged(guarded):
    assert try_route(guarded, "POST /v2/repository/models/mlp/unload", "{}")[0] == 401
    guarded.wait_for_log("refused someone at 127.0.0.1: this call needs the role admin")


def test_a_web_page_makes_no_admin_call_by_grpc(daemon):
    from_a_page = [("origin", "https://page.example")]
    assert try_rpc(daemon.channel, "UnloadModel", "mlp", from_a_page) == "PERMISSION_DENIED"


@pytest.mark.parametrize("variable", ["TORCHD_ACCESS_FILE", "TORCHD_TLS_CLIENT_CA"])
def test_an_empty_variable_turns_no_protection_off(models, state, variable):
    command = [BIN / "torchd", *with_any_ports([models, "--state-dir", state])]
    result = subprocess.run(
        command, env=os.environ | {variable: ""}, capture_output=True, text=True, timeout=60
    )
    assert result.returncode == 2
    assert f"${variable}: it names no file" in result.stderr


def test_stock_clients_send_a_token_and_a_browser_a_password(guarded, x):
    for module, address in (
        (tritonclient.grpc, guarded.address),
        (tritonclient.http, guarded.http_address),
    ):
        given = module.InferInput("x", [2, 4], "FP32").set_data_from_numpy(x.numpy())
        with module.InferenceServerClient(address) as client:
            result = client.infer("mlp", [given], headers=dict(bearer("predict")))
        assert_close(result.as_numpy("output"), Mlp()(x).numpy())

    def as_browser(name):
        return {
            "Authorization": "Basic " + base64.b64encode(f"me:{token_of(name)}".encode()).decode()
        }

    assert "events" in json.loads(
        try_route(guarded, "GET /status.json", headers=as_browser("read"))[1]
    )
    assert "events" not in json.loads(
        try_route(guarded, "GET /status.json", headers=as_browser("predict"))[1]
    )
    # A browser that has the password sends it for any page that asks.
    assert (
        try_route(guarded, "POST /v2/repository/models/mlp/unload", headers=as_browser("admin"))[0]
        == 401
    )


def test_each_change_names_who_made_it(guarded, serve, access, tmp_path):
    weights, token = tmp_path / "weights.safetensors", tmp_path / "token"
    safetensors.torch.save_file(Mlp(1).state_dict(), weights)
    token.write_bytes(f"\ufeff{token_of('push')}\r\n".encode())
    guarded.ctl("--token-file", token, "push", "mlp", weights)
    assert (
        "the role admin for the model 'mlp', which 'push' lacks"
        in ctl(guarded, "push", "rollback", "mlp").stderr
    )
    for change in (["label", "mlp", "old", 1], ["canary", "mlp", 1, 5], ["rollback", "mlp"]):
        assert ctl(guarded, "admin", *change).returncode == 0
    assert (
        try_route(guarded, "POST /v2/repository/models/mlp/unload", headers=bearer("admin"))[0]
        == 200
    )
    assert try_rpc(guarded.channel, "RepositoryModelLoad", "mlp", bearer("admin")) == "OK"
    guarded.wait_for_log(r"version 2 \(push\) \[by 'push' at 127.0.0.1]")
    guarded.wait_for_log(r"refused 'push' at 127.0.0.1: this call needs the role admin")
    guarded.stop()

    watched = ctl(serve("--access-file", access), "read", "--json", "watch", "mlp", "--no-follow")
    authors = {
        event["action"]: event["author"] for event in map(json.loads, watched.stdout.splitlines())
    }
    by_admin = dict.fromkeys(
        ["label", "canary", "rollback", "unload", "load"], "'admin' at 127.0.0.1"
    )
    assert authors == {"folder": "", "push": "'push' at 127.0.0.1"} | by_admin


def test_the_file_is_reloaded_and_a_bad_one_changes_nothing(guarded, access, tmp_path, x):
    def status(name):
        return try_route(guarded, "POST /v2/models/mlp/infer", rest_request(x), bearer(name))[0]

    access.write_text(f"new:\n  token: [{token_of('new')}")
    guarded.wait_for_log("kept the access file as before")
    assert (status("predict"), status("new")) == (200, 401)
    (tmp_path / "new.token").write_text(token_of("new") + "\n")
    digest = hashlib.sha256(token_of("hashed").encode()).hexdigest().upper()
    write_access(
        access,
        new={"token_file": "new.token", "roles": ["Predict"]},
        hashed={"token_sha256": digest, "roles": "predict"},
    )
    until(lambda: status("new") == 200)
    assert (status("predict"), status("hashed")) == (401, 200)
    (tmp_path / "new.token").write_text(token_of("rotated"))
    until(lambda: status("rotated") == 200)
    assert status("new") == 401
    assert "secret" not in guarded.log()


def test_beyond_loopback_anyone_may_predict_and_a_token_opens_the_rest(serve, models, tmp_path):
    save_model(models / "mlp", Mlp())
    access = write_access(
        tmp_path / "access", all={"anyone": True, "roles": "predict"}, ops={"roles": "admin"}
    )
    daemon = serve("--access-file", access, "--grpc", "0.0.0.0:0", "--http", "0.0.0.0:0")
    assert "tokens cross the network unencrypted" in daemon.log()
    allowed = {name for name, roles in NEEDS.items() if "predict" in roles}
    assert outcomes(daemon, []) == expect(allowed, "UNAUTHENTICATED")
    assert outcomes(daemon, bearer("ops")) == expect(NEEDS.keys() - {"UploadModel"})


def test_beyond_loopback_with_no_file_no_front_end_takes_admin_calls(serve, models):
    save_model(models / "mlp", Mlp())
    daemon = serve("--grpc", "0.0.0.0:0", "--http", "0.0.0.0:0")
    assert outcomes(daemon, []) == expect(
        {name for name, roles in NEEDS.items() if "predict" in roles}
    )


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("a: {token: secret, roles: admin}", "line 1: a token has at least 16"),
        ("a:\n  token: secret-0123456789abc\n  roles: root", "line 3: the roles are"),
        ("a:\n  secret-0123456789abc: admin", "line 2: the keys are"),
        ("a: {roles: admin}", "exactly one of"),
        ("a: {token: secret-0123456789abc, roles: admin, models: []}", "list models"),
        ("a: {token_file: secret-0123456789abc, roles: admin}", "token_file is missing"),
        ("a: {certificate: b, roles: admin}", "--tls-client-ca"),
        ("a: {anyone: false, roles: admin}", "anyone must be true"),
        ("secret-0123456789abc", "expected names"),
    ],
)
def test_a_bad_file_stops_the_start_and_is_not_quoted(models, state, tmp_path, text, phrase):
    (tmp_path / "access").write_text(text)
    arguments = with_any_ports([models, "--state-dir", state, "--access-file", tmp_path / "access"])
    result = subprocess.run(
        [BIN / "torchd", *arguments], capture_output=True, text=True, timeout=60
    )
    assert (result.returncode, phrase in result.stderr, "secret" in result.stderr) == (
        1,
        True,
        False,
    )


def test_completion_asks_with_the_token_that_was_typed(guarded, tmp_path):
    (tmp_path / "token").write_text(token_of("team"))
    typed = "--server", guarded.address, f"--token-file={tmp_path / 'token'}", "describe", ""
    assert subprocess.check_output([BIN / "torchctl", "__complete", *typed], text=True) == "ours\n"
