"""ONNX Runtime on batches of any size and length, or on texts and images."""

import itertools
import math
import random
import time
from concurrent.futures import ThreadPoolExecutor

import onnxruntime
import torch
from commands import obey
from layout import Layout
from padding import row_of, stack
from preparing import Texts, images

WINDOW = 32  # the requests that a server would have in hand to sort


class Loop:
    def export(self):
        job = torch.load("job.pt")
        self._inputs, self._outputs = Layout(job["inputs"]), Layout(job["outputs"])
        self._requests = [[tensor.numpy() for tensor in request] for request in job["requests"]]
        self._sessions = {}
        torch.onnx.export(
            torch.export.load("model.pt2"),
            f="model.onnx",
            input_names=self._inputs.names,
            output_names=self._outputs.names,
            opset_version=23,  # the first with a fused Attention
        )

    def save_answers(self, rows):
        answers = [None] * len(self._requests)
        for indices, feed in self._calls(rows):
            outputs = self._session(0, 1).run(self._outputs.names, feed)
            for row, index in enumerate(indices):
                answers[index] = {
                    name: torch.tensor(row_of(output, row, self._length(index) if padded else None))
                    for name, output, padded in zip(
                        self._outputs.names, outputs, self._outputs.padded, strict=True
                    )
                }
        torch.save(answers, "answers.pt")

    def rate(self, seconds, rows, loops, threads):
        feeds = [feed for _, feed in self._calls(rows)]
        # Sorted, the short ones would come first, and a run that ends midway would favour them.
        random.Random(0).shuffle(feeds)
        rotation = itertools.cycle(feeds)

        def step(session):
            session.run(None, next(rotation))
            return rows

        return self._rate(step, seconds, loops, threads)

    def take_items(self, tokenizer, max_length):
        self._items = torch.load("items.pt")
        self._prepare = Texts(tokenizer, max_length) if tokenizer else images
        session = self._session(0, 1)
        feeds = (feed for item in self._items for feed in self._prepare([item], 1))
        return [session.run(None, feed)[0][0].tolist() for feed in feeds]

    def rate_of_items(self, seconds, rows, loops, threads):
        size = WINDOW if isinstance(self._prepare, Texts) else rows
        windows = itertools.cycle(itertools.batched(self._items, size, strict=True))

        def step(session):
            for feed in self._prepare(next(windows), rows):
                session.run(None, feed)
            return size

        return self._rate(step, seconds, loops, threads)

    def _rate(self, step, seconds, loops, threads):
        """`step` runs some requests in a session, and returns their number."""
        sessions = [self._session(loop, threads) for loop in range(loops)]
        for session in sessions:
            step(session)
        start = time.perf_counter()

        def rate_of(session):
            answered = 0
            while (taken := time.perf_counter() - start) < seconds:
                answered += step(session)
            return answered / taken

        with ThreadPoolExecutor(loops) as pool:
            return sum(pool.map(rate_of, sessions))

    def _length(self, index):
        padded = itertools.compress(self._requests[index], self._inputs.padded)
        return max((array.shape[1] for array in padded), default=0)

    def _calls(self, rows):
        """The requests of each call, by index, and its inputs."""
        count, order = len(self._requests), []
        for first in range(0, count, WINDOW):
            order += sorted(range(first, min(first + WINDOW, count)), key=self._length)
        # Repeats the requests until every call is full.
        order *= rows // math.gcd(count, rows)
        for indices in (order[first : first + rows] for first in range(0, len(order), rows)):
            columns = zip(*(self._requests[index] for index in indices), strict=True)
            batches = map(stack, columns, self._inputs.padded)
            yield indices, dict(zip(self._inputs.names, batches, strict=True))

    def _session(self, loop, threads):
        # Loops of one thread share a session and so its weights. Others each need their own pool.
        key = (loop if threads > 1 else 0, threads)
        if key not in self._sessions:
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = threads
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
            # That fusion makes MiniLM a tenth slower, and onnxruntime.transformers adds nothing.
            self._sessions[key] = onnxruntime.InferenceSession(
                "model.onnx", options, disabled_optimizers=["SkipLayerNormFusion"]
            )
        return self._sessions[key]


if __name__ == "__main__":
    obey(Loop())
