"""TorchServe's handler."""

import logging
from pathlib import Path

from runner import Runner

# Drops the worker's line for each batch, but not the one that carries its metrics.
logging.getLogger().setLevel(logging.WARNING)
logging.getLogger("ts.service").setLevel(logging.INFO)


class Handler:
    def initialize(self, context):
        self._runner = Runner(Path(context.system_properties["model_dir"], "model.pt"))

    def handle(self, requests, _):
        return self._runner.run_packed([request["data"] for request in requests])
