"""Versions share what they have in common, on disk and in memory, and no one can tell otherwise."""

import hashlib
import random
import shutil

import pytest
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.testing import assert_close

import torchd
from tests.support.checks import refused
from tests.support.daemon import until
from tests.support.files import saved, write, write_shards
from tests.support.modules import Deep, save_model
from tests.support.wire import admin_pb, outputs_of

X = torch.linspace(-1, 1, Deep.WIDTH)[None]
LAYER = 4 * Deep.WIDTH**2
SIZE = Deep.DEPTH * LAYER


def disk_of(state):
    return sum(file.stat().st_size for file in state.glob("store/*/blobs/*"))


def memory_of(daemon):
    return daemon.admin.GetMemory(admin_pb.GetMemoryRequest())


def check(daemon, module, model="m", **fields):
    answer = outputs_of(daemon.call(model, {"x": X}, **fields).result())["output"]
    assert_close(answer, module(X), rtol=1e-4, atol=1e-5)


def retrain(module, index):
    nn.init.orthogonal_(module.layers[index].weight)
    return {f"layers.{index}.weight": module.layers[index].weight}


@pytest.mark.parametrize("config", ["", "optimize: false", "precision: int8"])
def test_a_change_costs_its_own_size_however_it_arrives(serve, models, state, tmp_path, config):
    module = Deep()
    if "int8" in config:
        sample = torch.randn(1, module.WIDTH).tolist()
        config += f"\naccuracy: {{min_cosine: 0.9}}\nsamples: [{{x: {sample}}}]"
    module.save(models / "m", f"keep_warm: 20\n{config}")
    daemon = serve()
    client = torchd.Client(daemon.address)

    def from_file(name, save):
        save(file := tmp_path / name)
        daemon.ctl("push", "m", file)
        if file.is_file():
            assert daemon.pull("m") == file.read_bytes()

    def in_folder(_):
        version = daemon.info("m").current_version
        write(tmp_path / "next", module.state_dict()).rename(models / "m/model.safetensors")
        until(lambda: daemon.info("m").current_version > version)

    ways = [
        lambda changed: daemon.push("m", changed, partial=True),
        lambda _: daemon.push("m", module.state_dict(), {"step": "a longer header"}),
        lambda _: client.push("m", module.state_dict()),
        lambda _: from_file(
            "a.pt", lambda file: file.write_bytes(saved({"model": module.state_dict()}))
        ),
        lambda _: from_file(
            "shards", lambda file: write_shards(file, module.state_dict(), SIZE // 2 + LAYER)
        ),
        in_folder,
        lambda changed: client.push("m", changed, partial=True),
    ]
    with client:
        for index, way in enumerate(ways):
            disk, memory = disk_of(state), memory_of(daemon).weight_bytes
            way(retrain(module, index))
            if "int8" not in config:
                check(daemon, module)
            assert LAYER <= disk_of(state) - disk < 1.2 * LAYER, index
            assert LAYER <= daemon.versions("m")[index + 2].added_bytes < 1.2 * LAYER
            now = memory_of(daemon)
            assert 0 < now.versions[-1].added_bytes == now.weight_bytes - memory < 1.2 * LAYER, (
                index
            )
    assert now.shared_bytes > 6 * (now.weight_bytes / 2)
    assert daemon.metric("torchd_weight_shared_bytes") == now.shared_bytes
    until(lambda: daemon.metric("torchd_stored_shared_bytes", model="m") > 6 * SIZE)

    answers = [daemon.call("m", {"x": X}, version=number).result() for number in range(1, 9)]
    daemon.stop()
    daemon = serve()
    assert memory_of(daemon).weight_bytes < 1.02 * now.weight_bytes
    for before in answers:
        after = daemon.call("m", {"x": X}, version=before.version).result()
        assert_close(outputs_of(after), outputs_of(before))


def test_a_partial_push_s_digest_is_its_file_s_sha256(serve, models):
    (module := Deep()).save(models / "m")
    daemon = serve()
    daemon.push("m", retrain(module, 3), partial=True)
    pulled = daemon.pull("m")
    assert_close(safetensors.torch.load(pulled), dict(module.state_dict()), rtol=0, atol=0)
    assert daemon.versions("m")[2].digest == hashlib.sha256(pulled).hexdigest()


def test_retention_frees_the_space_of_what_no_version_uses(serve, models, state):
    (module := Deep()).save(models / "m", "keep_warm: 0\nretention: {max_versions: 2}")
    daemon, order = serve(), random.Random(0)
    daemon.push("m", (module := Deep(1)).state_dict())
    for index in [*range(1, Deep.DEPTH), *order.choices(range(1, Deep.DEPTH), k=20)]:
        last = daemon.push("m", retrain(module, index), partial=True).version
    # The module's file, the weights, and the one layer in which the two versions differ.
    until(lambda: disk_of(state) < 2 * SIZE + 2 * LAYER)
    pulled = {number: daemon.pull("m", number) for number in (last - 1, last)}
    daemon.kill()
    daemon = serve()
    check(daemon, module)
    assert {number: daemon.pull("m", number) for number in daemon.versions("m")} == pulled
    daemon.push("m", retrain(module, 5), partial=True)
    check(daemon, module)
    daemon.ctl("delete", "m")
    until(lambda: disk_of(state) == 0)


def test_damage_to_shared_bytes_is_never_served_and_a_push_mends_it(serve, models, state):
    Deep().save(models / "m", "keep_warm: 0")
    daemon = serve()
    daemon.push("m", (module := Deep(1)).state_dict())
    whole = state / "store/m/blobs" / daemon.versions("m")[2].digest
    daemon.push("m", retrain(module, 0), partial=True)
    damaged = bytearray(whole.read_bytes())
    damaged[len(damaged) // 2] ^= 1
    whole.chmod(0o600)
    whole.write_bytes(damaged)
    with refused("DATA_LOSS", "damaged"):
        daemon.pull("m")

    retrain(module, 1)
    daemon.push("m", module.state_dict())
    daemon.stop()
    daemon = serve()
    check(daemon, module)
    assert "damaged" in daemon.refusal("activate", "m", 3)


def test_a_partial_push_does_not_build_on_damaged_bytes(serve, models, state):
    Deep().save(models / "m", "keep_warm: 0")
    daemon = serve()
    daemon.push("m", (module := Deep(1)).state_dict())
    daemon.push("m", Deep(2).state_dict())
    until(lambda: len(memory_of(daemon).versions) == 1)
    blob = state / "store/m/blobs" / daemon.versions("m")[2].digest
    blob.chmod(0o600)
    blob.write_bytes(bytes(blob.stat().st_size))
    with refused("DATA_LOSS", "damaged"):
        daemon.push("m", retrain(module, 0), partial=True, base_version=2)


def test_two_models_from_equal_files_share_memory_but_nothing_else(serve, models, state):
    (module := Deep()).save(models / "a")
    shutil.copytree(models / "a", models / "b")
    daemon = serve()
    memory = memory_of(daemon)
    assert memory.weight_bytes < 1.1 * SIZE
    # What a model's own callers can see does not depend on the other model.
    assert [each.added_bytes for each in memory.versions] == [memory.versions[0].weight_bytes] * 2
    assert daemon.versions("a")[1].added_bytes == daemon.versions("b")[1].added_bytes > SIZE

    secret = Deep(1).state_dict()
    daemon.push("a", secret)
    before = memory_of(daemon).weight_bytes
    daemon.push(
        "b", secret | {"layers.0.bias": torch.zeros(Deep.WIDTH)}, labels=["guess"], stage=True
    )
    assert memory_of(daemon).weight_bytes > before + SIZE, "a right guess at some tensors shows"
    daemon.push("b", secret)
    assert daemon.versions("b")[2].added_bytes > SIZE
    daemon.ctl("delete", "a")
    until(lambda: not list(state.glob("store/a/blobs/*")))
    check(daemon, Deep(1), "b")
    check(daemon, module, "b", version=1)


class Scribbler(Deep):
    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            layer.weight.data.mul_(1.5)
            x = torch.tanh(layer(x))
        return x


def test_a_model_that_writes_to_its_weights_harms_no_model_that_shares_them(serve, models):
    (module := Deep()).save(models / "m", "optimize: false")
    save_model(models / "scribbler", Scribbler())
    for name in ("m", "scribbler"):
        write(models / name / "model.safetensors", module.state_dict())
    daemon = serve()
    assert memory_of(daemon).weight_bytes < 1.1 * SIZE
    for _ in range(3):
        check(daemon, Scribbler(), "scribbler")
        check(daemon, module)


class Derived(nn.Module):
    """Its optimised form has constants, a branch and a layer that are worked out from weights."""

    def __init__(self, seed, normed):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.table = nn.Linear(Deep.WIDTH, 600), nn.Linear(3, 600)
        self.second = nn.Linear(600, 4)
        self.scale = nn.Parameter(torch.rand(4, 1))
        self.register_buffer("points", torch.randn(2, 3))
        self.register_buffer("flips", torch.tensor(seed % 2))
        self.normed = normed

    def forward(self, x: Tensor) -> Tensor:
        x = self.first(x) + self.table(self.points).sum(0)
        if bool(self.flips):
            x = -x
        if self.normed:
            return nn.functional.linear(x, self.second.weight * self.scale)
        return self.second(x)


@pytest.mark.parametrize("normed", [False, True])
def test_what_is_worked_out_from_a_weight_follows_each_change_of_it(share, models, m, normed):
    save_model(models / m, module := Derived(0, normed), f"samples: [{{x: {X.tolist()}}}]")
    daemon = share()
    for name, tensor in Derived(1, normed).state_dict().items():
        module.load_state_dict({name: tensor}, strict=False)
        daemon.push(m, {name: tensor}, partial=True)
        check(daemon, module, m)
        assert daemon.ctl("describe", m)["optimization"].startswith("2 layers in fp32")


def test_non_finite_values_are_refused_whichever_version_brought_them(share, models, m):
    (module := Deep()).save(models / m)
    daemon = share()
    bad = {"layers.2.weight": module.layers[2].weight * torch.nan}
    with refused("INVALID_ARGUMENT", "NaN in 'layers.2.weight'"):
        daemon.push(m, bad, partial=True)
    daemon.push(m, bad, partial=True, allow_non_finite=True)
    with refused("INVALID_ARGUMENT", "NaN in 'layers.2.weight'"):
        daemon.push(m, retrain(module, 0), partial=True)
