"""A peer's processes."""

import contextlib
import os
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

from tests.bench.peers.install import Unavailable, last_lines

HOST = "127.0.0.1"
PATIENCE = 300  # seconds


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


class Server(contextlib.ExitStack):
    """It answers once constructed, and until closed."""

    address: str
    version: str
    settings: str
    not_ready: tuple[type[Exception], ...]  # what `probe` raises until the server answers

    def __init__(self, cores, scratch):
        super().__init__()
        self.cores = cores
        try:
            self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(dir=scratch)))
            self.start()
            self._await_answer()
        except BaseException:
            self.close()
            raise

    def start(self):
        """Calls `launch`, and sets `version` and `settings`."""
        raise NotImplementedError

    def probe(self):
        raise NotImplementedError

    def launch(self, environment, command, port, **variables):
        """Starts the server, which is to take calls on `port`."""
        with (self.folder / "log").open("w") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self._process = environment.start(
                command, self.cores, self.folder, variables, **streams
            )
        self.callback(self._stop)
        self.address = f"{HOST}:{port}"

    def pids(self):
        found = []
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with contextlib.suppress(ProcessLookupError):
                if os.getsid(pid) == self._process.pid:
                    found.append(pid)
        return found

    def _await_answer(self):
        deadline = time.monotonic() + PATIENCE
        while True:
            try:
                return self.probe()
            except self.not_ready as error:
                status = self._process.poll()
                if status is not None or time.monotonic() > deadline:
                    cause = error if status is None else f"it exited with {status}"
                    log = last_lines((self.folder / "log").read_text(errors="replace"))
                    raise Unavailable(f"{type(self).__name__}: {cause}\n{log}") from None
            time.sleep(0.1)

    def _stop(self):
        # Asked first, because Triton leaves its shared memory behind when it is killed.
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(15)
        for pid in self.pids():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self._process.wait()
