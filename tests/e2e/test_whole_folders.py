"""Whatever in a folder would change Python's answer is applied, or the folder is refused."""

import json
import os
import shutil
import time

import pytest
import torch
import transformers
from torch.testing import assert_close

import torchd
from tests.support.daemon import until
from tests.support.files import write, write_shards
from tests.support.modules import Mlp, save_model
from tests.support.real_models import library

IDS = torch.tensor([[2, 7, 3, 9]])
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def save_bert(folder, **changes):
    sizes = {"vocab_size": 20, "hidden_size": 16, "num_hidden_layers": 1, "intermediate_size": 8}
    config = transformers.BertConfig(
        **sizes | {"num_attention_heads": 2, "initializer_range": 0.4} | changes
    )
    model = transformers.BertModel(config).eval()
    model.save_pretrained(folder)
    return model


def save_sentence_model(folder, mode="mean", steps=(), **options):
    sentences = library("sentence_transformers")
    parts = library("sentence_transformers.sentence_transformer.modules")
    save_bert(encoder := folder.parent / f".{folder.name}")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b"]
    transformers.BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained(encoder)
    more = {"Normalize": parts.Normalize, "Dense": lambda: parts.Dense(16, 16)}
    modules = [parts.Transformer(str(encoder)), parts.Pooling(16, mode)]
    modules += [more[step]() for step in steps]
    model = sentences.SentenceTransformer(modules=modules, device="cpu", **options)
    model.save(str(folder), create_model_card=False)
    return model


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def check(daemon, name, model):
    got = daemon.predict(name, input_ids=IDS)["last_hidden_state"]
    assert_close(got, model(IDS).last_hidden_state, **CLOSE)


@pytest.mark.parametrize(
    "changes", [{"num_attention_heads": 4}, {"hidden_act": "relu"}, {"layer_norm_eps": 0.1}]
)
def test_a_folder_of_another_computation_brings_its_config(share, models, m, tmp_path, changes):
    save_bert(models / m)
    (models / m / "torchd.yaml").write_text("source: runs/step-*/model.safetensors")
    other = save_bert(tmp_path / "other", **changes)
    daemon = share()
    with torchd.Client(daemon.address) as client:
        for push in (lambda path: daemon.ctl("push", m, path), lambda path: client.push(m, path)):
            for path in (tmp_path / "other", tmp_path / "other/model.safetensors"):
                push(path)
                check(daemon, m, other)
                daemon.ctl("activate", m, 1)
    before = max(daemon.versions(m))
    (models / m / "runs").mkdir()
    (tmp_path / "other").rename(models / m / "runs/step-1")
    until(lambda: daemon.info(m).current_version > before)
    check(daemon, m, other)


def test_a_config_that_cannot_be_brought_along_is_refused(share, models, m, tmp_path):
    save_bert(models / m)
    save_bert(tmp_path / "decoder", is_decoder=True)
    save_bert(tmp_path / "heads", num_attention_heads=4)
    daemon = share()
    assert "'is_decoder'" in daemon.refusal("push", m, tmp_path / "decoder")
    assert "heads (4, not 2)" in daemon.refusal("push", m, tmp_path / "heads", "--partial")
    assert list(daemon.versions(m)) == [1]


def test_a_setting_that_only_the_module_has_is_a_difference(share, models, m, tmp_path):
    save_model(models / m, Mlp())
    (models / m / "config.json").write_text('{"model_type": "mlp", "is_decoder": true}')
    write(tmp_path / "other/model.safetensors", Mlp(1).state_dict())
    (tmp_path / "other/config.json").write_text('{"model_type": "mlp"}')
    assert "is_decoder (unset, not true)" in share().refusal("push", m, tmp_path / "other")


def test_nothing_is_said_of_harmless_differences(share, models, m, tmp_path):
    save_bert(models / m)
    model = save_bert(tmp_path / "new", hidden_dropout_prob=0.3, hidden_act="gelu_python", step=7)
    config = json.loads((tmp_path / "new/config.json").read_text())
    del config["layer_norm_eps"]  # which has its default
    (tmp_path / "new/config.json").write_text(json.dumps(config))
    daemon = share()
    assert daemon.ctl("push", m, tmp_path / "new")["notes"] == []
    got = daemon.predict(m, input_ids=IDS)["last_hidden_state"]
    assert_close(got, model(IDS).last_hidden_state, **CLOSE)


def test_a_folder_brings_its_sentence_steps(share, models, m, tmp_path):
    save_sentence_model(models / m)
    daemon = share()
    for i, options in enumerate(
        [{"mode": "cls"}, {"steps": ["Normalize"]}, {"truncate_dim": 4}, {"steps": ["Dense"]}]
    ):
        model = save_sentence_model(tmp_path / f"{i}", **options)
        daemon.ctl("push", m, tmp_path / f"{i}")
        ids = model.tokenizer(["a b a"], return_tensors="pt")["input_ids"]
        got = daemon.predict(m, input_ids=ids)["sentence_embedding"]
        assert_close(got, model.encode(["a b a"], convert_to_tensor=True), **CLOSE)
    save_sentence_model(tmp_path / "half", mode="cls")
    (tmp_path / "half/modules.json").unlink()
    assert "no modules.json" in daemon.refusal("push", m, tmp_path / "half")
    daemon.ctl("activate", m, 1)
    pooled = save_bert(tmp_path / "encoder", num_attention_heads=4)(IDS).last_hidden_state.mean(1)
    daemon.ctl("push", m, tmp_path / "encoder")
    assert_close(daemon.predict(m, input_ids=IDS)["sentence_embedding"], pooled, **CLOSE)


class Encoder(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids):
        return tuple(self.model(input_ids).values())


def export_trace(model, folder, **options):
    torchd.export(Encoder(model), {"input_ids": IDS}, folder, format="torchscript", **options)


@pytest.mark.parametrize("config_comes", ["with it", "later", "from export"])
def test_a_trace_is_compared_by_the_config_beside_it(share, models, m, tmp_path, config_comes):
    first = Encoder(save_bert(models / m if config_comes == "with it" else tmp_path / "first"))
    if config_comes == "from export":
        torchd.export(first, {"input_ids": IDS}, models / m)
    else:
        save_model(models / m, torch.jit.trace(first.eval(), IDS))
    save_bert(tmp_path / "heads", num_attention_heads=4)
    model = save_bert(tmp_path / "same", hidden_dropout_prob=0.3)
    daemon = share()
    if config_comes == "later":
        shutil.copy(tmp_path / "first/config.json", models / m)
        daemon.ctl("load", m)
    assert "num_attention_heads (4, not 2)" in daemon.refusal("push", m, tmp_path / "heads")
    daemon.ctl("push", m, tmp_path / "same")
    assert_close(daemon.predict(m, input_ids=IDS)["output.0"], model(IDS)[0], **CLOSE)


@pytest.mark.parametrize("follows", [False, True])
def test_a_config_that_comes_after_a_trace_does_not_describe_it(
    share, models, m, tmp_path, follows
):
    folder, config = models / m, {"source": "runs"} if follows else {}
    export_trace(save_bert(tmp_path / "two"), folder, config=config)
    (folder / "model.safetensors").unlink()
    daemon = share(poll="0")
    model = save_bert(tmp_path / "four", num_attention_heads=4)
    shutil.copy(tmp_path / "four/config.json", folder)
    daemon.ctl("load", m)
    shutil.copytree(
        tmp_path / "four", folder / ("runs/step-1" if follows else ""), dirs_exist_ok=True
    )
    assert "num_attention_heads (4, not 2)" in daemon.refusal("load", m)
    torch.jit.trace(Encoder(model).eval(), IDS).save(folder / "model.pt")
    daemon.ctl("load", m)
    assert_close(daemon.predict(m, input_ids=IDS)["output.0"], model(IDS)[0], **CLOSE)


def test_copying_the_same_trace_again_does_not_let_other_weights_in(serve, models, tmp_path):
    folder = models / "m"
    export_trace(save_bert(tmp_path / "two"), folder)
    serve().stop()
    save_bert(folder, num_attention_heads=4)
    os.utime(folder / "model.pt", (time.time() + 1,) * 2)
    daemon = serve()
    until(lambda: "num_attention_heads (4, not 2)" in daemon.info("m").problem)
    assert list(daemon.versions("m")) == [1]


@pytest.mark.parametrize("restarts", [False, True])
def test_a_new_trace_may_come_before_its_config(serve, models, tmp_path, restarts):
    folder = models / "m"
    export_trace(save_bert(tmp_path / "two"), folder)
    (folder / "model.safetensors").unlink()
    daemon = serve(poll="0")
    model = save_bert(tmp_path / "four", num_attention_heads=4)
    torch.jit.trace(Encoder(model).eval(), IDS).save(folder / "model.pt")
    assert daemon.ctl("load", "m")["version"] == 2
    shutil.copy(tmp_path / "four/config.json", folder)
    if restarts:
        daemon.stop()
        daemon = serve(poll="0")
        assert "touch the module" in daemon.refusal("push", "m", tmp_path / "four")
        (folder / "model.pt").touch()
    assert daemon.ctl("load", "m")["version"] == 3  # config.json is an asset
    assert "num_attention_heads (2, not 4)" in daemon.refusal("push", "m", tmp_path / "two")
    assert daemon.ctl("push", "m", tmp_path / "four")["version"] == 4


def test_a_folder_that_rsync_replaces_never_mixes_two_models(share, models, m, tmp_path):
    save_bert(models / m)
    model = save_bert(tmp_path / "next", num_attention_heads=4)
    daemon = share()
    with (temporary := models / m / ".model.safetensors.Xa1").open("wb") as file:
        shutil.copy(tmp_path / "next/config.json", models / m)
        until(lambda: "is being written, and may replace" in daemon.info(m).problem)
        file.write((tmp_path / "next/model.safetensors").read_bytes())
        temporary.rename(models / m / "model.safetensors")
    until(lambda: daemon.info(m).current_version == 2)
    assert_close(daemon.predict(m, input_ids=IDS)["last_hidden_state"], model(IDS)[0], **CLOSE)


def test_another_architecture_does_not_get_the_weights_of_the_run_that_is_followed(serve, models):
    save_bert(models / "m")
    save_bert(models / "m/runs/step-1")
    (models / "m/torchd.yaml").write_text("source: runs")
    daemon = serve(poll="0")
    save_bert(models / "m", num_attention_heads=4)
    assert "num_attention_heads (2, not 4)" in daemon.refusal("load", "m")
    daemon.stop()
    (models / "m/runs/step-1/config.json").unlink()
    daemon = serve(poll="0")
    until(lambda: "has changed in num_attention_heads (4, not 2)" in daemon.info("m").problem)
    assert list(daemon.versions("m")) == [1]
    assert daemon.ctl("load", "m")["version"] == 2


@pytest.mark.parametrize(
    ("family", "changes", "differs"),
    [
        ("clip_text_model", {"eos_token_id": 5}, True),
        ("roberta", {"pad_token_id": 5}, True),
        ("roberta", {"eos_token_id": 5}, False),
        ("bert", {"pad_token_id": 5, "return_dict": False, "output_hidden_states": True}, False),
    ],
)
def test_a_token_id_is_compared_where_it_may_decide_answers(
    share, models, m, tmp_path, family, changes, differs
):
    settings = transformers.AutoConfig.for_model(family).to_json_string(use_diff=False)
    write(tmp_path / "other/model.safetensors", Mlp(1).state_dict())
    for folder in (save_model(models / m, Mlp()), tmp_path / "other"):
        (folder / "config.json").write_text(settings)
    edit(tmp_path / "other/config.json", **changes)
    result = share().run_ctl("push", m, tmp_path / "other")
    assert (result.returncode, "_token_id (5, not" in result.stderr) == (differs, differs)


def test_truncate_dim_cuts_as_encode_does(share, models, m):
    save_sentence_model(models / m, steps=["Normalize"], truncate_dim=5)
    model = library("sentence_transformers").SentenceTransformer(str(models / m), device="cpu")
    ids = model.tokenizer(["a b a"], return_tensors="pt")["input_ids"]
    got = share().predict(m, input_ids=ids)["sentence_embedding"]
    assert got.shape == (1, 5)
    assert_close(got, model.encode(["a b a"], convert_to_tensor=True), **CLOSE)


def test_transformers_weights_may_name_the_file_that_shards_replaced(share, models, m, tmp_path):
    folder = models / m
    older = save_bert(folder).state_dict()
    write_shards(folder, save_bert(tmp_path / "new").state_dict(), size=20_000)
    os.utime(write(folder / "model.safetensors", older, {"format": "pt"}), (1, 1))
    daemon = share()
    edit(folder / "config.json", transformers_weights="model.safetensors")
    until(lambda: daemon.info(m).current_version == 2)
    expected = transformers.AutoModel.from_pretrained(folder)(IDS).last_hidden_state
    assert_close(daemon.predict(m, input_ids=IDS)["last_hidden_state"], expected, **CLOSE)


def test_transformers_weights_names_the_file(serve, models, tmp_path):
    folder = models / "m"
    save_bert(folder)
    write(folder / "tuned.safetensors", save_bert(tmp_path / "tuned").state_dict())
    edit(folder / "config.json", transformers_weights="tuned.safetensors")
    expected = transformers.AutoModel.from_pretrained(folder)(IDS).last_hidden_state
    daemon = serve("--allow-module-upload")
    with torchd.Client(daemon.address) as client:
        for change in (
            lambda: None,
            lambda: daemon.ctl("push", "m", folder),
            lambda: daemon.ctl("push", "m", folder, "--create"),
            lambda: client.push("m", folder),
            lambda: client.create("m", folder),
        ):
            change()
            assert_close(daemon.predict("m", input_ids=IDS)["last_hidden_state"], expected, **CLOSE)


@pytest.mark.parametrize(
    ("file", "changes", "named"),
    [
        (
            "config.json",
            {"per_layer_config": {"0": {"num_attention_heads": 4}}},
            "per_layer_config",
        ),
        ("sentence_bert_config.json", {"config_args": {"hidden_act": "relu"}}, "hidden_act"),
        ("sentence_bert_config.json", {"model_kwargs": {"variant": "ema"}}, "variant"),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}, "transformer_task"),
    ],
)
def test_a_setting_that_is_not_built_in_is_refused_by_name(share, models, m, file, changes, named):
    save_sentence_model(models / m)
    edit(models / m / file, **changes)
    daemon = share(ready=False)
    assert named in until(lambda: daemon.info(m).problem)


def test_a_sentence_model_s_adapter_must_pool_as_the_model_does(share, models, m, tmp_path):
    model = save_sentence_model(models / m)
    model.add_adapter(library("peft").LoraConfig(init_lora_weights=False))
    model.save(str(tmp_path / "tuned"), create_model_card=False)
    daemon = share()
    daemon.ctl("push", m, tmp_path / "tuned")
    expected = model.eval()({"input_ids": IDS, "attention_mask": torch.ones_like(IDS)})
    answer = daemon.predict(m, input_ids=IDS)["sentence_embedding"]
    assert_close(answer, expected["sentence_embedding"], **CLOSE)
    edit(tmp_path / "tuned/1_Pooling/config.json", pooling_mode="cls")
    assert "pooling_mode (cls, not mean)" in daemon.refusal("push", m, tmp_path / "tuned")


@pytest.mark.parametrize("name", ["torchd.yaml", "torchd.yml"])
def test_a_trainers_folder_with_a_config_is_one_model_and_not_one_for_each_step(
    serve, models, name
):
    model = save_bert(models / "run/checkpoint-1")
    shutil.copy(models / "run/checkpoint-1/config.json", models / "run")
    (models / "run" / name).write_text("source: checkpoint-*")
    daemon = serve(path=models / "run")
    assert daemon.info("checkpoint-1") is None
    answer = daemon.predict("run", input_ids=IDS)["last_hidden_state"]
    assert_close(answer, model(IDS).last_hidden_state, **CLOSE)


def test_a_newer_file_beside_the_one_in_use_is_shown(serve, models):
    folder = save_model(models / "mlp", Mlp())
    os.utime(write(folder / "model.safetensors", Mlp(1).state_dict()), (1e9, 1e9))
    daemon = serve()
    assert daemon.info("mlp").passed_over == []
    torch.save(Mlp(2).state_dict(), folder / "pytorch_model.bin")
    torch.save({}, folder / "optimizer.pt")
    until(lambda: "passed over 'pytorch_model.bin'" in daemon.run_ctl("list").stdout)
    assert len(daemon.info("mlp").passed_over) == 1
    assert "'pytorch_model.bin'" in daemon.ctl("push", "mlp", folder)["notes"][0]
    with torchd.Client(daemon.address) as client:
        assert "'pytorch_model.bin'" in client.push("mlp", folder).notes[0]
