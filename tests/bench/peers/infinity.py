"""Infinity, a server of embedding and reranking models."""

import shutil
import urllib.request

from tests.bench.peers.install import Environment, Unavailable, last_lines
from tests.bench.peers.server import HOST, Server, free_ports


class Infinity(Server):
    """Serves a published model's `files` as "m", with the engine "torch" or "optimum" (ONNX)."""

    not_ready = (OSError,)

    def __init__(self, files, task, engine, batch, cores, scratch):
        self._files, self._task, self._engine, self._batch = files, task, engine, batch
        super().__init__(cores, scratch)

    def start(self):
        environment = Environment("infinity")
        variables = {
            "DO_NOT_TRACK": 1,
            "INFINITY_ANONYMOUS_USAGE_STATS": 0,
            "ORT_DISABLE_TELEMETRY": 1,
            "HF_HUB_OFFLINE": 1,
            "HF_HOME": self.folder / "hub",
            "OMP_NUM_THREADS": len(self.cores),
        }
        shutil.copytree(self._files, self.folder, dirs_exist_ok=True)
        if self._engine == "optimum":
            self._export(environment, variables)
        (port,) = free_ports(1)
        command = [
            environment.prefix / "bin/infinity_emb",
            "v2",
            "--model-id",
            ".",
            "--served-model-name",
            "m",
        ]
        command += ["--engine", self._engine, "--batch-size", self._batch, "--device", "cpu"]
        command += ["--dtype", "float32", "--host", HOST, "--port", port, "--log-level", "warning"]
        command += ["--no-model-warmup", "--no-bettertransformer", "--pooling-method", "mean"]
        self.launch(environment, command, port, **variables)
        self.version = environment.version("infinity_emb")
        self.settings = f"F32, batches of up to {self._batch}"

    def probe(self):
        urllib.request.urlopen(f"http://{self.address}/health").close()

    def _export(self, environment, variables):
        command = [environment.prefix / "bin/optimum-cli", "export", "onnx", "--model", "."]
        command += ["--task", self._task, "--library-name", "transformers", "exported"]
        with (self.folder / "log").open("w") as log:
            streams = {"stdout": log, "stderr": log}
            status = environment.start(
                command, self.cores, self.folder, variables, **streams
            ).wait()
        if status != 0:
            raise Unavailable(f"Infinity:\n{last_lines((self.folder / 'log').read_text())}")
        # Its ONNX engine finds a local model only in the working directory.
        (self.folder / "exported/model.onnx").rename(self.folder / "model.onnx")
