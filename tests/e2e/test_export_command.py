"""torchd-export turns a library's folder into one that serves and takes its checkpoints."""

import json

import pytest
import torch
import transformers
from torch.testing import assert_close

from tests.support import architectures as a
from tests.support.architectures import noise, tiny, tiny_timm, tokens
from tests.support.checks import refused
from tests.support.real_models import library
from tests.support.sentence_models import save_sentence_model
from torchd._export.command import main

CLOSE = {"rtol": 1e-4, "atol": 1e-4}
PIXELS = noise("pixel_values", 3, 3, 32, 32)


def export(*arguments):
    assert main([str(each) for each in arguments]) == 0


@pytest.mark.parametrize(
    ("name", "settings", "inputs"),
    [
        ("ViTForImageClassification", a.VISION, PIXELS),
        ("Dinov2Model", a.VISION, PIXELS),
        ("AlbertForSequenceClassification", a.TEXT | {"embedding_size": 8}, tokens(5, 30)),
        ("LlamaForCausalLM", a.DECODER | {"tie_word_embeddings": True}, tokens(1, 3)),
    ],
)
def test_a_transformers_model_takes_saved_folders_and_state_dicts(
    share, models, m, tmp_path, name, settings, inputs
):
    first, saved, live = (tiny(name, seed, **settings) for seed in range(3))
    first.save_pretrained(tmp_path / "first")
    export(tmp_path / "first", models / m)
    daemon = share()
    assert daemon.ctl("describe", m)["version"]["module_kind"] == "program"
    assert_close(daemon.predict(m, **inputs), dict(first(**inputs)), **CLOSE)
    saved.save_pretrained(tmp_path / "saved")  # as Trainer saves it
    daemon.ctl("push", m, tmp_path / "saved")
    assert_close(daemon.predict(m, **inputs), dict(saved(**inputs)), **CLOSE)
    daemon.push(m, live.state_dict())
    assert_close(daemon.predict(m, **inputs), dict(live(**inputs)), **CLOSE)


def test_a_mixture_of_experts_needs_no_python_operator(share, models, m, tmp_path):
    model = tiny("MixtralForCausalLM", **a.DECODER, num_local_experts=3)
    model.save_pretrained(tmp_path / "source")
    export(tmp_path / "source", models / m)
    assert_close(share().predict(m, **tokens(3, 5)), dict(model(**tokens(3, 5))), **CLOSE)


@pytest.mark.parametrize("how", [["--encoder"], ["--class", "T5EncoderModel"]])
def test_an_encoder_takes_the_whole_model_s_checkpoint(share, models, m, tmp_path, how):
    sizes = {"vocab_size": 60, "d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 1}
    for seed in range(2):
        model = tiny("T5ForConditionalGeneration", seed, **sizes)
        model.save_pretrained(tmp_path / f"{seed}")
    (models / m).mkdir()
    (models / m / "tokenizer.json").write_text("of an earlier model")
    export(tmp_path / "0", models / m, *how, "--overwrite")
    assert not (models / m / "tokenizer.json").exists()
    daemon = share()
    daemon.ctl("push", m, tmp_path / "1")
    assert_close(daemon.predict(m, **tokens(3, 5)), dict(model.encoder(**tokens(3, 5))), **CLOSE)


def test_a_sentence_model_keeps_its_steps_and_tokenizer(share, models, m, tmp_path, capsys):
    first = save_sentence_model(tmp_path / "first")
    export(tmp_path / "first", models / m)
    assert "input_ids.size(1) <= 64" in capsys.readouterr().out
    inputs = tokens(4, 20) | {"token_type_ids": torch.zeros(4, 20, dtype=torch.int64)}
    daemon = share()

    def check(model):
        expected = model(dict(inputs))["sentence_embedding"]
        assert_close(daemon.predict(m, **inputs)["sentence_embedding"], expected, **CLOSE)

    check(first)
    second = save_sentence_model(tmp_path / "second", 1)
    daemon.ctl("push", m, tmp_path / "second")
    check(second)
    save_sentence_model(tmp_path / "other", 1, pooling="cls")
    assert "pooling" in daemon.refusal("push", m, tmp_path / "other")
    with refused("INVALID_ARGUMENT", "at most 64"):
        daemon.predict(m, **{name: value.repeat(1, 4) for name, value in inputs.items()})
    assert len(transformers.AutoTokenizer.from_pretrained(models / m)) == 5


def test_a_timm_model(share, models, m, tmp_path):
    first, second = (tiny_timm("test_convnext", seed) for seed in range(2))
    for model, name in [(first, "first"), (second, "second")]:
        library("timm.models._hub").save_for_hf(model, tmp_path / name, safe_serialization=True)
    export(tmp_path / "first", models / m)
    x = noise("x", 3, *first.pretrained_cfg["input_size"])
    daemon = share()
    assert_close(daemon.predict(m, **x)["output"], first(**x), **CLOSE)
    daemon.ctl("push", m, tmp_path / "second")
    assert_close(daemon.predict(m, **x)["output"], second(**x), **CLOSE)


def test_mistakes_are_named_and_leave_nothing(tmp_path, capsys):
    def error(*arguments):
        assert main([str(each) for each in arguments]) == 1
        assert not (tmp_path / "out").exists()
        return capsys.readouterr().err

    source, out = tmp_path / "source", tmp_path / "out"
    source.mkdir()
    assert "has no config.json" in error(source, out)
    tiny("BertModel", **a.TEXT).save_pretrained(source)
    assert "own folder" in error(source, source)
    assert "no model 'Bart'" in error(source, out, "--class", "Bart")
    head = ["--class", "AutoModelForSequenceClassification"]
    assert "lacks ['classifier.bias', 'classifier.weight']" in error(source, out, *head)
    assert "--overwrite" in error(source, tmp_path)
    (source / "config.json").write_text(json.dumps({"model_type": "novel"}))
    assert "novel" in error(source, out)
