"""Labels, canaries, shadows and gates."""

import json

import numpy as np
import pytest
import torch
from torch import Tensor
from torch.testing import assert_close

from tests.support.checks import contents_of, refused
from tests.support.daemon import until
from tests.support.files import write
from tests.support.load import under_load
from tests.support.modules import Gated, Mlp, save_model
from tests.support.relay import Relay
from tests.support.wire import admin_pb, model_pb, outputs_of

MODULES = {version: Mlp(version - 1) for version in range(1, 6)}


def stage(daemon, version, model="mlp", **fields):
    assert (
        daemon.push(model, MODULES[version].state_dict(), stage=True, **fields).version == version
    )


def answering(daemon, x, **fields):
    response = daemon.call("mlp", {"x": x}, **fields).result()
    assert_close(outputs_of(response)["output"], MODULES[response.version](x))
    return response.version


def test_a_label_names_a_version_that_stays_in_memory(daemon, serve, state, x):
    daemon.ctl("label", "mlp", "stable", 1)
    for version in (2, 3, 4):
        daemon.push("mlp", MODULES[version].state_dict())
    daemon.ctl("label", "mlp", "older", 2)
    stream = daemon.stream("mlp")
    assert stream.ask({"x": x}, label="older").version == 2
    daemon.ctl("label", "mlp", "older", "stable")
    assert stream.ask({"x": x}, label="older").version == 2
    stream.close()
    daemon.stop()
    daemon = serve()
    assert [answering(daemon, x, label=label) for label in ("stable", "older", "")] == [1, 1, 4]
    assert daemon.ctl("predict", "mlp", "--label", "stable", f"x={x.tolist()}")["version"] == 1

    before = contents_of(state)
    with refused("NOT_FOUND", "did you mean 'stable'"):
        answering(daemon, x, label="stabel")
    assert "not a number" in daemon.refusal("label", "mlp", "12", 1)
    assert "printable" in daemon.refusal("label", "mlp", "a\nb", 1)
    assert "no version 9" in daemon.refusal("label", "mlp", "stable", 9)
    assert "no version has the label" in daemon.refusal("label", "mlp", "nope", "--remove")
    assert contents_of(state) == before
    for label in ("stable", "older"):
        daemon.ctl("label", "mlp", label, "--remove")
    with refused("FAILED_PRECONDITION", "not in memory"):
        answering(daemon, x, version=1)


def test_a_canary_gets_its_share_until_it_is_promoted(daemon, state):
    with under_load(daemon, "mlp", MODULES) as load:
        stage(daemon, 2)
        before = contents_of(state)
        assert "is the current one" in daemon.refusal("canary", "mlp", 1, 10)
        assert "no version 7" in daemon.refusal("canary", "mlp", 7, 10)
        for percent in (101, -1, float("nan")):
            share = model_pb.Share(version=2, percent=percent)
            with refused("INVALID_ARGUMENT", "from 0 to 100"):
                daemon.admin.SetRouting(admin_pb.SetRoutingRequest(model="mlp", canary=share))
        assert contents_of(state) == before

        daemon.ctl("canary", "mlp", 2, "25%")
        assert 90 <= load.wait(400)[2] <= 110
        assert daemon.metric("torchd_canary_ratio") == 0.25
        assert daemon.metric("torchd_version_requests_total", version="2") >= 90
        assert ["2", "canary", "25%"] in [
            line.split()[:3] for line in daemon.run_ctl("canary", "mlp").stdout.splitlines()
        ]
        daemon.ctl("canary", "mlp", "--off")
        assert set(load.wait(50)) == {1}
        daemon.ctl("canary", "mlp", 2, 100)
        assert set(load.wait(50)) == {2}
        assert daemon.ctl("activate", "mlp", 2)["notes"] == ["version 2 is no longer the canary"]
    assert not daemon.info("mlp").HasField("canary")


def test_a_routing_key_keeps_its_side_as_the_canary_grows_and_after_a_restart(daemon, serve, x):
    def on_canary():
        keys = [f"user {i}" for i in range(300)]
        return {key for key in keys if answering(daemon, x, routing_key=key) == 2}

    stage(daemon, 2)
    daemon.ctl("canary", "mlp", 2, 20)
    few = on_canary()
    assert 35 <= len(few) <= 85
    daemon.kill()
    daemon = serve()
    assert on_canary() == few
    daemon.ctl("canary", "mlp", 2, 60)
    assert on_canary() > few
    assert {answering(daemon, x, version=1, routing_key=key) for key in few} == {1}


def test_torchctl_repeats_a_rollback_whose_connection_breaks_and_goes_back_once(daemon, x):
    for version in (2, 3):
        daemon.push("mlp", MODULES[version].state_dict())
    with Relay(daemon.address, cut_at_reply=b"mlp") as relay:
        assert daemon.ctl("rollback", "mlp", server=relay.address)["version"] == 2
    assert (relay.connections, answering(daemon, x)) == (2, 2)


def test_a_rollback_ends_a_canary(daemon, x):
    stage(daemon, 2)
    daemon.ctl("canary", "mlp", 2, 100)
    daemon.ctl("rollback", "mlp")
    assert answering(daemon, x) == 1
    daemon.ctl("activate", "mlp", 2)
    stage(daemon, 3)
    daemon.ctl("canary", "mlp", 3, 100)
    daemon.ctl("rollback", "mlp")
    assert answering(daemon, x) == 1


def shadow_report(daemon, model="mlp"):
    return daemon.admin.ListVersions(admin_pb.ListVersionsRequest(model=model)).shadow


class Doubling(Mlp):
    def forward(self, x: Tensor) -> Tensor:
        return self.second(torch.tanh(self.first(x.mul_(2))))


def test_a_shadows_distance_is_pythons_though_the_live_model_writes_to_its_input(serve, models):
    save_model(models / "mlp", Doubling(0))
    daemon = serve()
    stage(daemon, 2)
    daemon.ctl("shadow", "mlp", 2)
    inputs = torch.randn(30, 2, 4)
    for x in inputs:
        assert daemon.call("mlp", {"x": x}).result().version == 1
    daemon.call("mlp", {"x": inputs[0]}, version=1).result()
    with refused("INVALID_ARGUMENT"):
        daemon.predict("mlp", x=torch.zeros(5))
    until(lambda: shadow_report(daemon).compared == 30)

    live = Doubling(0)(inputs.clone()).flatten(1).double()
    change = Doubling(1)(inputs.clone()).flatten(1).double() - live
    relative = change.norm(dim=1) / live.norm(dim=1)
    report = shadow_report(daemon)
    assert (report.errors, report.dropped, report.mismatched) == (0, 0, 0)
    assert report.largest_change == pytest.approx(change.abs().max().item(), rel=1e-4)
    assert report.mean_relative_change == pytest.approx(relative.mean().item(), rel=1e-4)
    assert report.largest_relative_change == pytest.approx(relative.max().item(), rel=1e-4)
    assert report.latency.ToNanoseconds() > 0
    assert f"{100 * relative.mean():.3g}% on average" in daemon.run_ctl("shadow", "mlp").stdout
    total = daemon.metric("torchd_shadow_distance_ratio_sum")
    assert total == pytest.approx(relative.sum().item(), rel=1e-4)
    assert daemon.metric("torchd_shadow_duration_seconds_count") == 30
    assert daemon.metric("torchd_requests_total", model="mlp") == 32


class Picky(Mlp):
    def forward(self, x: Tensor) -> Tensor:
        if self.second.bias[0] > 50 and x[0, 0] > 0:
            raise ValueError("too large")
        return self.second(torch.tanh(self.first(x)))


def test_a_shadow_is_sampled_and_its_errors_reach_no_client(serve, models):
    save_model(models / "mlp", Picky(), "samples: {x: [[-1.0, 0, 0, 0]]}")
    daemon = serve()
    daemon.push("mlp", {"second.bias": torch.full((3,), 99.0)}, partial=True, stage=True)
    daemon.ctl("shadow", "mlp", 2, 50)
    with under_load(daemon, "mlp", {1: Mlp()}) as load:
        load.wait(200)

    def copies():
        report = shadow_report(daemon)
        return report.compared + report.errors + report.dropped

    until(lambda: copies() >= len(load.answers) / 2 - 4)
    assert copies() <= len(load.answers) / 2 + 4
    assert shadow_report(daemon).errors > 10
    assert "too large" in daemon.run_ctl("shadow", "mlp").stdout
    assert daemon.metric("torchd_shadow_requests_total", result="error") > 10
    assert daemon.metric("torchd_model_errors_total") == 0
    daemon.ctl("shadow", "mlp", "--off")
    assert daemon.metric("torchd_weight_bytes", version="2") is None


class Stuck(Gated):
    """Waits at the gate only if its weights say so."""

    def forward(self, x: Tensor, gate: str = "") -> Tensor:
        if gate != "" and self.second.bias[0] > 50:
            flags = torch.from_file(gate, shared=True, size=2, dtype=torch.uint8)
            while int(flags[0]) == 0:
                flags[1].fill_(1)
        return self.second(torch.tanh(self.first(x)))


def test_a_shadow_that_hangs_holds_up_no_live_request_and_drops_its_backlog(serve, models, gate, x):
    save_model(models / "mlp", Stuck())
    daemon = serve("--workers", "2")
    daemon.push("mlp", {"second.bias": torch.full((3,), 99.0)}, partial=True, stage=True)
    daemon.ctl("shadow", "mlp", 2)
    for _ in range(300):
        daemon.predict("mlp", x=x, gate=gate.path)
    assert gate.entered()
    assert shadow_report(daemon).dropped == 300 - 256


def gates_for(module, x, tolerance=1e-4):
    gate = {"name": "known", "inputs": {"x": x.tolist()}, "outputs": {"y": module(x).tolist()}}
    return json.dumps(
        {"outputs": {"output": {"rename": "y"}}, "gates": [gate | {"tolerance": tolerance}]}
    )


def shifted(amount):
    return Mlp().state_dict() | {"second.bias": Mlp().second.bias + amount}


def test_a_version_must_pass_the_gates_however_it_comes(serve, models, state, x):
    save_model(models / "mlp", Mlp(), gates_for(Mlp(), x, tolerance=0.1))
    daemon = serve()
    assert daemon.push("mlp", shifted(0.09)).version == 2
    before = contents_of(state)
    for fields in ({}, {"stage": True}, {"dry_run": True}, {"partial": True}):
        with refused("FAILED_PRECONDITION", "gate 'known'", "'y' is off in 6 of 6", "within 0.1"):
            daemon.push("mlp", shifted(0.11), **fields)
    write(models / "mlp/model.safetensors", shifted(1))
    until(lambda: "fails gate 'known'" in daemon.info("mlp").problem)
    assert contents_of(state) == before
    assert_close(daemon.predict("mlp", x=x)["y"], Mlp()(x) + 0.09)


def test_a_version_from_before_the_gates_must_pass_them_except_in_a_rollback(serve, models, x):
    save_model(models / "mlp", Mlp(1), "outputs: {output: {rename: y}}")
    daemon = serve(poll="0")
    daemon.ctl("label", "mlp", "first", 1)
    write(models / "mlp/model.safetensors", Mlp().state_dict())
    (models / "mlp/torchd.yaml").write_text(gates_for(Mlp(), x))
    daemon.ctl("load", "mlp")
    for command in (["activate", 1], ["canary", 1, 5], ["label", "old", 1]):
        assert "fails gate 'known'" in daemon.refusal(command[0], "mlp", *command[1:])
    change = daemon.ctl("rollback", "mlp")
    assert change["version"] == 1
    assert change["notes"] == []
    assert "fails gate 'known'" in daemon.refusal(
        "push", "mlp", write(models / "a.safetensors", Mlp(1).state_dict())
    )


def test_under_load_no_request_meets_a_version_that_fails_a_gate_or_a_request(serve, models):
    known = -torch.ones(1, 4)
    gate = {"inputs": {"x": known.tolist()}, "outputs": {"output": Mlp()(known).tolist()}}
    folder = save_model(models / "mlp", Picky(), json.dumps({"gates": gate | {"tolerance": 100}}))
    daemon = serve()
    daemon.predict("mlp", x=-known)
    write(folder / "model.safetensors", shifted(60))
    until(lambda: "a recent request" in daemon.info("mlp").problem)
    daemon.stop()
    daemon = serve()
    with under_load(daemon, "mlp", {1: Mlp()}):
        for _ in range(10):
            with refused("FAILED_PRECONDITION", "fails gate 1"):
                daemon.push("mlp", shifted(-200))


def test_a_gate_takes_files_and_says_what_is_wrong_with_it(serve, models, x):
    folder = save_model(models / "mlp", Mlp())
    np.save(folder / "x.npy", x.numpy())
    np.save(folder / "y.npy", Mlp()(x).numpy() * 1.05)
    daemon = serve(poll="0")
    for gate, phrase in [
        ("outputs: {output: y.npy}", "fails gate 1: output 'output' is off"),
        ("outputs: {y: y.npy}", "no output 'y'; it gives: 'output'"),
        ("outputs: {output: [1, 2, 3]}", "is F32[2,3]; expected I64[3]"),
        ("outputs: {output: none.npy}", "line 1: gate output 'output'"),
        ("tolerance: 1", "outputs of gate 1 must be given"),
        ("outputs: {output: y.npy}, tolerance: -1", "at least 0"),
    ]:
        (folder / "torchd.yaml").write_text(f"gates: [{{inputs: {{x: x.npy}}, {gate}}}]")
        assert phrase in daemon.refusal("load", "mlp")
    (folder / "torchd.yaml").write_text(
        "gates:\n- inputs: {x: x.npy}\n  outputs: {output: y.npy}\n  relative_tolerance: 5%"
    )
    assert daemon.ctl("load", "mlp")["version"] == 2
