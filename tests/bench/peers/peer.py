"""What the serving peers share: settings, processes and a gRPC channel."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import grpc
import torch

from tests.bench.peers.inside.layout import Layout
from tests.bench.peers.install import Unavailable, last_lines

HOST = "127.0.0.1"
PATIENCE = 300  # seconds
MAX_MESSAGE = 1 << 28


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


class Peer(contextlib.ExitStack):
    """A server of one model, named "m". It answers once constructed, and until closed.

    A request is one row. Tensors travel as one run of bytes unless a subclass has a better form.
    """

    address: str
    method: str  # the path of a unary gRPC call
    version: str
    settings: str

    def __init__(self, model, cores, scratch):
        super().__init__()
        self.model, self.cores = model, cores
        self.inputs = Layout(model.describe(model.inputs))
        self.outputs = Layout(model.describe(model.outputs))
        self.workers, self.threads = (len(cores), 1) if model.max_batch > 1 else (1, len(cores))
        # Larger batches of text are no cheaper, and leave a worker idle while another has them.
        self.batch = min(model.max_batch, 8) if model.padded else model.max_batch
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

    def reload(self, file):
        """Copies in a file of the same architecture, and returns once new requests get it."""
        raise NotImplementedError

    def encode(self, inputs):
        return self.inputs.pack([inputs[name].numpy() for name in self.inputs.names])

    def decode(self, reply):
        arrays = map(torch.tensor, self.outputs.unpack(reply))
        return dict(zip(self.outputs.names, arrays, strict=True))

    def predict(self, inputs):
        return self.decode(self.call(self.method, self.encode(inputs)))

    def call(self, method, request):
        return self._channel.unary_unary(method)(request, timeout=PATIENCE)

    def pids(self):
        found = []
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with contextlib.suppress(ProcessLookupError):
                if os.getsid(pid) == self._process.pid:
                    found.append(pid)
        return found

    def place(self, file, folder):
        folder.mkdir(parents=True, exist_ok=True)
        return shutil.copyfile(file, folder / "model.pt")

    def sizes(self, delay_ms=0):
        """The part of `settings` that all peers have."""
        parts = [f"{self.workers} worker(s) of {self.threads} thread(s)"]
        if self.batch == 1:
            parts.append("no batching")
        else:
            parts.append(f"batches of up to {self.batch}, delay {delay_ms} ms")
            if self.model.padded:
                parts.append("grouped by length")
        if self.model.optimize:
            parts.append("optimize_for_inference")
        return ", ".join(parts)

    def launch(self, environment, command, port, **variables):
        """Starts the server, which is to take gRPC calls on `port`."""
        runner = {
            "inputs": self.inputs.tensors,
            "outputs": self.outputs.tensors,
            "optimize": self.model.optimize,
        }
        variables |= {"PEER_MODEL": json.dumps(runner), "OMP_NUM_THREADS": self.threads}
        with (self.folder / "log").open("w") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self._process = environment.start(
                command, self.cores, self.folder, variables, **streams
            )
        self.callback(self._stop)
        self.address = f"{HOST}:{port}"
        options = {
            "grpc.enable_http_proxy": 0,
            "grpc.initial_reconnect_backoff_ms": 100,
            "grpc.max_reconnect_backoff_ms": 100,
            "grpc.max_receive_message_length": MAX_MESSAGE,
        }
        self._channel = self.enter_context(grpc.insecure_channel(self.address, options.items()))

    def _await_answer(self):
        deadline = time.monotonic() + PATIENCE
        while True:
            try:
                return self.predict(self.model.inputs)
            except grpc.RpcError as error:
                status = self._process.poll()
                if status is not None or time.monotonic() > deadline:
                    cause = error.details() if status is None else f"it exited with {status}"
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
