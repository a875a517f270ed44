"""Each store opens as write_store.py left it. Python reads the same files to compare."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

from tests.support.fleet import Fleet
from tests.support.wire import admin_pb, model_pb, outputs_of

HERE = Path(__file__).parent


def digests_in(record_file):
    record = json.loads(record_file.read_text())
    return [file["sha256"] for file in (record["module"], *record["checkpoint"])]


def files_in_state(folder, model, version):
    model = folder / "store" / model
    return [model / "blobs" / each for each in digests_in(model / f"versions/{version}.json")]


def files_in_bucket(folder, model, version):
    envelope = json.loads((folder / f"manifests/{model}.json").read_text())

    def file(digest):
        return folder / f"files/{model}/{digest}.{envelope['files'][digest]['generation']}"

    return list(map(file, digests_in(file(dict(envelope["versions"])[version]["record"]))))


def module_of(files):
    module_file, *checkpoint = files
    module, weights = torch.jit.load(module_file), {}
    for file in checkpoint[-2:]:  # without an index
        is_zip = file.read_bytes().startswith(b"PK")
        weights |= torch.load(file)["model"] if is_zip else safetensors.torch.load_file(file)
    if weights:
        module.load_state_dict(weights)
    return module


@pytest.mark.parametrize("name", ["0.1.0"])
def test_a_state_folder_opens_whole(serve, state, name):
    shutil.copytree(HERE / "stores" / name, state)
    check_whole(serve(), partial(files_in_state, HERE / "stores" / name))


@pytest.mark.parametrize("name", ["0.1.0"])
def test_a_bucket_opens_whole(s3, name):
    folder = HERE / "buckets" / name
    with Fleet(s3) as fleet:
        for file in filter(Path.is_file, folder.rglob("*")):
            s3.put(f"{fleet.prefix}/{file.relative_to(folder)}", file.read_bytes())
        check_whole(fleet.add(), partial(files_in_bucket, folder))


def check_whole(daemon, files):
    x = torch.rand(3, 64) * 16
    assert "WARN" not in daemon.log().replace("WARN  found no models", "")

    info, versions = daemon.info("digits"), daemon.versions("digits")
    assert (info.current_version, info.held, list(versions)) == (2, True, [1, 2, 3, 4])
    assert (info.canary.version, info.canary.percent, info.shadow.version) == (4, 12.5, 3)
    assert (dict(versions[2].metadata), versions[2].labels) == (
        {"step": "1200", "note": "é"},
        ["stable"],
    )
    assert daemon.ctl("describe", "digits")["max_batch_size"] == 4
    for version in versions:
        reply = daemon.call("digits", {"x": x}, version=version).result()
        assert_close(outputs_of(reply), module_of(files("digits", version))(x))
        pushed = files("digits", version)[1:]
        assert daemon.pull("digits", version) == b"".join(file.read_bytes() for file in pushed)
    events = daemon.events("digits")
    assert ("push", 3, "halved") in [(each.action, each.version, each.message) for each in events]
    assert events[-1].author == "someone at 127.0.0.1"

    for version in (2, 5):
        reply = daemon.call("numbered", {"x": x}, version=version).result()
        assert_close(
            outputs_of(reply)["digit"].flatten(), module_of(files("numbered", version))(x)["digit"]
        )
    assert daemon.info("unloaded").state == model_pb.MODEL_STATE_UNLOADED
    assert daemon.info("deleted") is None

    weights = module_of(files("digits", 2)).state_dict()
    assert daemon.push("digits", daemon.pull("digits", 2), request_id="first-push").replayed
    assert daemon.admin.Rollback(admin_pb.RollbackRequest(model="digits")).change.version == 1
    assert daemon.push("digits", weights).version == 5
    assert daemon.ctl("load", "unloaded")["version"] == 1
