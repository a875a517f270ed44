"""The package as pip installs it, each way, into a new environment without torch."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import torchd
from tests.support.modules import Mlp, save_holder, save_model
from tests.support.paths import ROOT

PROGRAM = Path(__file__).with_name("user_program.py")
CLEAN = {k: v for k, v in os.environ.items() if k != "PYTHONPATH" and not k.startswith("GIT_")}


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, env=CLEAN, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def environment_with(folder, *requirements):
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    python = folder / "bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", *requirements)
    return python


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree's client and protos, committed under the project's .gitignore."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("client/python", "proto"):
        shutil.copytree(ROOT / name, folder / name)
    shutil.copy(ROOT / ".gitignore", folder)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in ("init", "add .", "commit --no-gpg-sign -m client", "clean -dfx"):
        run(*git, *step.split())
    assert not list(folder.rglob("*.binpb"))
    return folder


@pytest.fixture(scope="module")
def dist(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    python = environment_with(folder / "builder", "build", "pip")
    run(python, "-m", "build", "--sdist", "--wheel", "-o", folder, repository / "client/python")
    return folder


@pytest.fixture
def use(serve, models, tmp_path, x):
    """Runs the user's program, and checks what it did."""

    def check(python, has_bf16=False):
        half = torch.randn(3, 5).bfloat16()
        save_model(models / "mlp", Mlp())
        save_holder(models / "half", {"values": half})
        save_holder(models / "large", {"table": torch.zeros(1000, 1000)})
        daemon = serve()
        daemon.push("half", {"values": half})
        daemon.push("large", {"table": torch.randn(1000, 1000)})
        np.savez(tmp_path / "weights.npz", **Mlp(1).state_dict())
        np.save(tmp_path / "x.npy", x)
        printed = run(python, PROGRAM, daemon.address, tmp_path)
        results = np.load(tmp_path / "results.npz")
        np.testing.assert_allclose(results["output"], Mlp(1)(x), atol=1e-6)
        assert "export needs torch" in printed
        if has_bf16:
            np.testing.assert_array_equal(results["half"], half.float())
            assert torch.equal(daemon.predict("half")["values"], -half)
        else:
            assert "install ml_dtypes" in printed

    return check


def test_the_wheel_works_with_the_oldest_protobuf(dist, tmp_path, use):
    [wheel] = dist.glob("*-py3-none-any.whl")
    python = environment_with(tmp_path / "venv", wheel, "protobuf==4.22.0")
    listed = run(sys.executable, "-m", "pip", "--python", python, "list", "--format=freeze")
    names = {line.split("==")[0] for line in listed.split()} - {"typing_extensions"}  # grpcio's
    assert names == {"torchd", "grpcio", "numpy", "protobuf"}
    command = [python.with_name("torchd-export"), "acme/model", tmp_path / "out"]
    assert "needs torch" in subprocess.run(command, capture_output=True, text=True).stderr
    use(python)


def test_the_sdist_works_with_the_protobuf_of_other_clients(dist, tmp_path, use):
    [sdist] = dist.glob("*.tar.gz")
    python = environment_with(tmp_path / "venv", sdist, "protobuf>=6.33,<7", "ml_dtypes")
    use(python, has_bf16=True)


def test_a_git_url_gives_a_typed_package(repository, tmp_path, use):
    url = f"git+{repository.as_uri()}#subdirectory=client/python"
    python = environment_with(tmp_path / "venv", url, "protobuf>=7", "mypy==2.3.*")
    use(python)
    assert "Success" in run(python, "-m", "mypy", "--strict", PROGRAM, cwd=tmp_path)


def test_importing_it_leaves_torch_alone():
    check = "import sys, torchd; print('torch' in sys.modules)"
    assert run(sys.executable, "-c", check, cwd=ROOT / "client/python/src") == "False\n"


def test_its_version_is_the_daemons():
    declared = re.search(r"project\(torchd VERSION (\S+)", (ROOT / "CMakeLists.txt").read_text())
    assert torchd.__version__ == declared[1]
