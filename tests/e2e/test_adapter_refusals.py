"""Adapters that torchd refuses, because they could not answer as they were trained to."""

import copy
import json
import shutil

import pytest
import safetensors.torch
import torch
import transformers
from torch import Tensor, nn
from torch.testing import assert_close

from tests.support import real_models
from tests.support.adapter_bases import CLOSE, X, ask, bert, check_bert, check_mlp, save_bert
from tests.support.adapters import peft, save_adapter, with_adapter
from tests.support.checks import refused
from tests.support.daemon import until
from tests.support.files import write
from tests.support.modules import Deep, Mlp, Tied, save_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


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
    save_bert(models / m)
    folder = save_adapter(base := bert(), tmp_path / "a")  # the daemon never sees this base
    with_adapter(base, folder).merge_and_unload().to(dtype).save_pretrained(folder)
    daemon = share()
    assert "appears to have the adapter merged in" in daemon.refusal("push", m, folder)

    # The same adapter is welcome beside its base, and then beside other weights.
    for weights in (base, bert()):
        weights.save_pretrained(folder)
        daemon.ctl("push", m, folder)
        check_bert(daemon, m, with_adapter(weights, folder))


def test_a_trained_adapter_is_told_from_its_merged_weights_at_a_first_start(serve, models):
    base = transformers.AutoModel.from_pretrained(real_models.MINILM).eval()
    tokens = real_models.tokenize("Is this adapter merged?", "A sentence to move away from")
    torch.manual_seed(0)
    model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(r=8, lora_alpha=16))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-3)
    with torch.enable_grad():
        for _ in range(6):
            optimizer.zero_grad()
            torch.cosine_similarity(*model(**tokens).last_hidden_state[:, 0], dim=0).backward()
            optimizer.step()
    for name in ("apart", "merged"):
        model.save_pretrained(models / name)
    base.save_pretrained(models / "apart")
    (tuned := model.merge_and_unload()).save_pretrained(models / "merged")
    daemon = serve(ready=False)
    until(lambda: "appears to have the adapter merged in" in daemon.info("merged").problem)
    until(lambda: daemon.info("apart").current_version)
    assert_close(ask(daemon, "apart", tokens), dict(tuned(**tokens)), **CLOSE)


def test_an_adapter_that_is_too_small_to_tell_needs_the_config_s_word(serve, models):
    base = save_bert(models / "m")
    save_adapter(base, models / "m", size=0.01)
    base.save_pretrained(save_adapter(base, models / "untrained", size=0))
    daemon = serve(ready=False)
    until(lambda: "cannot tell" in daemon.info("m").problem)
    assert "checkpoint.adapter_is_unmerged" in daemon.info("m").problem
    (models / "m/torchd.yaml").write_text("checkpoint: {adapter_is_unmerged: true}")
    until(lambda: daemon.info("m").current_version and daemon.info("untrained").current_version)
    check_bert(daemon, "m", with_adapter(base, models / "m"))
    check_bert(daemon, "untrained", base)


def test_a_source_s_adapter_is_not_put_on_its_own_merged_weights(serve, models, tmp_path):
    base = save_bert(models / "early", config="source: run")
    small = save_adapter(base, models / "early/run/checkpoint-1", size=0.01)
    save_bert(models / "late", config="source: run")
    large = save_adapter(base, models / "late/run/checkpoint-1")
    with_adapter(base, large).merge_and_unload().save_pretrained(models / "late")
    daemon = serve(ready=False)
    daemon.wait_for_log("late.*appears to have the adapter merged in")
    until(lambda: daemon.info("early").current_version)
    check_bert(daemon, "early", with_adapter(base, small))

    tuned = with_adapter(base, small).merge_and_unload()
    copy.deepcopy(tuned).half().save_pretrained(models / "early")  # config.json changes too
    until(lambda: "cannot tell" in daemon.info("early").problem)
    check_bert(daemon, "early", tuned)
    shutil.copytree(models / "early", tmp_path / "fresh")
    (tmp_path / "fresh").rename(models / "fresh")
    daemon.wait_for_log("fresh.*cannot tell")


def test_an_adapter_that_cancels_part_of_its_base_is_not_taken_for_unmerged(
    share, models, m, tmp_path
):
    """A converted PiSSA adapter lies in its base's strongest directions, as this one does."""
    base = Deep()
    for layer in base.layers:
        layer.weight.data += torch.randn(Deep.WIDTH, 3) @ torch.randn(3, Deep.WIDTH) / 20
    base.save(models / m)
    folder = save_adapter(base, tmp_path / "a", target_modules=["3"], r=3, lora_alpha=3)
    u, s, v = torch.linalg.svd(base.layers[3].weight.data)
    write(
        folder / "adapter_model.safetensors",
        {
            "base_model.model.layers.3.lora_A.weight": v[:3],
            "base_model.model.layers.3.lora_B.weight": u[:, :3]
            * s[0]
            * torch.tensor([-1, 0.01, 0.01]),
        },
    )
    write(folder / "model.safetensors", with_adapter(base, folder).merge_and_unload().state_dict())
    assert "adapter merged in" in share().refusal("push", m, folder)


def test_a_module_that_was_exported_from_merged_weights_refuses_their_adapter(serve, models):
    save_adapter(base := Deep(), models / "m", size=0.05, target_modules=["3"])
    with_adapter(base, models / "m").merge_and_unload().save(models / "m")
    save_adapter(Mlp(), models / "alone", target_modules=["first"])
    daemon = serve(ready=False)
    daemon.wait_for_log("'model.pt' appears to have the adapter merged in")
    daemon.wait_for_log("an adapter but no base model")
