"""The models that are measured, each with its requests and Python's answers to them."""

import functools
import random
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from torch import nn
from torch.testing import assert_close

from tests.bench import peers
from tests.support import real_models
from tests.support.modules import save_model
from tests.support.paths import EXAMPLE
from tests.support.wire import outputs_of

CHECKED = 32  # requests
PADDING = """
inputs: {input_ids: {pad: {value: 0}}, attention_mask: {pad: {value: 0}}}
outputs: {last_hidden_state: {trim: 1}}
"""
PROSE = """A model server has two jobs that pull against each other. It must answer every
request quickly, and it must take new weights whenever a trainer has them. Reading half a gigabyte
from the network, checking it, and writing it to a disk all take the same cores that the requests
need. So the work is done at a low priority, in small steps, and nothing that a request touches ever
waits for it. When the new version has answered a few samples correctly, one pointer changes, and
the old version is freed as soon as its last request has left. If the answers turn out to be worse,
an operator goes back with a single command, because the earlier weights are still in memory."""


@dataclass
class Workload:
    module: nn.Module
    script: torch.jit.ScriptModule | None
    requests: list[dict]
    published: str | None = None  # where the built-in architecture's files are
    padded: tuple[str, ...] = ()

    @functools.cached_property
    def answers(self):
        outputs = (self.module(**inputs) for inputs in self.requests[:CHECKED])
        return [dict(each) if isinstance(each, dict) else {"output": each} for each in outputs]

    def size(self):
        return sum(parameter.nbytes for parameter in self.module.parameters())

    def change_one_percent(self):
        """Changes whole matrices, chosen at random, and returns them."""
        room, changed = self.size() // 100, {}
        matrices = [item for item in self.module.named_parameters() if item[1].dim() == 2]
        for name, matrix in random.sample(matrices, len(matrices)):
            if matrix.nbytes <= room:
                changed[name] = matrix.mul_(1 + random.uniform(0.001, 0.002))
                room -= matrix.nbytes
        self.__dict__.pop("answers", None)
        return changed

    def save(self, folder, config="", built_in=False):
        if self.script is None:
            self.module.save_pretrained(folder)
            (folder / "torchd.yaml").write_text(config)
            return folder
        if not built_in:
            return save_model(folder, self.script, config + (PADDING if self.padded else ""))
        folder.mkdir()
        for name in ("config.json", "model.safetensors"):
            shutil.copyfile(real_models.published_folder(self.published) / name, folder / name)
        (folder / "torchd.yaml").write_text(config)
        return folder

    def for_peers(self, folder: Path, max_batch):
        self.script.save(folder / "model.pt")
        convolves = any(isinstance(layer, nn.Conv2d) for layer in self.module.modules())
        example = self.requests[0], self.answers[0]
        return peers.Model(folder / "model.pt", *example, max_batch, self.padded, convolves)

    def check(self, answers):
        assert_close(list(answers)[:CHECKED], self.answers, rtol=1e-4, atol=1e-4)

    def ask(self, daemon):
        """All at once, so that they share batches."""
        calls = [daemon.call("m", inputs) for inputs in self.requests[:CHECKED]]
        return [outputs_of(call.result()) for call in calls]

    def error_of(self, answers):
        """The largest, as a share of an output's norm."""
        return max(
            float((got[name] - right).norm() / right.norm())
            for got, expected in zip(answers, self.answers, strict=True)
            for name, right in expected.items()
        )


def digits():
    module = torch.jit.load(EXAMPLE / "digits/model.pt")
    return Workload(module, module, [{"x": torch.rand(1, 64) * 16}])


def resnet():
    module = real_models.resnet()
    requests = [{"x": torch.randn(1, 3, 224, 224)} for _ in range(8)]
    return Workload(module, real_models.trace(module, requests[0]), requests, real_models.RESNET)


def sentences(model_name):
    """Each length from 8 to 128 tokens, in a shuffled order."""
    tokens = transformers.AutoTokenizer.from_pretrained(model_name)(PROSE)["input_ids"]
    requests = []
    for length in random.Random(0).sample(range(8, 129), 121):
        ids = torch.tensor([[*tokens[: length - 1], tokens[-1]]])
        assert ids.shape[1] == length
        requests.append({"input_ids": ids, "attention_mask": torch.ones_like(ids)})
    return requests


def minilm():
    module, requests = real_models.minilm(), sentences(real_models.MINILM)
    padded = ("input_ids", "attention_mask", "last_hidden_state")
    script = real_models.trace(module, requests[0])
    return Workload(module, script, requests, real_models.MINILM, padded)


def bert(layers, width):
    """Random, and served by the built-in architecture."""
    sizes = {
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_attention_heads": width // 64,
    }
    module = transformers.BertModel(transformers.BertConfig(num_hidden_layers=layers, **sizes))
    return Workload(module.eval(), None, [{"input_ids": torch.randint(30_000, (1, 16))}])


def linear_stack(layers, width):
    module = Stack(layers, width)
    requests = [{"x": torch.randn(1, width)}]
    return Workload(module, real_models.trace(module, requests[0]), requests)


def large_models(scale):
    """Makers of models of about `scale` times 512 MiB."""
    width = 64 * round(12 * scale**0.425)
    layers = (scale * 2**29 // 4 - 30_522 * width) // (12 * width**2)
    return {
        "linear layers": functools.partial(linear_stack, 128, round(128 * scale**0.5) * 8),
        "BERT": functools.partial(bert, layers, width),
    }


class Stack(nn.Module):
    def __init__(self, layers, width):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))

    def forward(self, x):
        for layer in self.layers:
            x = torch.tanh(layer(x))
        return x


class Brief(Stack):
    """Makes `rows` rows' work of a small request."""

    def __init__(self, rows):
        super().__init__(6, 256)
        self.rows = rows

    def forward(self, x):
        return super().forward(x.repeat(self.rows, 1)).mean(0, keepdim=True)


def brief(rows):
    module, requests = Brief(rows), [{"x": torch.randn(1, 256)}]
    return Workload(module, real_models.trace(module, requests[0]), requests)
