"""ONNX Runtime in-process, on batches of any size and length, or on texts and images."""

import torch

from tests.bench.peers.helper import Helper


class OnnxRuntime(Helper):
    """`module` is the eager form of `model`: torch.export cannot read TorchScript."""

    def __init__(self, module, model, requests, cores, scratch):
        super().__init__("onnxruntime", "onnx_loop.py", cores, scratch)
        self._save(module, model, requests)
        self.ask("export")

    def answers(self, rows=1):
        """The answer to each request, from the calls that `rate` makes for these `rows`."""
        self.ask("save_answers", rows)
        return torch.load(self.folder / "answers.pt")

    def rate(self, seconds, rows, loops, threads):
        """Requests per second from `loops` callers, each with `threads` threads for its calls."""
        return self.ask("rate", seconds, rows, loops, threads)

    def take_items(self, items, tokenizer=None, max_length=None):
        """Makes `rate_of_items` start from these texts, pairs of texts or image files.

        Returns the first output for each of them.
        """
        torch.save(items, self.folder / "items.pt")
        return self.ask("take_items", tokenizer and str(tokenizer), max_length)

    def rate_of_items(self, seconds, rows, loops, threads):
        return self.ask("rate_of_items", seconds, rows, loops, threads)

    def _save(self, module, model, requests):
        # Two rows, because torch.export takes a dimension of 1 for a constant.
        example = tuple(torch.cat([tensor, tensor]) for tensor in model.inputs.values())
        free = torch.export.Dim.DYNAMIC
        shapes = [
            {0: free, 1: free} if name in model.padded else {0: free} for name in model.inputs
        ]
        program = torch.export.export(module, example, dynamic_shapes=shapes)
        torch.export.save(program, self.folder / "model.pt2")
        job = {
            "inputs": model.describe(model.inputs),
            "outputs": model.describe(model.outputs),
            "requests": [[request[name] for name in model.inputs] for request in requests],
        }
        torch.save(job, self.folder / "job.pt")
