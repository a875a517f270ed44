"""The manual's examples, and the training loop, run as a reader would run them."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from sklearn.datasets import load_digits

from tests.manual import pages
from tests.support.paths import EXAMPLE, ROOT


@pytest.fixture
def digits(serve):
    return serve(path=EXAMPLE / "digits")


def test_the_python_page_runs(reader, capsys):
    reader.set_up()
    reader.run_page(pages.read("docs/reference/python.md"))
    reader.variables["client"].close()
    assert "{'step': '1300'} ['classes.bias', 'classes.weight']" in capsys.readouterr().out
    assert reader.daemons[0].info("digits").current_version == 5
    pulled = Path("pulled/model.safetensors").read_bytes()
    assert pulled == (EXAMPLE / "final.safetensors").read_bytes()


def test_one_process_trains_and_pushes_while_another_predicts(digits):
    environment = os.environ | {
        "TORCHD_SERVER": digits.address,
        "PYTHONPATH": str(ROOT / "client/python/src"),
    }

    def start(name):
        command = [sys.executable, EXAMPLE / name]
        return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)

    with start("live_predict.py") as predictor:
        try:
            lines = [next(predictor.stdout)]
            with start("live_train.py") as trainer:
                assert trainer.stdout.read().endswith("step 200 is version 11\n")
            assert trainer.returncode == 0
            while not lines[-1].startswith("version 11 "):
                lines.append(next(predictor.stdout))
            assert predictor.poll() is None, "a request failed"
        finally:
            predictor.send_signal(signal.SIGTERM)

    model = torch.jit.load(EXAMPLE / "digits/model.pt")
    eight = torch.tensor(json.loads((EXAMPLE / "digits/sample.json").read_text())).float()
    answers = [re.findall(r"[\d.]+", line) for line in lines]
    versions = [int(version) for version, _, _ in answers]
    assert versions == sorted(versions)
    assert versions[0] == 1
    for version, digit, confidence in answers:
        model.load_state_dict(safetensors.torch.load(digits.pull("digits", int(version))))
        assert int(digit) == model(eight)["digit"]
        assert float(confidence) == pytest.approx(model(eight)["confidence"].item(), abs=1e-5)
    pixels, labels = map(torch.from_numpy, load_digits(return_X_y=True))
    assert (model(pixels.float())["digit"] == labels).float().mean() > 0.97
    steps = [info.metadata["step"] for info in digits.versions("digits").values()]
    assert steps[1:] == [str(step) for step in range(20, 201, 20)]
