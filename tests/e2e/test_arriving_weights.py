"""Tensors are read, checked and packed while their upload is still under way."""

import queue
import re
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

from tests.support.checks import refused
from tests.support.daemon import until
from tests.support.files import write, write_shards
from tests.support.modules import Deep
from tests.support.sanitizers import measures_memory
from tests.support.wire import admin_pb

Part = admin_pb.UploadStateDictRequest


class Wide(Deep):
    WIDTH, DEPTH = 1024, 12


X = torch.linspace(-1, 1, Wide.WIDTH)[None]
LAYER = 4 * Wide.WIDTH**2
SIZE = Wide.DEPTH * LAYER


class Upload:
    """Sends files as far as it is told to."""

    def __init__(self, daemon, model="m", **start):
        self.parts = queue.Queue()
        self.parts.put(Part(start=Part.Start(model=model, **start)))
        self.call = daemon.admin.UploadStateDict.future(iter(self.parts.get, None))

    def send(self, content, name="model.safetensors", share=1):
        if isinstance(content, dict):
            content = safetensors.torch.save(content)
        self.parts.put(Part(file={"name": name, "size": len(content)}))
        for start in range(0, int(len(content) * share), 2**20):
            self.parts.put(Part(data=content[start : start + 2**20]))
        return self

    def finish(self):
        self.parts.put(None)
        return self.call.result(60).change

    def cancel(self):
        self.call.cancel()
        self.parts.put(None)


def memory_of(daemon):
    return daemon.admin.GetMemory(admin_pb.GetMemoryRequest())


def until_held(daemon, size):
    """Waits until at least this much is in tensors that no version has."""
    until(lambda: memory_of(daemon).other_tensor_bytes >= size)


def until_freed(daemon):
    until(lambda: memory_of(daemon).other_tensor_bytes < LAYER / 2)


def bytes_read(daemon):
    return int(re.match(r"rchar: (\d+)", Path(f"/proc/{daemon.process.pid}/io").read_text())[1])


def check(daemon, module, model="m"):
    assert_close(daemon.predict(model, x=X)["output"], module(X), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("config", ["", "optimize: false"])
def test_the_work_that_is_done_during_an_upload_is_not_done_again(serve, models, config):
    Wide().save(models / "m", config)
    daemon = serve()
    upload = Upload(daemon).send((module := Wide(1)).state_dict())
    until_held(daemon, SIZE)
    before = bytes_read(daemon)
    upload.finish()
    assert bytes_read(daemon) - before < 1.4 * SIZE, "only the store needs to read it again"
    check(daemon, module)
    until_freed(daemon)

    # The next version finds those tensors too.
    before = bytes_read(daemon)
    nn.init.orthogonal_(module.layers[3].weight)
    daemon.push("m", {"layers.3.weight": module.layers[3].weight}, partial=True)
    assert bytes_read(daemon) - before < SIZE / 2
    check(daemon, module)


def test_unchanged_layers_are_not_packed_again(serve, models):
    (module := Wide()).save(models / "m")
    daemon = serve()
    for index in (0, 8):
        nn.init.orthogonal_(module.layers[index].weight)
    before = bytes_read(daemon)
    upload = Upload(daemon).send(module.state_dict())
    until_held(daemon, 2 * LAYER)
    assert bytes_read(daemon) - before < 0.75 * SIZE
    upload.finish()
    check(daemon, module)


def test_a_tensor_that_was_read_early_is_still_refused(serve, models):
    (module := Wide()).save(models / "m")
    daemon = serve()
    weights = Wide(1).state_dict()
    weights["layers.0.weight"][5, 5] = torch.nan
    upload = Upload(daemon).send(weights)
    until_held(daemon, SIZE)
    with refused("INVALID_ARGUMENT", "NaN in 'layers.0.weight'"):
        upload.finish()
    until_freed(daemon)
    check(daemon, module)


def test_a_tensor_that_the_index_does_not_list_is_not_served(serve, models, tmp_path):
    Wide().save(models / "m")
    daemon = serve()
    write_shards(tmp_path / "new", (module := Wide(1)).state_dict(), SIZE // 2 + LAYER // 2)
    first, *others = sorted((tmp_path / "new").iterdir())
    write(first, Wide(2).state_dict() | safetensors.torch.load_file(first))
    upload = Upload(daemon)
    for file in (first, *others):
        upload.send(file.read_bytes(), file.name)
    until_held(daemon, 1.5 * SIZE)
    upload.finish()
    check(daemon, module)


class Doubling(Wide):
    def forward(self, x):
        return super().forward(x * 2)


@pytest.mark.parametrize("change", ["module", "rename", "precision"])
def test_a_change_during_the_upload_decides_how_it_is_loaded(serve, models, change):
    config = "checkpoint: {{rename: {{'{}.*': '*'}}, optional: '{}.*'}}\n".format
    Wide().save(models / "m", config("a", "b"))
    daemon = serve()
    both = nn.ModuleDict({"a": Wide(1), "b": Wide(2)})
    upload = Upload(daemon).send(both.state_dict())
    until_held(daemon, SIZE)
    if change == "module":
        Doubling().save(models / "m")
    else:
        narrow = f"precision: int8\nsamples: [{{x: {X.tolist()}}}]"
        changed = config("b", "a") if change == "rename" else config("a", "b") + narrow
        (models / "m/torchd.yaml").write_text(changed)
    daemon.ctl("load", "m")
    upload.finish()
    if change == "precision":
        assert "layers in int" in daemon.ctl("describe", "m")["optimization"]
    else:
        check(daemon, Doubling(1) if change == "module" else Wide(2))


def test_two_models_that_are_sent_one_file_share_it(serve, models):
    Wide().save(models / "a", "keep_warm: 0")
    shutil.copytree(models / "a", models / "b")
    daemon = serve()
    for name in "ab":
        upload = Upload(daemon, name).send((module := Wide(1)).state_dict())
        until_held(daemon, SIZE)
        upload.finish()
        check(daemon, module, name)
        until_freed(daemon)
    until(lambda: memory_of(daemon).weight_bytes < 1.1 * SIZE)


def test_uploads_hold_one_copy_between_them_and_none_once_they_stall(serve, models, state):
    Wide().save(models / "m")
    daemon, modules = serve(), [Wide(1), Wide(2)]
    uploads = [Upload(daemon).send(module.state_dict()) for module in modules]
    until_held(daemon, SIZE)
    until(lambda: sum(file.stat().st_size for file in state.glob("staging/*")) > 2 * SIZE)
    assert memory_of(daemon).other_tensor_bytes < 1.2 * SIZE
    until_freed(daemon)
    for upload, module in zip(uploads, modules, strict=True):
        upload.finish()
        check(daemon, module)

    upload = Upload(daemon).send(Wide(3).state_dict(), share=0.55)
    until_held(daemon, SIZE / 2)
    upload.cancel()
    until(lambda: memory_of(daemon).open_uploads == 0)
    until_freed(daemon)


@measures_memory
def test_an_upload_gives_its_memory_up_to_a_change_that_needs_it(serve, models, tmp_path):
    Wide().save(models / "m", "keep_warm: 0")
    daemon = serve()
    limit = (daemon.status("RssAnon") + 3 * SIZE) * 20 // 19
    daemon.stop()
    daemon = serve("--max-memory", f"{limit >> 20}MiB", "--allow-module-upload")
    # This needs more room than the upload leaves.
    larger = type("Larger", (Wide,), {"DEPTH": int(2.4 * Wide.DEPTH)})()
    larger.save(tmp_path / "larger", "optimize: false")
    upload = Upload(daemon).send((module := Wide(1)).state_dict())
    until_held(daemon, SIZE)
    daemon.ctl("push", "larger", tmp_path / "larger", "--create")
    until_freed(daemon)
    daemon.ctl("delete", "larger")
    upload.finish()
    check(daemon, module)
