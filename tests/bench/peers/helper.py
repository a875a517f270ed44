"""A runtime with no server: a process of its own environment calls it, and times itself."""

import contextlib
import json
import subprocess
import tempfile
from pathlib import Path

from tests.bench.peers.install import INSIDE, Environment, Unavailable, last_lines


class Helper(contextlib.ExitStack):
    """Runs a script of inside/ that ends in `commands.obey`, in the environment `package`."""

    def __init__(self, package, script, cores, scratch):
        super().__init__()
        environment = Environment(package)
        self.version = environment.version(package)
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(dir=scratch)))
        with (self.folder / "log").open("w") as log:
            streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            command = [environment.python, INSIDE / script]
            self.process = environment.start(
                command, cores, self.folder, {"ORT_DISABLE_TELEMETRY": 1}, **streams
            )
        self.enter_context(self.process)
        self.callback(self.process.kill)

    def ask(self, *command):
        """Calls the method of that name. If that fails, the process ends."""
        self.process.stdin.write(f"{json.dumps(command)}\n".encode())
        self.process.stdin.flush()
        if not (reply := self.process.stdout.readline()):
            self.process.wait()
            log = (self.folder / "log").read_text()
            self.close()
            raise Unavailable(last_lines(log))
        return json.loads(reply)
