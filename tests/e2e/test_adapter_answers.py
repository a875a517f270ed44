"""LoRA adapters answer as they do in PEFT, which also saves them."""

import pytest
import safetensors.torch
import torch
import transformers
from torch import Tensor, nn
from torch.testing import assert_close

from tests.support import real_models
from tests.support.adapter_bases import CLOSE, IDS, X, ask, check_bert, check_mlp, save_bert
from tests.support.adapters import save_adapter, with_adapter
from tests.support.daemon import until
from tests.support.modules import Mlp, save_model
from tests.support.wire import outputs_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


SETTINGS = {
    "defaults": {},
    "every linear layer": {"target_modules": "all-linear", "lora_alpha": 3},
    "rsLoRA": {"target_modules": ["key", "dense"], "use_rslora": True, "r": 5},
    "patterns": {
        "target_modules": ["query", "value", "dense"],
        "rank_pattern": {"value": 2, r"layer\.1\..*dense": 7, "uery": 1},
        "alpha_pattern": {"0.attention.self.query": 20, "^pooler.dense": 1},
    },
    "some layers": {"layers_to_transform": [1]},
    "biases": {"bias": "all"},
    "biases beside the adapter": {"bias": "lora_only"},
    "norms too": {"modules_to_save": ["LayerNorm"]},
    "torch.save": {"save": {"safe_serialization": False}},
    "embeddings saved": {"save": {"save_embedding_layers": True}},
}


@pytest.mark.parametrize("config", ["", "optimize: false"])
def test_a_built_in_model_answers_as_peft_does(share, models, m, tmp_path, config):
    base = save_bert(models / m, config=config)
    daemon = share()
    for name, settings in SETTINGS.items():
        folder = save_adapter(base, tmp_path / name, **settings)
        daemon.ctl("push", m, folder)
        check_bert(daemon, m, expected := with_adapter(base, folder))
        assert (expected(input_ids=IDS)[0] - base(IDS)[0]).abs().max() > 0.1
    daemon.ctl("activate", m, 1)
    check_bert(daemon, m, base)


@pytest.mark.parametrize("bias", ["none", "all"])
def test_a_classifier_gets_its_own_head(share, models, m, tmp_path, bias):
    base = save_bert(models / m, transformers.BertForSequenceClassification)
    daemon = share()
    for seed in (1, 2):
        folder = save_adapter(base, tmp_path / str(seed), seed, task_type="SEQ_CLS", bias=bias)
        daemon.ctl("push", m, folder, "--label", f"customer-{seed}")
    for seed in (1, 2):
        check_bert(daemon, m, with_adapter(base, tmp_path / str(seed)), label=f"customer-{seed}")


class LastState(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids):
        return self.model(input_ids=input_ids, use_cache=False).last_hidden_state


@pytest.mark.parametrize("config", ["", "optimize: false"])
def test_a_traced_gpt2_takes_transposed_layers(share, models, m, tmp_path, config):
    sizes = {"vocab_size": 20, "n_embd": 16, "n_layer": 2, "n_head": 2, "initializer_range": 0.3}
    base = transformers.GPT2Model(transformers.GPT2Config(**sizes)).eval()
    save_model(models / m, real_models.trace(LastState(base), {"input_ids": IDS}), config)
    folder = save_adapter(
        base, tmp_path / "a", target_modules=["c_attn", "c_proj"], fan_in_fan_out=True
    )
    daemon = share()
    daemon.ctl("push", m, folder)
    expected = with_adapter(base, folder)
    assert_close(daemon.predict(m, input_ids=IDS)["output"], expected(input_ids=IDS)[0], **CLOSE)
    merged = safetensors.torch.load(daemon.pull(m, fitted=True))
    assert_close(merged, LastState(expected.merge_and_unload()).state_dict())


class Twice(Mlp):
    """Runs one layer twice, with other operators after it, and one in F64, which is not packed."""

    def __init__(self):
        super().__init__()
        self.square = nn.Linear(8, 8)
        self.second.double()

    def forward(self, x: Tensor) -> Tensor:
        x = self.square(torch.tanh(self.first(x))).relu()
        return self.second((self.square(x) + x).double())


def test_layers_that_are_reused_or_not_packed_are_adapted_too(share, models, m, tmp_path):
    save_model(models / m, base := Twice(), "samples: [{x: [[1.0, 2.0, 3.0, 4.0]]}]")
    folder = save_adapter(base, tmp_path / "a", target_modules=["first", "square", "second"])
    daemon = share()
    daemon.ctl("push", m, folder)
    check_mlp(daemon, m, with_adapter(base, folder))
    assert "3 layers" in daemon.ctl("describe", m)["optimization"]


def test_a_traced_layer_that_is_called_twice_takes_an_adapter(share, models, m, tmp_path):
    save_model(models / m, torch.jit.trace(base := Twice(), X))
    daemon = share()
    daemon.ctl("push", m, folder := save_adapter(base, tmp_path / "a", target_modules=["square"]))
    check_mlp(daemon, m, with_adapter(base, folder))


def test_layers_with_equal_weights_are_adapted_apart(share, models, m, tmp_path):
    base = nn.Sequential(nn.Linear(4, 96), nn.Linear(96, 96), nn.Linear(96, 96))
    base[2].load_state_dict(base[1].state_dict())
    save_model(models / m, torch.jit.trace(base, X))
    daemon = share()
    daemon.ctl("push", m, folder := save_adapter(base, tmp_path / "a", target_modules=["1"]))
    assert_close(daemon.predict(m, input=X)["output"], with_adapter(base, folder)(X), **CLOSE)


def test_requests_for_different_adapters_share_a_batch(serve, models, tmp_path):
    base = save_bert(models / "m", config="batching: {max_size: 64, max_wait: 100ms}")
    daemon, expected = serve(), {"": base}
    for seed, targets in enumerate([["query"], "all-linear", ["value", "dense"]]):
        folder = save_adapter(base, tmp_path / str(seed), seed, target_modules=targets, r=2 + seed)
        daemon.ctl("push", "m", folder, "--stage", "--label", f"c{seed}")
        expected[f"c{seed}"] = with_adapter(base, folder)
    daemon.predict("m", input_ids=IDS)  # the first request of its form runs alone

    def mix(lengths):
        rows = [torch.randint(20, (1 + i % 2, length)) for i, length in enumerate(lengths)]
        asked = list(zip(expected, rows, strict=True))
        runs = daemon.metric("torchd_batch_size_count")
        calls = [daemon.call("m", {"input_ids": ids}, label=label) for label, ids in asked]
        for call, (label, ids) in zip(calls, asked, strict=True):
            assert_close(outputs_of(call.result()), dict(expected[label](input_ids=ids)), **CLOSE)
        assert [call.result().version for call in calls] == [1, 2, 3, 4]
        return daemon.metric("torchd_batch_size_count") - runs == 1

    for lengths in ([5, 5, 5, 5], [3, 9, 1, 6], [1, 1, 1, 1]):
        until(lambda lengths=lengths: mix(lengths))


def test_a_bf16_module_takes_an_adapter(share, models, m, tmp_path):
    save_model(models / m, base := Mlp().bfloat16())
    folder = save_adapter(base, tmp_path / "a", target_modules=["first", "second"])
    daemon, x = share(), X.bfloat16()
    daemon.ctl("push", m, folder)
    expected = with_adapter(base, folder)(x)
    assert_close(ask(daemon, m, {"x": x})["output"], expected, rtol=0.02, atol=0.02)
    assert (expected - base(x)).abs().max() > 0.2


def test_an_adapter_is_added_beside_a_base_in_int8(share, models, m, tmp_path):
    config = f"precision: int8\nsamples: [{{input_ids: {IDS.tolist()}}}]"
    base = save_bert(models / m, config=config, width=32)
    folder = save_adapter(base, tmp_path / "a", target_modules=["pooler.dense"])
    daemon = share()
    for expected in (base, with_adapter(base, folder)):
        answer = daemon.predict(m, input_ids=IDS)
        pooled = expected.pooler(answer["last_hidden_state"])
        assert (answer["pooler_output"] - pooled).norm() < 0.03 * pooled.norm()
        assert "layers in int" in daemon.ctl("describe", m)["optimization"]
        daemon.ctl("push", m, folder)
    assert (pooled - base.pooler(answer["last_hidden_state"])).norm() > 0.1 * pooled.norm()
