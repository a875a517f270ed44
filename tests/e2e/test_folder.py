"""The model folder: finding models, and following their files."""

import os
import shutil

import pytest
import safetensors.torch
import torch
from torch import Tensor
from torch.testing import assert_close

from tests.support.checks import refused
from tests.support.daemon import Daemon, until
from tests.support.modules import Gated, Mlp, save_model
from tests.support.wire import model_pb


class Doubled(Mlp):
    def forward(self, x: Tensor):
        return 2 * self.second(torch.tanh(self.first(x)))


def save_weights(folder, seed):
    safetensors.torch.save_file(Mlp(seed).state_dict(), folder / "model.safetensors")


def wait_for_version(daemon, version):
    until(lambda: (info := daemon.info("mlp")) and info.current_version >= version)
    assert daemon.info("mlp").current_version == version


@pytest.mark.parametrize(
    ("path", "name", "seed"),
    [
        ("mlp", "mlp", 1),
        ("mlp/", "mlp", 1),
        ("mlp/.", "mlp", 1),
        ("mlp/model.pt", "mlp", 1),
        ("lone.pt", "lone", 0),
    ],
)
def test_a_path_can_be_one_folder_or_one_file(serve, models, x, path, name, seed):
    save_weights(save_model(models / "mlp", Mlp()), 1)
    shutil.copy(models / "mlp/model.pt", models / "lone.pt")
    assert_close(serve(path=path, cwd=models).predict(name, x=x)["output"], Mlp(seed)(x))


def test_the_default_state_folder_is_keyed_by_the_canonical_path(models, tmp_path):
    save_model(models / "mlp", Mlp())
    shutil.copytree(models, tmp_path / "other/models")
    (tmp_path / "link").symlink_to(models)
    env = os.environ | {"XDG_STATE_HOME": str(tmp_path / "xdg")}
    for path, version in ((models, 2), (tmp_path / "link", 3), (tmp_path / "other/models", 2)):
        daemon = Daemon(path, env=env)
        try:
            assert daemon.push("mlp", Mlp(1).state_dict()).version == version
        finally:
            daemon.stop()
    assert len(list((tmp_path / "xdg/torchd").iterdir())) == 2


def test_models_that_fail_to_load_are_reported_and_the_others_serve(serve, models, x):
    module = (save_model(models / "good", Mlp()) / "model.pt").read_bytes()
    broken = {
        "cut": ({"model.pt": module[:-100]}, "truncated"),
        "weights": (
            {"model.pt": safetensors.torch.save(Mlp().state_dict())},
            "a safetensors checkpoint",
        ),
        "misnamed": ({"net.pt": module}, "no model.pt"),
        "typo": (
            {"model.pt": module, "torchd.yaml": b"\nbatchng: {}"},
            "line 2: unknown key 'batchng' (did you mean 'batching'?)",
        ),
        "input": ({"model.pt": module, "torchd.yaml": b"inputs: {y: {}}"}, "no input 'y'"),
        "method": (
            {"model.pt": module, "torchd.yaml": b"method: encode"},
            "the methods are: 'forward'",
        ),
        "sample": ({"model.pt": module, "torchd.yaml": b"samples: [{x: [[1.5]]}]"}, "sample 1"),
        "sharded": ({"model.pt": module, "model.safetensors.index.json": b"{}"}, "index.json"),
    }
    for name, (files, _) in broken.items():
        (models / name).mkdir()
        for file, content in files.items():
            (models / name / file).write_bytes(content)
    (models / "pickled").mkdir()
    torch.save(Mlp(), models / "pickled/model.pt")
    (models / "notes").mkdir()

    daemon = serve(ready=False)
    until(lambda: "loading" not in daemon.run_ctl("list").stdout)
    assert_close(daemon.predict("good", x=x)["output"], Mlp()(x))
    assert daemon.info("notes") is None
    for name, (_, phrase) in (broken | {"pickled": (None, "a torch.save file")}).items():
        assert daemon.info(name).state == model_pb.MODEL_STATE_FAILED
        assert phrase in daemon.info(name).problem
        with refused("FAILED_PRECONDITION", "failed to load", phrase):
            daemon.predict(name, x=x)


def test_a_new_folder_is_served(serve, models, x):
    daemon = serve()
    save_model(models / "mlp", Mlp())
    wait_for_version(daemon, 1)
    assert_close(daemon.predict("mlp", x=x)["output"], Mlp()(x))


def test_with_watching_off_load_takes_in_changes(serve, models, x):
    daemon = serve(poll="0")
    save_model(models / "mlp", Mlp())
    assert [daemon.ctl("load", "mlp")["version"] for _ in range(2)] == [1, 1]
    save_weights(models / "mlp", 1)
    assert daemon.ctl("load", "mlp")["version"] == 2
    assert_close(daemon.predict("mlp", x=x)["output"], Mlp(1)(x))
    assert "no model '../models/mlp'" in daemon.run_ctl("load", "../models/mlp").stderr


def test_a_half_written_checkpoint_is_tried_again_when_it_is_whole(daemon, models, x):
    whole = safetensors.torch.save(Mlp(1).state_dict())
    with (models / "mlp/model.safetensors").open("wb", buffering=0) as file:
        file.write(whole[:-20])
        until(lambda: "truncated" in daemon.info("mlp").problem)
        assert_close(daemon.predict("mlp", x=x)["output"], Mlp()(x))
        file.write(whole[-20:])
    wait_for_version(daemon, 2)
    assert_close(daemon.predict("mlp", x=x)["output"], Mlp(1)(x))
    assert daemon.pull("mlp") == whole
    until(lambda: daemon.info("mlp").problem == "")


def test_a_kubernetes_style_link_flip_is_followed(serve, models, x):
    folder = models / "mlp"
    for seed in (1, 2):
        save_weights(save_model(folder / f"..{seed}", Mlp()), seed)
    (folder / "..data").symlink_to("..1")
    for name in ("model.pt", "model.safetensors"):
        (folder / name).symlink_to(f"..data/{name}")
    daemon = serve()
    (folder / "..next").symlink_to("..2")
    (folder / "..next").rename(folder / "..data")
    wait_for_version(daemon, 2)
    assert_close(daemon.predict("mlp", x=x)["output"], Mlp(2)(x))


def test_only_a_part_that_changed_replaces_the_current_versions(serve, models, x):
    folder = save_model(models / "mlp", Mlp())
    save_weights(folder, 1)
    daemon = serve(poll="0")
    daemon.push("mlp", Mlp(2).state_dict())

    def after_restart(version):
        nonlocal daemon
        daemon.stop()
        daemon = serve(poll="0")
        assert daemon.info("mlp").current_version == version
        return daemon.predict("mlp", x=x)

    save_weights(folder, 1)
    (folder / "torchd.yaml").write_text("# only a comment")
    assert_close(after_restart(2), {"output": Mlp(2)(x)})
    (folder / "torchd.yaml").write_text("outputs: {output: {rename: y}}")
    assert_close(after_restart(3), {"y": Mlp(2)(x)})
    save_model(folder, Doubled())
    assert_close(after_restart(4), {"y": Doubled(1)(x)})
    (folder / "model.safetensors").unlink()
    assert_close(after_restart(4), {"y": Doubled(1)(x)})
    daemon.ctl("rollback", "mlp")
    assert_close(after_restart(3), {"y": Mlp(2)(x)})
    shutil.rmtree(folder)
    assert_close(after_restart(3), {"y": Mlp(2)(x)})


def test_changes_staged_by_a_hold_add_up(share, models, m, x):
    folder = save_model(models / m, Mlp())
    daemon = share(poll="0")
    daemon.push(m, Mlp(1).state_dict())
    daemon.ctl("rollback", m)
    (folder / "torchd.yaml").write_text("outputs: {output: {rename: y}}")
    assert daemon.ctl("load", m)["staged"]
    save_weights(folder, 2)
    assert daemon.ctl("load", m)["staged"]
    daemon.ctl("resume", m)
    assert_close(daemon.predict(m, x=x), {"y": Mlp(2)(x)})


def test_a_bad_file_does_not_keep_a_stored_version_out_of_service(daemon, serve, models, x):
    daemon.stop()
    (models / "mlp/model.safetensors").write_bytes(b"<html>")
    daemon = serve()
    assert "HTML" in daemon.info("mlp").problem
    daemon.ctl("unload", "mlp")
    assert "HTML" in daemon.ctl("load", "mlp")["notes"][0]
    assert_close(daemon.predict("mlp", x=x)["output"], Mlp()(x))


def test_a_module_that_breaks_its_callers_is_refused(shared, m, models, x):
    shared.predict(m, x=x)
    save_model(models / m, torch.nn.Linear(4, 3))
    until(lambda: "recent request" in shared.info(m).problem)
    assert_close(shared.predict(m, x=x)["output"], Mlp()(x))
    shared.ctl("unload", m)
    assert shared.ctl("load", m)["version"] == 2


def test_a_version_that_would_refuse_current_requests_is_refused(serve, models, x):
    folder = save_model(models / "m", Gated())
    daemon = serve(poll="0")
    daemon.predict("m", x=x, gate="")
    (folder / "torchd.yaml").write_text("inputs: {x: {shape: [7]}}")
    assert "'x' is F32[2,4]; expected a tensor of shape [7]" in daemon.run_ctl("load", "m").stderr
    save_model(folder, Mlp(), "")
    assert "no input 'gate'" in daemon.run_ctl("load", "m").stderr


def test_a_staged_config_edit_brings_no_rolled_back_weights_and_is_not_lost(share, models, m, x):
    folder = save_model(models / m, Mlp())
    daemon = share(poll="0")
    for seed in (1, 2):
        daemon.push(m, Mlp(seed).state_dict())
    daemon.ctl("rollback", m)
    (folder / "torchd.yaml").write_text("outputs: {output: {rename: y}}")
    daemon.ctl("load", m)
    assert "no longer staged" in daemon.ctl("rollback", m)["notes"][0]
    daemon.ctl("resume", m)
    assert_close(daemon.predict(m, x=x), {"output": Mlp()(x)})
    daemon.ctl("load", m)
    assert_close(daemon.predict(m, x=x), {"y": Mlp()(x)})

    daemon.ctl("rollback", m)
    (folder / "torchd.yaml").write_text("outputs: {output: {rename: z}}")
    daemon.ctl("load", m)
    daemon.push(m, Mlp(3).state_dict())
    assert_close(daemon.predict(m, x=x), {"z": Mlp(3)(x)})


def test_whole_numbers_in_a_sample_take_the_traced_dtype(share, models, m, x):
    save_model(models / m, torch.jit.trace(Mlp(), x), "samples: [{x: [[1, 2, 3, 4]]}]")
    assert_close(share().predict(m, x=x)["output"], Mlp()(x))
