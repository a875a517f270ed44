"""ONNX Runtime and OpenVINO in-process, each compiled for the one shape of a model's requests."""

from typing import NamedTuple

import torch

from tests.bench.peers.helper import Helper

RUNTIMES = {
    "ONNX Runtime": ("onnxruntime", "onnx_fixed.py"),
    "OpenVINO": ("openvino", "openvino_fixed.py"),
}


class Speed(NamedTuple):
    rate: float  # requests per second
    cpu: float  # for each request, in milliseconds
    p50: float


class Runtime(Helper):
    """`work` has one output. `precision` is as in torchd's config; int8 is fit to 64 requests."""

    def __init__(self, name, work, precision, cores, scratch):
        super().__init__(*RUNTIMES[name], cores, scratch)
        requests = [tuple(request.values()) for request in work.requests]
        work.script.save(self.folder / "model.pt")
        torch.save(requests, self.folder / "requests.pt")
        # Only ONNX's newer exporter keeps attention as one operator.
        if name == "ONNX Runtime" and "attention" in str(work.script.inlined_graph):
            program = torch.export.export(work.module, requests[0])
            torch.export.save(program, self.folder / "model.pt2")
        self.form = self.ask("load", precision)
        self.answers = [{"output": each} for each in torch.load(self.folder / "answers.pt")]

    def measure(self, seconds, loops, threads):
        return Speed(*self.ask("measure", seconds, loops, threads))
