"""The README's walk-through, and the bundled example."""

import os
import re
import subprocess

import safetensors
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from tests.support.daemon import Daemon
from tests.support.paths import EXAMPLE, ROOT


def test_the_readme_prints_what_it_says(state):
    transcript = re.search(r"```console\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    steps = [step.split("\n", 1) for step in transcript.split("$ ")[1:]]
    assert len(steps) >= 4

    def rounded(text):
        return re.sub(r"\d\.\d+", lambda number: f"{float(number[0]):.3f}", text)

    daemon = Daemon("--state-dir", state, command=[ROOT / "run", "serve"])
    try:
        for command, expected in steps:
            env = os.environ | {"TORCHD_SERVER": daemon.address}
            printed = subprocess.check_output(
                command, shell=True, cwd=ROOT, env=env, text=True, stderr=subprocess.STDOUT
            )
            assert rounded(printed) == rounded(expected)
    finally:
        daemon.stop()


def test_the_examples_checkpoints_have_the_accuracy_that_they_claim(serve):
    _, pixels, _, labels = train_test_split(
        *load_digits(return_X_y=True), test_size=0.25, random_state=0
    )
    daemon = serve(path=EXAMPLE / "digits")
    accuracies = []
    for path in (EXAMPLE / "digits/model.safetensors", EXAMPLE / "final.safetensors"):
        daemon.ctl("push", "digits", path)
        digits = daemon.predict("digits", x=torch.tensor(pixels).float())["digit"]
        accuracies.append((digits.numpy() == labels).mean())
        assert (
            safetensors.safe_open(path, "pt").metadata()["test_accuracy"] == f"{accuracies[-1]:.3f}"
        )
    assert accuracies[0] < 0.85 < 0.95 < accuracies[1]
