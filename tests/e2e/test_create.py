"""Models that come and go through the admin calls."""

import shutil

import numpy as np
import torch
from torch.testing import assert_close

from tests.support import real_models
from tests.support.checks import contents_of, refused
from tests.support.daemon import Daemon, until
from tests.support.files import write, write_shards
from tests.support.load import under_load
from tests.support.modules import Lstm, Mlp, save_model
from tests.support.wire import model_pb

ALLOW = "--allow-module-upload"


def names(daemon):
    return [model["name"] for model in daemon.ctl("list")["models"]]


def test_uploading_a_module_is_off_unless_it_is_turned_on(daemon, state, tmp_path):
    before = contents_of(state)
    assert ALLOW in daemon.refusal("push", "new", save_model(tmp_path / "new", Mlp()), "--create")
    assert (contents_of(state), names(daemon)) == (before, ["mlp"])


def test_an_empty_daemon_takes_module_config_and_weights_as_one_version(state, tmp_path, x):
    folder = save_model(
        tmp_path / "m", Mlp(), "outputs: {output: {rename: y}}\nsamples: {x: in/x.npy}"
    )
    write_shards(folder, Mlp(1).state_dict())
    (folder / "in").mkdir()
    np.save(folder / "in/x.npy", x.numpy())
    (folder / "secrets.json").write_text("x" * 10**6)
    for creates in (True, False):
        daemon = Daemon("--state-dir", state, *[ALLOW] * creates)
        try:
            if creates:
                change = daemon.ctl("push", "m", folder, "--create", "--if-current", 0, "-m", "hi")
                assert change["received_bytes"] < 10**5
            assert_close(daemon.predict("m", x=x)["y"], Mlp(1)(x))
            assert [(v.origin, v.message) for v in daemon.versions("m").values()] == [
                ("create", "hi")
            ]
        finally:
            daemon.stop()


def test_a_create_that_is_refused_or_dry_leaves_no_trace(serve, state, tmp_path):
    daemon = serve(ALLOW)
    before = contents_of(state)
    folder = save_model(tmp_path / "m", Mlp())
    assert daemon.ctl("push", "m", folder, "--create", "--dry-run")["version"] == 1
    assert "cannot name a model" in daemon.refusal("push", "../m", folder, "--create")
    assert "cannot be staged" in daemon.refusal("push", "m", folder, "--create", "--stage")
    for config, phrase in [
        ("max_queu: 3", "line 1: unknown key"),
        ("samples: {x: ../x.npy}", "'../x.npy' is not in the upload"),
        ("samples: {x: [[1, 2]]}", "cannot answer sample 1"),
        ("source: runs/*", "`source` is followed only"),
    ]:
        (folder / "torchd.yaml").write_text(config)
        assert phrase in daemon.refusal("push", "m", folder, "--create")
    (folder / "torchd.yaml").unlink()
    write(folder / "model.safetensors", Lstm(0).state_dict())
    assert "does not fit" in daemon.refusal("push", "m", folder, "--create")
    assert (contents_of(state), names(daemon)) == (before, [])
    assert daemon.metric("torchd_swaps_total") is None
    with refused("NOT_FOUND", "no model 'm'"):
        daemon.predict("m")


def test_a_new_module_swaps_in_under_load_and_rolls_back(serve, models, tmp_path):
    save_model(models / "m", Mlp())
    daemon = serve(ALLOW)
    torch.jit.script(Lstm(1)).save(tmp_path / "lstm.pt")
    with under_load(daemon, "m", {1: Mlp(), 2: Lstm(1), 3: Lstm(2)}) as load:
        daemon.ctl("push", "m", tmp_path / "lstm.pt", "--create")
        assert set(load.wait()) == {2}
        daemon.push("m", Lstm(2).state_dict())
        assert set(load.wait()) == {3}
        daemon.ctl("rollback", "m")
        daemon.ctl("rollback", "m")
        assert set(load.wait()) == {1}


def test_a_sentence_model_is_created_from_its_published_folder(serve):
    daemon = serve(ALLOW)
    daemon.ctl("push", "m", real_models.published_folder(real_models.MINILM), "--create")
    model = real_models.library("sentence_transformers").SentenceTransformer(real_models.MINILM)
    expected = model.encode(["a cat"], convert_to_tensor=True)
    answer = daemon.predict("m", **real_models.tokenize("a cat"))["sentence_embedding"]
    assert_close(answer, expected, rtol=1e-4, atol=1e-4)


def test_unload_and_delete_survive_a_restart_and_numbers_are_not_reused(serve, state, tmp_path):
    folder = save_model(tmp_path / "m", Mlp())
    daemon = serve(ALLOW)
    for name in ("gone", "idle"):
        daemon.ctl("push", name, folder, "--create", "--label", "stable")
    daemon.push("gone", Mlp(1).state_dict())
    daemon.ctl("unload", "idle")
    assert "version 2 is current" in daemon.refusal("delete", "gone", "--if-current", 1)
    daemon.ctl("delete", "gone", "--request-id", "d")
    assert daemon.ctl("delete", "gone", "--request-id", "d")["replayed"]
    assert "does not exist" in daemon.refusal("delete", "gone")
    left = sorted(path.name for path in contents_of(state / "store/gone"))
    assert left == ["events.jsonl", "manifest.json", "manifest.spare.json"]
    assert daemon.metric("torchd_swaps_total", model="gone") is None
    daemon.kill()

    daemon = serve(ALLOW)
    assert names(daemon) == ["idle"]
    assert daemon.info("idle").state == model_pb.MODEL_STATE_UNLOADED
    for command in ("versions", "load", "rollback"):
        assert "no model 'gone'" in daemon.refusal(command, "gone")
    assert daemon.ctl("push", "gone", folder, "--create")["version"] == 3
    assert dict(daemon.info("gone").labels) == {}


def test_a_deleted_models_folder_brings_it_back_only_on_purpose(daemon, serve, models, x):
    daemon.predict("mlp", x=x)
    save_model(models / "mlp", torch.nn.Linear(2, 2))
    until(lambda: daemon.info("mlp").problem)
    daemon.ctl("delete", "mlp")
    daemon.stop()
    daemon = serve()
    assert names(daemon) == []
    save_model(models / "mlp", Mlp())
    until(lambda: daemon.info("mlp") and daemon.info("mlp").current_version == 2)

    assert "was left alone" in daemon.ctl("delete", "mlp")["notes"][0]
    write(models / "mlp/model.safetensors", Mlp(1).state_dict())
    daemon.stop()
    daemon = serve()
    assert names(daemon) == []
    assert daemon.ctl("load", "mlp")["version"] == 3
    assert_close(daemon.predict("mlp", x=x)["output"], Mlp(1)(x))

    shutil.move(models / "mlp", models / ".aside")
    daemon.ctl("delete", "mlp")
    shutil.move(models / ".aside", models / "mlp")
    until(lambda: daemon.info("mlp") and daemon.info("mlp").current_version == 4)


def test_a_folder_that_was_away_during_a_delete_comes_back_though_no_poll_missed_it(serve, models):
    save_model(models / "mlp", Mlp())
    daemon = serve(poll="1s")
    shutil.move(models / "mlp", models / ".aside")
    daemon.ctl("delete", "mlp")
    shutil.move(models / ".aside", models / "mlp")
    until(lambda: daemon.info("mlp") and daemon.info("mlp").current_version == 2, timeout=20)


def test_a_deleted_models_folder_leaves_its_uploaded_successor_alone(serve, models, tmp_path, x):
    write(save_model(models / "m", Mlp()) / "model.safetensors", Mlp(1).state_dict())
    daemon = serve(ALLOW)
    daemon.ctl("delete", "m")
    daemon.ctl("push", "m", save_model(tmp_path / "m", Mlp(2)), "--create")
    assert daemon.ctl("load", "m")["version"] == 2
    assert_close(daemon.predict("m", x=x)["output"], Mlp(2)(x))
