"""LoRA adapters as PEFT saves them, and PEFT's own answers."""

import copy

import torch

from tests.support.real_models import library

peft = library("peft")


def save_adapter(base, folder, seed=0, size=0.3, save=None, **settings):
    """Stands in for training: everything that would be trained changes. `base` is left alone."""
    torch.manual_seed(seed)
    model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(**{"r": 4} | settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.add_(torch.randn_like(parameter) * size)
    model.save_pretrained(folder, **save or {})
    return folder


def with_adapter(base, folder):
    return peft.PeftModel.from_pretrained(copy.deepcopy(base), folder).eval()
