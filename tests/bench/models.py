"""Published models in each form that torchd can serve them in, beside ONNX Runtime."""

from functools import partial

import torch
import transformers
from torch import nn

import torchd
from tests.bench import serving, workloads
from tests.support import real_models


class ImageModel(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, pixel_values):
        return dict(self.model(pixel_values=pixel_values))


def published(name, task=""):
    model = getattr(transformers, f"AutoModel{task}").from_pretrained(name).eval()
    if model.main_input_name == "pixel_values":
        module, padded = ImageModel(model), ()
        requests = [{"pixel_values": torch.randn(1, 3, 224, 224)} for _ in range(4)]
    else:
        module, padded = real_models.Encoder(model), ("input_ids", "attention_mask")
        padded += () if task else ("last_hidden_state",)
        requests = workloads.sentences(name)
    # A trace keeps the branches of its example, so that is the longest request.
    example = max(requests, key=lambda inputs: next(iter(inputs.values())).numel())
    script = real_models.trace(module.eval(), example)
    return workloads.Workload(module, script, requests, name, padded)


MODELS = {
    "ResNet-18": workloads.resnet,
    "MiniLM": workloads.minilm,
    "DistilBERT": partial(published, real_models.SENTIMENT, "ForSequenceClassification"),
    "MPNet": partial(published, "sentence-transformers/all-mpnet-base-v2"),
    "ModernBERT": partial(published, "answerdotai/ModernBERT-base"),
    "ViT": partial(published, "google/vit-base-patch16-224", "ForImageClassification"),
    "DINOv2": partial(published, "facebook/dinov2-small"),
    "ResNet-50": partial(published, "microsoft/resnet-50", "ForImageClassification"),
}


def compare_forms(bench, title, work):
    folders = {name: bench.new_folder() / "m" for name in ("built-in", "program", "TorchScript")}
    work.save(folders["built-in"], "batching: false", built_in=True)
    rows = {name: value.repeat_interleave(2, 0) for name, value in work.requests[0].items()}
    free = {name: {0: "rows"} | ({1: "length"} if work.padded else {}) for name in rows}
    torchd.export(work.module, rows, folders["program"], dynamic=free)
    folders["TorchScript"].mkdir()
    work.script.save(folders["TorchScript"] / "model.pt")
    daemons = {name: bench.start(folder) for name, folder in folders.items()}

    def check(answers):
        assert work.error_of(list(answers)[: workloads.CHECKED]) < 1e-4

    for daemon in daemons.values():
        check(work.ask(daemon))
    targets = {name: bench.target_of(daemon, work.requests) for name, daemon in daemons.items()}
    # ONNX Runtime fails in the RotaryEmbedding operator of that model's export.
    onnx = {} if title == "ModernBERT" else serving.onnx_runtime(bench, work, check)
    bench.compare(
        f"{title}: requests per second",
        serving.rates(targets, in_flight=4) | onnx,
        {"TorchScript": ["TorchScript"]} | ({"ONNX Runtime": list(onnx)} if onnx else {}),
        best=max,
    )
    for daemon in daemons.values():
        daemon.stop()


def models(bench):
    for title, load in bench.chosen(MODELS):
        compare_forms(bench, title, load())
