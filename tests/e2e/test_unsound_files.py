"""Nothing half-written, damaged or diverged goes live."""

import itertools
import mmap
import os
import shutil
import zipfile

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

import torchd
from tests.support.checks import refused
from tests.support.daemon import until
from tests.support.files import saved, write, write_shards
from tests.support.modules import Mlp, save_model


def wide(seed):
    torch.manual_seed(seed)
    return nn.Linear(4, 8192)


def remarks(daemon, model="m"):
    info = daemon.info(model)
    return " ".join([info.problem, *info.passed_over])


@pytest.mark.parametrize("name", ["model.safetensors", "runs/step-1.safetensors"])
@pytest.mark.parametrize("sign", ["open for writing", "has not been written"])
def test_a_file_that_is_sized_first_is_taken_once_it_is_filled(share, models, m, x, name, sign):
    folder = save_model(models / m, wide(0), "source: runs" if "/" in name else None)
    (folder / "runs").mkdir()
    daemon = share()
    data = safetensors.torch.save(wide(1).state_dict())
    with (folder / name).open("wb", buffering=0) as file:
        file.write(data[:20_000])
        if sign == "open for writing":
            file.write(bytes(len(data) - 20_000))
        else:
            file.truncate(len(data))
            file.close()
        until(lambda: sign in remarks(daemon, m))
    # A writer that fills it through a mapping leaves no other trace than that it has gone.
    with (folder / name).open("r+b") as file:
        file.write(data)
    until(lambda: remarks(daemon, m) == "" and daemon.info(m).current_version > 1)
    assert_close(daemon.predict(m, input=x)["output"], wide(1)(x))


def test_a_push_refuses_a_file_that_was_sized_and_never_filled(share, models, m, tmp_path):
    save_model(models / m, wide(0))
    daemon, path = share(), save_model(tmp_path / "new", wide(0)) / "model.safetensors"
    data = safetensors.torch.save(wide(1).state_dict())
    path.write_bytes(data[:20_000])
    os.truncate(path, len(data))
    with torchd.Client(daemon.address) as client:
        for send, flags in ((client.push, ()), (client.create, ("--create",))):
            assert "has not been written" in daemon.refusal("push", m, path.parent, *flags)
            with pytest.raises(torchd.FailedPreconditionError, match="has not been written"):
                send(m, path.parent)
        assert client.push(m, path, allow_sparse=True).version == 2
    assert daemon.ctl("push", m, path, "--allow-sparse")["version"] == 3


def test_reading_a_preallocated_file_does_not_make_it_look_filled(share, models, m, tmp_path, x):
    folder = save_model(models / m, wide(0))
    daemon, path = share(), tmp_path / "model.safetensors"
    data = safetensors.torch.save(wide(1).state_dict())
    with path.open("wb") as file:
        os.posix_fallocate(file.fileno(), 0, len(data))
        file.write(data[:20_000])
    with torchd.Client(daemon.address) as client, path.open("rb") as reader:
        mapped = mmap.mmap(reader.fileno(), 0, access=mmap.ACCESS_READ)  # as load_file does
        assert mapped[:] != data
        assert "has not been written" in daemon.refusal("push", m, path)
        with pytest.raises(torchd.FailedPreconditionError, match="has not been written"):
            client.push(m, path)
        os.link(path, folder / path.name)
        until(lambda: "has not been written" in remarks(daemon, m))
        (folder / path.name).unlink()
        with path.open("r+b") as file:
            file.write(data)
        assert client.push(m, path).version > 1
    with (tmp_path / "filled.safetensors").open("wb") as file:
        os.posix_fallocate(file.fileno(), 0, len(data))
        file.write(data)
    daemon.ctl("push", m, file.name)
    assert_close(daemon.predict(m, input=x)["output"], wide(1)(x))


@pytest.mark.parametrize("order", itertools.permutations(range(3)))
def test_shards_replaced_in_any_order_around_their_index_never_mix(serve, models, tmp_path, order):
    folder = write_shards(save_model(models / "m", Mlp()), Mlp(1).state_dict(), size=170)
    new = sorted(write_shards(tmp_path / "new", Mlp(2).state_dict(), size=170).iterdir())
    assert len(new) == 3
    daemon = serve()
    for place in order:
        shutil.copy(new[place], folder)
        daemon.wait_for_polls(models)
    until(lambda: daemon.info("m").current_version > 1 and daemon.info("m").problem == "")
    assert list(daemon.versions("m")) == [1, 2]
    x = torch.randn(2, 4)
    assert_close(daemon.predict("m", x=x)["output"], Mlp(2)(x))


@pytest.mark.parametrize("fault", ["missing", "half rewritten"])
@pytest.mark.parametrize("history", ["retention", "chmod", "copied again", "source ended"])
def test_a_restart_notices_unfinished_shards(serve, models, tmp_path, history, fault):
    folder = save_model(models / "m", Mlp(), "retention: {max_versions: 2}")
    shards = sorted(write_shards(folder, Mlp(2).state_dict()).glob("model-*"))
    os.utime(write(folder / "model.safetensors", Mlp(1).state_dict()), (1, 1))
    daemon = serve(poll="0")
    if history == "retention":
        for seed in (3, 4, 5):
            daemon.push("m", Mlp(seed).state_dict())
        assert 1 not in daemon.versions("m")
    elif history == "source ended":
        write(folder / "run/step-1.safetensors", Mlp(3).state_dict())
        for source in ("run", '""'):
            (folder / "torchd.yaml").write_text(f"source: {source}")
            daemon.ctl("load", "m")
    else:
        for shard in shards:
            if history == "chmod":
                shard.chmod(0o640)
            else:
                shard.write_bytes(shard.read_bytes())
        daemon.ctl("load", "m")
    version = daemon.info("m").current_version
    daemon.stop()

    shards[0].unlink()
    if fault == "half rewritten":
        shutil.copy(write_shards(tmp_path / "new", Mlp(6).state_dict()) / shards[0].name, folder)
    info = serve("--ready-when", "any").info
    until(lambda: info("m").problem or info("m").current_version != version)
    assert info("m").current_version == version
    assert ("cannot open" if fault == "missing" else "but not yet") in info("m").problem


def damaged(data, module):
    place = data.index(module.weight.numpy().tobytes()[:64]) + 100
    return data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]


def test_a_zip_whose_own_checksum_fails_is_refused(share, models, m, tmp_path):
    folder = save_model(models / m, wide(0))
    daemon = share(poll="0")
    with refused("INVALID_ARGUMENT", "damaged", "CRC"):
        daemon.push(m, damaged(saved(wide(1).state_dict()), wide(1)))
    module = save_model(tmp_path / "new", wide(1)) / "model.pt"
    (folder / "model.pt").write_bytes(damaged(module.read_bytes(), wide(1)))
    assert zipfile.ZipFile(folder / "model.pt").testzip()
    assert "CRC" in daemon.refusal("load", m)
    assert list(daemon.versions(m)) == [1]


def test_a_file_that_was_saved_without_checksums_is_taken(shared, m):
    torch.serialization.set_crc32_options(False)
    try:
        data = saved(Mlp(1).state_dict())
    finally:
        torch.serialization.set_crc32_options(True)
    assert shared.push(m, data).version == 2


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_module_whose_own_weights_have_diverged_is_refused(share, models, m, value):
    folder = save_model(models / m, Mlp())
    daemon = share(poll="0")
    module = Mlp(1)
    module.first.bias[3] = value
    save_model(folder, module)
    assert "'first.bias'" in daemon.refusal("load", m)
    if value != float("inf"):
        save_model(folder, torch.jit.freeze(torch.jit.script(module.eval())))
        assert "NaN" in daemon.refusal("load", m)
    (folder / "torchd.yaml").write_text("checkpoint: {allow_non_finite: true}")
    assert daemon.ctl("load", m)["version"] == 2


def normed():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)).eval()


@pytest.mark.parametrize(
    ("name", "value", "is_refused"),
    [("1.running_var", -1, True), ("2.bias", torch.inf, True), ("2.bias", -torch.inf, False)],
)
def test_a_first_module_may_have_a_mask_but_no_sign_of_divergence(
    share, models, m, name, value, is_refused
):
    module = normed()
    module.state_dict()[name][0] = value
    save_model(models / m, module)
    daemon = share(ready=False)
    until(lambda: (info := daemon.info(m)) and (info.problem or info.current_version))
    assert (f"'{name}'" in daemon.info(m).problem) == is_refused


@pytest.mark.parametrize("has_traffic", [False, True])
@pytest.mark.parametrize(
    ("change", "word"),
    [
        (
            {
                "1.bias": torch.full((4,), 1e30),
                "2.weight": torch.tensor([[1e30, 1e30, -1e30, 0]] * 2),
                "1.running_var": torch.zeros(4),
                "1.weight": torch.full((4,), 1e38),
            },
            "NaN",
        ),
        ({"1.bias": torch.full((4,), 1e30), "2.weight": torch.full((2, 4), 1e30)}, "an infinity"),
    ],
)
def test_a_version_that_newly_answers_nan_or_infinity_is_refused(
    share, models, m, x, has_traffic, change, word
):
    save_model(models / m, torch.jit.trace(normed(), x))
    daemon = share()
    if has_traffic:
        daemon.predict(m, input=x)
    with refused("FAILED_PRECONDITION", f"'output' has {word}"):
        daemon.push(m, normed().state_dict() | change)
    assert daemon.push(m, normed().state_dict() | change, allow_non_finite=True).version == 2


def test_non_finite_answers_count_without_automatic_rollback(serve, models, x):
    save_model(models / "m", normed())  # scripted, so there is no input to try it on
    daemon = serve()
    diverged = normed().state_dict() | {"1.running_var": -torch.ones(4)}
    with refused("INVALID_ARGUMENT", "a negative variance", "'1.running_var'"):
        daemon.push("m", diverged)
    daemon.push("m", diverged, stage=True, allow_non_finite=True)
    daemon.ctl("canary", "m", 2, 50)
    for _ in range(10):
        daemon.predict("m", input=x)
    figures = [(v.requests, v.errors, v.non_finite) for v in daemon.versions("m").values()]
    assert sorted(figures) == [(5, 0, 0), (5, 5, 5)]
    assert "5 (5 with NaN or an infinity)" in daemon.run_ctl("canary", "m").stdout
    assert daemon.metric("torchd_version_errors_total", version="2") == 5


class StochasticDepth(nn.Module):
    def forward(self, x):
        return x * x.new_empty(x.size(0), 1, 1).bernoulli_(0.5) if self.training else x * 1


@pytest.mark.parametrize(
    "layer",
    [
        nn.Dropout(),
        nn.BatchNorm1d(3),
        nn.InstanceNorm1d(3, track_running_stats=True),
        StochasticDepth(),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_a_trace_in_train_mode_is_refused_unless_it_is_meant(share, models, m, layer):
    x = torch.randn(2, 3, 4)
    folder = save_model(models / m, torch.jit.trace(layer.eval(), x))
    daemon = share(poll="0")
    save_model(folder, torch.jit.trace(layer.train(), x, check_trace=False))
    said = daemon.refusal("load", m)
    assert "in train mode" in said
    assert "allow_train_mode: true" in said
    (folder / "torchd.yaml").write_text("allow_train_mode: true")
    assert daemon.ctl("load", m)["version"] == 2


def test_a_lone_recurrent_layer_drops_nothing_in_train_mode(share, models, m, x):
    with pytest.warns(UserWarning, match="dropout"):
        module = nn.GRU(4, 4, dropout=0.5)
    save_model(models / m, torch.jit.trace(module, x))
    assert_close(share().predict(m, input=x)["output.0"], module(x)[0])


class Cached(nn.Module):
    def __init__(self, seed, derive):
        super().__init__()
        torch.manual_seed(seed)
        self.linear, self.source = nn.Linear(4, 4), nn.Parameter(torch.randn(4))
        self.cached = derive(self.source.detach())

    def forward(self, x):
        return self.linear(x) * self.cached


@pytest.mark.parametrize(
    "derive", [torch.exp, lambda tensor: tensor[0].item()], ids=["exp", "item"]
)
@pytest.mark.parametrize("traces", [True, False])
def test_a_change_to_a_weight_that_the_code_has_only_a_copy_of_is_refused(
    share, models, m, x, derive, traces
):
    module = Cached(0, derive)
    folder = save_model(models / m, torch.jit.trace(module, x) if traces else module)
    daemon = share(poll="0")
    new = Cached(1, derive).state_dict()
    with refused("INVALID_ARGUMENT", "changes 'source'", "checkpoint.optional"):
        daemon.push(m, new)
    daemon.push(m, new | {"source": module.source})
    module.linear.load_state_dict({"weight": new["linear.weight"], "bias": new["linear.bias"]})
    assert_close(daemon.predict(m, x=x)["output"], module(x))
    (folder / "torchd.yaml").write_text("checkpoint: {optional: [source]}")
    daemon.ctl("load", m)
    assert daemon.push(m, new).version == 4


def test_an_unused_weight_may_change_if_the_code_has_no_constants(share, models, m, tmp_path, x):
    module = Mlp()
    module.spare = nn.Linear(8, 8)
    save_model(models / m, torch.jit.trace(module, x))
    state = module.state_dict() | {"spare.weight": torch.ones(8, 8)}
    assert share().ctl("push", m, write(tmp_path / "new.safetensors", state))["version"] == 2


def test_a_counter_that_the_code_never_reads_may_change(share, models, m, x):
    class Shifted(Mlp):
        def forward(self, x):
            return super().forward(x + torch.tensor([1.0, 2, 3, 4]))

    average = torch.optim.swa_utils.AveragedModel(Shifted()).eval()
    torchd.export(average, x, models / m)
    daemon = share()
    average.update_parameters(Shifted(1))
    assert daemon.push(m, average.state_dict()).version == 2


def test_a_weight_behind_a_buffer_that_checkpoints_lack_cannot_change(share, models, m, x):
    module = Cached(0, torch.exp)
    module.register_buffer("cached", vars(module).pop("cached"), persistent=False)
    save_model(models / m, torch.jit.trace(module, x), "checkpoint: {optional: [cached]}")
    with refused("INVALID_ARGUMENT", "changes 'source'"):
        share().push(m, Cached(1, torch.exp).state_dict())


def test_a_marker_from_before_a_file_does_not_vouch_for_it(serve, models):
    runs = save_model(models / "m", wide(0), "source: {path: runs, marker: DONE}") / "runs"
    runs.mkdir()
    (runs / "DONE").touch()
    daemon = serve()
    data = safetensors.torch.save(wide(1).state_dict())
    with (runs / "step-1.safetensors").open("wb") as file:
        file.write(data[:20_000])
        file.truncate(len(data))
    until(lambda: "has not been written" in remarks(daemon))
    assert list(daemon.versions("m")) == [1]


def test_chmod_does_not_make_half_replaced_shards_whole(serve, models, tmp_path):
    folder = write_shards(save_model(models / "m", Mlp()), Mlp(1).state_dict())
    daemon = serve()
    shutil.copy(min(write_shards(tmp_path / "new", Mlp(2).state_dict()).iterdir()), folder)
    until(lambda: "some shards have changed" in remarks(daemon))
    for file in folder.iterdir():
        file.chmod(0o644)
    until(lambda: daemon.log().count("(folder)") >= 3)
    assert list(daemon.versions("m")) == [1]
