"""What the peers that serve tensors over gRPC share."""

import json
import shutil

import grpc
import torch

from tests.bench.peers.inside.layout import Layout
from tests.bench.peers.server import PATIENCE, Server

MAX_MESSAGE = 1 << 28


class Peer(Server):
    """A server of one model, named "m".

    A request is one row. Tensors travel as one run of bytes unless a subclass has a better form.
    """

    method: str  # the path of a unary gRPC call
    not_ready = (grpc.RpcError,)

    def __init__(self, model, cores, scratch):
        self.model = model
        self.inputs = Layout(model.describe(model.inputs))
        self.outputs = Layout(model.describe(model.outputs))
        self.workers, self.threads = (len(cores), 1) if model.max_batch > 1 else (1, len(cores))
        # Larger batches of text are no cheaper, and leave a worker idle while another has them.
        self.batch = min(model.max_batch, 8) if model.padded else model.max_batch
        super().__init__(cores, scratch)

    def probe(self):
        self.predict(self.model.inputs)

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
        runner = {
            "inputs": self.inputs.tensors,
            "outputs": self.outputs.tensors,
            "optimize": self.model.optimize,
        }
        variables |= {"PEER_MODEL": json.dumps(runner), "OMP_NUM_THREADS": self.threads}
        super().launch(environment, command, port, **variables)
        options = {
            "grpc.enable_http_proxy": 0,
            "grpc.initial_reconnect_backoff_ms": 100,
            "grpc.max_reconnect_backoff_ms": 100,
            "grpc.max_receive_message_length": MAX_MESSAGE,
        }
        self._channel = self.enter_context(grpc.insecure_channel(self.address, options.items()))
