"""Published models, downloaded from Hugging Face."""

import importlib
from pathlib import Path

import torch
import transformers
from huggingface_hub import hf_hub_download, snapshot_download
from torch import nn

GPT2 = "distilbert/distilgpt2"
RESNET = "timm/resnet18.a1_in1k"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


# timm and transformers' models import torchvision, whose PyPI build loads its operators only beside
# a CUDA PyTorch and fails to import without these two. Nothing here uses either.
for operator in () if torch.version.cuda else ("nms", "qnms"):
    torch.library.define(f"torchvision::{operator}", "(Tensor a, Tensor b, float c) -> Tensor")

library = importlib.import_module  # for what must be imported after that


def published_checkpoint(name):
    return Path(hf_hub_download(name, "model.safetensors"))


def published_folder(name):
    return Path(snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"]))


def resnet(pretrained=True):
    return library("timm").create_model(f"hf_hub:{RESNET}", pretrained=pretrained).eval()


class Encoder(nn.Module):
    """The wrapper that a transformers model needs for tracing."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        return dict(self.model(input_ids=input_ids, attention_mask=attention_mask))


def minilm(pretrained=True):
    if pretrained:
        return Encoder(transformers.AutoModel.from_pretrained(MINILM)).eval()
    return Encoder(
        transformers.AutoModel.from_config(transformers.AutoConfig.from_pretrained(MINILM))
    ).eval()


def tokenize(*sentences):
    tokens = transformers.AutoTokenizer.from_pretrained(MINILM)(
        list(sentences), padding=True, return_tensors="pt"
    )
    return {name: tokens[name] for name in ("input_ids", "attention_mask")}


def trace(module, inputs):
    with torch.no_grad():
        return torch.jit.trace(module, tuple(inputs.values()), strict=False, check_trace=False)
