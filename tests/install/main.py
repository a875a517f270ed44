"""Installs torchd outside the checkout, as a user would, and uses it. Each way builds it anew."""

import argparse
import os
import subprocess
import tempfile
from pathlib import Path

import torch

from tests.install.users import USER, check_use
from tests.support.paths import ROOT


def run(*command, **options):
    subprocess.run([str(part) for part in command], check=True, **options)


def bare_environment(work):
    return {"PATH": "/usr/bin:/bin", "HOME": str(work)}


def with_toolchain(work):
    """As `micromamba activate` leaves the environment of environment.yml."""
    tools = Path(os.environ["TORCHD_TOOLCHAIN"])
    return bare_environment(work) | {
        "PATH": f"{tools}/bin:/usr/bin:/bin",
        "CONDA_PREFIX": str(tools),
        "CC": f"{tools}/bin/cc",
        "CXX": f"{tools}/bin/c++",
    }


def conda(work):
    run(ROOT / "run", "package", work / "prefix")
    return work / "prefix"


def git(work):
    """Only what is committed counts."""
    source, env = work / "source", with_toolchain(work)
    run("git", "clone", "--quiet", ROOT.as_uri(), source)
    run("cmake", "--preset", "release", "-DTORCHD_BUILD_TESTS=OFF", cwd=source, env=env)
    run(
        "cmake", "--build", "--preset", "release", "-j", os.process_cpu_count(), cwd=source, env=env
    )
    run("cmake", "--install", "build/release", "--prefix", work / "prefix", cwd=source, env=env)
    source.rename(work / "gone")
    return f"{work / 'prefix'};{env['CONDA_PREFIX']}"


def main():
    ways = {"conda": conda, "git": git}
    parser = argparse.ArgumentParser(prog="./run try-install", description=__doc__)
    parser.add_argument("ways", nargs="*", choices=list(ways))
    torch.set_grad_enabled(False)
    for name in parser.parse_args().ways or ways:
        with tempfile.TemporaryDirectory() as folder:
            work = Path(folder)
            found_in, env = ways[name](work), with_toolchain(work)
            flags = "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={found_in}", "-DPARTS=client;core"
            run("cmake", "-S", USER, "-B", work / "built", *flags, env=env)
            run("cmake", "--build", work / "built", env=env)
            check_use(work / "prefix", work / "built", work, env=bare_environment(work), cwd=work)
        print(f"{name}: it serves the example, and programs build against it")


if __name__ == "__main__":
    main()
