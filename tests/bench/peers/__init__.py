"""Other ways to serve a model, each installed on first use and started at its best settings.

`inside/` holds the code that runs in their environments, which `environments/` describes.
"""

from tests.bench.peers.grpcio import Grpcio
from tests.bench.peers.infinity import Infinity
from tests.bench.peers.install import Unavailable
from tests.bench.peers.mlserver import MLServer
from tests.bench.peers.model import Model
from tests.bench.peers.onnx import OnnxRuntime as onnx_runtime
from tests.bench.peers.peer import Peer
from tests.bench.peers.runtimes import RUNTIMES, Runtime, Speed
from tests.bench.peers.torchserve import TorchServe, TorchServeImages
from tests.bench.peers.triton import Triton

__all__ = [
    "PEERS",
    "RUNTIMES",
    "Infinity",
    "Model",
    "Peer",
    "Runtime",
    "Speed",
    "TorchServeImages",
    "Unavailable",
    "onnx_runtime",
]

PEERS = {
    "Triton": Triton,
    "TorchServe": TorchServe,
    "MLServer": MLServer,
    "Python grpcio": Grpcio,
}
