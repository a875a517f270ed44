"""Triton: the server in PyTriton's wheel, with the model in its Python backend.

No PyPI package has the PyTorch backend. PyTriton's own API is left out, since it would add a hop
over ZeroMQ to each batch.
"""

import shutil

import numpy as np
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2, service_pb2
from tritonclient.utils import np_to_triton_dtype

from tests.bench.peers.install import INSIDE, Environment
from tests.bench.peers.peer import Peer
from tests.bench.peers.server import HOST, free_ports

SERVICE = "/inference.GRPCInferenceService"
BUNDLED = "nvidia_pytriton.libs"


class Triton(Peer):
    method = f"{SERVICE}/ModelInfer"

    def start(self):
        environment = Environment("triton", PIP_NO_DEPS="1")
        home = environment.packages / "pytriton/tritonserver"
        self._model_folder, self._number = self.folder / "models/m", 0
        self._add_version(self.model.file)
        (self._model_folder / "config.pbtxt").write_text(self._config())
        backend = self._assemble_backend(environment, home)
        port, metrics_port = free_ports(2)
        command = [
            home / "bin/tritonserver",
            f"--model-repository={self._model_folder.parent}",
            f"--backend-directory={backend.parent}",
            "--model-control-mode=explicit",
            "--load-model=m",
            "--disable-auto-complete-config",
            "--allow-http=false",
            f"--grpc-address={HOST}",
            f"--grpc-port={port}",
            f"--metrics-address={HOST}",
            f"--metrics-port={metrics_port}",
            "--allow-gpu-metrics=false",
            "--log-info=false",
        ]
        folders = [backend, environment.prefix / "lib", environment.packages / BUNDLED]
        libraries = ":".join(map(str, folders))
        self.launch(
            environment, command, port, PYTHONHOME=environment.prefix, LD_LIBRARY_PATH=libraries
        )
        self._wheel = environment.version("nvidia-pytriton")
        self.settings = f"Python backend, {self.sizes()}"

    @property
    def version(self):
        reply = self.call(f"{SERVICE}/ServerMetadata", b"")
        server = service_pb2.ServerMetadataResponse.FromString(reply).version
        return f"{server} (nvidia-pytriton {self._wheel})"

    def reload(self, file):
        self._add_version(file)
        request = service_pb2.RepositoryModelLoadRequest(model_name="m")
        self.call(f"{SERVICE}/RepositoryModelLoad", request.SerializeToString())

    def encode(self, inputs):
        request = service_pb2.ModelInferRequest(model_name="m")
        for name, tensor in inputs.items():
            array = tensor.numpy()
            datatype = np_to_triton_dtype(array.dtype)
            shape = array.shape if array.ndim > 1 else (1, 1)
            request.inputs.add(name=name, datatype=datatype, shape=shape)
            request.raw_input_contents.append(array.tobytes())
        return request.SerializeToString()

    def decode(self, reply):
        response = service_pb2.ModelInferResponse.FromString(reply)
        names = [output.name for output in response.outputs]
        data = dict(zip(names, response.raw_output_contents, strict=True))
        return super().decode(b"".join(data[name] for name in self.outputs.names))

    def _assemble_backend(self, environment, home):
        backend = shutil.copytree(home / "backends/python", self.folder / "backends/python")
        shutil.copy(home / "python_backend_stubs/3.13/triton_python_backend_stub", backend)
        # The stub embeds the wheel's own build of Python, which dies at start in this environment.
        # Give it the environment's under that name.
        [bundled] = environment.packages.glob(f"{BUNDLED}/libpython3-*.13.so.1.0")
        (backend / bundled.name).symlink_to(environment.prefix / "lib/libpython3.13.so.1.0")
        return backend

    def _add_version(self, file):
        self._number += 1
        folder = self._model_folder / str(self._number)
        shutil.copytree(INSIDE, folder)  # the stub ignores PYTHONPATH
        self.place(file, folder)
        (folder / "triton_model.py").rename(folder / "model.py")

    def _config(self):
        config = model_config_pb2.ModelConfig(backend="python", max_batch_size=self.batch)
        config.instance_group.add(kind="KIND_CPU", count=self.workers)
        if self.batch > 1:
            config.dynamic_batching.max_queue_delay_microseconds = 0
        for entries, layout in ((config.input, self.inputs), (config.output, self.outputs)):
            for name, dtype, shape in layout.tensors:
                data_type = f"TYPE_{np_to_triton_dtype(np.dtype(dtype))}"
                entry = entries.add(name=name, data_type=data_type, dims=shape[1:] or [1])
                if len(shape) == 1:  # Triton wants a dimension besides the batch's
                    entry.reshape.SetInParent()
        for entry in config.input:
            entry.allow_ragged_batch = entry.name in self.model.padded
        return text_format.MessageToString(config)
