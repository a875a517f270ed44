"""Model folders for the device that --device names."""

import copy

import torch
from torch import nn

from tests.support import real_models
from tests.support.exporting import compile_package, program_bytes, save_folder
from tests.support.modules import save_model
from tests.support.paths import BIN

SIMULATED = "privateuseone"  # tests/support/plugins/device.cc, which only the daemon has


def flags_for(device):
    return ("--library", BIN / "libtest_device.so") if device == SIMULATED else ()


class TextClassifier(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        return {"logits": self.model(input_ids=input_ids, attention_mask=attention_mask).logits}


class ImageClassifier(TextClassifier):
    def forward(self, pixel_values):
        return {"logits": self.model(pixel_values=pixel_values).logits}


def wrapped(model):
    """A classifier from transformers, in a form that can be traced and exported."""
    reads_text = model.main_input_name == "input_ids"
    return (TextClassifier if reads_text else ImageClassifier)(model).eval()


def moved(tensors, device):
    return {name: tensor.to(device) for name, tensor in tensors.items()}


def save_classifier(kind, folder, model, example, device, config=""):
    """`example` has two rows or more. The number of rows may vary, and so may a text's length."""
    config = f"device: {device}\n{config}"
    if kind == "eager":
        model.save_pretrained(folder)
        return save_folder(folder, {"torchd.yaml": config})
    module, size = wrapped(model), torch.export.Dim.DYNAMIC
    free = {name: {0: size} | ({1: size} if x.dim() == 2 else {}) for name, x in example.items()}
    if kind == "program":  # exported on the CPU, for the daemon to move
        file = program_bytes(module, (), example, free)
        return save_folder(folder, {"model.pt2": file, "torchd.yaml": config})
    module, example = copy.deepcopy(module).to(device), moved(example, device)
    if kind == "torchscript":
        return save_model(folder, real_models.trace(module, example), config)
    file = compile_package(module, (), example, free, always_keep_tensor_constants=True)
    return save_folder(folder, {"model.pt2": file, "torchd.yaml": config})
