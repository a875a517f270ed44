"""The model.py of Triton's Python backend.

Tensors cross by DLPack, with no copy. The backend's own NumPy calls give empty arrays with NumPy 2.
"""

from pathlib import Path

import numpy as np
import torch
import triton_python_backend_utils as backend
from runner import Runner


def to_tensor(name, array):
    # NumPy's own capsule would log an error each time the backend took one.
    return backend.Tensor.from_dlpack(name, torch.to_dlpack(torch.from_numpy(array)))


class TritonPythonModel:
    def initialize(self, _):
        self._runner = Runner(Path(__file__).with_name("model.pt"))

    def execute(self, requests):
        inputs, outputs = self._runner.inputs.names, self._runner.outputs.names
        arrays = [
            [np.from_dlpack(backend.get_input_tensor_by_name(request, name)) for name in inputs]
            for request in requests
        ]
        return [
            backend.InferenceResponse(list(map(to_tensor, outputs, answer)))
            for answer in self._runner.run(arrays)
        ]
