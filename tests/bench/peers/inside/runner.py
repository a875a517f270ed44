"""Runs a TorchScript file. Every peer's handler calls this, so only serving differs."""

import json
import os
import warnings

import torch
from layout import Layout
from padding import group_by_length, row_of, stack

warnings.filterwarnings("ignore", "The given NumPy array is not writable")


class Runner:
    def __init__(self, file):
        model = json.loads(os.environ["PEER_MODEL"])
        self.inputs, self.outputs = Layout(model["inputs"]), Layout(model["outputs"])
        self._module = torch.jit.load(file, map_location="cpu").eval()
        if model["optimize"]:
            self._module = torch.jit.optimize_for_inference(self._module)

    def run_packed(self, requests):
        answers = self.run([self.inputs.unpack(request) for request in requests])
        return [self.outputs.pack(answer) for answer in answers]

    def run(self, requests):
        """Answers requests of one row. Each request and each answer is a list of arrays."""
        if not any(self.inputs.padded):
            outputs = self._forward(requests)
            return [[output[i : i + 1] for output in outputs] for i in range(len(requests))]
        first = self.inputs.padded.index(True)
        lengths = [request[first].shape[1] for request in requests]
        answers = [None] * len(requests)
        for group in group_by_length(lengths):
            outputs = self._forward([requests[index] for index in group])
            for row, index in enumerate(group):
                answers[index] = [
                    row_of(output, row, lengths[index] if padded else None)
                    for output, padded in zip(outputs, self.outputs.padded, strict=True)
                ]
        return answers

    def _forward(self, requests):
        batches = map(stack, zip(*requests, strict=True), self.inputs.padded)
        with torch.inference_mode():
            result = self._module.forward(*map(torch.from_numpy, batches))
        if isinstance(result, dict):
            return [result[name].numpy() for name in self.outputs.names]
        return [result.numpy()]
