"""Each store opens as write_store.py left it. Python reads the same files to compare."""

import hashlib
import io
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
NAMES = ["0.1.0", "format-2"]


class StateFolder:
    def __init__(self, folder):
        self.folder = folder / "store"

    def manifest(self, model):
        return json.loads((self.folder / model / "manifest.json").read_text())

    def record(self, model, version):
        return json.loads((self.folder / model / f"versions/{version}.json").read_text())

    def blob(self, model, digest):
        return (self.folder / model / "blobs" / digest).read_bytes()


class Bucket:
    def __init__(self, folder):
        self.folder = folder

    def envelope(self, model):
        return json.loads((self.folder / f"manifests/{model}.json").read_text())

    def manifest(self, model):
        return self.envelope(model)["manifest"]

    def record(self, model, version):
        digest = dict(self.envelope(model)["versions"])[version]["record"]
        return json.loads(self.blob(model, digest))

    def blob(self, model, digest):
        generation = self.envelope(model)["files"][digest]["generation"]
        return (self.folder / f"files/{model}/{digest}.{generation}").read_bytes()


def read_file(store, model, file):
    def blob(digest):
        """With what compaction has kept of it back in place."""
        if not (moves := store.manifest(model).get("moves", {}).get(digest)):
            return store.blob(model, digest)
        whole = io.BytesIO()
        for move in moves:
            whole.seek(move["offset"])
            whole.write(store.blob(model, move["to"])[move["at"] :][: move["size"]])
        return whole.getvalue()

    if "extents" not in file:
        return blob(file["sha256"])
    extents = (map(int, extent.split()[:3]) for extent in file["extents"])
    return b"".join(blob(file["blobs"][index])[start:][:size] for index, start, size in extents)


def files_of(store, model, version):
    record = store.record(model, version)
    return [read_file(store, model, file) for file in (record["module"], *record["checkpoint"])]


def module_of(files):
    module_file, *checkpoint = files
    module, weights = torch.jit.load(io.BytesIO(module_file)), {}
    for file in checkpoint[-2:]:  # without an index
        is_zip = file.startswith(b"PK")
        weights |= torch.load(io.BytesIO(file))["model"] if is_zip else safetensors.torch.load(file)
    weights.pop("kept", None)
    if weights:
        module.load_state_dict(weights)
    return module


@pytest.mark.parametrize("name", NAMES)
def test_a_state_folder_opens_whole(serve, state, name):
    shutil.copytree(HERE / "stores" / name, state)
    check_all(serve(), StateFolder(HERE / "stores" / name), name)


@pytest.mark.parametrize("name", NAMES)
def test_a_bucket_opens_whole(s3, name):
    folder = HERE / "buckets" / name
    with Fleet(s3) as fleet:
        for file in filter(Path.is_file, folder.rglob("*")):
            s3.put(f"{fleet.prefix}/{file.relative_to(folder)}", file.read_bytes())
        check_all(fleet.add(), Bucket(folder), name)


def check_all(daemon, store, name):
    check_whole(daemon, partial(files_of, store))
    if name != "0.1.0":
        check_shared(daemon, store)


def check_shared(daemon, store):
    x, versions = torch.rand(3, 64) * 16, daemon.versions("shared")
    assert list(versions) == [3, 4, 5]
    assert store.manifest("shared")["moves"]
    for version in (3, 4):
        (file,) = files_of(store, "shared", version)[1:]
        assert daemon.pull("shared", version) == file
        assert versions[version].digest == hashlib.sha256(file).hexdigest()
    module = module_of(files_of(store, "shared", 4))
    assert_close(daemon.predict("shared", x=x), module(x))

    adapter = [read_file(store, "shared", file) for file in store.record("shared", 5)["adapter"]]
    assert (versions[5].base_version, daemon.pull("shared", 5)) == (4, b"".join(adapter))
    down, up = (tensor for _, tensor in sorted(safetensors.torch.load(adapter[1]).items()))
    module.hidden.weight += 3 * up @ down
    assert_close(outputs_of(daemon.call("shared", {"x": x}, label="tuned").result()), module(x))
    assert daemon.ctl("rollback", "shared")["version"] == 3
    assert_close(daemon.predict("shared", x=x), module_of(files_of(store, "shared", 3))(x))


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
        assert daemon.pull("digits", version) == b"".join(pushed)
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
    assert daemon.push(
        "digits", daemon.pull("digits", 2), request_id="first-push", labels=["stable"]
    ).replayed
    assert daemon.admin.Rollback(admin_pb.RollbackRequest(model="digits")).change.version == 1
    assert daemon.push("digits", weights).version == 5
    assert daemon.ctl("load", "unloaded")["version"] == 1
