"""What can be uploaded, what is refused, and what comes back."""

import filecmp
import gzip
import hashlib
import io
import json
import pickle
import shutil
import struct
import threading

import pytest
import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.testing import assert_close

from tests.support.checks import contents_of, refused
from tests.support.daemon import until
from tests.support.files import as_r_writes, saved
from tests.support.modules import Holder, Mlp, save_model
from tests.support.wire import DTYPES, admin_pb, bytes_of, model_pb

Part = admin_pb.UploadStateDictRequest
START = Part(start=Part.Start(model="mlp"))
GOOD = safetensors.torch.save(Mlp(1).state_dict())


def changed(**tensors):
    state = Mlp(1).state_dict() | {name.replace("_", "."): value for name, value in tensors.items()}
    return {name: value for name, value in state.items() if value is not None}


def saved_with(save, what):
    buffer = io.BytesIO()
    save(what, buffer)
    return buffer.getvalue()


def test_a_download_is_the_upload_byte_for_byte(daemon, serve):
    metadata = {"step": "1200", "note": 'ünïcode, "quotes",\n\x00 and <tags>', "": ""}
    written = safetensors.torch.save(Mlp(1).state_dict(), metadata)
    # The same content as another writer might lay it out: spaced, unpadded and so misaligned.
    size = struct.unpack("<Q", written[:8])[0]
    header = json.dumps(json.loads(written[8 : 8 + size]), indent=1, sort_keys=True).encode()
    header += b" " * ((1 - len(header)) % 8)
    odd = struct.pack("<Q", len(header)) + header + written[8 + size :]
    daemon.push("mlp", written)
    daemon.push("mlp", odd)
    daemon.push("mlp", GOOD)
    daemon.stop()
    daemon = serve()
    assert [daemon.pull("mlp", version) for version in (2, 3, 0)] == [written, odd, GOOD]
    info = daemon.ctl("describe", "mlp", "--version", 2)["version"]
    assert (info["metadata"], info["digest"]) == (metadata, hashlib.sha256(written).hexdigest())


def test_a_modules_own_weights_download_as_the_reference_would_write_them(shared, m):
    shared.push(m, GOOD)
    assert shared.pull(m, 1) == safetensors.torch.save(Mlp().state_dict(), {"format": "pt"})


def test_weights_of_every_dtype_swap_and_download(share, models, m):
    def tensors(seed):
        torch.manual_seed(seed)
        # Small bytes are finite in every float type.
        raw = {
            name: torch.randint(2 if name == "BOOL" else 64, (2, 8), dtype=torch.uint8)
            for name in DTYPES
        }
        shaped = {
            "scalar": torch.randn(()),
            "empty": torch.zeros(0, 3),
            "strided": torch.randn(3, 2).t(),
        }
        return {name: raw[name].view(dtype) for name, dtype in DTYPES.items()} | shaped

    save_model(models / m, torch.jit.trace(Holder(tensors(0)), (), strict=False, check_trace=False))
    daemon = share()
    dense = {name: tensor.contiguous() for name, tensor in tensors(0).items()}
    assert daemon.pull(m) == safetensors.torch.save(dense, {"format": "pt"})
    daemon.push(m, tensors(1))
    assert {name: bytes_of(tensor) for name, tensor in daemon.predict(m).items()} == {
        name: bytes_of(tensor) for name, tensor in tensors(1).items()
    }


@pytest.mark.parametrize(
    ("rename", "note"),
    [
        (lambda name: f"module.{name}", "'module.'"),
        (lambda name: f"model._orig_mod.{name}", "'_orig_mod.', 'model.'"),
        (lambda name: name.replace("first.", "first._orig_mod."), "'_orig_mod.'"),
    ],
)
def test_wrapper_prefixes_are_stripped_and_reported(shared, m, x, rename, note):
    change = shared.push(m, {rename(name): value for name, value in Mlp(1).state_dict().items()})
    assert list(change.notes) == [f"read the checkpoint's names without {note}"]
    assert_close(shared.predict(m, x=x)["output"], Mlp(1)(x))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_widened(shared, m, x, dtype):
    change = shared.push(m, Mlp(1).to(dtype).state_dict())
    assert "widened" in change.notes[0]
    assert_close(shared.predict(m, x=x)["output"], Mlp(1).to(dtype).float()(x))


def test_a_missing_optional_buffer_has_the_modules_own_value(serve, models):
    def state(value, *names):
        return {name: torch.full((2,), value) for name in ("kept", *names)}

    module = Holder(state(1.0, "position_ids", "rope_cache"))
    save_model(
        models / "m",
        torch.jit.trace(module, (), strict=False),
        "checkpoint: {optional: [rope_*, ema.*]}",
    )
    daemon = serve()
    daemon.push("m", state(2.0, "position_ids", "rope_cache"))
    daemon.push("m", state(3.0, "ema.decay", "bn.num_batches_tracked"))
    assert_close(daemon.predict("m"), state(1.0, "position_ids", "rope_cache") | state(3.0))


def test_an_infinity_is_accepted_where_the_weights_had_one(serve, models):
    mask = torch.tensor([0.0, -torch.inf])
    save_model(models / "m", torch.jit.trace(Holder({"mask": mask}), (), strict=False))
    save_model(models / "any", Mlp(), "checkpoint: {allow_non_finite: true}")
    daemon = serve()
    daemon.push("m", {"mask": mask.flip(0)})
    assert_close(daemon.predict("m")["mask"], mask.flip(0))
    assert daemon.push("any", changed(first_bias=torch.full((8,), torch.nan))).version == 2


BAD_CHECKPOINTS = [
    (GOOD[:-5], ["truncated", "'second.weight'", "F32[3,8]"]),
    (GOOD[:40], ["truncated", "header"]),
    (GOOD + b"x", ["1 stray bytes"]),
    (b"", ["empty"]),
    (changed(first_weight=torch.zeros(4, 8)), ["'first.weight' is F32[4,8]; expected F32[8,4]"]),
    (changed(first_bias=torch.zeros(1)), ["'first.bias' is F32[1]; expected F32[8]"]),
    (changed(first_bias=torch.zeros(8).double()), ["'first.bias' is F64[8]; expected F32[8]"]),
    (changed(first_bias=torch.zeros(8).long()), ["'first.bias' is I64[8]; expected F32[8]"]),
    (changed(second_bias=None), ["'second.bias' is missing; expected F32[3]"]),
    (changed(extra=torch.zeros(1)), ["'extra' is not in the module"]),
    (changed(second_bias=None, second_bais=torch.zeros(3)), ["did you mean 'second.bias'"]),
    ({f"layer{i}": torch.zeros(1) for i in range(5000)}, ["'first.weight' is missing", "more"]),
    ({}, ["'first.weight' is missing"]),
    (changed(first_bias=torch.full((8,), torch.nan)), ["NaN in 'first.bias'"]),
    (changed(first_bias=torch.full((8,), torch.inf).half()), ["infinity in 'first.bias'"]),
    (
        b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n",
        ["Git LFS", "git lfs pull"],
    ),
    (b"<!DOCTYPE html><html>Not found</html>", ["HTML"]),
    (saved_with(torch.save, Mlp()), ["a pickled whole model", "state_dict()"]),
    (saved({"model": Mlp()}), ["no dict of tensors", "whole model", "'model'"]),
    (saved(Mlp(), _use_new_zipfile_serialization=False), ["a pickled whole model"]),
    (saved(torch.zeros(3)), ["a lone tensor"]),
    (saved(Mlp().state_dict())[:-100], ["truncated"]),
    (saved(Mlp().state_dict(), _use_new_zipfile_serialization=False)[:-9], ["truncated"]),
    (saved(changed(position_ids=torch.zeros(1).expand(2**26))), ["expand to over 200.0 MiB"]),
    (b"// a comment", ["plain text"]),
    (pickle.dumps(Mlp().state_dict()), ["a Python pickle that torch.save did not write"]),
    (b"X\n\0\0\0\3\0\4\4\1", ["RDS", "truncated"]),
    (gzip.compress(b"X\n\0\0\0\3"), ["RDS", "truncated"]),
    (as_r_writes(Mlp().state_dict(), "state_dict", version=4), ["version 4", "too new"]),
    (as_r_writes({"0x55d0": torch.zeros(1)}, "list", r_object=b"X"), ["an R list"]),
    (b'{"hidden_size": 4}', ["JSON text", "weight_map"]),
    (b'{"weight_map": {"a": "a.safetensors"}}', ["'a.safetensors', a shard of", "missing"]),
    (b'{"weight_map": {"a": "../a.safetensors"}}', ["'../a.safetensors'", "relative"]),
    (b'{"weight_map": {"a": "/a.safetensors"}}', ["'/a.safetensors'", "relative"]),
    (saved_with(torch.jit.save, torch.jit.script(Mlp())), ["a TorchScript module"]),
]


def test_a_bad_checkpoint_is_explained_and_changes_nothing(daemon, state, x):
    before = contents_of(state)
    for checkpoint, phrases in BAD_CHECKPOINTS:
        with refused("INVALID_ARGUMENT", "model 'mlp'", *phrases):
            daemon.push("mlp", checkpoint)
        assert contents_of(state) == before
        assert_close(daemon.predict("mlp", x=x)["output"], Mlp()(x))
    assert daemon.metric("torchd_swaps_total", result="refused") == len(BAD_CHECKPOINTS)


def test_a_malformed_upload_is_refused(daemon, state):
    before = contents_of(state)
    data, named = Part(data=GOOD), Part(file=model_pb.FileInfo(name="a"))
    module = daemon.ctl("describe", "mlp")["version"]["digest"]

    def stored(sha256, offset, size):
        return Part(range=admin_pb.StoredRange(sha256=sha256, offset=offset, size=size))

    for parts, code, phrase in [
        ([], "INVALID_ARGUMENT", "`start`"),
        ([data], "INVALID_ARGUMENT", "`start`"),
        ([START, data, START], "INVALID_ARGUMENT", "`start`"),
        ([Part(start=Part.Start(model="nope")), data], "NOT_FOUND", "'nope'"),
        ([START, Part(file=model_pb.FileInfo(size=7)), data], "INVALID_ARGUMENT", "expected 7"),
        ([START, data, Part(sha256="0" * 64)], "DATA_LOSS", hashlib.sha256(GOOD).hexdigest()),
        ([START, Part(file=model_pb.FileInfo(name="../x"))], "INVALID_ARGUMENT", "relative"),
        ([START, named, data, named, data], "INVALID_ARGUMENT", "'a' twice"),
        ([START, named, data, Part(file=model_pb.FileInfo(name="b"))], "INVALID_ARGUMENT", "index"),
        ([START, stored("0" * 64, 0, 1)], "NOT_FOUND", "no stored file"),
        ([START, stored("../manifest.json", 0, 1)], "NOT_FOUND", "no stored file"),
        ([START, stored(module, 0, 2**40)], "INVALID_ARGUMENT", "pass the end"),
        ([START, stored(module, -1, 1)], "INVALID_ARGUMENT", "pass the end"),
        ([START, stored(module, 0, 1)], "INVALID_ARGUMENT", "`sha256`"),
    ]:
        with refused(code, phrase):
            daemon.admin.UploadStateDict(iter(parts))
    assert contents_of(state) == before


def test_an_upload_past_the_limit_is_refused_declared_or_not(serve, models, tmp_path):
    save_model(models / "mlp", Mlp())
    daemon = serve("--max-upload-size", "1MiB")
    with refused("RESOURCE_EXHAUSTED", "1.0 MiB", "--max-upload-size"):
        daemon.push("mlp", bytes(2**20 + 1))
    (tmp_path / "big").write_bytes(bytes(2**25))
    assert "--max-upload-size" in daemon.run_ctl("push", "mlp", tmp_path / "big").stderr


def test_a_stalled_upload_blocks_no_swap_and_leaves_nothing_when_cancelled(daemon, state):
    release = threading.Event()

    def parts():
        yield from (START, Part(data=GOOD))
        release.wait()

    stalled = daemon.admin.UploadStateDict.future(parts())
    until(lambda: any(path.stat().st_size for path in (state / "staging").iterdir()))
    assert daemon.push("mlp", Mlp(2).state_dict()).version == 2
    stalled.cancel()
    release.set()
    until(lambda: not any((state / "staging").iterdir()))
    assert len(daemon.ctl("versions", "mlp")["versions"]) == 2


@pytest.mark.gigabytes
def test_a_checkpoint_past_2_gib_goes_up_and_comes_back(serve, models, state, tmp_path):
    class Table(nn.Module):
        def __init__(self):
            super().__init__()
            self.rows = nn.Parameter(torch.zeros(2**19 + 8, 1024))

        def forward(self, index: Tensor):
            return self.rows[index]

    table = Table()
    save_model(models / "table", table)
    daemon = serve()
    index = torch.tensor([0, 2**18, 2**19 + 7])
    table.rows[index] = torch.randn(3, 1024)
    pushed, pulled = tmp_path / "pushed", tmp_path / "pulled"
    safetensors.torch.save_file(table.state_dict(), pushed)
    try:
        assert pushed.stat().st_size > 2**31
        daemon.ctl("push", "table", pushed)
        assert_close(daemon.predict("table", index=index)["output"], table(index))
        daemon.ctl("pull", "table", "-o", pulled)
        assert filecmp.cmp(pushed, pulled, shallow=False)
    finally:
        daemon.stop()
        shutil.rmtree(tmp_path)
