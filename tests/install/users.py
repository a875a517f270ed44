"""What an installation must do for its users."""

import json
import subprocess
from pathlib import Path

import safetensors.torch
import torch
from torch.testing import assert_close

from tests.support.daemon import Daemon

USER = Path(__file__).parent / "user"


def output_of(*command, **options):
    return subprocess.check_output([str(part) for part in command], text=True, **options)


def check_use(prefix, built, work, **options):
    """Serves the installed example, and runs the programs of user/ that are in `built`."""
    example = prefix / "share/torchd/example"
    twin = torch.jit.load(example / "digits/model.pt")
    twin.load_state_dict(safetensors.torch.load_file(example / "final.safetensors"))
    blank = twin(torch.zeros(1, 64))["digit"].item()
    sample = example / "digits/sample.json"
    daemon = Daemon(
        example / "digits",
        "--state-dir",
        work / "state",
        command=[prefix / "bin/torchd"],
        **options,
    )
    try:
        pushed = output_of(
            built / "client", daemon.address, example / "final.safetensors", **options
        )
        assert pushed == f"2 {blank}\n"
        ctl = prefix / "bin/torchctl", "--server", daemon.address, "--json"
        reply = json.loads(output_of(*ctl, "predict", "digits", f"x={sample}", **options))
        expected = twin(torch.tensor(json.loads(sample.read_text())).float())
        assert_close(torch.tensor(reply["outputs"]["confidence"]["data"]), expected["confidence"])
    finally:
        daemon.stop()
    files = example / "digits/model.pt", example / "final.safetensors"
    assert output_of(built / "core", *files, **options) == f"{blank}\n"
