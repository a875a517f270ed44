"""What is kept of the past: events, and versions."""

import json
import subprocess

import pytest
import safetensors.torch
import torch

from tests.support.checks import refused
from tests.support.daemon import until
from tests.support.load import under_load
from tests.support.modules import Mlp, save_holder, save_model
from tests.support.paths import BIN
from tests.support.wire import admin_pb


def test_watch_streams_events_which_are_logged_and_kept(serve, models):
    save_model(models / "mlp", Mlp(), "retention: {max_versions: 1}")
    save_model(models / "other", Mlp())
    daemon = serve()
    command = [BIN / "torchctl", "--server", daemon.address, "--json", "watch", "mlp"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as watch:
        assert json.loads(watch.stdout.readline())["action"] == "folder"
        daemon.push("other", Mlp(1).state_dict())
        daemon.push("mlp", Mlp(1).state_dict(), stage=True, message="try", labels=["next"])
        with refused("INVALID_ARGUMENT"):
            daemon.push("mlp", b"")
        daemon.ctl("shadow", "mlp", 2, 5)
        daemon.ctl("canary", "mlp", 2, 10, "-m", "looks close")
        daemon.ctl("activate", "mlp", 2)
        daemon.push("mlp", Mlp(2).state_dict())
        daemon.ctl("rollback", "mlp", "-m", "too slow")
        log = daemon.log()
        daemon.stop()  # which an open watch must not hold up
        output, error = watch.communicate()
    assert b"torchd is stopping" in error
    *events, end = [json.loads(line) for line in output.splitlines()]
    assert end["code"] == "UNAVAILABLE"
    seen = [(event["action"], event["version"], event["message"]) for event in events]
    assert seen == [
        ("push", 2, "try"),
        ("label", 2, ""),
        ("refused", 0, ""),
        ("shadow", 2, ""),
        ("canary", 2, "looks close"),
        ("activate", 2, ""),
        ("canary", 2, ""),
        ("shadow", 2, ""),
        ("push", 3, ""),
        ("retention", 1, ""),
        ("rollback", 2, "too slow"),
    ]
    assert all(event["detail"] in log for event in events)

    daemon = serve()
    kept = [(event.action, event.version, event.message) for event in daemon.events("mlp")]
    assert kept[1:] == [event for event in seen if event[0] != "refused"]
    lines = daemon.run_ctl("watch", "--history", 2, "--no-follow").stdout.splitlines()
    assert [line.split()[2:4] for line in lines] == [["mlp", "retention"], ["mlp", "rollback"]]
    assert "no model 'nope'" in daemon.refusal("watch", "nope")


def test_the_event_log_is_bounded_and_survives_a_torn_line(daemon, state):
    log = state / "store/mlp/events.jsonl"
    line = log.read_text()
    log.write_text(line + line[:20])
    daemon.push("mlp", Mlp(1).state_dict())
    assert [event.version for event in daemon.events("mlp")] == [1, 2]
    log.write_text(line * (2**22 // len(line) + 1))
    daemon.push("mlp", Mlp(2).state_dict())
    assert log.stat().st_size < 1000
    assert [event.version for event in daemon.events("mlp")[-2:]] == [1, 3]


def test_retention_keeps_the_newest_and_those_in_use(serve, models, state):
    save_model(models / "mlp", Mlp(1), "retention: {max_versions: 2}\nkeep_warm: 0")
    daemon, modules = serve(), {version: Mlp(version) for version in range(1, 13)}

    def stage(*versions):
        for version in versions:
            daemon.push("mlp", modules[version].state_dict(), stage=True)

    with under_load(daemon, "mlp", modules):
        for version in (2, 3, 4):
            daemon.push("mlp", modules[version].state_dict())
        assert list(daemon.versions("mlp")) == [3, 4]
        for version, command in ((5, ["label", "a", 5]), (6, ["canary", 6, 9]), (7, ["shadow", 7])):
            stage(version)
            daemon.ctl(command[0], "mlp", *command[1:])
        stage(8, 9, 10, 11)
        assert list(daemon.versions("mlp")) == [3, 4, 5, 6, 7, 10, 11]
        assert "no version 8 any more" in daemon.refusal("activate", "mlp", 8)
        daemon.ctl("label", "mlp", "a", "--remove")
        daemon.ctl("shadow", "mlp", "--off")
        assert daemon.ctl("rollback", "mlp")["version"] == 3
        assert "nothing to roll back to" in daemon.refusal("rollback", "mlp")
    kept = daemon.versions("mlp")
    assert list(kept) == [3, 4, 10, 11]
    assert {path.stem for path in (state / "store/mlp/versions").iterdir()} == set(map(str, kept))
    assert len(list((state / "store/mlp/blobs").iterdir())) == len(kept) + 2


@pytest.mark.parametrize(("config", "count"), [("", 20), ("retention: {max_versions: 0}", 23)])
def test_twenty_versions_are_kept_unless_the_config_says_otherwise(serve, models, config, count):
    save_model(models / "mlp", Mlp(), config)
    daemon = serve()
    for _ in range(22):
        daemon.push("mlp", Mlp(1).state_dict())
    assert len(daemon.versions("mlp")) == daemon.metric("torchd_stored_versions") == count


def test_an_older_versions_config_does_not_bring_its_limits_back(serve, models):
    folder = save_model(models / "mlp", Mlp(), "retention: {max_versions: 2}")
    daemon = serve(poll="0")
    (folder / "torchd.yaml").write_text("retention: {max_versions: 0}")
    daemon.ctl("load", "mlp")
    for seed in range(4):
        daemon.push("mlp", Mlp(seed).state_dict())
    daemon.ctl("activate", "mlp", 1)
    daemon.push("mlp", Mlp(9).state_dict())
    assert len(daemon.versions("mlp")) == 7


def test_versions_age_out_with_no_further_change(serve, models):
    save_model(models / "short", Mlp(), "retention: {max_age: 2s}")
    save_model(models / "long", Mlp(), "retention: {max_age: 1d}")
    daemon = serve()
    for model in ("long", "short"):
        for seed in (1, 2, 3):
            daemon.push(model, Mlp(seed).state_dict())
    until(lambda: list(daemon.versions("short")) == [3, 4])
    assert list(daemon.versions("long")) == [1, 2, 3, 4]


def test_a_version_stays_while_it_is_being_downloaded(serve, models):
    first, small = {"table": torch.randn(2**24)}, {"bias": torch.ones(1)}
    save_holder(models / "m", first | small, "retention: {max_versions: 1}")
    daemon = serve()
    daemon.push("m", first | small)
    download = daemon.admin.DownloadStateDict(admin_pb.DownloadStateDictRequest(model="m"))
    assert next(download).version.version == 2
    for _ in range(3):
        daemon.push("m", {"bias": torch.randn(1)}, partial=True)
    assert list(daemon.versions("m")) == [2, 4, 5]
    assert b"".join(part.data for part in download) == safetensors.torch.save(first | small)
    until(lambda: list(daemon.versions("m")) == [4, 5])
