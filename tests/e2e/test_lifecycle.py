"""Health, start-up, shutdown, and who may call what."""

import base64
import json
import os
import signal
import subprocess

import pytest
import torch
from grpc_health.v1 import health_pb2, health_pb2_grpc
from torch.testing import assert_close

from tests.support.checks import refused
from tests.support.daemon import until, with_any_ports
from tests.support.modules import Gated, Mlp, save_model
from tests.support.paths import BIN
from tests.support.wire import admin_pb, bytes_of, model_pb, outputs_of

SERVING = health_pb2.HealthCheckResponse.SERVING
NOT_SERVING = health_pb2.HealthCheckResponse.NOT_SERVING


class Stuck(torch.nn.Module):
    """Waits inside one operator, for someone to write to the pipe."""

    def forward(self, gate: str, pipe: str) -> torch.Tensor:
        flags = torch.from_file(gate, shared=True, size=2, dtype=torch.uint8)
        flags[1].fill_(1)
        return flags + torch.from_file(pipe, shared=False, size=2, dtype=torch.uint8)


def probes(daemon):
    """Liveness and readiness, on which gRPC and HTTP must agree."""
    stub = health_pb2_grpc.HealthStub(daemon.channel)
    live, ready, default = (
        stub.Check(health_pb2.HealthCheckRequest(service=name)).status == SERVING
        for name in ("liveness", "readiness", "")
    )
    assert default == ready
    for name, passes in (("live", live), ("ready", ready)):
        status, body = daemon.get(f"/v2/health/{name}")
        assert (status, json.loads(body)) == (200 if passes else 503, {name: passes})
    return live, ready


def run_torchd(*arguments):
    return subprocess.run(
        [BIN / "torchd", *with_any_ports(arguments)],
        capture_output=True,
        text=True,
        timeout=60,
        check=False,
    )


def test_live_while_loading_and_ready_once_warm(serve, models, gate, x):
    save_model(models / "quick", Mlp())
    save_model(models / "slow", Gated(), f"samples: [{{x: [[0.5, 1, 2, 3]], gate: '{gate.path}'}}]")
    daemon = serve(ready=False)
    until(lambda: gate.entered() and daemon.info("quick").current_version)
    assert probes(daemon) == (True, False)
    assert_close(daemon.predict("quick", x=x)["output"], Mlp()(x))
    with refused("UNAVAILABLE", "still loading"):
        daemon.predict("slow", x=x)
    watch = health_pb2_grpc.HealthStub(daemon.channel).Watch(health_pb2.HealthCheckRequest())
    assert next(watch).status == NOT_SERVING
    gate.open()
    assert next(watch).status == SERVING
    assert probes(daemon) == (True, True)


@pytest.mark.parametrize(("flags", "ready"), [([], False), (["--ready-when", "any"], True)])
def test_a_failed_model_holds_back_readiness_unless_relaxed(serve, models, flags, ready):
    save_model(models / "good", Mlp())
    save_model(models / "bad", Mlp(), "nonsense: 1")
    daemon = serve(*flags, ready=False)
    until(
        lambda: (
            daemon.info("good").current_version
            and daemon.info("bad").state == model_pb.MODEL_STATE_FAILED
        )
    )
    assert probes(daemon) == (True, ready)
    (models / "bad/torchd.yaml").unlink()
    until(lambda: daemon.info("bad").current_version)
    assert probes(daemon) == (True, True)


def test_sigterm_fails_readiness_and_lets_accepted_requests_finish(serve, models, gate, x):
    save_model(models / "m", Gated())
    daemon = serve("--workers", "1")
    watch = health_pb2_grpc.HealthStub(daemon.channel).Watch(health_pb2.HealthCheckRequest())
    assert next(watch).status == SERVING
    calls = [daemon.call("m", {"x": x, "gate": gate.path})]
    until(gate.entered)
    calls += [daemon.call("m", {"x": x}) for _ in range(20)]
    until(lambda: daemon.metric("torchd_queue_depth") == 20)

    daemon.process.send_signal(signal.SIGTERM)
    assert next(watch).status == NOT_SERVING
    assert daemon.get("/v2/health/ready")[0] == 503
    assert daemon.get("/v2/health/live")[0] == 200
    gate.open()
    for call in calls:
        assert_close(outputs_of(call.result())["output"], Gated()(x))
    assert daemon.process.wait(60) == 0


def test_during_the_drain_delay_calls_are_accepted_and_a_second_signal_stops(serve, models, x):
    save_model(models / "m", Mlp())
    daemon = serve("--drain-delay", "10m")
    daemon.process.send_signal(signal.SIGTERM)
    daemon.wait_for_log("draining")
    assert probes(daemon) == (True, False)
    assert_close(daemon.predict("m", x=x)["output"], Mlp()(x))
    daemon.process.send_signal(signal.SIGTERM)
    assert daemon.process.wait(60) == -signal.SIGTERM


def test_a_run_that_outlasts_the_drain_timeout_is_stopped(serve, models, gate, x):
    save_model(models / "m", Gated())
    daemon = serve("--drain-timeout", "100ms")
    call = daemon.call("m", {"x": x, "gate": gate.path})
    until(gate.entered)
    daemon.process.send_signal(signal.SIGTERM)
    assert daemon.process.wait(60) == 0
    assert call.exception() is not None


def test_a_run_that_cannot_be_stopped_cannot_outlast_it_either(serve, models, gate, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    save_model(models / "m", Stuck())
    daemon = serve("--drain-timeout", "100ms")
    call = daemon.call("m", {"gate": gate.path, "pipe": str(tmp_path / "pipe")})
    until(gate.entered)
    daemon.process.send_signal(signal.SIGTERM)
    assert daemon.process.wait(60) == 1
    assert call.exception() is not None
    assert "did not finish" in daemon.log()


def test_grpcurl_works_with_no_files(daemon, x):
    def grpcurl(*arguments):
        return subprocess.check_output(["grpcurl", "-plaintext", *arguments], text=True)

    assert {"torchd.v1.Inference", "torchd.v1.Admin"} <= set(
        grpcurl(daemon.address, "list").split()
    )
    assert json.loads(grpcurl(daemon.address, "grpc.health.v1.Health/Check")) == {
        "status": "SERVING"
    }
    tensor = {"dtype": "DTYPE_F32", "shape": [2, 4], "data": base64.b64encode(bytes_of(x)).decode()}
    request = json.dumps({"model": "mlp", "inputs": [{"name": "x", "tensor": tensor}]})
    reply = json.loads(grpcurl("-d", request, daemon.address, "torchd.v1.Inference/Predict"))
    assert base64.b64decode(reply["outputs"][0]["tensor"]["data"]) == bytes_of(
        daemon.predict("mlp", x=x)["output"]
    )


def test_a_second_daemon_takes_neither_the_store_nor_a_port(daemon, models, state, tmp_path):
    result = run_torchd(models, "--state-dir", state)
    assert (result.returncode, "another torchd is using" in result.stderr) == (1, True)
    for flag, address in (
        ("--grpc", daemon.address),
        ("--grpc", daemon.address.replace("127.0.0.1", "localhost")),
        ("--http", daemon.http_address),
        ("--metrics", daemon.metrics_address),
    ):
        result = run_torchd(models, "--state-dir", tmp_path / "second", flag, address)
        assert result.returncode == 1
        assert f"{flag}: cannot listen on {address}" in result.stderr


def test_bad_arguments_are_named(models, state, tmp_path):
    twin = save_model(tmp_path / "elsewhere/mlp", Mlp())
    save_model(models / "mlp", Mlp())
    for arguments, status, phrase in [
        ([models, "--workers", "0"], 2, "--workers"),
        ([models, "--grpc", "nonsense"], 2, "HOST:PORT"),
        ([models, "--drain-timeout", "5"], 2, "with its unit"),
        ([tmp_path / "absent"], 1, "absent': No such file"),
        ([models, twin], 1, "two models are named 'mlp'"),
    ]:
        result = run_torchd(*arguments, "--state-dir", state)
        assert result.returncode == status
        assert phrase in result.stderr
    result = run_torchd()
    assert (result.returncode, "PATH is required" in result.stderr) == (2, True)


def test_beyond_loopback_admin_calls_need_an_explicit_opt_out(serve, models, x):
    save_model(models / "mlp", Mlp())
    daemon = serve("--grpc", "0.0.0.0:0")
    assert_close(daemon.predict("mlp", x=x)["output"], Mlp()(x))
    for method in admin_pb.DESCRIPTOR.services_by_name["Admin"].methods:
        request = getattr(admin_pb, method.input_type.name)()
        with refused("PERMISSION_DENIED", "--insecure-admin"):
            reply = getattr(daemon.admin, method.name)(
                iter([request]) if method.client_streaming else request
            )
            list(reply)
    daemon.stop()
    assert (
        serve("--grpc", "0.0.0.0:0", "--insecure-admin").push("mlp", Mlp(1).state_dict()).version
        == 2
    )
