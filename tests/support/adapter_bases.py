"""Small models for adapters to go on, and checks of their answers."""

import torch
import transformers
from torch.testing import assert_close

from tests.support.wire import outputs_of

IDS = torch.tensor([[2, 7, 3, 9, 4], [1, 1, 5, 0, 8]])
X = torch.linspace(-1, 1, 8).reshape(2, 4)
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def bert(kind=transformers.BertModel, width=16):
    sizes = {
        "vocab_size": 20,
        "hidden_size": width,
        "num_hidden_layers": 2,
        "intermediate_size": 24,
    }
    config = transformers.BertConfig(**sizes, num_attention_heads=2, initializer_range=0.3)
    return kind(config).eval()


def save_bert(folder, kind=transformers.BertModel, config="", **options):
    (model := bert(kind, **options)).save_pretrained(folder)
    (folder / "torchd.yaml").write_text(config)
    return model


def ask(daemon, model, inputs, **fields):
    return outputs_of(daemon.call(model, inputs, **fields).result())


def check_bert(daemon, model, expected, **fields):
    answers = ask(daemon, model, {"input_ids": IDS}, **fields)
    assert_close(answers, dict(expected(input_ids=IDS)), **CLOSE)


def check_mlp(daemon, model, expected, **fields):
    assert_close(ask(daemon, model, {"x": X}, **fields)["output"], expected(X), **CLOSE)
