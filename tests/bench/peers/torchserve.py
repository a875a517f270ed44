"""TorchServe, with a custom handler. Its models are folders: an archive only adds unzipping."""

import http.client
import json

from google.protobuf.wrappers_pb2 import BytesValue

from tests.bench.peers.install import INSIDE, Environment
from tests.bench.peers.peer import HOST, MAX_MESSAGE, PATIENCE, Peer, free_ports

# It waits for a batch to fill. Under load these values cost it the least CPU.
LARGEST_BATCH, DELAY_MS = 32, 10


def field(number, data):
    """A protobuf field of bytes. TorchServe's wheel has no generated messages."""
    return bytes([number << 3 | 2]) + BytesValue(value=data).SerializeToString()[1:]


class TorchServe(Peer):
    method = "/org.pytorch.serve.grpc.inference.InferenceAPIsService/Predictions"

    def start(self):
        self.batch = min(self.batch, LARGEST_BATCH)
        environment = Environment("torchserve")
        port, admin_port, http_port, self._http_admin_port, metrics_port = free_ports(5)
        properties = {
            "grpc_inference_address": HOST,
            "grpc_inference_port": port,
            "grpc_management_address": HOST,
            "grpc_management_port": admin_port,
            "inference_address": f"http://{HOST}:{http_port}",
            "management_address": f"http://{HOST}:{self._http_admin_port}",
            "metrics_address": f"http://{HOST}:{metrics_port}",
            "metrics_mode": "prometheus",
            "disable_system_metrics": "true",  # would start a Python process every minute
            "disable_token_authorization": "true",
            "enable_model_api": "true",
            "max_request_size": MAX_MESSAGE,
            "max_response_size": MAX_MESSAGE,
            "job_queue_size": 10_000,
            "model_store": self.folder / "models",
            "load_models": f"m={self._add_version(self.model.file, 1)}",
        }
        config = self.folder / "config.properties"
        config.write_text("".join(f"{key}={value}\n" for key, value in properties.items()))
        command = [
            environment.prefix / "bin/torchserve",
            "--start",
            "--foreground",
            "--no-config-snapshots",
            f"--ts-config={config}",
            f"--log-config={INSIDE / 'torchserve_log.xml'}",
        ]
        java = environment.prefix / "lib/jvm"
        self.launch(environment, command, port, JAVA_HOME=java, TEMP=self.folder)
        self.version = environment.version("torchserve")
        self.settings = f"tensors as bytes, {self.sizes(DELAY_MS)}"

    def reload(self, file):
        name = self._add_version(file, self._number + 1)
        self._manage("POST", f"/models?url={name}&initial_workers={self.workers}&synchronous=true")
        self._manage("PUT", f"/models/m/{self._number}/set-default")
        self._manage("DELETE", f"/models/m/{self._number - 1}")

    def encode(self, inputs):
        return field(1, b"m") + field(3, field(1, b"data") + field(2, super().encode(inputs)))

    def decode(self, reply):
        return super().decode(BytesValue.FromString(reply).value)

    def _add_version(self, file, number):
        self._number = number
        folder = self.folder / f"models/m{number}"
        self.place(file, folder)
        config = {
            "minWorkers": self.workers,
            "maxWorkers": self.workers,
            "batchSize": self.batch,
            "maxBatchDelay": DELAY_MS,
        }
        (folder / "config.yaml").write_text(json.dumps(config))
        model = {
            "modelName": "m",
            "modelVersion": str(number),
            "handler": "torchserve_handler.py",
            "configFile": "config.yaml",
        }
        (folder / "MAR-INF").mkdir()
        manifest = {"runtime": "python", "model": model}
        (folder / "MAR-INF/MANIFEST.json").write_text(json.dumps(manifest))
        return folder.name

    def _manage(self, verb, path):
        connection = http.client.HTTPConnection(HOST, self._http_admin_port, timeout=PATIENCE)
        connection.request(verb, path)
        response = connection.getresponse()
        text = response.read().decode()
        connection.close()
        if response.status != 200:
            raise RuntimeError(f"TorchServe refused {verb} {path}: {text}")
