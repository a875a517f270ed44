"""torchd --check."""

import os
import re
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from tests.support.daemon import until
from tests.support.modules import Gated, Mlp, save_model
from tests.support.paths import BIN
from tests.support.programs import need
from tests.support.real_models import transformers
from tests.support.triton import MLP_CONFIG, save_triton


@pytest.fixture
def check(tmp_path):
    """Gives the exit status and the report. A check must leave nothing behind."""
    scratch = tmp_path / "scratch"
    scratch.mkdir()

    def run(*paths):
        env = os.environ | {"TMPDIR": str(scratch), "XDG_STATE_HOME": str(scratch)}
        result = subprocess.run(
            [BIN / "torchd", "--check", *paths], capture_output=True, text=True, env=env
        )
        assert list(scratch.iterdir()) == []
        return result.returncode, result.stdout + result.stderr

    return run


def archive(folder, name, serialized, *options, handler="image_classifier"):
    """With TorchServe's own archiver."""
    command = [
        Path(sys.executable).with_name("torch-model-archiver"),
        "--model-name",
        name,
        "--version",
        "1.0",
    ]
    command += [
        "--serialized-file",
        serialized,
        "--handler",
        handler,
        "--export-path",
        folder,
        *options,
    ]
    subprocess.run(command, check=True)
    return folder / f"{name}.mar"


def follow(report, folder):
    """Runs the commands of a report, but for the last, which serves."""
    need("unzip")
    *commands, last = re.findall(r"^    (.*)", report, re.M)
    assert last == "torchd models"
    subprocess.run(["sh", "-ec", "\n".join(commands)], cwd=folder, check=True)


def test_it_passes_a_good_repository_and_shows_what_would_be_served(check, models):
    save_model(models / "own", Mlp())
    save_triton(models / "triton", MLP_CONFIG + "instance_group { count: 2 }", {1: Mlp(), 2: Mlp()})
    status, report = check(models)
    assert status == 0
    assert report.splitlines() == [
        "own: ok",
        "  version 1: forward(x: a tensor) -> (output: a tensor)",
        "triton: ok",
        "  version 2: forward(INPUT__0: F32[-1,4]) -> (OUTPUT__0: F32[-1,3])",
        "  note: config.pbtxt: instance_group is ignored; all models share the --workers",
        "2 of 2 models can be served as they are",
    ]


def test_it_lists_all_that_blocks_each_model(check, models):
    save_model(models / "good", Mlp())
    save_model(models / "sample", Mlp(), "samples: [{x: [[1.0, 2.0]]}]")
    save_model(models / "typo", Mlp(), "\nbacthing: {}")
    save_triton(models / "two", 'backend: "python" sequence_batching {}', {1: Mlp()})
    folder = save_triton(models / "half", "version_policy { all {} }", {1: Mlp(), 2: Mlp()})
    save_triton(models / "width", MLP_CONFIG.replace("[ 4 ]", "[ 5 ]"), {1: Mlp()})
    (folder / "1/model.pt").rename(folder / "1/model.onnx")
    status, report = check(models)
    assert status == 1
    blocks = dict(
        block.split(": ", 1) for block in re.findall(r"^\w+: .*\n(?:  .*\n)*", report, re.M)
    )
    assert blocks["good"].startswith("ok")
    assert re.match(r"blocked\n.*cannot answer sample 1", blocks["sample"])
    assert "line 2: unknown key 'bacthing' (did you mean 'batching'?)" in blocks["typo"]
    assert re.search(r"backend 'python'.*\n.*sequence_batching", blocks["two"])
    assert re.match(r"partly blocked\n.*1/model.onnx is neither.*\n  version 2", blocks["half"])
    assert re.match(r"doubtful\n.*\n.*fails on zeros.*cannot be multiplied", blocks["width"])
    assert report.endswith("1 of 6 models can be served as they are\n")


def test_an_interrupted_check_leaves_nothing_behind(models, gate, tmp_path):
    save_model(models / "m", Gated(), f"samples: [{{x: [[1.0, 2, 3, 4]], gate: {gate.path}}}]")
    (tmp_path / "scratch").mkdir()
    process = subprocess.Popen(
        [BIN / "torchd", "--check", models], env=os.environ | {"TMPDIR": f"{tmp_path}/scratch"}
    )
    until(gate.entered)
    process.terminate()
    assert process.wait(60) == 128 + signal.SIGTERM
    assert list((tmp_path / "scratch").iterdir()) == []


def test_it_fails_where_there_is_nothing_to_check(check, models):
    assert check(models / "absent")[0] == check(models)[0] == 1
    assert "there are no models in" in check(models)[1]
    assert check()[0] == 2


def test_the_commands_for_a_torchscript_archive_work(check, serve, tmp_path, x):
    torch.jit.script(Mlp()).save(tmp_path / "it's traced.pt")
    mar = archive(tmp_path, "mlp", tmp_path / "it's traced.pt")
    status, report = check(mar)
    assert status == 0
    assert "as the handler 'image_classifier' does, add this preprocessor_config.json" in report
    follow(report, tmp_path)
    assert_close(serve().predict("mlp", x=x)["output"], Mlp()(x))

    refused = subprocess.run([BIN / "torchd", mar], capture_output=True, text=True)
    assert (refused.returncode, "`torchd --check`" in refused.stderr) == (1, True)
    archive(tmp_path, "unpacked", tmp_path / "it's traced.pt", "--archive-format", "no-archive")
    assert check(tmp_path / "unpacked")[0] == 0
    archive(tmp_path, "tarred", tmp_path / "it's traced.pt", "--archive-format", "tgz")
    assert "unpack it with `tar -xf`" in check(tmp_path / "tarred.tar.gz")[1]
    with zipfile.ZipFile(tmp_path / "extra.mar", "w") as file:
        file.writestr("MAR-INF/MANIFEST.json", '{"model": {"handler": "loads_it.py"}}')
        file.write(tmp_path / "it's traced.pt", "extra.bin")
    assert "extra.bin > models/extra/model.pt" in check(tmp_path / "extra.mar")[1]


def test_the_commands_for_a_hugging_face_archive_work(check, serve, tmp_path):
    config = transformers.BertConfig(
        vocab_size=20,
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=8,
    )
    bert = transformers.BertModel(config).eval()
    bert.save_pretrained(tmp_path / "bert")
    (tmp_path / "handler.py").write_text("raise SystemExit('never run')")
    extra = ["--extra-files", tmp_path / "bert/config.json"]
    status, report = check(
        archive(
            tmp_path,
            "bert",
            tmp_path / "bert/model.safetensors",
            *extra,
            handler=tmp_path / "handler.py",
        )
    )
    assert status == 0, report
    follow(report, tmp_path)
    ids = torch.tensor([[1, 5, 7]])
    assert_close(
        serve().predict("bert", input_ids=ids)["last_hidden_state"], bert(ids).last_hidden_state
    )


def test_a_model_store_with_an_eager_archive_and_damaged_ones(check, tmp_path):
    store = tmp_path / "store"
    store.mkdir()
    torch.save(Mlp().state_dict(), tmp_path / "weights.pth")
    (tmp_path / "net.py").write_text("class Net: ...")
    eager = archive(store, "eager", tmp_path / "weights.pth", "--model-file", tmp_path / "net.py")
    (store / "cut.mar").write_bytes(eager.read_bytes()[:-40])
    with zipfile.ZipFile(store / "out.mar", "w") as file:
        file.writestr("../outside", "")
    status, report = check(store)
    assert status == 1
    assert "'weights.pth' has weights, but no code that runs without Python" in report
    assert "as 'net.py' does" in report
    assert 'torchd.export(model, example_inputs, "models/eager")' in report
    assert "cut.mar: blocked\n  it is not a whole zip archive" in report
    assert re.search(r"out.mar: blocked\n.*'../outside'", report)
