"""ONNX Runtime with no server: a helper process calls it in a loop, and times itself."""

import contextlib
import json
import subprocess
import tempfile
from pathlib import Path

import torch

from tests.bench.peers.install import INSIDE, Environment, Unavailable, last_lines


class OnnxRuntime(contextlib.ExitStack):
    """`module` is the eager form of `model`: torch.export cannot read TorchScript."""

    def __init__(self, module, model, requests, cores, scratch):
        super().__init__()
        environment = Environment("onnxruntime")
        self.version = environment.version("onnxruntime")
        try:
            self._folder = Path(self.enter_context(tempfile.TemporaryDirectory(dir=scratch)))
            self._save(module, model, requests)
            with (self._folder / "log").open("w") as log:
                streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
                command = [environment.python, INSIDE / "onnx_loop.py"]
                self._process = environment.start(
                    command, cores, self._folder, {"ORT_DISABLE_TELEMETRY": 1}, **streams
                )
            self.enter_context(self._process)
            self.callback(self._process.kill)
            self._ask("export")
        except BaseException:
            self.close()
            raise

    def answers(self, rows=1):
        """The answer to each request, from the calls that `rate` makes for these `rows`."""
        self._ask("save_answers", rows)
        return torch.load(self._folder / "answers.pt")

    def rate(self, seconds, rows, loops, threads):
        """Requests per second from `loops` callers, each with `threads` threads for its calls."""
        return self._ask("rate", seconds, rows, loops, threads)

    def take_items(self, items, tokenizer=None, max_length=None):
        """Makes `rate_of_items` start from these texts, pairs of texts or image files.

        Returns the first output for each of them.
        """
        torch.save(items, self._folder / "items.pt")
        return self._ask("take_items", tokenizer and str(tokenizer), max_length)

    def rate_of_items(self, seconds, rows, loops, threads):
        return self._ask("rate_of_items", seconds, rows, loops, threads)

    def _save(self, module, model, requests):
        # Two rows, because torch.export takes a dimension of 1 for a constant.
        example = tuple(torch.cat([tensor, tensor]) for tensor in model.inputs.values())
        free = torch.export.Dim.DYNAMIC
        shapes = [
            {0: free, 1: free} if name in model.padded else {0: free} for name in model.inputs
        ]
        program = torch.export.export(module, example, dynamic_shapes=shapes)
        torch.export.save(program, self._folder / "model.pt2")
        job = {
            "inputs": model.describe(model.inputs),
            "outputs": model.describe(model.outputs),
            "requests": [[request[name] for name in model.inputs] for request in requests],
        }
        torch.save(job, self._folder / "job.pt")

    def _ask(self, *command):
        self._process.stdin.write(f"{json.dumps(command)}\n".encode())
        self._process.stdin.flush()
        if not (reply := self._process.stdout.readline()):
            raise Unavailable(f"ONNX Runtime:\n{last_lines((self._folder / 'log').read_text())}")
        return json.loads(reply)
