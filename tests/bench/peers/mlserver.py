"""MLServer, with a custom runtime: it has none for TorchScript.

Tensors travel as one BYTES element. MLServer turns a typed tensor into a Python list, even in the
protocol's raw form, and cannot batch those of different lengths.
"""

import json

from tritonclient.grpc import service_pb2

from tests.bench.peers.install import Environment
from tests.bench.peers.peer import MAX_MESSAGE, Peer
from tests.bench.peers.server import HOST, free_ports

SERVICE = "/inference.GRPCInferenceService"
# It waits for a batch to fill. Under load these values cost it the least CPU.
LARGEST_BATCH, DELAY_MS = 32, 10


class MLServer(Peer):
    method = f"{SERVICE}/ModelInfer"

    def start(self):
        self.batch = min(self.batch, LARGEST_BATCH)
        environment = Environment("mlserver", PIP_IGNORE_REQUIRES_PYTHON="1")
        port, http_port, metrics_port = free_ports(3)
        server = {
            "host": HOST,
            "grpc_port": port,
            "http_port": http_port,
            "metrics_port": metrics_port,
            "grpc_max_message_length": MAX_MESSAGE,
            "debug": False,
            # A lone worker is faster inside the server's own process.
            "parallel_workers": self.workers if self.workers > 1 else 0,
        }
        model = {
            "name": "m",
            "implementation": "mlserver_runtime.Runtime",
            "parameters": {"uri": str(self.place(self.model.file, self.folder / "m"))},
            "max_batch_size": self.batch,
            "max_batch_time": DELAY_MS / 1000,
        }
        (self.folder / "settings.json").write_text(json.dumps(server))
        (self.folder / "m/model-settings.json").write_text(json.dumps(model))
        self.launch(environment, [environment.prefix / "bin/mlserver", "start", self.folder], port)
        self.version = environment.version("mlserver")
        self.settings = f"tensors as bytes, {self.sizes(DELAY_MS)}"

    def reload(self, file):
        self.place(file, self.folder / "m")
        request = service_pb2.RepositoryModelLoadRequest(model_name="m")
        self.call(f"{SERVICE}/RepositoryModelLoad", request.SerializeToString())

    def encode(self, inputs):
        request = service_pb2.ModelInferRequest(model_name="m")
        tensor = request.inputs.add(name="inputs", datatype="BYTES", shape=[1])
        tensor.contents.bytes_contents.append(super().encode(inputs))
        return request.SerializeToString()

    def decode(self, reply):
        [output] = service_pb2.ModelInferResponse.FromString(reply).outputs
        return super().decode(output.contents.bytes_contents[0])
