"""TorchServe. Its models are folders: an archive only adds unzipping."""

import http.client
import json
import shutil

from google.protobuf.wrappers_pb2 import BytesValue

from tests.bench.http_load import HttpTarget
from tests.bench.peers.install import INSIDE, Environment
from tests.bench.peers.peer import MAX_MESSAGE, Peer
from tests.bench.peers.server import HOST, PATIENCE, Server, free_ports

# It waits for a batch to fill. Under load these values cost it the least CPU.
LARGEST_BATCH, DELAY_MS = 32, 10


def field(number, data):
    """A protobuf field of bytes. TorchServe's wheel has no generated messages."""
    return bytes([number << 3 | 2]) + BytesValue(value=data).SerializeToString()[1:]


def save_model(folder, file, number, handler, workers, batch):
    (folder / "MAR-INF").mkdir(parents=True)
    shutil.copyfile(file, folder / "model.pt")
    config = {
        "minWorkers": workers,
        "maxWorkers": workers,
        "batchSize": batch,
        "maxBatchDelay": DELAY_MS,
    }
    (folder / "config.yaml").write_text(json.dumps(config))
    model = {
        "modelName": "m",
        "modelVersion": str(number),
        "serializedFile": "model.pt",
        "handler": handler,
        "configFile": "config.yaml",
    }
    manifest = {"runtime": "python", "model": model}
    (folder / "MAR-INF/MANIFEST.json").write_text(json.dumps(manifest))


def launch(server, protocol, **variables):
    """Serves the folder models/m1, and returns the port of the management API."""
    environment = Environment("torchserve")
    grpc_port, grpc_admin_port, http_port, http_admin_port, metrics_port = free_ports(5)
    properties = {
        "grpc_inference_address": HOST,
        "grpc_inference_port": grpc_port,
        "grpc_management_address": HOST,
        "grpc_management_port": grpc_admin_port,
        "inference_address": f"http://{HOST}:{http_port}",
        "management_address": f"http://{HOST}:{http_admin_port}",
        "metrics_address": f"http://{HOST}:{metrics_port}",
        "metrics_mode": "prometheus",
        "disable_system_metrics": "true",  # would start a Python process every minute
        "disable_token_authorization": "true",
        "enable_model_api": "true",
        "max_request_size": MAX_MESSAGE,
        "max_response_size": MAX_MESSAGE,
        "job_queue_size": 10_000,
        "model_store": server.folder / "models",
        "load_models": "m=m1",
    }
    config = server.folder / "config.properties"
    config.write_text("".join(f"{key}={value}\n" for key, value in properties.items()))
    command = [
        environment.prefix / "bin/torchserve",
        "--start",
        "--foreground",
        "--no-config-snapshots",
        f"--ts-config={config}",
        f"--log-config={INSIDE / 'torchserve_log.xml'}",
    ]
    variables |= {"JAVA_HOME": environment.prefix / "lib/jvm", "TEMP": server.folder}
    server.launch(environment, command, grpc_port if protocol == "gRPC" else http_port, **variables)
    server.version = environment.version("torchserve")
    return http_admin_port


class TorchServeImages(Server):
    """Its own image_classifier handler, over HTTP. `file` is TorchScript."""

    not_ready = (OSError,)

    def __init__(self, file, image, batch, cores, scratch):
        self._file, self._image, self._batch = file, image, batch
        super().__init__(cores, scratch)

    def start(self):
        workers, handler = len(self.cores), "torchserve_images.py"
        save_model(self.folder / "models/m1", self._file, 1, handler, workers, self._batch)
        launch(self, "HTTP", OMP_NUM_THREADS=1)
        self.settings = f"{workers} workers of 1 thread, batches of up to {self._batch}"

    def probe(self):
        HttpTarget(self.address, "/predictions/m", [self._image]).answers()


class TorchServe(Peer):
    """With a handler for tensors."""

    method = "/org.pytorch.serve.grpc.inference.InferenceAPIsService/Predictions"

    def start(self):
        self.batch = min(self.batch, LARGEST_BATCH)
        self._add_version(self.model.file, 1)
        self._http_admin_port = launch(self, "gRPC")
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
        save_model(folder, file, number, "torchserve_handler.py", self.workers, self.batch)
        return folder.name

    def _manage(self, verb, path):
        connection = http.client.HTTPConnection(HOST, self._http_admin_port, timeout=PATIENCE)
        connection.request(verb, path)
        response = connection.getresponse()
        text = response.read().decode()
        connection.close()
        if response.status != 200:
            raise RuntimeError(f"TorchServe refused {verb} {path}: {text}")
