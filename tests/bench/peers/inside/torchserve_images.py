"""TorchServe's own image classifier."""

import torch

# PyPI's torchvision loads its operators only beside a CUDA PyTorch, and needs these two to import.
for operator in ("nms", "qnms"):
    torch.library.define(f"torchvision::{operator}", "(Tensor a, Tensor b, float c) -> Tensor")

from ts.torch_handler import image_classifier  # noqa: E402


class Handler(image_classifier.ImageClassifier):
    pass
