"""Creates a contender's environment, and runs programs in it."""

import os
import subprocess
from importlib import metadata
from pathlib import Path

from tests.support.paths import ROOT

HERE = Path(__file__).parent
INSIDE = HERE / "inside"


class Unavailable(Exception):
    """A contender cannot run on this machine. The message says why."""


def last_lines(text):
    return "\n".join(text.strip().splitlines()[-20:])


class Environment:
    """The one in environments/NAME.yml. `variables` are set while it is installed."""

    def __init__(self, name, **variables):
        script, file = ROOT / "tools/environments.sh", HERE / f"environments/{name}.yml"
        result = subprocess.run(
            ["bash", "-c", 'source "$0" && environment "$@"', script, name, file],
            env=os.environ | variables,
            capture_output=True,
            text=True,
        )
        if result.returncode != 0:
            raise Unavailable(f"{name} could not be installed:\n{last_lines(result.stderr)}")
        self.prefix = Path(result.stdout.strip())
        self.python = self.prefix / "bin/python"
        self.packages = next(self.prefix.glob("lib/python3.*/site-packages")).resolve()

    def version(self, package):
        return next(iter(metadata.distributions(name=package, path=[str(self.packages)]))).version

    def start(self, command, cores, folder, variables, **streams):
        """Starts a program on `cores`, in a session of its own, with its files in `folder`."""
        variables = {
            "PATH": f"{self.prefix}/bin:{os.environ['PATH']}",
            # LibTorch needs a newer C++ library than a wheel loaded before it may find.
            "LD_LIBRARY_PATH": self.prefix / "lib",
            "PYTHONPATH": INSIDE,
            "PYTHONNOUSERSITE": 1,
            "TMPDIR": folder,
            # Keeps freed activations, which glibc would otherwise unmap and fault in again.
            "MALLOC_MMAP_THRESHOLD_": 32 << 20,
            "MALLOC_TRIM_THRESHOLD_": 1 << 30,
        } | variables
        return subprocess.Popen(
            ["taskset", "--cpu-list", ",".join(map(str, cores)), *map(str, command)],
            cwd=folder,
            env=os.environ | {name: str(value) for name, value in variables.items()},
            start_new_session=True,
            **streams,
        )
