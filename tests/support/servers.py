"""Other people's servers, as processes on loopback."""

import contextlib
import itertools
import os
import socket
import subprocess
import tempfile
from pathlib import Path

from tests.support.daemon import until

WORKERS = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
# Below the range that the kernel hands out, so that no connection takes one before its server.
# No two of pytest's workers have a port in common.
PORTS = itertools.cycle(
    port for port in range(20000 + os.getpid() % 100 * 100, 32000) if port % WORKERS == WORKER
)


def free_port():
    for port in PORTS:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


class Server:
    def __init__(self, *command, is_up, env=None, timeout=120):
        self.output = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [str(part) for part in command],
            stdout=self.output,
            stderr=subprocess.STDOUT,
            env={"PATH": os.environ["PATH"], **(env or {})},
        )
        try:
            until(lambda: self.process.poll() is not None or is_up(), timeout, interval=0.1)
            assert self.process.poll() is None
        except AssertionError as error:
            self.kill()
            raise AssertionError(f"{command[0]} did not start:\n{self.log()[-5000:]}") from error

    def log(self):
        return Path(self.output.name).read_text(errors="replace")

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.kill()
