"""The README's walk-through, and the bundled example."""

import os
import shlex

import safetensors
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from tests.manual import pages
from tests.support.paths import EXAMPLE, ROOT
from tests.support.programs import need


def test_the_readme_prints_what_it_says(reader, state, tmp_path):
    need("curl")
    blocks = dict(pages.blocks(pages.read("README.md")))
    _, download, serve, _ = blocks["sh"].replace(" models/", f" {tmp_path}/").splitlines()
    reader.run_script(download)
    arguments = [*shlex.split(serve, comments=True)[2:], "--state-dir", state]
    transcript = blocks["console"]
    assert transcript.count("$ ") >= 5
    if "TORCHD_BIN" in os.environ:  # ./run would build and use other programs
        reader.start_daemon(arguments)
        transcript = transcript.replace("./run ctl", "torchctl")
    else:
        reader.start_daemon(arguments, command=[ROOT / "run", "serve"])
    reader.run_page(f"```console\n{transcript}```\n")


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
