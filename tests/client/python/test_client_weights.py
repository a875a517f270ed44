"""Pushing and pulling state dicts and files."""

import io
import json
import os
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import torchd
from tests.support.checks import contents_of
from tests.support.modules import Mlp, Tied, save_holder, save_model
from tests.support.paths import ROOT
from tests.support.real_models import MINILM, library, published_folder, tokenize
from tests.support.wire import DTYPES, WIRE_DTYPES, bytes_of


def save_shards(folder, state):
    folder.mkdir()
    names = {name: f"model-0000{i % 2 + 1}-of-00002.safetensors" for i, name in enumerate(state)}
    for shard in set(names.values()):
        safetensors.torch.save_file(
            {k: state[k] for k in state if names[k] == shard}, folder / shard
        )
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": names}))
    return folder


def random_bits(dtypes):
    """Small bytes, which no float reads as NaN or an infinity."""
    return {
        name: torch.randint(2 if name == "BOOL" else 60, (3, 32), dtype=torch.uint8).view(dtype)
        for name, dtype in dtypes.items()
    }


def test_a_state_dict_goes_there_and_back(shared, m, connect, x):
    client = connect(shared)
    change = client.push(m, Mlp(1).state_dict(), metadata={"step": "1200"}, message="why")
    assert (change.version, change.previous_version, change.staged) == (2, 1, False)
    torch.testing.assert_close(shared.predict(m, x=x)["output"], Mlp(1)(x))
    assert shared.versions(m)[2].message == "why"

    pulled, model = client.pull(m), Mlp(2)
    model.load_state_dict(pulled)
    torch.testing.assert_close(model(x), Mlp(1)(x), rtol=0, atol=0)
    assert (pulled.version, pulled.metadata) == (2, {"step": "1200"})
    torch.testing.assert_close(dict(client.pull(m, 1)), dict(Mlp().state_dict()))
    assert set(client.pull(m, tensors="first.*")) == {"first.weight", "first.bias"}

    file = io.BytesIO()
    torch.save(pulled, file)
    torch.testing.assert_close(torch.load(io.BytesIO(file.getvalue())), Mlp(1).state_dict())
    assert safetensors.torch.save(pulled) == safetensors.torch.save(Mlp(1).state_dict())


def test_a_module_or_arrays_will_do(client, daemon):
    client.push("mlp", Mlp(1))
    assert daemon.pull("mlp") == safetensors.torch.save(Mlp(1).state_dict())
    state = Mlp(2).state_dict()
    client.push("mlp", {k: np.asfortranarray(v.numpy().astype(">f4")) for k, v in state.items()})
    assert daemon.pull("mlp") == safetensors.torch.save(state)
    for name, array in client.pull("mlp", framework="numpy").items():
        np.testing.assert_array_equal(array, state[name].numpy(), strict=True)


def test_every_dtype_is_written_as_safetensors_does_and_read_back(serve, models, connect):
    plain = random_bits(DTYPES) | {"empty": torch.zeros(0, 2), "scalar": torch.tensor(3)}
    every = random_bits(WIRE_DTYPES)
    save_holder(models / "plain", plain)
    save_holder(models / "every", every)
    daemon = serve()
    client = connect(daemon)
    client.push("plain", plain, metadata={"é": "\n"})
    assert daemon.pull("plain") == safetensors.torch.save(plain, {"é": "\n"})
    client.push("every", every)

    def exactly(tensors):
        return {name: (t.dtype, t.shape, bytes_of(t)) for name, t in tensors.items()}

    assert exactly(daemon.predict("every")) == exactly(every)
    for fitted in (True, False):
        assert exactly(client.pull("every", fitted=fitted)) == exactly(every)
        assert exactly(client.pull("plain", fitted=fitted)) == exactly(plain)


def test_views_of_one_storage_keep_their_own_values(share, models, m, connect):
    base = torch.randn(6, 6)
    views = {"whole": base, "turned": base.T, "top": base[:3], "bottom": base[3:]}
    views |= {"spread": base[0].expand(6, 6), "bits": base.view(torch.int32)}
    views |= {"last": torch.randn(2, 3, 4, 5).bfloat16().to(memory_format=torch.channels_last)}
    save_holder(models / m, views)
    daemon = share()
    connect(daemon).push(m, views)
    torch.testing.assert_close(daemon.predict(m), views, rtol=0, atol=0)


def test_tied_tensors_are_sent_once(share, models, m, connect, x):
    save_model(models / m, Tied(0))
    daemon = share()
    client = connect(daemon)
    client.push(m, Tied(1).state_dict())
    assert len(safetensors.torch.load(daemon.pull(m))) == 1
    torch.testing.assert_close(daemon.predict(m, x=x)["output"], Tied(1)(x))
    daemon.push(m, {"head.weight": Tied(2).head.weight})
    for version in (1, 2, 3):
        model = Tied(9)
        model.load_state_dict(client.pull(m, version))
        torch.testing.assert_close(model(x), Tied(version - 1)(x))


def test_bf16_comes_back_as_it_went(client, daemon, x):
    state = Mlp(1).bfloat16().state_dict()
    assert "widened" in client.push("mlp", state).notes[0]
    torch.testing.assert_close(daemon.predict("mlp", x=x)["output"], Mlp(1).bfloat16().float()(x))
    torch.testing.assert_close(dict(client.pull("mlp")), dict(state), rtol=0, atol=0)
    assert client.pull("mlp", fitted=True)["first.bias"].dtype == torch.float32


def test_a_pull_has_the_names_that_the_model_needs(serve, models, connect, tmp_path):
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = Mlp()

        def forward(self, x):
            return self.model(x)

    save_model(models / "wrapped", Wrapper())
    save_model(models / "mlp", Mlp())
    client = connect(serve())
    client.push("wrapped", Mlp(1).state_dict())
    assert client.pull("wrapped").keys() == Mlp().state_dict().keys()
    assert client.pull("wrapped", fitted=True).keys() == Wrapper().state_dict().keys()

    parallel = {f"module.{name}": tensor for name, tensor in Mlp(1).state_dict().items()}
    torch.save({"epoch": 3, "model": parallel}, tmp_path / "run.pt")
    client.push("mlp", tmp_path / "run.pt")
    torch.testing.assert_close(dict(client.pull("mlp")), dict(Mlp(1).state_dict()))
    torch.testing.assert_close(dict(client.pull("mlp", fitted=False)), parallel)


def test_metadata_that_is_no_string_is_json(shared, m, connect):
    client = connect(shared)
    metadata = {"step": 12, "loss": torch.tensor(0.5), "lr": np.float32(0.25), "ema": True}
    client.push(m, Mlp(), metadata=metadata | {"betas": (0.9, None), "run": "a"})
    expected = {"step": "12", "loss": "0.5", "lr": "0.25", "ema": "true", "betas": "[0.9, null]"}
    assert dict(shared.versions(m)[2].metadata) == expected | {"run": "a"}


def test_kinds_survive_a_pull_and_a_push(share, models, m, connect):
    save_holder(models / m, {"floor": torch.ones(2)}, "kinds: {mel: signal}")
    client = connect(share())
    client.push(m, {"floor": torch.ones(2)}, kinds={"floor": "mel"})
    client.push(m, client.pull(m))
    assert client.pull(m).kinds == client.predict(m).kinds == {"floor": "mel"}


def test_a_bad_push_names_its_cause_and_changes_nothing(client, state, tmp_path):
    good, before = Mlp(1).state_dict(), contents_of(state)
    (tmp_path / "two").mkdir()
    for name in ("a.pt", "b.pt"):
        torch.save(good, tmp_path / "two" / name)
    (tmp_path / "index.json").write_text('{"weight_map": {"a": "../a.pt"}}')
    for weights, options, phrase in [
        ({"model": good}, {}, "'model' is a OrderedDict.*push it alone"),
        ({**good, "step": 3}, {}, "'step' is a int"),
        ({0: torch.ones(1)}, {}, "cannot be named 0"),
        (Mlp().to("meta"), {}, "'first.weight' is on the meta device"),
        (nn.LazyLinear(2), {}, "not initialised"),
        ([1], {}, "expected a state dict"),
        (good, {"metadata": {"when": object()}}, "metadata 'when'"),
        (good, {"metadata": {1: "a"}}, "the key 1"),
        (good, {"if_current": "1"}, "if_current cannot be '1'"),
        ({**good, "first.bias": torch.ones(9)}, {}, r"'first.bias' is F32\[9\]"),
        (Mlp().double(), {}, "allow_narrowing"),
        (tmp_path / "two", {}, "one of 'a.pt', 'b.pt'"),
        (tmp_path / "two/a.pt", {"metadata": {"a": "b"}}, "pushed as it is"),
        (tmp_path / "index.json", {}, "without '..'"),
    ]:
        with pytest.raises(torchd.InvalidArgumentError, match=phrase):
            client.push("mlp", weights, **options)
    with pytest.raises(FileNotFoundError):
        client.push("mlp", tmp_path / "absent.pt")
    with pytest.raises(TypeError, match="'dryrun'.*dry_run"):
        client.push("mlp", good, dryrun=True)
    assert contents_of(state) == before


def test_the_options_of_a_push(shared, m, connect, tmp_path):
    client = connect(shared)
    dry = client.push(m, Mlp(1), dry_run=True)
    assert (dry.dry_run, len(dry.diff.tensors), list(shared.versions(m))) == (True, 4, [1])
    assert client.push(m, Mlp(1), stage=True, labels="next").staged
    assert dict(shared.info(m).labels) == {"next": 2}

    client.push(m, {"first.bias": torch.ones(8)}, partial=True, base="next")
    expected = {**Mlp(1).state_dict(), "first.bias": torch.ones(8)}
    torch.testing.assert_close(dict(client.pull(m)), expected)

    odd = {**Mlp().double().state_dict(), "extra": torch.ones(1)}
    odd["second.bias"][0] = float("inf")
    change = client.push(m, odd, ignore="ext*", allow_narrowing=True, allow_non_finite=True)
    assert change.version == 4

    torch.save({"model": Mlp(2).state_dict(), "ema": Mlp(3).state_dict()}, tmp_path / "both.pt")
    client.push(m, str(tmp_path / "both.pt"), key="ema")
    torch.testing.assert_close(dict(client.pull(m)), dict(Mlp(3).state_dict()))
    with pytest.raises(torchd.AbortedError):
        client.push(m, Mlp(), if_current=1)


def test_ignore_leaves_out_what_is_no_tensor(shared, m, connect):
    client = connect(shared)
    state = {**Mlp(1).state_dict(), "first._extra_state": {"step": 3}, "note[0]": None}
    with pytest.raises(torchd.InvalidArgumentError, match=r"pass ignore='note\[0\]'"):
        client.push(m, state, ignore="*._extra_state")
    client.push(m, state, ignore=["first.*", "note[0]"])
    assert shared.pull(m) == safetensors.torch.save(Mlp(1).state_dict())


# The start of a program, under which any Python exits as 3.12.1 does.
LIKE_3_12_1 = """
import sys, threading, time
import grpc, numpy as np
from google.protobuf import descriptor_pb2, json_format
real, sys.version_info = sys.version_info, (3, 12, 1)
import torchd
sys.version_info = real

def refuse(thread):
    raise RuntimeError("can't create new thread at interpreter shutdown")

def begin_to_exit():
    threading.Thread.start = refuse

client, table = torchd.Client(sys.argv[1]), np.arange(2**20, dtype=np.float32)
"""


def test_a_program_can_exit_without_closing_its_client(serve, models):
    save_holder(models / "m", {"table": torch.zeros(2**20)})
    daemon = serve()

    def run(program):
        command = [sys.executable, "-c", LIKE_3_12_1 + program, daemon.address]
        folder = ROOT / "client/python/src"
        return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=60)

    ended = run("client.push_in_background('m', {'table': table}); begin_to_exit()")
    assert (ended.returncode, ended.stderr) == (0, "")
    assert daemon.pull("m") == safetensors.torch.save({"table": torch.arange(2.0**20)})
    for call in ("push('m', {'table': table})", "pull('m')"):
        ended = run(f"begin_to_exit(); client.{call}")
        assert "FailedPreconditionError: the call cannot be made" in ended.stderr


def test_an_exit_handler_can_push(share, models, m):
    save_holder(models / m, {"table": torch.zeros(4)})
    daemon = share()
    program = (
        "import atexit, sys, numpy, torchd; table = numpy.ones(4, numpy.float32)\n"
        "atexit.register(torchd.Client(sys.argv[1]).push, sys.argv[2], {'table': table})"
    )
    command = [sys.executable, "-c", program, daemon.address, m]
    subprocess.run(command, cwd=ROOT / "client/python/src", check=True, timeout=60)
    assert daemon.pull(m) == safetensors.torch.save({"table": torch.ones(4)})


def test_training_on_does_not_change_a_background_push(client, daemon, caplog):
    model, trained_on = Mlp(1), threading.Event()
    first = client.push_in_background("mlp", model, progress=lambda *_: trained_on.wait(60))
    model.load_state_dict(Mlp(2).state_dict())
    assert not first.done()
    trained_on.set()
    second = client.push_in_background("mlp", model)
    model.load_state_dict(Mlp(3).state_dict())
    refused = client.push_in_background("mlp", {"wrong": torch.ones(1)})
    client.close()
    for push, seed in ((first, 1), (second, 2)):
        stored = daemon.pull("mlp", push.result(0).version)
        assert stored == safetensors.torch.save(Mlp(seed).state_dict())
    assert isinstance(refused.exception(0), torchd.InvalidArgumentError)
    assert "a background push to 'mlp' failed" in caplog.text


def test_files_come_back_byte_for_byte(shared, m, connect, tmp_path):
    client = connect(shared)

    def files_in(folder):
        return {path.name: path.read_bytes() for path in folder.iterdir()}

    shards = save_shards(tmp_path / "shards", Mlp(1).state_dict())
    safetensors.torch.save_file(Mlp(2).state_dict(), shards / "model.safetensors")
    os.utime(shards / "model.safetensors", (0, 0))
    client.push(m, shards)
    (shards / "model.safetensors").unlink()
    seen = []
    saved = client.download(m, tmp_path / "out", progress=lambda *done: seen.append(done))
    assert files_in(tmp_path / "out") == files_in(shards)
    assert (saved.version.version, saved.files[0].suffix, len(saved.files)) == (2, ".json", 3)
    assert seen[-1] == (sum(map(len, files_in(shards).values())),) * 2
    with pytest.raises(torchd.InvalidArgumentError, match="has several files"):
        client.download(m, tmp_path / "one.safetensors")
    [file] = client.download(m, tmp_path / "one.safetensors", fitted=True).files
    torch.testing.assert_close(safetensors.torch.load_file(file), dict(Mlp(1).state_dict()))
    torch.testing.assert_close(dict(client.pull(m, fitted=False)), dict(Mlp(1).state_dict()))

    torch.save(Mlp(3).state_dict(), tmp_path / "model.pt")
    client.push(m, tmp_path / "model.pt")
    client.download(m, f"{tmp_path}/new/")
    assert files_in(tmp_path / "new") == {"weights.pt": (tmp_path / "model.pt").read_bytes()}


def test_a_failed_download_leaves_what_was_there(client, state, tmp_path):
    client.push("mlp", Mlp(1))
    digest = client.describe("mlp").version.digest
    (tmp_path / "out").mkdir()
    target = tmp_path / "out/weights"
    target.write_text("old")
    with pytest.raises(ZeroDivisionError):
        client.download("mlp", target, progress=lambda *_: 1 / 0)
    [stored] = state.rglob(f"*{digest}*")
    stored.chmod(0o600)
    stored.write_bytes(stored.read_bytes()[:-1] + b"?")
    with pytest.raises(torchd.DataLossError):
        client.download("mlp", target)
    assert (list(target.parent.iterdir()), target.read_text()) == ([target], "old")


def test_a_module_is_downloaded_with_its_weights(shared, m, connect, tmp_path, x):
    client = connect(shared)
    client.push(m, Mlp(1))
    assert client.download_module(m, tmp_path).files == (tmp_path / "model.pt",)
    torch.testing.assert_close(torch.jit.load(tmp_path / "model.pt")(x), Mlp(1)(x))


def test_create_sends_a_folder_or_a_module(serve, connect, tmp_path, x):
    config = "outputs: {output: {rename: y}}\nsamples: [{x: data/x.npy}]"
    folder = save_model(tmp_path / "folder", Mlp(), config)
    (folder / "data").mkdir()
    np.save(folder / "data/x.npy", x.numpy())
    safetensors.torch.save_file(Mlp(1).state_dict(), folder / "model.safetensors")
    (folder / "notes.txt").write_bytes(bytes(1_000_000))
    torch.jit.script(Mlp(2)).save(tmp_path / "lone.pt")

    daemon = serve()
    with pytest.raises(torchd.PermissionDeniedError, match="--allow-module-upload"):
        connect(daemon).create("a", folder)
    daemon.stop()
    daemon = serve("--allow-module-upload")
    client = connect(daemon)
    assert client.create("a", folder).received_bytes < 100_000
    torch.testing.assert_close(daemon.predict("a", x=x), {"y": Mlp(1)(x)})
    client.create("b", tmp_path / "lone.pt")
    torch.testing.assert_close(daemon.predict("b", x=x), {"output": Mlp(2)(x)})
    with pytest.raises(torchd.InvalidArgumentError, match="no model.pt"):
        client.create("c", folder / "data")


def test_a_hugging_face_folder_is_created_and_pushed_whole(serve, connect, tmp_path):
    folder = shutil.copytree(published_folder(MINILM), tmp_path / "minilm")
    client = connect(serve("--allow-module-upload"))
    client.create("m", folder)
    reference = library("sentence_transformers").SentenceTransformer(str(folder))
    expected = reference.encode(["A sentence."], convert_to_tensor=True)
    answer = client.predict("m", tokenize("A sentence."))
    torch.testing.assert_close(answer["sentence_embedding"], expected)

    (folder / "modules.json").unlink()
    client.create("plain", folder)
    assert not any("config.json" in note for note in client.push("plain", folder).notes)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_attention_heads": 6}))
    assert "num_attention_heads (6, not 12)" in client.push("plain", folder).notes[0]
    with pytest.raises(torchd.FailedPreconditionError, match=r"heads \(6, not 12\)"):
        client.download("plain", folder, 1)
