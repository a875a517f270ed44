"""What a contender is asked to serve."""

from dataclasses import dataclass
from pathlib import Path

import torch


@dataclass(frozen=True)
class Model:
    file: Path  # TorchScript
    inputs: dict[str, torch.Tensor]  # a request of one row, in forward's argument order
    outputs: dict[str, torch.Tensor]  # its answer; a lone tensor is named "output"
    max_batch: int  # 1 turns batching off and tunes for latency
    # The inputs and outputs whose dimension 1 varies. Within a request they share one length.
    padded: tuple[str, ...] = ()
    # Has the servers apply torch.jit.optimize_for_inference at each load, which none does by
    # default. It speeds up ResNet-18, and slows down MiniLM.
    optimize: bool = False

    def describe(self, tensors):
        """The name, NumPy type and shape of each tensor, with -1 for a length that varies."""
        return [
            (
                name,
                tensor.detach().numpy().dtype.name,
                [-1 if i == 1 and name in self.padded else n for i, n in enumerate(tensor.shape)],
            )
            for name, tensor in tensors.items()
        ]
