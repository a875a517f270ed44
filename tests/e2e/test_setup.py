"""How ./run finds or fetches a package manager."""

import functools
import hashlib
import http.server
import shutil
import subprocess
import threading

import pytest

from tests.support.paths import ROOT

TOOLS = "bash cat chmod cp curl dirname flock head mkdir mv rm sha256sum touch uname wget"
# Stands in for a package manager: creates the prefix, and notes the call.
MANAGER = b'#!/bin/sh\nmkdir "$4" && echo "${0##*/} $1 $2" >> "$HOME/calls"\n'


@pytest.fixture
def releases(tmp_path):
    """A loopback server in place of micromamba's release page."""
    folder = tmp_path / "releases"
    folder.mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield folder, f"http://127.0.0.1:{server.server_port}/micromamba"
        server.shutdown()


@pytest.fixture
def run(tmp_path, releases):
    """Runs a command on a machine with basic tools and no package manager."""
    (tmp_path / "bin").mkdir()
    for tool in filter(shutil.which, TOOLS.split()):
        (tmp_path / "bin" / tool).symlink_to(shutil.which(tool))
    env = {
        "PATH": str(tmp_path / "bin"),
        "HOME": str(tmp_path),
        "TORCHD_MICROMAMBA_URL": releases[1],
    }
    return functools.partial(
        subprocess.run,
        shell=True,
        executable=tmp_path / "bin/bash",
        cwd=ROOT,
        env=env,
        capture_output=True,
        text=True,
    )


def set_up_twice(run, home):
    for _ in range(2):
        result = run("source tools/environments.sh && environment build environment.yml")
        assert result.returncode == 0, result.stderr
        assert result.stdout.startswith(f"{home}/.cache/torchd/envs/build-")
    return (home / "calls").read_text()


@pytest.mark.parametrize("name", ["micromamba", "mamba", "conda"])
def test_uses_whichever_manager_it_finds_and_only_once(run, tmp_path, name):
    (tmp_path / "bin" / name).write_bytes(MANAGER)
    (tmp_path / "bin" / name).chmod(0o755)
    assert set_up_twice(run, tmp_path) == f"{name} env create\n"


def test_with_none_it_downloads_micromamba(run, tmp_path, releases):
    (releases[0] / "micromamba").write_bytes(MANAGER)
    (releases[0] / "micromamba.sha256").write_text(hashlib.sha256(MANAGER).hexdigest())
    assert set_up_twice(run, tmp_path) == "micromamba env create\n"


@pytest.mark.parametrize(
    "files",
    [{}, {"micromamba": MANAGER, "micromamba.sha256": b"0" * 64}],
    ids=["absent", "damaged"],
)
def test_a_failed_download_says_in_one_line_what_to_install(run, tmp_path, releases, files):
    for name, content in files.items():
        (releases[0] / name).write_bytes(content)
    result = run("./run serve")
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert "install micromamba, mamba or conda" in line
    assert not any((tmp_path / ".cache/torchd/bin").iterdir())
