"""Gates, retention, automatic rollback and the source belong to the model, not to a version."""

import json
import os
import shutil
import stat
import subprocess

import pytest
import torch

import torchd
from tests.support.checks import refused
from tests.support.daemon import Daemon, until, with_any_ports
from tests.support.files import write
from tests.support.modules import Mlp, save_model
from tests.support.paths import BIN
from tests.support.wire import admin_pb

X = torch.ones(1, 4)


def gate():
    return f"gates: [{{inputs: {{x: {X.tolist()}}}, outputs: {{output: {Mlp()(X).tolist()}}}}}]\n"


def rewrite(path, change):
    document = json.loads(path.read_text())
    del document["sha256"]
    change(document)
    path.write_text(json.dumps(document))
    path.with_name("manifest.spare.json").unlink(missing_ok=True)


@pytest.mark.parametrize("blip", ["removed", "emptied", "other keys", "LoadModel"])
def test_a_config_that_is_silent_on_a_rule_leaves_it(serve, models, blip):
    config = save_model(models / "mlp", Mlp(), gate() + "retention: {max_versions: 0}")
    config /= "torchd.yaml"
    daemon = serve(poll="0")
    for _ in range(24):
        daemon.push("mlp", Mlp().state_dict())
    with torchd.Client(daemon.address) as client:
        if blip == "removed":
            config.unlink()
        elif blip != "LoadModel":
            config.write_text("" if blip == "emptied" else "retention: {max_age: 30d}")
        client.load("mlp", {"max_queue": 5} if blip == "LoadModel" else None)
    assert list(daemon.versions("mlp")) == list(range(1, 27))
    with refused("FAILED_PRECONDITION", "fails gate 1", "`gates: []`"):
        daemon.push("mlp", Mlp(1).state_dict())


def test_gates_outlast_a_rollback_their_version_and_a_restart_until_they_are_removed(serve, models):
    folder = save_model(models / "mlp", Mlp(), "retention: {max_versions: 1}\nkeep_warm: 0")
    daemon = serve(poll="0")
    (folder / "torchd.yaml").write_text(gate() + "keep_warm: 0")
    daemon.ctl("load", "mlp")
    daemon.ctl("rollback", "mlp")
    for _ in range(2):
        daemon.push("mlp", Mlp().state_dict())
    assert 2 not in daemon.versions("mlp")
    daemon.stop()
    daemon = serve(poll="0")
    with refused("FAILED_PRECONDITION", "fails gate 1"):
        daemon.push("mlp", Mlp(1).state_dict())
    (folder / "torchd.yaml").write_text("keep_warm: 0")
    daemon.ctl("load", "mlp")
    assert "`gates` is still in force" in daemon.ctl("describe", "mlp")["warnings"][0]
    (folder / "torchd.yaml").write_text("gates: []")
    daemon.ctl("load", "mlp")
    daemon.push("mlp", Mlp(1).state_dict())


def test_automatic_rollback_outlasts_a_rollback_until_it_is_turned_off(share, models, m):
    save_model(models / m, Mlp())
    daemon = share()
    with torchd.Client(daemon.address) as client:
        client.load(m, {"auto_rollback": True})
        client.rollback(m)
        client.push(m, Mlp(1))
        assert daemon.versions(m)[3].on_trial
        client.load(m, {"auto_rollback": False, "batching": False, "max_queue": 9})
        client.push(m, Mlp(2))
        assert not daemon.versions(m)[5].on_trial
        assert daemon.ctl("describe", m)["max_batch_size"] == 0
        with pytest.raises(torchd.InvalidArgumentError, match="'batching' must be a mapping"):
            client.load(m, {"batching": 0})


def test_a_store_of_format_1_keeps_the_rules_of_its_current_version(serve, models, state):
    folder = save_model(models / "mlp", Mlp(), gate() + "retention: {max_versions: 7}")
    torch.save(Mlp().state_dict(), folder / "weights.pt")
    serve().stop()
    manifest = state / "store/mlp/manifest.json"

    def as_format_1(document):
        document |= {"format": 1, "retention": document.pop("policy")["retention"]}
        del document["withheld"], document["folders"], document["taken"]

    rewrite(manifest, as_format_1)
    daemon = serve()
    assert json.loads(manifest.read_text())["format"] == 1
    with refused("FAILED_PRECONDITION", "fails gate 1"):
        daemon.push("mlp", Mlp(1).state_dict())
    daemon.push("mlp", Mlp().state_dict())
    stored = json.loads(manifest.read_text())
    assert (stored["format"], stored["policy"]["retention"]["max_versions"]) == (2, 7)
    assert list(stored["taken"]["digests"]) == ["weights.pt"]


@pytest.mark.parametrize(
    ("file", "path"),
    [("manifest.json", []), ("manifest.json", ["policy"]), ("versions/1.json", [])],
)
def test_a_key_from_a_newer_release_is_neither_dropped_nor_ignored(
    serve, models, state, file, path
):
    save_model(models / "mlp", Mlp())
    serve().stop()
    file = state / "store/mlp" / file
    rewrite(file, lambda document: (document[path[0]] if path else document).update(later=1))
    before = file.read_text()
    command = [BIN / "torchd", *with_any_ports([models, "--state-dir", state])]
    result = subprocess.run(command, capture_output=True, text=True, check=False, timeout=60)
    assert result.returncode == 1
    assert "the key 'later', which this torchd does not know" in result.stderr
    assert file.read_text() == before


def test_a_config_key_from_a_newer_client_is_refused(shared, m):
    request = admin_pb.LoadModelRequest(model=m).SerializeToString()
    request += b"\x22\x03\xc0\x3e\x01"  # a config with field 1000
    with refused("INVALID_ARGUMENT", "does not know"):
        shared.channel.unary_unary("/torchd.v1.Admin/LoadModel")(request)


def test_versions_of_one_kind_do_not_push_out_those_of_another(share, models, m):
    save_model(models / m, Mlp(), "retention: {max_versions: 4}")
    daemon = share()
    weights = Mlp(1).state_dict()
    assert daemon.push(m, weights, stage=True).version == 2
    for _ in range(6):
        daemon.push(m, weights, automatic=True)
    daemon.ctl("rollback", m)
    for _ in range(10):
        daemon.push(m, weights, automatic=True)
    assert list(daemon.versions(m)) == [2, 5, 6, 7, 8, 15, 16, 17, 18]
    assert [daemon.ctl("rollback", m)["version"] for _ in range(2)] == [6, 5]


def test_the_default_state_folder_follows_a_moved_link_and_a_second_path(models, tmp_path):
    save_model(models / "mlp", Mlp())
    shutil.copytree(models, tmp_path / "next")
    (tmp_path / "more").mkdir()
    link = tmp_path / "current"
    link.symlink_to(models)
    env = os.environ | {"XDG_STATE_HOME": str(tmp_path / "xdg")}

    def pushed(*paths):
        daemon = Daemon(*paths, env=env)
        try:
            return daemon.push("mlp", Mlp(1).state_dict()).version
        finally:
            daemon.stop()

    assert pushed(link) == 2
    link.unlink()
    link.symlink_to(tmp_path / "next")
    assert [pushed(link), pushed(tmp_path / "more", link), pushed(link)] == [3, 4, 5]
    assert [pushed(models / "mlp"), pushed(link / "mlp/model.pt")] == [6, 7]

    assert [pushed(save_model(tmp_path / "apart/mlp", Mlp())), pushed(tmp_path / "apart")] == [2, 3]
    assert pushed(save_model(tmp_path / "apart/staging/mlp", Mlp()).parent) == 2
    command = [BIN / "torchd", *with_any_ports([link, tmp_path / "apart"])]
    result = subprocess.run(command, capture_output=True, text=True, check=False, env=env)
    assert "several state folders" in result.stderr


def test_the_state_folder_is_its_owners_alone(serve, models, state):
    save_model(models / "mlp", Mlp())
    serve(umask=0).stop()
    assert {stat.S_IMODE(path.stat().st_mode) for path in [state, *state.rglob("*")]} == {
        0o600,
        0o700,
    }
    (state / "store").chmod(0o755)  # as format 1 left it
    serve()
    assert stat.S_IMODE((state / "store").stat().st_mode) == 0o700


def test_a_request_id_that_comes_with_other_arguments_is_refused(shared, m, tmp_path):
    file = write(tmp_path / "new.safetensors", Mlp(1).state_dict())
    for number, (first, other) in enumerate(
        [
            (["push", m, file], ["push", m, file, "--stage"]),
            (["activate", m, 1], ["activate", m, 2]),
            (["label", m, "a", 1], ["label", m, "b", 1]),
            (["canary", m, 2, 10], ["canary", m, 2, 20]),
        ]
    ):
        shared.ctl(*first, "--request-id", number)
        assert "with other arguments" in shared.refusal(*other, "--request-id", number)
        assert shared.ctl(*first, "--request-id", number)["replayed"]
    replay = shared.ctl("push", m, file, "--request-id", 0)
    assert replay["notes"] == ["version 1 has since become current"]


@pytest.mark.parametrize("flag", [["--version", "1"], ["--version=1"], ["--version=0"]])
def test_version_is_wrong_usage_for_a_command_that_does_not_take_it(shared, m, flag):
    shared.push(m, Mlp(1).state_dict())
    result = shared.run_ctl("rollback", m, *flag)
    assert (result.returncode, result.stdout) == (2, "")
    assert "`rollback` takes no --version" in result.stderr
    assert shared.info(m).current_version == 2


def test_a_source_outlasts_its_config_until_it_is_removed(share, models, m):
    folder = save_model(models / m, Mlp(), "source: runs")
    daemon = share()
    (folder / "torchd.yaml").unlink()
    until(lambda: daemon.info(m).current_version == 2)
    write(folder / "runs/step-1.safetensors", Mlp(1).state_dict())
    until(lambda: daemon.info(m).current_version == 3)
    (folder / "torchd.yaml").write_text('source: ""')
    daemon.ctl("load", m)
    write(folder / "runs/step-2.safetensors", Mlp(2).state_dict())
    assert daemon.ctl("load", m)["version"] == 3
