"""A store whose files are cut short, changed or gone."""

import json
import shutil
from pathlib import Path

import pytest
from torch.testing import assert_close

from tests.support.checks import refused
from tests.support.daemon import Daemon, until
from tests.support.modules import Mlp, save_model
from tests.support.wire import model_pb, outputs_of


def flip(file):
    data = bytearray(file.read_bytes())
    # In JSON, one that leaves it valid.
    data[data.index(b'"size": ') + 8 if b'"size": ' in data else len(data) - 9] ^= 1
    file.write_bytes(data)


def truncate(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


def make_unreadable(file):
    """ELOOP stands in for a disk's EIO."""
    file.unlink()
    file.symlink_to(file.name)


DAMAGE = pytest.mark.parametrize("damage", [flip, truncate, Path.unlink, make_unreadable])


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Version N is Mlp(N - 1). They were activated in the order 1, 3, 2, 4."""
    folder = tmp_path_factory.mktemp("original")
    save_model(folder / "models/mlp", Mlp())
    daemon = Daemon(folder / "models", "--state-dir", folder / "state")
    try:
        daemon.push("mlp", Mlp(1).state_dict(), stage=True)
        daemon.push("mlp", Mlp(2).state_dict())
        daemon.ctl("activate", "mlp", 2)
        daemon.push("mlp", Mlp(3).state_dict())
    finally:
        daemon.stop()
    return folder


@pytest.fixture
def store(original, models, state):
    shutil.copytree(original / "models/mlp", models / "mlp")
    shutil.copytree(original / "state", state)
    return state / "store/mlp"


def file_of(store, version, part):
    record = store / f"versions/{version}.json"
    if part == "record":
        return record
    named = json.loads(record.read_text())[part]
    return store / "blobs" / (named[0] if part == "checkpoint" else named)["sha256"]


def assert_serves(daemon, version, x):
    reply = daemon.call("mlp", {"x": x}).result()
    assert reply.version == version
    assert_close(outputs_of(reply)["output"], Mlp(version - 1)(x))


@DAMAGE
@pytest.mark.parametrize("part", ["checkpoint", "record"])
def test_the_last_activated_version_that_is_intact_serves(store, serve, part, damage, x):
    for version in (4, 2):
        damage(file_of(store, version, part))
    daemon = serve()
    assert_serves(daemon, 3, x)
    event = daemon.events("mlp")[-1]
    assert (event.action, event.current_version) == ("recover", 3)
    daemon.wait_for_log(
        r"WARN.* version 4: .*(damaged|No such file|Too many levels).*serving version 3 \(recover\)"
    )
    with refused("DATA_LOSS"):
        daemon.pull("mlp", 4)
    daemon.refusal("activate", "mlp", 2)
    assert len(daemon.ctl("versions", "mlp")["versions"]) == 4
    assert not daemon.push("mlp", Mlp(4).state_dict(), automatic=True).staged
    daemon.stop()
    assert_serves(serve(), 5, x)


@DAMAGE
@pytest.mark.parametrize("part", ["module", "config"])
def test_a_file_that_all_versions_share_is_mended_from_the_folder(store, serve, part, damage, x):
    damage(file_of(store, 4, part))
    daemon = serve()
    assert_serves(daemon, 4, x)
    daemon.wait_for_log("mended the store from the model's folder")


def test_a_lost_folder_is_made_again_and_a_stray_file_is_no_model(store, serve, x):
    shutil.rmtree(store / "blobs")
    (store.parent / "backup.tar").write_bytes(b"ours")
    daemon = serve()
    assert_serves(daemon, 1, x)
    assert daemon.info("backup.tar") is None


def test_a_damaged_version_that_is_asked_for_says_what_to_do(store, serve, x):
    daemon = serve()
    daemon.ctl("label", "mlp", "old", 2)
    daemon.stop()
    flip(file_of(store, 2, "checkpoint"))
    daemon = serve()
    with refused("FAILED_PRECONDITION", "version 2 could not be loaded"):
        daemon.call("mlp", {"x": x}, label="old").result()
    assert "`torchctl activate` can go to another version" in daemon.refusal("rollback", "mlp")
    daemon.ctl("activate", "mlp", 3)
    assert_serves(daemon, 3, x)


def test_it_goes_back_only_once(store, serve, models, x):
    flip(file_of(store, 4, "checkpoint"))
    daemon = serve()
    daemon.ctl("unload", "mlp")
    (models / "mlp/torchd.yaml").write_text("max_queue: 7")
    daemon.wait_for_polls(models)
    assert daemon.info("mlp").current_version == 2
    assert [event.action for event in daemon.events("mlp")].count("recover") == 1


def test_with_nothing_intact_nothing_is_served(store, serve, models, x):
    flip(file_of(store, 4, "module"))
    shutil.move(models / "mlp", models.parent)
    daemon = serve(ready=False)
    until(lambda: daemon.info("mlp").state == model_pb.MODEL_STATE_FAILED)
    with refused("FAILED_PRECONDITION", "damaged"):
        daemon.predict("mlp", x=x)
    assert daemon.get("/v2/health/ready")[0] == 503
    save_model(models / "mlp", Mlp(4))
    until(lambda: daemon.info("mlp").state == model_pb.MODEL_STATE_SERVING)


@DAMAGE
def test_a_manifest_is_restored_from_its_spare(store, serve, damage, x):
    sound = (store / "manifest.json").read_text()
    if damage is flip:
        (store / "manifest.json").write_text(sound.replace("    4\n  ]", "    5\n  ]", 1))
    else:
        damage(store / "manifest.json")
    daemon = serve()
    assert_serves(daemon, 4, x)
    daemon.wait_for_log("its spare copy takes its place")
    assert (store / "manifest.json").read_text() == sound
