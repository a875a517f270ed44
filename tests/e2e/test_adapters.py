"""LoRA adapters as versions. PEFT saves each adapter, and gives the answers to expect."""

import json
import shutil

import pytest
import safetensors.torch
import torch
import transformers
from torch import Tensor, nn
from torch.testing import assert_close

import torchd
from tests.support import real_models
from tests.support.adapters import peft, save_adapter, with_adapter
from tests.support.checks import refused
from tests.support.daemon import until
from tests.support.files import write
from tests.support.modules import Mlp, Tied, save_model
from tests.support.wire import admin_pb, outputs_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

IDS = torch.tensor([[2, 7, 3, 9, 4], [1, 1, 5, 0, 8]])
X = torch.linspace(-1, 1, 8).reshape(2, 4)
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def bert(kind=transformers.BertModel):
    sizes = {"vocab_size": 20, "hidden_size": 16, "num_hidden_layers": 2, "intermediate_size": 24}
    config = transformers.BertConfig(**sizes, num_attention_heads=2, initializer_range=0.3)
    return kind(config).eval()


def save_bert(folder, kind=transformers.BertModel, config=""):
    (model := bert(kind)).save_pretrained(folder)
    (folder / "torchd.yaml").write_text(config)
    return model


def ask(daemon, model, inputs, **fields):
    return outputs_of(daemon.call(model, inputs, **fields).result())


def check_bert(daemon, model, expected, **fields):
    answers = ask(daemon, model, {"input_ids": IDS}, **fields)
    assert_close(answers, dict(expected(input_ids=IDS)), **CLOSE)


def check_mlp(daemon, model, expected, **fields):
    assert_close(ask(daemon, model, {"x": X}, **fields)["output"], expected(X), **CLOSE)


def memory_of(daemon, model):
    listed = daemon.admin.GetMemory(admin_pb.GetMemoryRequest()).versions
    return {each.version: each for each in listed if each.model == model}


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


def test_a_real_model_s_adapters_cost_their_own_size_and_survive_a_restart(
    serve, models, state, tmp_path
):
    (models / "m").mkdir()
    for name in ("config.json", "model.safetensors"):
        shutil.copy(real_models.published_folder(real_models.MINILM) / name, models / "m")
    base = transformers.AutoModel.from_pretrained(real_models.MINILM).eval()
    tokens = real_models.tokenize("A label for each customer.", "Short")
    folders = [save_adapter(base, tmp_path / str(i), i, size=0.05, r=8) for i in range(3)]
    size = (folders[0] / "adapter_model.safetensors").stat().st_size
    daemon = serve()
    with torchd.Client(daemon.address) as client:
        for i, folder in enumerate(folders):
            client.push("m", folder, stage=True, labels=f"c{i}")
    stored = sum(file.stat().st_size for file in (state / "store").rglob("*") if file.is_file())
    assert stored < (models / "m/model.safetensors").stat().st_size + 3 * 1.5 * size
    daemon.stop()

    daemon = serve()
    for i, folder in enumerate(folders):
        expected = with_adapter(base, folder)(**tokens)
        assert_close(ask(daemon, "m", tokens, label=f"c{i}"), dict(expected), **CLOSE)
        assert 0.9 * size < memory_of(daemon, "m")[i + 2].added_bytes <= size
        assert size <= daemon.versions("m")[i + 2].added_bytes < 1.1 * size


def test_an_adapter_is_pulled_as_it_came_or_merged(share, models, m, tmp_path):
    save_model(models / m, base := Mlp())
    folder = save_adapter(
        base, tmp_path / "a", target_modules=["first"], modules_to_save=["second"]
    )
    daemon = share()
    daemon.ctl("push", m, folder / "adapter_model.safetensors")
    info = daemon.versions(m)[2]
    assert (info.is_adapter, info.base_version) == (True, 1)

    daemon.ctl("pull", m, "-o", f"{tmp_path}/by-torchctl/")
    with torchd.Client(daemon.address) as client:
        client.download(m, f"{tmp_path}/by-python/")
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        for copy in ("by-torchctl", "by-python"):
            assert (tmp_path / copy / name).read_bytes() == (folder / name).read_bytes()

    merged = with_adapter(base, folder).merge_and_unload()
    assert_close(safetensors.torch.load(daemon.pull(m, fitted=True)), dict(merged.state_dict()))
    daemon.ctl("export", m, "-o", tmp_path / "merged.pt")
    assert_close(torch.jit.load(tmp_path / "merged.pt")(X), merged(X))
    changed = daemon.run_ctl("diff", m, 1, 2).stdout
    assert "first.weight" in changed
    assert "first.bias" not in changed


def test_an_adapter_is_gated_rolled_back_and_keeps_its_base(share, models, m, tmp_path):
    base, other = Mlp(), Mlp(1)
    save_model(models / m, base, "keep_warm: 0\nretention: {max_versions: 1}")
    mild = save_adapter(base, tmp_path / "mild", target_modules=["first"])
    daemon = share()
    daemon.ctl("push", m, mild, "--label", "customer")
    daemon.ctl(
        "push", m, wild := save_adapter(base, tmp_path / "wild", 1, 9, target_modules=["second"])
    )
    check_mlp(daemon, m, with_adapter(base, wild))  # in place of the first adapter
    assert "--base" in daemon.refusal(
        "push", m, write(tmp_path / "part.safetensors", {"first.bias": torch.ones(8)}), "--partial"
    )
    daemon.ctl("rollback", m)
    check_mlp(daemon, m, with_adapter(base, mild))

    for _ in range(3):
        latest = daemon.push(m, other.state_dict()).version
    check_mlp(daemon, m, other)
    assert list(daemon.versions(m)) == [1, 2, latest - 1, latest]
    daemon.ctl("canary", m, daemon.ctl("push", m, wild, "--base", 1, "--stage")["version"], 100)
    check_mlp(daemon, m, with_adapter(base, wild))
    daemon.ctl("label", m, "customer", "--remove")
    for _ in range(3):
        daemon.push(m, other.state_dict(), labels=["latest"])
    daemon.push(m, other.state_dict(), stage=True)
    assert not {1, 2} & set(daemon.versions(m))

    gate = {
        "inputs": {"x": X.tolist()},
        "outputs": {"output": other(X).tolist()},
        "tolerance": 0.01,
    }
    (models / m / "torchd.yaml").write_text(json.dumps({"gates": [gate]}))
    daemon.ctl("load", m)
    assert "gate" in daemon.refusal("push", m, wild)


def test_a_model_folder_serves_the_adapter_beside_its_weights(serve, models, tmp_path):
    base = save_bert(models / "m")
    save_adapter(base, models / "m", 1)
    save_model(models / "script", mlp := Mlp())
    save_adapter(mlp, models / "script", target_modules=["first"])
    daemon = serve("--allow-module-upload")
    check_bert(daemon, "m", first := with_adapter(base, models / "m"))
    check_mlp(daemon, "script", with_adapter(mlp, models / "script"))
    assert not daemon.info("m").passed_over

    daemon.ctl("push", "copy", models / "m", "--create")
    check_bert(daemon, "copy", first)
    save_adapter(base, models / "m", 2)
    until(lambda: daemon.info("m").current_version == 2)
    check_bert(daemon, "m", second := with_adapter(base, models / "m"))
    daemon.ctl("push", "copy", models / "m/model.safetensors")
    check_bert(daemon, "copy", second)
    (models / "m/adapter_config.json").unlink()
    until(lambda: daemon.info("m").current_version == 3)
    check_bert(daemon, "m", base)


def test_a_source_of_adapters_goes_on_the_folder_s_weights(serve, models):
    base = save_bert(models / "m", config="source: run")
    run = models / "m/run"
    save_adapter(base, run / "checkpoint-1", 1)
    daemon = serve()
    check_bert(daemon, "m", with_adapter(base, run / "checkpoint-1"))
    for version, folder in ((2, run / "checkpoint-2"), (3, run)):
        save_adapter(base, folder, version)
        until(lambda version=version: daemon.info("m").current_version == version)
        check_bert(daemon, "m", with_adapter(base, folder))
    daemon.stop()
    daemon = serve()
    daemon.wait_for_polls(models)
    assert list(daemon.versions("m")) == [1, 2, 3]
    check_bert(daemon, "m", with_adapter(base, run))


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"lora_bias": True}, "'lora_bias'"),
        ({"init_lora_weights": "pissa"}, "'pissa'"),
        ({"trainable_token_indices": [1]}, "'trainable_token_indices'"),
        ({"target_modules": ["word_embeddings"]}, "lora_embedding_A"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(share, models, m, tmp_path, settings, named):
    base = save_bert(models / m)
    daemon = share()
    assert named in daemon.refusal("push", m, save_adapter(base, tmp_path / "a", **settings))
    assert list(daemon.versions(m)) == [1]


def test_an_adapter_that_does_not_fit_is_refused(share, models, m, tmp_path):
    base = save_bert(models / m)
    good = save_adapter(base, tmp_path / "good")
    config = json.loads((good / "adapter_config.json").read_text())
    tensors = safetensors.torch.load_file(good / "adapter_model.safetensors")
    first, *_ = tensors
    daemon = share()

    def refusal(settings=None, weights=tensors):
        write(tmp_path / "bad/adapter_model.safetensors", weights)
        (tmp_path / "bad/adapter_config.json").write_text(json.dumps(config | (settings or {})))
        return daemon.refusal("push", m, tmp_path / "bad", "--ignore", "*")

    assert "expected a rank of 8" in refusal({"r": 8})
    assert "lora_alpha is" in refusal({"lora_alpha": "8"})
    assert "'use_tomorrow'" in refusal({"use_tomorrow": True})
    for narrower in (
        {"target_modules": ["query"]},
        {"exclude_modules": ".*value"},
        {"layers_to_transform": 0},
    ):
        assert "is left out by" in refusal(narrower)
    assert "cannot be read" in refusal({"rank_pattern": {"(": 2}})
    assert "NaN" in refusal(weights=tensors | {first: tensors[first] * torch.nan})
    assert "has no lora_A" in refusal(weights={name: tensors[name] for name in list(tensors)[1:]})
    assert "'classifier.bias'" in refusal(
        weights=tensors | {"base_model.model.classifier.bias": X[0]}
    )
    peft.get_peft_model(bert(), peft.IA3Config()).save_pretrained(tmp_path / "ia3")
    assert "'IA3'" in daemon.refusal("push", m, tmp_path / "ia3")

    both = write(tmp_path / "both.safetensors", base.state_dict() | tensors)
    assert "belongs to an adapter" in daemon.refusal("push", m, both, "--ignore", "*lora*")
    with refused("INVALID_ARGUMENT", "not among the uploaded files"):
        daemon.push(m, base.state_dict(), folder_files={"adapter_config.json": b"{}"})
    (good / "adapter_model.safetensors").unlink()
    assert "adapter_model.safetensors" in daemon.run_ctl("push", m, good).stderr
    save_adapter(base, tmp_path / "saved/named")
    assert "an adapter's own files" in daemon.run_ctl("push", m, tmp_path / "saved").stderr
    assert list(daemon.versions(m)) == [1]


def test_tied_weights_and_convolutions_are_refused(serve, models, tmp_path):
    save_model(models / "tied", tied := Tied(0))
    save_model(models / "conv", conv := nn.Sequential(nn.Conv2d(2, 2, 1)))
    daemon = serve()
    on_head = save_adapter(tied, tmp_path / "head", target_modules=["head"])
    assert "shares its weight" in daemon.refusal("push", "tied", on_head)
    on_conv = save_adapter(conv, tmp_path / "conv", target_modules=["0"])
    assert "not a plain linear layer" in daemon.refusal("push", "conv", on_conv)


class Mirrored(Mlp):
    def forward(self, x: Tensor) -> Tensor:
        return self.first(x) @ self.first.weight + self.second(self.first(x)).sum(1, keepdim=True)


@pytest.mark.parametrize("traced", [False, True])
def test_a_weight_that_is_used_outside_its_layer_is_refused(share, models, m, tmp_path, traced):
    base = Mirrored()
    save_model(models / m, torch.jit.trace(base, X) if traced else base)
    daemon = share()
    on_first = save_adapter(base, tmp_path / "first", target_modules=["first"])
    assert "outside the layer" in daemon.refusal("push", m, on_first)
    daemon.ctl(
        "push", m, on_second := save_adapter(base, tmp_path / "second", target_modules=["second"])
    )
    check_mlp(daemon, m, with_adapter(base, on_second))


def test_a_traced_layer_that_is_called_twice_takes_an_adapter(share, models, m, tmp_path):
    save_model(models / m, torch.jit.trace(base := Twice(), X))
    daemon = share()
    daemon.ctl("push", m, folder := save_adapter(base, tmp_path / "a", target_modules=["square"]))
    check_mlp(daemon, m, with_adapter(base, folder))


def test_an_adapter_takes_only_weights_from_its_base(share, models, m, tmp_path):
    save_model(models / m, base := Mlp())
    folder = save_adapter(base, tmp_path / "a", target_modules=["first"])
    daemon = share()
    (models / m / "torchd.yaml").write_text("batching: {max_size: 3}")
    daemon.ctl("load", m)
    daemon.ctl("push", m, folder, "--base", 1)
    assert daemon.ctl("describe", m)["max_batch_size"] == 3
    save_model(models / m, Mlp(1))
    daemon.ctl("load", m)
    assert "another module" in daemon.refusal("push", m, folder, "--base", 1)


def test_an_adapter_s_base_does_not_change_under_it(serve, models):
    base = save_bert(models / "merged")
    save_adapter(base, models / "merged")
    save_model(models / "exported", mlp := Mlp(), "source: run")
    save_adapter(mlp, models / "exported/run/checkpoint-1", target_modules=["first"])
    daemon = serve()
    tuned = with_adapter(base, models / "merged").merge_and_unload()
    tuned.save_pretrained(models / "merged")
    save_model(models / "exported", Mlp(1))
    until(lambda: "merged in" in daemon.info("merged").problem)
    until(lambda: "base of the adapter" in daemon.info("exported").problem)
    check_bert(daemon, "merged", tuned)
    assert daemon.info("exported").current_version == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_merged_weights_that_come_with_their_adapter_are_refused(share, models, m, tmp_path, dtype):
    base = save_bert(models / m)
    folder = save_adapter(base, tmp_path / "a", size=0.01)
    with_adapter(base, folder).merge_and_unload().to(dtype).save_pretrained(folder)
    daemon = share()
    assert "merged in" in daemon.refusal("push", m, folder)
    daemon.push(m, safetensors.torch.load_file(folder / "model.safetensors"))
    assert "merged in" in daemon.refusal("push", m, folder)

    # The same adapter is welcome beside its base, and then beside other weights.
    for weights in (base, bert()):
        weights.save_pretrained(folder)
        daemon.ctl("push", m, folder)
        check_bert(daemon, m, with_adapter(weights, folder))


def test_a_second_round_that_is_like_the_first_is_not_taken_for_it(share, models, m, tmp_path):
    base = save_bert(models / m)
    merged = with_adapter(base, save_adapter(base, tmp_path / "a", size=0.01)).merge_and_unload()
    merged.save_pretrained(folder := save_adapter(merged, tmp_path / "b", size=0.011))
    daemon = share()
    daemon.ctl("push", m, folder)
    check_bert(daemon, m, with_adapter(merged, folder))


def test_a_new_model_s_merged_weights_are_known_by_its_module_s_own(serve, models):
    save_model(models / "m", base := Mlp())
    save_adapter(base, models / "m", target_modules=["first"])
    merged = with_adapter(base, models / "m").merge_and_unload()
    safetensors.torch.save_file(merged.state_dict(), models / "m/model.safetensors")
    save_adapter(base, models / "alone", target_modules=["first"])
    save_model(models / "other", Mlp())
    daemon = serve(ready=False)
    daemon.wait_for_log("merged in")
    daemon.wait_for_log("an adapter but no base model")


def test_weights_are_not_pulled_beside_an_old_adapter(share, models, m, tmp_path):
    base = save_bert(models / m)
    daemon, out = share(), tmp_path / "out"
    daemon.ctl("push", m, save_adapter(base, tmp_path / "a"))
    for _ in range(2):
        daemon.ctl("pull", m, "-o", f"{out}/")
    assert "has an adapter" in daemon.refusal("pull", m, "--fitted", "-o", out)
    with torchd.Client(daemon.address) as client:
        client.download(m, out)
        with pytest.raises(torchd.FailedPreconditionError, match="has an adapter"):
            client.download(m, out, version=1)
        with pytest.raises(torchd.FailedPreconditionError, match="has an adapter"):
            client.download(m, out / "model.safetensors", fitted=True)
        assert "has an adapter" in daemon.refusal("pull", m, "--fitted", "-o", out / "weights.pt")
        # The old adapter_model.safetensors would win over the new adapter_model.bin.
        daemon.ctl(
            "push", m, save_adapter(base, tmp_path / "b", save={"safe_serialization": False})
        )
        assert "has an adapter" in daemon.refusal("pull", m, "-o", out)
        with pytest.raises(torchd.FailedPreconditionError, match="has an adapter"):
            client.download(m, out)
    assert {file.name[:7] for file in out.iterdir()} == {"adapter"}


def test_a_bf16_module_takes_an_adapter(share, models, m, tmp_path):
    save_model(models / m, base := Mlp().bfloat16())
    folder = save_adapter(base, tmp_path / "a", target_modules=["first", "second"])
    daemon, x = share(), X.bfloat16()
    daemon.ctl("push", m, folder)
    expected = with_adapter(base, folder)(x)
    assert_close(ask(daemon, m, {"x": x})["output"], expected, rtol=0.02, atol=0.02)
    assert (expected - base(x)).abs().max() > 0.2


def test_an_int8_base_keeps_its_pooler_in_fp32_with_or_without_an_adapter(
    share, models, m, tmp_path
):
    base = save_bert(models / m, config="precision: int8")
    folder = save_adapter(base, tmp_path / "a", target_modules=["pooler.dense"])
    daemon = share()
    for expected in (base, with_adapter(base, folder)):
        answer = daemon.predict(m, input_ids=IDS)
        assert_close(answer["pooler_output"], expected.pooler(answer["last_hidden_state"]), **CLOSE)
        assert "8 layers in int8" in daemon.ctl("describe", m)["optimization"]
        daemon.ctl("push", m, folder)
