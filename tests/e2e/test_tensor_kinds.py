"""Tensor kinds in TorchScript, in checkpoints, in batches and on the command line."""

import json

import pytest
import safetensors
import torch
from torch import Tensor, nn
from torch.testing import assert_close

from tests.support.checks import refused
from tests.support.daemon import until
from tests.support.modules import Accumulator, Gated, save_model
from tests.support.wire import kinds_of, of_kind, outputs_of

KINDS = """
kinds:
  spectrogram: signal
  mel: [spectrogram, image]
  text: {parents: []}
"""


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.full((4,), 2.0))
        self.register_buffer("offset", torch.ones(4))

    def forward(self, a: Tensor, b: Tensor):
        filled = torch.zeros(2, 4)
        filled[0, 1:] = a[1, 1:]
        return {
            "both": torch.relu(a * b + a).sigmoid(),
            "indexed": a[a > 0][..., None][0],
            "filled": filled,
            "forked": torch.jit.wait(torch.jit.fork(torch.neg, b)),
            "weighted": self.weight * 2,
            "shifted": self.offset + 1,
        }


def annotated(kinds, version=1):
    return {"__torchd__": json.dumps({"version": version, "kinds": kinds})}


@pytest.fixture
def daemon(serve, models):
    save_model(models / "m", Mixer(), KINDS)
    return serve()


def test_kinds_pass_through_every_run_and_the_most_derived_wins(daemon, x):
    for a, b, both in [
        ("mel", "image", "mel"),
        ("signal", "spectrogram", "spectrogram"),
        ("", "text", "text"),
        ("", "", ""),
    ] * 2:
        response = daemon.call("m", {"a": of_kind(x, a), "b": of_kind(x, b)}).result()
        assert kinds_of(response) == {
            "both": both,
            "indexed": a,
            "filled": a,
            "forked": b,
            "weighted": "",
            "shifted": "",
        }
        assert_close(outputs_of(response), Mixer()(x, x))


def test_unrelated_and_unknown_kinds_are_named(daemon, x):
    with refused("INVALID_ARGUMENT", "unrelated kinds 'mel' and 'text' meet in aten::mul"):
        daemon.predict("m", a=of_kind(x, "mel"), b=of_kind(x, "text"))
    with refused("INVALID_ARGUMENT", "input 'b': there is no kind 'txet'", "'text'"):
        daemon.predict("m", a=x, b=of_kind(x, "txet"))


def test_kinds_survive_upload_restart_and_download_but_parameters_pass_none_on(
    daemon, serve, tmp_path, x
):
    kinds = {"module.weight": "text", "module.offset": "signal"}
    weights = {f"module.{name}": tensor for name, tensor in Mixer().state_dict().items()}
    daemon.push("m", weights, annotated(kinds))
    daemon.stop()
    daemon = serve()
    found = kinds_of(daemon.call("m", {"a": x, "b": x}).result())
    assert (found["weighted"], found["shifted"]) == ("", "signal")
    tensors = daemon.ctl("inspect", "m")["tensors"]
    assert {t["name"]: t["kind"] for t in tensors} == {"weight": "text", "offset": "signal"}
    daemon.ctl("pull", "m", "-o", tmp_path / "pulled")
    assert safetensors.safe_open(tmp_path / "pulled", "pt").metadata() == annotated(kinds)
    daemon.ctl("export", "m", "-o", tmp_path / "exported")
    assert_close(torch.jit.load(tmp_path / "exported")(x, x), Mixer()(x, x))


def test_bad_annotations_and_hierarchies_are_refused(daemon, models):
    for metadata, phrase in [
        (annotated({"offset": "noise"}), "tensor 'offset': there is no kind 'noise'"),
        (annotated({}, version=2), "has version 2"),
        (annotated(["mel"]), 'needs "kinds"'),
        ({"__torchd__": "yes"}, "must be a JSON object"),
    ]:
        with refused("INVALID_ARGUMENT", phrase):
            daemon.push("m", Mixer().state_dict(), metadata)
    for config, phrase in [
        ("kinds: {a: b, b: a}", "'a' derives from itself"),
        ("inputs: {a: {kind: mel}}", "input 'a': there is no kind 'mel'"),
    ]:
        (models / "m/torchd.yaml").write_text(config)
        until(lambda: phrase in daemon.info("m").problem)  # noqa: B023


def test_requests_of_different_kinds_share_no_batch(serve, models, gate, x):
    save_model(models / "m", Gated(), KINDS + "batching: {max_size: 64}")
    daemon = serve("--workers", "1")
    kinds = ["mel", "text", ""]
    for kind in kinds:
        daemon.predict("m", x=of_kind(x, kind))
    blocker = daemon.call("m", {"x": x, "gate": gate.path})
    until(gate.entered)
    calls = [daemon.call("m", {"x": of_kind(x, kind)}) for kind in kinds * 4]
    until(lambda: daemon.metric("torchd_queue_depth") == 12)
    gate.open()
    blocker.result()
    assert [kinds_of(call.result())["output"] for call in calls] == kinds * 4
    assert daemon.metric("torchd_batch_size_count") == 3 + 1 + 3


def test_torchctl_sends_and_shows_kinds(daemon):
    arguments = ["predict", "m", "--kind", "a=mel", "a=[[1,2,3,4],[1,2,3,4.5]]", "b=[0.5]"]
    outputs = daemon.ctl(*arguments)["outputs"]
    assert outputs["both"]["kind"] == "mel"
    assert "kind" not in outputs["forked"]
    assert "F32[2,4] of kind mel" in daemon.run_ctl(*arguments).stdout
    assert "no tensor 'c'" in daemon.run_ctl(*arguments, "--kind", "c=mel").stderr
    assert daemon.ctl("describe", "m")["kinds"] == ["image", "mel", "signal", "spectrogram", "text"]


def test_a_failed_write_leaves_no_kind_for_the_next_caller(serve, models, x):
    save_model(models / "m", Accumulator(), KINDS)
    daemon = serve("--workers", "1")
    with refused("INVALID_ARGUMENT", "size"):
        daemon.predict("m", x=of_kind(torch.ones(2, 5), "text"))
    assert kinds_of(daemon.call("m", {"x": x}).result()) == {"output": ""}
