"""--read-only: the model folders are the only truth."""

import hashlib
import os
import shutil

import pytest
import torch
from torch.testing import assert_close

from tests.e2e.test_auto_rollback import BAD, CONFIG, FINE, NAN, Faulty, send
from tests.support.checks import contents_of, refused
from tests.support.daemon import Daemon, until
from tests.support.files import write
from tests.support.load import under_load
from tests.support.modules import Mlp, save_model
from tests.support.surface import try_route
from tests.support.triton import MLP_CONFIG, save_triton, save_version


@pytest.fixture
def home(tmp_path):
    (tmp_path / "home").mkdir()
    return tmp_path / "home"


@pytest.fixture
def serve(models, home):
    daemons = []

    def start(*flags, **variables):
        places = dict.fromkeys(["HOME", "XDG_STATE_HOME", "TMPDIR"], str(home))
        flags = "--read-only", "--poll-interval", "20ms", *flags
        daemons.append(Daemon(models, *flags, env=os.environ | places | variables))
        return daemons[-1]

    yield start
    for daemon in daemons:
        daemon.stop()


def digest_served(daemon, model="mlp"):
    return daemon.ctl("describe", model)["version"]["digest"]


def digest_of(file):
    return hashlib.sha256(file.read_bytes()).hexdigest()


def test_a_changed_file_is_swapped_in_and_nothing_is_written(daemon, serve, models, home):
    with under_load(daemon, "mlp", {version: Mlp(version - 1) for version in range(1, 6)}) as load:
        for version in range(2, 6):
            file = write(models / "next", Mlp(version - 1).state_dict())
            file = file.rename(models / "mlp/model.safetensors")
            until(lambda file=file: digest_served(daemon) == digest_of(file))
            assert set(load.wait()) == {version}
    assert list(daemon.versions("mlp")) == [4, 5]
    assert daemon.pull("mlp") == file.read_bytes()
    second = serve()
    assert second.info("mlp").current_version == 1
    assert second.metric("torchd_model_info", digest=digest_of(file)) == 1
    assert list(home.iterdir()) == []


def test_every_admin_change_is_refused(serve, models, tmp_path):
    save_model(models / "mlp", Mlp())
    daemon = serve("--allow-module-upload")
    before, file = contents_of(models), write(tmp_path / "w.safetensors", Mlp(1).state_dict())
    for command, *arguments in [
        ("push", file),
        ("push", file, "--dry-run"),
        ("push", models / "mlp", "--create"),
        ("activate", 1),
        ("label", "stable", 1),
        ("canary", "--off"),
        ("shadow", "--off"),
        *[(command,) for command in ("rollback", "resume", "load", "unload", "delete")],
    ]:
        assert "--read-only" in daemon.refusal(command, "mlp", *arguments)
    for action in ("load", "unload"):
        assert "--read-only" in try_route(daemon, f"POST /v2/repository/models/mlp/{action}")[1]
    assert (contents_of(models), len(daemon.events("mlp"))) == (before, 1)


def test_a_removed_folder_is_unloaded_and_comes_back(daemon, models, tmp_path, x):
    (models / "mlp").rename(tmp_path / "aside")
    until(lambda: daemon.info("mlp") is None)
    with refused("NOT_FOUND"):
        daemon.predict("mlp", x=x)
    until(lambda: daemon.metric("torchd_weight_bytes") is None)
    assert daemon.get("/v2/health/ready")[0] == 200

    (models / "mlp").mkdir()
    (models / "mlp/model.pt").write_bytes(b"no module")
    until(lambda: (info := daemon.info("mlp")) and "model.pt" in info.problem)
    shutil.copy(tmp_path / "aside/model.pt", models / "mlp")
    until(lambda: daemon.info("mlp").current_version == 2)
    assert_close(daemon.predict("mlp", x=x)["output"], Mlp()(x))


def test_a_removed_config_is_gone_and_so_is_a_model_that_leaves_a_readme(serve, models, x):
    folder = save_model(models / "mlp", Mlp(), "max_request_size: 4")
    (folder / "README.md").write_text("A model")
    daemon = serve()
    with refused("RESOURCE_EXHAUSTED"):
        daemon.predict("mlp", x=x)
    (folder / "torchd.yaml").unlink()
    until(lambda: daemon.info("mlp").current_version == 2)
    assert_close(daemon.predict("mlp", x=x)["output"], Mlp()(x))
    (folder / "model.pt").unlink()
    until(lambda: daemon.info("mlp") is None)


def test_a_folder_can_move_to_another_path(serve, models, tmp_path, x):
    save_model(models / "mlp", Mlp())
    (tmp_path / "more").mkdir()
    daemon = serve(tmp_path / "more")
    save_model((models / "mlp").rename(tmp_path / "more/mlp"), Mlp(1))
    digest = digest_of(tmp_path / "more/mlp/model.pt")
    until(lambda: daemon.metric("torchd_model_info", digest=digest))
    assert_close(daemon.predict("mlp", x=x)["output"], Mlp(1)(x))


def test_removed_weights_are_gone_but_a_source_only_moves_on(serve, models, x):
    folder = save_model(models / "mlp", Mlp())
    write(folder / "model.safetensors", Mlp(1).state_dict())
    runs = save_model(models / "trained", Mlp(), "source: runs/*") / "runs"
    write(runs / "latest.safetensors", Mlp(2).state_dict())
    daemon = serve(TMPDIR="/proc")  # which cannot be written
    (runs / "latest.safetensors").write_bytes(b"being written")
    (folder / "model.safetensors").unlink()
    until(lambda: digest_served(daemon) == digest_of(folder / "model.pt"))
    daemon.wait_for_log("passed over 'runs/latest.safetensors'")
    write(runs / "latest.safetensors", Mlp(3).state_dict())
    until(lambda: digest_served(daemon, "trained") == digest_of(runs / "latest.safetensors"))
    assert daemon.info("trained").current_version == 2
    assert_close(daemon.predict("trained", x=x)["output"], Mlp(3)(x))


def test_a_bad_file_leaves_the_old_weights_and_an_automatic_rollback_holds_nothing(serve, models):
    folder = save_model(models / "m", Faulty(), CONFIG)
    daemon = serve()
    (folder / "model.safetensors").write_bytes(b"no checkpoint")
    until(lambda: daemon.info("m").problem)
    weights = Faulty().state_dict()
    write(folder / "model.safetensors", weights | {"fault": torch.tensor(NAN)})
    until(lambda: daemon.info("m").current_version == 2)
    until(lambda: send(daemon, BAD) or daemon.info("m").current_version == 1)
    write(folder / "model.safetensors", weights | {"fault": torch.tensor(FINE)})
    until(lambda: daemon.info("m").current_version == 3)


def test_a_numbered_folder_can_be_replaced_in_place(serve, models, x):
    folder = save_triton(models / "m", MLP_CONFIG, {1: Mlp(1)})
    daemon = serve()

    def serves(seed, version):
        (output,) = daemon.predict("m", INPUT__0=x).values()
        return torch.allclose(output, Mlp(seed)(x)) and daemon.info("m").current_version == version

    save_model(folder / "1", Mlp(2))
    until(lambda: serves(2, 1))
    save_version(folder, 2, Mlp(3))
    until(lambda: serves(3, 2))
    shutil.rmtree(folder / "2")
    until(lambda: serves(2, 1))
    save_version(folder, 2, Mlp(4))
    until(lambda: serves(4, 2))
