"""Checkpoints as trainers write them: wrapped, averaged, distributed, or from an old R torch."""

import itertools
import re
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.testing import assert_close

import torchd
from tests.support.daemon import until
from tests.support.modules import Mlp, save_holder, save_model
from tests.support.paths import ROOT

R_FILES = Path(__file__).parent / "r_files"


def under(prefix, module):
    return {prefix + name: tensor for name, tensor in module.state_dict().items()}


@pytest.fixture
def saved(tmp_path):
    numbers = itertools.count()

    def save(contents, name="checkpoint.pt"):
        (folder := tmp_path / f"saved-{next(numbers)}").mkdir()
        torch.save(contents, folder / name)
        return folder / name

    return save


@pytest.mark.parametrize("prefix", ["net.", "student.backbone._orig_mod.", "module.policy."])
def test_any_one_prefix_is_dropped(shared, m, saved, x, prefix):
    change = shared.ctl("push", m, saved({"epoch": 1, "state_dict": under(prefix, Mlp(1))}))
    assert any("read the checkpoint's names without" in note for note in change["notes"])
    assert_close(shared.predict(m, x=x)["output"], Mlp(1)(x))


def test_a_prefix_is_not_exchanged_for_another_or_guessed_from_a_part(share, models, m, saved):
    save_holder(models / m, {"encoder.w": torch.ones(2), "encoder.b": torch.ones(2)})
    daemon = share()
    assert "does not fit" in daemon.refusal(
        "push", m, saved({"decoder.w": torch.ones(2), "decoder.b": torch.ones(2)})
    )
    assert "does not fit" in daemon.refusal(
        "push", m, saved({"other.encoder.w": torch.ones(2)}), "--partial"
    )


def test_tensors_beside_the_prefix_need_a_choice(shared, m, saved, x):
    file = saved({"state_dict": under("net.", Mlp(1)) | {"loss.weight": torch.ones(3)}})
    assert "--key 'state_dict.net'" in shared.refusal("push", m, file)
    shared.ctl("push", m, file, "--key", "state_dict.net")
    assert_close(shared.predict(m, x=x)["output"], Mlp(1)(x))


def averaged():
    return torch.optim.swa_utils.AveragedModel(Mlp(2))


STEP = {"step": torch.tensor(7)}
# Each checkpoint, with the keys of its raw weights and its averaged ones.
AVERAGES = [
    (
        lambda: {"state_dict": under("net.", Mlp(1)) | under("ema.", averaged())},
        "state_dict.net",
        "state_dict.ema.module",
    ),
    (lambda: under("", Mlp(1)) | under("model_ema.", averaged()), ".", "model_ema.module"),
    (
        lambda: under("online_model.", Mlp(1)) | under("ema_model.", Mlp(2)) | STEP,
        "online_model",
        "ema_model",
    ),
    (lambda: {"model": under("", Mlp(1)), "ema": under("shadow.", Mlp(2))}, "model", "ema"),
    (
        lambda: {"model": under("", Mlp(1)), "ema": under("ema_model.", Mlp(2)) | STEP},
        "model",
        "ema.ema_model",
    ),
    (
        lambda: {
            "model": under("", Mlp(1)),
            "ema": {"decay": 0.9, "inner": averaged().state_dict()},
        },
        "model",
        "ema.inner",
    ),
]


@pytest.mark.parametrize(("contents", "raw", "average"), AVERAGES)
def test_averaged_weights_beside_raw_ones_are_named(shared, m, saved, x, contents, raw, average):
    file = saved(contents())
    named = re.search("could be the weights: (.*); pick one", shared.refusal("push", m, file))
    assert named[1] == ", ".join(f"'{key}'" for key in sorted([raw, average]))
    for seed, key in [(1, raw), (2, average)]:
        shared.ctl("push", m, file, "--key", key)
        assert_close(shared.predict(m, x=x)["output"], Mlp(seed)(x))


def test_a_broad_ignore_does_not_choose_between_raw_and_averaged(shared, m, saved):
    file = saved(under("net.", Mlp(1)) | under("ema.", Mlp(2)))
    assert "could be the weights: 'ema', 'net'" in shared.refusal("push", m, file, "--ignore", "*")


def test_an_average_without_the_module_s_names_is_named(shared, m, saved):
    shadow = [parameter.detach() for parameter in Mlp(2).parameters()]
    file = saved({"model": Mlp(1).state_dict(), "ema": {"shadow_params": shadow}})
    assert "averaged weights under 'ema'" in shared.ctl("push", m, file)["notes"][-1]
    mangled = {"model_ema." + k.replace(".", ""): v for k, v in Mlp(2).state_dict().items()}
    file = saved(under("model.", Mlp(1)) | mangled)
    assert "averaged weights under 'model_ema'" in shared.refusal("push", m, file)


def test_a_config_picks_the_average_of_a_flat_file_for_good(serve, models, x):
    save_model(models / "m", Mlp(), "checkpoint: {key: ema}")
    (daemon := serve()).push("m", under("", Mlp(1)) | under("ema.", Mlp(2)))
    daemon.stop()
    assert_close((daemon := serve()).predict("m", x=x)["output"], Mlp(2)(x))
    daemon.push("m", Mlp(3).state_dict())
    assert_close(daemon.predict("m", x=x)["output"], Mlp(3)(x))


def test_a_counter_that_became_a_float_is_passed_over(share, models, m, x):
    def network(seed):
        return nn.Sequential(Mlp(seed), nn.BatchNorm1d(3)).eval()

    save_model(models / m, network(0))
    daemon = share()
    daemon.push(m, {name: tensor.float() for name, tensor in network(1).state_dict().items()})
    assert_close(daemon.predict(m, input=x)["output"], network(1)(x))


@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
@pytest.mark.parametrize("dim", [0, 1, None])
@pytest.mark.parametrize("apply", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
def test_weight_norm_is_folded_for_a_module_that_has_none(shared, m, x, apply, dim):
    trained = Mlp(1)
    apply(trained.first, dim=dim)
    for parameter in trained.parameters():
        parameter.mul_(torch.rand(parameter.shape) + 0.5)
    assert "folded weight norm" in " ".join(shared.push(m, under("net.", trained)).notes)
    assert_close(shared.predict(m, x=x)["output"], trained(x))
    pulled = safetensors.torch.load(shared.pull(m, fitted=True))
    assert_close(pulled["first.weight"], trained.first.weight)


def test_a_folded_version_is_restored_and_updated_in_part(serve, daemon, x):
    trained = Mlp(1)
    nn.utils.parametrizations.weight_norm(trained.first).parametrizations.weight.original0.mul_(2)
    daemon.push("mlp", trained.state_dict())
    daemon.stop()
    (daemon := serve()).push("mlp", {"second.bias": trained.second.bias.add_(1)}, partial=True)
    assert_close(daemon.predict("mlp", x=x)["output"], trained(x))


# Each rank of a real process group saves its parts, by rows, by columns and whole.
TWO_RANKS = """
import sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Partial, Replicate, Shard, DTensor
from torch.distributed.tensor import distribute_tensor, init_device_mesh
from tests.support.modules import Mlp
rank, folder = int(sys.argv[1]), sys.argv[2]
dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
mesh, state = init_device_mesh("cpu", (2,)), Mlp(1).state_dict()
places = [Shard(1), Replicate(), Shard(0), Shard(0)]
sharded = {k: distribute_tensor(v, mesh, [p]) for (k, v), p in zip(state.items(), places)}
optimizer = {"state": {k: {"exp_avg": v * 2} for k, v in sharded.items()}}
dcp.save({"model": sharded, "optimizer": optimizer, "step": 40}, checkpoint_id=f"{folder}/step-40")
for name, place in [("whole", Replicate()), ("partial", Partial())]:
    placed = {k: DTensor.from_local(v, mesh, [place]) for k, v in state.items()}
    torch.save(placed, f"{folder}/{name}-{rank}.pt")
torch.save(sharded, f"{folder}/sharded-{rank}.pt")
dist.destroy_process_group()
"""


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        processes = [
            subprocess.Popen([sys.executable, "-c", TWO_RANKS, str(i), folder], cwd=ROOT)
            for i in (0, 1)
        ]
    assert [process.wait() for process in processes] == [0, 0]
    return folder


def test_a_distributed_checkpoint_is_pushed_and_pulled(shared, m, ranks, tmp_path, x):
    with torchd.Client(shared.address) as client:
        for push in (lambda path: shared.ctl("push", m, path), lambda path: client.push(m, path)):
            shared.push(m, Mlp(0).state_dict())
            push(ranks / "step-40")
            assert_close(shared.predict(m, x=x)["output"], Mlp(1)(x))
    assert shared.ctl("describe", m)["version"]["metadata"]["step"] == "40"
    shared.ctl("pull", m, "--output", tmp_path / "pulled")
    dcp.load(
        {"model": (state := Mlp(0).state_dict())}, checkpoint_id=tmp_path / "pulled", no_dist=True
    )
    assert_close(state, Mlp(1).state_dict())
    (tmp_path / "pulled/__1_0.distcp").write_bytes(b"")
    assert "'__1_0.distcp' is missing or truncated" in shared.refusal(
        "push", m, tmp_path / "pulled"
    )
    assert "give its folder" in shared.refusal("push", m, tmp_path / "pulled/__0_0.distcp")
    (tmp_path / "pulled/.metadata").unlink()
    assert "without its .metadata" in shared.refusal("push", m, tmp_path / "pulled")


def test_distributed_checkpoints_are_followed(share, models, m, x):
    save_model(models / m, Mlp(), "source: runs")
    daemon = share()
    dcp.save({"model": Mlp(1).state_dict()}, checkpoint_id=models / m / "runs/step-1", no_dist=True)
    until(lambda: daemon.info(m).current_version == 2)
    assert_close(daemon.predict(m, x=x)["output"], Mlp(1)(x))


def test_only_whole_dtensors_are_taken(shared, m, ranks, x):
    shared.ctl("push", m, ranks / "whole-1.pt")
    assert_close(shared.predict(m, x=x)["output"], Mlp(1)(x))
    for name in ("sharded-0.pt", "partial-0.pt"):
        assert "full_state_dict=True" in shared.refusal("push", m, ranks / name)


def test_a_part_of_a_checkpoint_is_named(shared, m, saved):
    state = Mlp(1).state_dict()
    optimizer = torch.optim.Adam((model := Mlp()).parameters())
    model.first.bias.grad = torch.ones(8)
    optimizer.step()
    partition = saved(
        {"optimizer_state_dict": {"fp32_flat_groups": [torch.ones(9)]}}, "zero_pp_rank_0.a"
    )
    for path, phrase in [
        (saved({"module": {name: torch.empty(0) for name in state}}), "zero_to_fp32.py"),
        (partition, "zero_to_fp32.py"),
        (partition.parent, "zero_to_fp32.py"),
        (saved({"_fsdp_wrapped_module._flat_param": torch.ones(9)}), "full_state_dict=True"),
        (saved({"first.bias": state["first.bias"]}, "model-00001-of-00002.bin"), "one shard"),
        (saved(optimizer.state_dict()), "an optimizer's state"),
    ]:
        assert phrase in shared.refusal("push", m, path)


def test_a_suggestion_is_only_for_a_slip_of_the_pen(share, models, m, saved):
    def refusal(*names):
        return daemon.refusal("push", m, saved({name: torch.ones(2) for name in names}))

    own = ["layer.0.attention.key.weight", "layer.0.attention.query.weight", "layer.0.k_proj.bias"]
    save_holder(models / m, {name: torch.ones(2) for name in own})
    daemon = share()
    for name in (
        "layer.0.attention.q_proj.weight",
        "layer.1.attention.key.weight",
        "layer.0.q_proj.bias",
    ):
        assert "did you mean" not in refusal(name)
    assert f"did you mean '{own[1]}'" in refusal("layer.0.attention.query.wieght")


@pytest.mark.parametrize(
    "name", ["module-1", "module-2", "module-2-xz", "list-2-bzip2", "list-2-plain"]
)
def test_what_r_torch_saved_before_its_version_3(share, models, m, tmp_path, name):
    expected = {"weight": torch.arange(6.0).view(2, 3), "inner.bias": torch.tensor([0.5, -1])}
    save_holder(models / m, expected)
    daemon = share()
    daemon.ctl("push", m, R_FILES / f"{name}.rds")
    assert_close(daemon.predict(m), expected)
    (tmp_path / "cut.rds").write_bytes((R_FILES / f"{name}.rds").read_bytes()[:-40])
    assert "truncated" in daemon.refusal("push", m, tmp_path / "cut.rds")


def test_other_rds_files_are_named(shared, m):
    assert "lone tensor" in shared.refusal("push", m, R_FILES / "tensor-2.rds")
    assert "torch_save did not write" in shared.refusal("push", m, R_FILES / "data-frame.rds")
