"""An adapter is a version: how it arrives, what it costs, and how it is kept and pulled."""

import json
import shutil

import pytest
import safetensors.torch
import torch
import transformers
from torch.testing import assert_close

import torchd
from tests.support import real_models
from tests.support.adapter_bases import CLOSE, X, ask, check_bert, check_mlp, save_bert
from tests.support.adapters import save_adapter, with_adapter
from tests.support.daemon import until
from tests.support.files import write
from tests.support.modules import Mlp, save_model
from tests.support.wire import admin_pb

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def memory_of(daemon, model):
    listed = daemon.admin.GetMemory(admin_pb.GetMemoryRequest()).versions
    return {each.version: each for each in listed if each.model == model}


def test_a_real_model_s_adapters_cost_their_own_size_and_survive_a_restart(
    serve, models, state, tmp_path
):
    (models / "m").mkdir()
    for name in ("config.json", "model.safetensors"):
        shutil.copy(real_models.published_folder(real_models.MINILM) / name, models / "m")
    base = transformers.AutoModel.from_pretrained(real_models.MINILM).eval()
    tokens = real_models.tokenize("A label for each customer.", "Short")
    folders = [save_adapter(base, tmp_path / str(i), i, size=0.05, r=8) for i in range(3)]
    size = (folders[0] / "adapter_model.safetensors").stat().st_size
    daemon = serve()
    with torchd.Client(daemon.address) as client:
        for i, folder in enumerate(folders):
            client.push("m", folder, stage=True, labels=f"c{i}")
    stored = sum(file.stat().st_size for file in (state / "store").rglob("*") if file.is_file())
    assert stored < (models / "m/model.safetensors").stat().st_size + 3 * 1.5 * size
    daemon.stop()

    daemon = serve()
    for i, folder in enumerate(folders):
        expected = with_adapter(base, folder)(**tokens)
        assert_close(ask(daemon, "m", tokens, label=f"c{i}"), dict(expected), **CLOSE)
        assert 0.9 * size < memory_of(daemon, "m")[i + 2].added_bytes <= size
        assert size <= daemon.versions("m")[i + 2].added_bytes < 1.1 * size


def test_an_adapter_is_pulled_as_it_came_or_merged(share, models, m, tmp_path):
    save_model(models / m, base := Mlp())
    folder = save_adapter(
        base, tmp_path / "a", target_modules=["first"], modules_to_save=["second"]
    )
    daemon = share()
    daemon.ctl("push", m, folder / "adapter_model.safetensors")
    info = daemon.versions(m)[2]
    assert (info.is_adapter, info.base_version) == (True, 1)

    daemon.ctl("pull", m, "-o", f"{tmp_path}/by-torchctl/")
    with torchd.Client(daemon.address) as client:
        client.download(m, f"{tmp_path}/by-python/")
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        for copy in ("by-torchctl", "by-python"):
            assert (tmp_path / copy / name).read_bytes() == (folder / name).read_bytes()

    merged = with_adapter(base, folder).merge_and_unload()
    assert_close(safetensors.torch.load(daemon.pull(m, fitted=True)), dict(merged.state_dict()))
    daemon.ctl("export", m, "-o", tmp_path / "merged.pt")
    assert_close(torch.jit.load(tmp_path / "merged.pt")(X), merged(X))
    changed = daemon.run_ctl("diff", m, 1, 2).stdout
    assert "first.weight" in changed
    assert "first.bias" not in changed


def test_weights_are_not_pulled_beside_an_old_adapter(share, models, m, tmp_path):
    base = save_bert(models / m)
    daemon, out = share(), tmp_path / "out"
    daemon.ctl("push", m, save_adapter(base, tmp_path / "a"))
    for _ in range(2):
        daemon.ctl("pull", m, "-o", f"{out}/")
    assert "has an adapter" in daemon.refusal("pull", m, "--fitted", "-o", out)
    with torchd.Client(daemon.address) as client:
        client.download(m, out)
        with pytest.raises(torchd.FailedPreconditionError, match="has an adapter"):
            client.download(m, out, version=1)
        with pytest.raises(torchd.FailedPreconditionError, match="has an adapter"):
            client.download(m, out / "model.safetensors", fitted=True)
        assert "has an adapter" in daemon.refusal("pull", m, "--fitted", "-o", out / "weights.pt")
        # The old adapter_model.safetensors would win over the new adapter_model.bin.
        daemon.ctl(
            "push", m, save_adapter(base, tmp_path / "b", save={"safe_serialization": False})
        )
        assert "has an adapter" in daemon.refusal("pull", m, "-o", out)
        with pytest.raises(torchd.FailedPreconditionError, match="has an adapter"):
            client.download(m, out)
    assert {file.name[:7] for file in out.iterdir()} == {"adapter"}


def test_an_adapter_is_gated_rolled_back_and_keeps_its_base(share, models, m, tmp_path):
    base, other = Mlp(), Mlp(1)
    save_model(models / m, base, "keep_warm: 0\nretention: {max_versions: 1}")
    mild = save_adapter(base, tmp_path / "mild", target_modules=["first"])
    daemon = share()
    daemon.ctl("push", m, mild, "--label", "customer")
    daemon.ctl(
        "push", m, wild := save_adapter(base, tmp_path / "wild", 1, 9, target_modules=["second"])
    )
    check_mlp(daemon, m, with_adapter(base, wild))  # in place of the first adapter
    assert "--base" in daemon.refusal(
        "push", m, write(tmp_path / "part.safetensors", {"first.bias": torch.ones(8)}), "--partial"
    )
    daemon.ctl("rollback", m)
    check_mlp(daemon, m, with_adapter(base, mild))

    for _ in range(3):
        latest = daemon.push(m, other.state_dict()).version
    check_mlp(daemon, m, other)
    assert list(daemon.versions(m)) == [1, 2, latest - 1, latest]
    daemon.ctl("canary", m, daemon.ctl("push", m, wild, "--base", 1, "--stage")["version"], 100)
    check_mlp(daemon, m, with_adapter(base, wild))
    daemon.ctl("label", m, "customer", "--remove")
    for _ in range(3):
        daemon.push(m, other.state_dict(), labels=["latest"])
    daemon.push(m, other.state_dict(), stage=True)
    assert not {1, 2} & set(daemon.versions(m))

    gate = {
        "inputs": {"x": X.tolist()},
        "outputs": {"output": other(X).tolist()},
        "tolerance": 0.01,
    }
    (models / m / "torchd.yaml").write_text(json.dumps({"gates": [gate]}))
    daemon.ctl("load", m)
    assert "gate" in daemon.refusal("push", m, wild)


def test_a_model_folder_serves_the_adapter_beside_its_weights(serve, models, tmp_path):
    base = save_bert(models / "m")
    save_adapter(base, models / "m", 1)
    save_model(models / "script", mlp := Mlp())
    save_adapter(mlp, models / "script", target_modules=["first"])
    daemon = serve("--allow-module-upload")
    check_bert(daemon, "m", first := with_adapter(base, models / "m"))
    check_mlp(daemon, "script", with_adapter(mlp, models / "script"))
    assert not daemon.info("m").passed_over

    daemon.ctl("push", "copy", models / "m", "--create")
    check_bert(daemon, "copy", first)
    save_adapter(base, models / "m", 2)
    until(lambda: daemon.info("m").current_version == 2)
    check_bert(daemon, "m", second := with_adapter(base, models / "m"))
    daemon.ctl("push", "copy", models / "m/model.safetensors")
    check_bert(daemon, "copy", second)
    (models / "m/adapter_config.json").unlink()
    until(lambda: daemon.info("m").current_version == 3)
    check_bert(daemon, "m", base)


def test_a_source_of_adapters_goes_on_the_folder_s_weights(serve, models):
    base = save_bert(models / "m", config="source: run")
    run = models / "m/run"
    save_adapter(base, run / "checkpoint-1", 1)
    daemon = serve()
    check_bert(daemon, "m", with_adapter(base, run / "checkpoint-1"))
    for version, folder in ((2, run / "checkpoint-2"), (3, run)):
        save_adapter(base, folder, version)
        until(lambda version=version: daemon.info("m").current_version == version)
        check_bert(daemon, "m", with_adapter(base, folder))
    daemon.stop()
    daemon = serve()
    daemon.wait_for_polls(models)
    assert list(daemon.versions("m")) == [1, 2, 3]
    check_bert(daemon, "m", with_adapter(base, run))


def test_an_adapter_takes_only_weights_from_its_base(share, models, m, tmp_path):
    save_model(models / m, base := Mlp())
    folder = save_adapter(base, tmp_path / "a", target_modules=["first"])
    daemon = share()
    (models / m / "torchd.yaml").write_text("batching: {max_size: 3}")
    daemon.ctl("load", m)
    daemon.ctl("push", m, folder, "--base", 1)
    assert daemon.ctl("describe", m)["max_batch_size"] == 3
    save_model(models / m, Mlp(1))
    daemon.ctl("load", m)
    assert "another module" in daemon.refusal("push", m, folder, "--base", 1)
