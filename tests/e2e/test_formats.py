"""Each checkpoint format gives the values that Python reads from it."""

import argparse
import collections
import hashlib
import io
import json
import os
import shutil
import subprocess
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

from tests.support.checks import contents_of, refused
from tests.support.daemon import until
from tests.support.files import (
    as_r_writes,
    exactly,
    header_of,
    metadata_of,
    saved,
    write,
    write_shards,
)
from tests.support.load import under_load
from tests.support.modules import Mlp, save_holder, save_model
from tests.support.paths import BIN, SAMPLES
from tests.support.wire import DTYPES, WIRE_DTYPES

OLD = {"_use_new_zipfile_serialization": False}


def flatten(tree, path=""):
    if isinstance(tree, torch.Tensor):
        return {path or "tensor": tree}
    members = tree.items() if isinstance(tree, dict) else ()
    members = enumerate(tree) if isinstance(tree, list | tuple) else members
    parts = [flatten(value, f"{path}.{key}" if path else str(key)) for key, value in members]
    return {name: tensor for part in parts for name, tensor in part.items()}


@pytest.fixture
def resave(tmp_path):
    """Has core load a checkpoint and save it, and gives the result's bytes."""

    def run(source):
        if isinstance(source, bytes):
            (tmp_path / "in").write_bytes(source)
            source = tmp_path / "in"
        command = [BIN / "test_resave", source, tmp_path / "out"]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        assert result.returncode == 0, result.stderr
        return (tmp_path / "out").read_bytes()

    return run


def tensors_in(data):
    """Reads one of core's files as docs/reference/checkpoints.md says."""
    tensors = safetensors.torch.load(data)
    said = json.loads(metadata_of(data).get("__torchd__", "{}"))
    tensors |= {name: torch.view_as_complex(tensors[name]) for name in said.get("complex", [])}
    return tensors | {name: tensors[stored] for name, stored in said.get("ties", {}).items()}


def read_sample(path):
    if path.suffix == ".json":
        shards = set(json.loads(path.read_text())["weight_map"].values())
        return {k: v for shard in shards for k, v in read_sample(path.parent / shard).items()}
    if path.suffix == ".safetensors":
        return safetensors.torch.load_file(path)
    return torch.load(path, map_location="cpu")


def samples():
    if not SAMPLES.exists():
        pytest.skip(f"the public samples are not in {SAMPLES}")
    found = [p for p in SAMPLES.rglob("*") if p.suffix in (".safetensors", ".pt", ".pth", ".json")]
    assert len(found) >= 23
    return sorted(found)


def test_core_reads_every_sample_as_python_does(resave):
    for path in samples():
        assert exactly(tensors_in(resave(path))) == exactly(flatten(read_sample(path))), path
    # Its __r__ is written anew from the dtypes and flags that were read.
    for path in (SAMPLES / "r-layout").iterdir():
        assert metadata_of(resave(path)) == metadata_of(path.read_bytes())


def test_every_sample_serves_from_a_folder_and_from_an_upload(serve, models):
    nested = {"checkpoint.pt": "model_state_dict", "top_level_key.pt": "my_state_dict"}
    cases = {}
    for number, path in enumerate(samples()):
        tree = read_sample(path)
        weights = flatten(tree[nested[path.name]] if path.name in nested else tree)
        weights.pop("__robj__", None)
        if path.name != "complex_tensor.safetensors":  # a lone tensor, which no module takes
            cases[number] = path, weights
            save_holder(models / f"pushed{number}", weights)
            save_holder(models / f"found{number}", weights, f"source: {path}")
    daemon = serve()
    for number, (path, weights) in cases.items():
        daemon.ctl("push", f"pushed{number}", path)
        for model in (f"pushed{number}", f"found{number}"):
            assert exactly(daemon.predict(model)) == exactly(weights), path


def every_dtype():
    raw = {
        name: torch.randint(2 if name == "BOOL" else 64, (3, 32), dtype=torch.uint8).view(dtype)
        for name, dtype in WIRE_DTYPES.items()
    }
    return raw | {"scalar": torch.randn(()), "empty": torch.zeros(0, 3)}


def test_core_writes_the_references_bytes(resave, tmp_path):
    tensors = {name: t for name, t in every_dtype().items() if name in (*DTYPES, "scalar", "empty")}
    for metadata in (None, {"é\n": '"'}):
        expected = safetensors.torch.save(tensors, metadata)
        assert resave(expected) == expected
    assert resave(saved(tensors)) == safetensors.torch.save(tensors)


def test_torch_save_of_every_dtype_serves(share, models, m):
    tensors = every_dtype()
    save_holder(models / m, tensors)
    daemon = share()
    daemon.push(m, saved(tensors))
    assert exactly(daemon.predict(m)) == exactly(tensors)
    fitted = daemon.pull(m, fitted=True)
    assert header_of(fitted)["C128"]["dtype"] == "F64"
    daemon.push(m, fitted)
    assert exactly(daemon.predict(m)) == exactly(tensors)


class Tagged(torch.Tensor):
    pass


def awkward_tensors():
    base, waves = torch.randn(4, 6), torch.randn(2, 3, dtype=torch.complex64)
    with_attribute = nn.Parameter(torch.randn(2))
    with_attribute.note = "set by a library"
    return {
        "base": base,
        "same": base,
        "transposed": base.t(),
        "window": base[1:3, 2:5],
        "stepped": base[::2, ::3],
        "expanded": base[0, :1].expand(3, 2),
        "channels_last": torch.randn(2, 3, 2, 2).to(memory_format=torch.channels_last),
        "conjugate": waves.conj(),
        "negated": waves.clone().conj().imag,
        "wide": torch.randn(2, dtype=torch.complex128),
        "parameter": nn.Parameter(torch.randn(3)),
        "with_attribute": with_attribute,
        "buffer": nn.Buffer(torch.randn(3)),
        "subclass": torch.randn(2).as_subclass(Tagged),
        "ünï\ncode": torch.ones(1),
    }


@pytest.mark.parametrize("protocol", [1, 2, 4, 5])
@pytest.mark.parametrize("form", [{}, OLD], ids=["zip", "old"])
def test_views_parameters_and_ties_are_read_as_python_made_them(resave, form, protocol):
    tensors = awkward_tensors()
    data = resave(saved(tensors, pickle_protocol=protocol, **form))
    assert exactly(tensors_in(data)) == exactly(tensors)
    said = json.loads(metadata_of(data)["__torchd__"])
    assert said["ties"] == {"same": "base"}
    assert said["requires_grad"] == ["parameter", "with_attribute"]
    assert exactly(tensors_in(resave(data))) == exactly(tensors)


def repacked(data, change=lambda name, content: content, method=zipfile.ZIP_DEFLATED):
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(result, "w") as new:
        for name in old.namelist():
            new.writestr(name, change(name, old.read(name)), method)
    return result.getvalue()


@pytest.mark.parametrize("device", [b"cuda:0", b"mps"])
def test_a_file_from_a_gpu_serves_even_when_it_was_repacked(shared, m, x, device):
    def move(name, content):
        return content.replace(b"X\3\0\0\0cpu", b"X%c\0\0\0%s" % (len(device), device))

    data = repacked(saved(Mlp(1).state_dict()), move)
    assert device in zipfile.ZipFile(io.BytesIO(data)).read("archive/data.pkl")
    shared.push(m, data)
    assert_close(shared.predict(m, x=x)["output"], Mlp(1)(x))


def test_a_rare_compression_is_not_called_damage(shared, m):
    with refused("INVALID_ARGUMENT", "zip it again"):
        shared.push(m, repacked(saved(Mlp().state_dict()), method=zipfile.ZIP_LZMA))


class Pipe(io.BytesIO):
    """Makes zipfile put each size after its member."""

    def seek(self, *_):
        raise OSError


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("sink", [io.BytesIO, Pipe])
def test_an_archive_opens_however_it_was_zipped(resave, method, sink):
    tensors = awkward_tensors() | {"byte": torch.tensor([7], dtype=torch.uint8)}
    result = sink()
    with (
        zipfile.ZipFile(io.BytesIO(saved(tensors))) as old,
        zipfile.ZipFile(result, "w", method) as new,
    ):
        new.comment = b"best so far"
        new.mkdir("modèle")
        for name in reversed(old.namelist()):
            with new.open(name.replace("archive", "modèle"), "w", force_zip64=True) as member:
                member.write(old.read(name))
    assert exactly(tensors_in(resave(result.getvalue()))) == exactly(tensors)


def trained(seed):
    module = Mlp(seed)
    optimizer = torch.optim.Adam(module.parameters())
    with torch.enable_grad():
        module(torch.ones(1, 4)).sum().backward()
    optimizer.step()
    return module, optimizer


@pytest.mark.parametrize("form", [{}, OLD], ids=["zip", "old"])
def test_weights_are_found_beside_whatever_a_trainer_saves(shared, m, x, tmp_path, form):
    class Command:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "was called"),)

    loop = {}
    loop["itself"] = loop
    modules = {1: Mlp()}
    with under_load(shared, m, modules):
        for version, key in enumerate(["state_dict", "model_state_dict", "model", "net"], 2):
            modules[version], optimizer = trained(version)
            data = saved(
                {
                    "epoch": version,
                    "loss": torch.tensor(0.25),
                    "meta": {"run": "ünï"},
                    "hyper_parameters": {"vocabulary": "/data/constants.pkl"},
                    (1, 2): "an odd key",
                    "optimizer": optimizer.state_dict(),
                    key: modules[version].state_dict(),
                    "rng": torch.get_rng_state(),
                    "args": argparse.Namespace(lr=0.1),
                    "history": collections.deque([np.arange(3), {1, 2}, b"\xff", 2**80]),
                    "sparse": torch.eye(2).to_sparse(),
                    "command": Command(),
                    "loop": loop,
                },
                **form,
            )
            change = shared.push(m, data)
            assert change.notes[0] == f"read the weights under '{key}'"
            assert_close(shared.predict(m, x=x)["output"], modules[version](x))
            assert shared.pull(m) == data
    assert not (tmp_path / "was called").exists()
    assert "a key of another type" in change.notes[-2]
    assert "in itself: 'loop.itself'" in change.notes[-1]
    metadata = {"epoch": "5", "loss": "0.25", "run": "ünï", "format": "pt"}
    metadata["hyper_parameters.vocabulary"] = "/data/constants.pkl"
    assert dict(shared.versions(m)[5].metadata) == metadata
    fitted = shared.pull(m, fitted=True)
    assert metadata_of(fitted) == metadata
    assert exactly(safetensors.torch.load(fitted)) == exactly(modules[5].state_dict())


def test_the_user_picks_where_several_dicts_fit(daemon, models, state, x):
    both = {"model": Mlp(1).state_dict(), "ema": {"module": Mlp(2).state_dict()}}
    data = saved(both)
    before = contents_of(state)
    with refused("INVALID_ARGUMENT", "'ema.module', 'model'", "--key"):
        daemon.push("mlp", data)
    with refused("INVALID_ARGUMENT", "no dict under 'modle'", "did you mean 'model'"):
        daemon.push("mlp", data, key="modle")
    with refused("INVALID_ARGUMENT", "no dict under 'ema'"):
        daemon.push("mlp", Mlp().state_dict(), key="ema")
    assert contents_of(state) == before
    daemon.push("mlp", data, key="ema")
    assert_close(daemon.predict("mlp", x=x)["output"], Mlp(2)(x))

    (models / "mlp/pytorch_model.bin").write_bytes(saved(both | {"step": 2}))
    until(lambda: "checkpoint.key" in daemon.info("mlp").problem)
    for version, key, seed in ((3, "model", 1), (4, "ema.module", 2)):
        (models / "mlp/torchd.yaml").write_text(f"checkpoint: {{key: {key}}}")
        until(lambda v=version: daemon.info("mlp").current_version == v)
        assert_close(daemon.predict("mlp", x=x)["output"], Mlp(seed)(x))
    assert daemon.push("mlp", saved(Mlp(3).state_dict())).version == 5


def test_a_flaw_in_one_dict_does_not_pick_the_other(shared, m, x):
    good = Mlp(1).state_dict()
    averaged = torch.optim.swa_utils.AveragedModel(Mlp(2)).state_dict()
    for other in (Mlp(2).double().state_dict(), Mlp(2).state_dict() | {"more": x}, averaged):
        with refused("INVALID_ARGUMENT", "could be the weights: 'a', 'model'"):
            shared.push(m, saved({"model": other, "a": good}))
    shared.push(m, saved({"folds": {0: good, 1: averaged}}), key="folds.1")
    assert_close(shared.predict(m, x=x)["output"], Mlp(2)(x))


def test_a_partial_push_takes_all_that_it_can_or_nothing(shared, m, x):
    shared.push(m, saved({"second": Mlp(1).second.state_dict()}), partial=True)
    first = Mlp(1).first.state_dict()
    mixed = {"first.bias": first["bias"], "first._orig_mod.weight": first["weight"]}
    shared.push(m, mixed, partial=True, ignore=["*"])
    assert_close(shared.predict(m, x=x)["output"], Mlp(1)(x))
    sparse = {"first.bias": first["bias"], "first.weight": first["weight"].to_sparse()}
    with refused("INVALID_ARGUMENT", "'first.weight' is not a dense tensor"):
        shared.push(m, saved(sparse), partial=True)


def test_a_misfit_is_explained_for_the_dict_that_comes_nearest(shared, m):
    module, optimizer = trained(1)
    module.second = nn.Linear(8, 5)
    with refused("INVALID_ARGUMENT", "under 'model'", "'second.bias' is F32[5]; expected F32[3]"):
        shared.push(m, saved({"optimizer": optimizer.state_dict(), "model": module.state_dict()}))


@pytest.mark.parametrize("safe", [True, False], ids=["safetensors", "torch.save"])
def test_shards_go_up_and_come_back(daemon, serve, tmp_path, x, safe):
    folder = write_shards(tmp_path / "out", Mlp(1).state_dict(), safe_serialization=safe)
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    assert len(files) > 2
    daemon.ctl("push", "mlp", folder)
    daemon.stop()
    daemon = serve()
    assert_close(daemon.predict("mlp", x=x)["output"], Mlp(1)(x))
    info = daemon.versions("mlp")[2]
    assert info.metadata["total_size"] == "268"
    listing = subprocess.check_output(["sha256sum", *sorted(files)], cwd=folder)
    assert info.digest == hashlib.sha256(listing).hexdigest()
    daemon.ctl("pull", "mlp", "-o", tmp_path / "back")
    assert {path.name: path.read_bytes() for path in (tmp_path / "back").iterdir()} == files
    assert "--fitted" in daemon.refusal("pull", "mlp", "-o", tmp_path / "one.safetensors")
    daemon.ctl("pull", "mlp", "--fitted", "-o", tmp_path / "one.safetensors")
    assert_close(safetensors.torch.load_file(tmp_path / "one.safetensors"), Mlp(1).state_dict())


def test_the_index_is_trusted_over_the_shards(shared, m, tmp_path, x):
    right, wrong = Mlp(1).state_dict(), Mlp(2).state_dict()
    write(tmp_path / "a", wrong | {"first.bias": right["first.bias"]})
    write(tmp_path / "sub/b", right | {"first.bias": wrong["first.bias"]})
    where = dict.fromkeys(right, "./sub/b") | {"first.bias": "a"}
    (tmp_path / "index.json").write_text(json.dumps({"weight_map": where}))
    assert "does not list" in shared.ctl("push", m, tmp_path / "index.json")["notes"][0]
    assert_close(shared.predict(m, x=x)["output"], Mlp(1)(x))
    (tmp_path / "index.json").write_text(json.dumps({"weight_map": where | {"third": "a"}}))
    assert "a: it lacks 'third'" in shared.refusal("push", m, tmp_path / "index.json")


def test_a_folders_shards_are_taken_only_as_a_whole_set(shared, m, models, tmp_path):
    def arrive(path):
        (models / m / ".part").write_bytes(path.read_bytes())
        (models / m / ".part").rename(models / m / path.name)

    with under_load(shared, m, {1: Mlp(), 2: Mlp(1), 3: Mlp(2), 4: Mlp(3)}) as load:
        *shards, index = sorted(write_shards(tmp_path / "1", Mlp(1).state_dict()).iterdir())
        arrive(index)
        for shard in shards:
            until(lambda name=shard.name: name in shared.info(m).problem)
            assert set(load.wait()) == {1}
            arrive(shard)
        until(lambda: shared.info(m).current_version == 2)

        first, *rest, _ = sorted(write_shards(tmp_path / "2", Mlp(2).state_dict()).iterdir())
        arrive(first)
        until(lambda: "some shards have changed" in shared.info(m).problem)
        assert set(load.wait()) == {2}
        for shard in rest:
            arrive(shard)
        until(lambda: shared.info(m).current_version == 3)

        write(models / m / "model.safetensors", Mlp(3).state_dict())
        until(lambda: 4 in load.wait())


def test_half_copied_shards_get_in_neither_by_a_restart_nor_by_an_early_index(serve, models, x):
    folder = save_model(models / "mlp", Mlp())
    for path in write_shards(models / ".old", Mlp(1).state_dict()).iterdir():
        shutil.copy2(path, folder)
    serve().stop()
    first, *rest, index = sorted(write_shards(models / ".new", Mlp(2).state_dict()).iterdir())
    for path in (index, first):
        shutil.copy2(path, folder)
    daemon = serve()
    assert "some shards have changed" in daemon.info("mlp").problem
    assert_close(daemon.predict("mlp", x=x)["output"], Mlp(1)(x))
    (folder / index.name).touch()
    daemon.wait_for_polls(models)
    assert daemon.info("mlp").current_version == 1
    for path in rest:
        shutil.copy2(path, folder)
    until(lambda: daemon.info("mlp").current_version == 2)
    assert_close(daemon.predict("mlp", x=x)["output"], Mlp(2)(x))


def test_shards_replace_the_one_file_that_their_saver_left_behind(serve, models, x):
    os.utime(
        write(save_model(models / "mlp", Mlp()) / "model.safetensors", Mlp(1).state_dict()), (1, 1)
    )
    for path in write_shards(models / ".new", Mlp(2).state_dict()).iterdir():
        path.rename(models / "mlp" / path.name)
    assert_close(serve().predict("mlp", x=x)["output"], Mlp(2)(x))


@pytest.mark.parametrize("source", ["", "latest"])
def test_the_file_that_shards_replaced_does_not_come_back_while_they_are_rewritten(
    serve, models, tmp_path, x, source
):
    folder = save_model(models / "mlp", Mlp(), f"source: '{source}'") / source
    os.utime(write(folder / "model.safetensors", Mlp(1).state_dict()), (1, 1))
    daemon = serve()

    *shards, index = sorted(write_shards(tmp_path / "2", Mlp(2).state_dict()).iterdir())
    index.rename(folder / index.name)
    daemon.wait_for_polls(models)
    for shard in shards:
        shard.rename(folder / shard.name)
    until(lambda: daemon.info("mlp").current_version == 2)

    for shard in shards:
        (folder / shard.name).unlink()
    until(lambda: shards[0].name in daemon.info("mlp").problem)
    daemon.stop()
    daemon = serve("--ready-when", "any")
    until(lambda: shards[0].name in daemon.info("mlp").problem)
    assert not daemon.info("mlp").passed_over
    assert f"instead, remove '{index.name}'" in daemon.refusal("load", "mlp")
    assert_close(daemon.predict("mlp", x=x)["output"], Mlp(2)(x))
    for path in write_shards(tmp_path / "3", Mlp(3).state_dict()).iterdir():
        path.rename(folder / path.name)
    until(lambda: daemon.info("mlp").current_version == 3)
    assert_close(daemon.predict("mlp", x=x)["output"], Mlp(3)(x))

    for path in folder.glob("model*index.json"):
        path.unlink()
    until(lambda: daemon.info("mlp").current_version == 4)
    assert_close(daemon.predict("mlp", x=x)["output"], Mlp(1)(x))


def test_what_r_saves_is_kept_through_partial_updates_and_subsets(share, models, m, resave):
    tensors = {
        "z": torch.randn(3, dtype=torch.complex64),
        "weight": torch.randn(2, 2),
        "narrow": torch.randn(2, 2, dtype=torch.complex64).to(torch.complex32),
        "a": torch.randn((), dtype=torch.complex128),
    }
    save_holder(models / m, tensors)
    daemon = share()
    data = as_r_writes(tensors, "module", ["weight", "z"], r_object=b"X\n\0R object")
    daemon.push(m, data)
    assert exactly(daemon.predict(m)) == exactly(tensors)
    assert daemon.pull(m) == data

    def layout(file):
        header = header_of(file)
        about = json.loads(header.pop("__metadata__")["__r__"])
        return list(header), about, exactly(safetensors.torch.load(file))

    assert layout(resave(data)) == layout(data)
    tensors["weight"] = torch.randn(2, 2)
    daemon.push(m, {"weight": tensors["weight"]}, partial=True)
    merged = as_r_writes(tensors, "module", ["weight", "z"], r_object=b"X\n\0R object")
    assert layout(daemon.pull(m)) == layout(merged)
    subset = as_r_writes({name: tensors[name] for name in "za"}, "state_dict", ["z"])
    assert layout(daemon.pull(m, tensors=["a", "z"])) == layout(subset)
    assert exactly(tensors_in(daemon.pull(m, fitted=True))) == exactly(tensors)
