"""Hugging Face folders are served as they are, and answer as Python does."""

import json

import pytest
import torch
import transformers
from torch.testing import assert_close

from tests.support import real_models
from tests.support.checks import refused
from tests.support.daemon import until
from tests.support.exporting import save_folder
from tests.support.queues import enqueue, runs
from tests.support.real_models import library, published_folder
from tests.support.wire import outputs_of

CLOSE = {"rtol": 1e-4, "atol": 1e-4}
TEXTS = ["Wolfgang lives in Berlin.", "Hi", "A third, longer than either, to be padded against."]
TINY = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 24,
    "vocab_size": 50,
    "max_position_embeddings": 12,
    "initializer_range": 0.5,
}


def tokens(folder, *texts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return dict(tokenizer(*texts, padding=True, return_tensors="pt"))


def test_minilm_from_the_cache_gives_sentence_embeddings(serve):
    folder = published_folder(real_models.MINILM)
    daemon = serve(path=folder)
    inputs = tokens(folder, TEXTS)
    expected = dict(transformers.AutoModel.from_pretrained(folder)(**inputs))
    encoder = library("sentence_transformers").SentenceTransformer(str(folder))
    expected["sentence_embedding"] = encoder.encode(TEXTS, convert_to_tensor=True)
    assert_close(daemon.predict("all-MiniLM-L6-v2", **inputs), expected, **CLOSE)
    alone = daemon.predict("all-MiniLM-L6-v2", input_ids=tokens(folder, TEXTS[:1])["input_ids"])
    assert_close(alone["sentence_embedding"], expected["sentence_embedding"][:1], **CLOSE)


@pytest.mark.parametrize(
    ("name", "auto", "texts"),
    [
        (
            "cross-encoder/ms-marco-MiniLM-L6-v2",
            "SequenceClassification",
            [["Who lives in Berlin?"] * 3, TEXTS],
        ),
        ("dslim/bert-base-NER", "TokenClassification", [TEXTS]),
    ],
)
def test_published_classifiers(serve, name, auto, texts):
    folder = published_folder(name)
    inputs = tokens(folder, *texts)
    expected = getattr(transformers, f"AutoModelFor{auto}").from_pretrained(folder)(**inputs)
    assert_close(serve(path=folder).predict(name.split("/")[1], **inputs), dict(expected), **CLOSE)


def test_published_resnet_through_a_swap(serve):
    name = "resnet18.a1_in1k"
    daemon = serve(path=published_folder(real_models.RESNET))
    x = torch.randn(2, 3, 160, 201)
    assert_close(daemon.predict(name, x=x), {"output": real_models.resnet()(x)}, **CLOSE)
    other = real_models.resnet(pretrained=False)
    daemon.push(name, other.state_dict())
    assert_close(daemon.predict(name, x=x), {"output": other(x)}, **CLOSE)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("resnet10t", {"num_classes": 0, "global_pool": "max"}),
        ("resnet18d", {"in_chans": 1, "num_classes": 7, "global_pool": "catavgmax"}),
        ("resnet26", {"global_pool": "avgmax", "drop_rate": 0.5}),
        *[(name, {}) for name in ("resnet50s", "resnet50_gn", "wide_resnet50_2", "seresnet18")],
        *[
            (name, {})
            for name in ("ecaresnext26t_32x4d", "resnetblur18", "resnetaa34d", "resnetrs50")
        ],
    ],
)
def test_resnet_variants_as_timm_saves_them(share, models, m, name, arguments):
    model = library("timm").create_model(name, zero_init_last=False, **arguments)
    x = torch.randn(2, arguments.get("in_chans", 3), 64, 96)
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 0.9  # so that the running statistics fit after one batch
    model(x)
    library("timm.models._hub").save_for_hf(
        model.eval(), models / m, model_args=arguments, safe_serialization=True
    )
    assert_close(share().predict(m, x=x), {"output": model(x)}, rtol=1e-3, atol=1e-3)


def save_bert(folder, cls=transformers.BertModel, options=None, **arguments):
    model = cls(transformers.BertConfig(**{**TINY, **(options or {})}), **arguments).eval()
    model.save_pretrained(folder)
    return model


@pytest.fixture
def inputs():
    mask = torch.tensor([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0], [0, 0, 1, 1, 1]])
    return {"input_ids": torch.randint(50, (3, 5)), "attention_mask": mask}


@pytest.mark.parametrize("activation", ["gelu_new", "relu", "silu"])
def test_options_and_optional_inputs(share, models, m, inputs, activation):
    options = {"hidden_act": activation, "num_labels": 5, "layer_norm_eps": 0.1}
    model = save_bert(models / m, transformers.BertForSequenceClassification, options)
    inputs["position_ids"] = torch.tensor([[4, 3, 2, 1, 11]])
    inputs["token_type_ids"] = torch.randint(2, (3, 5))
    assert_close(share().predict(m, **inputs), dict(model(**inputs)), **CLOSE)


@pytest.mark.parametrize("optimize", [True, False])
def test_bert_batches_any_lengths_with_no_padding_config(
    serve_busy, models, gate, inputs, optimize
):
    model = save_bert(models / "m")
    samples = "samples: [{input_ids: [[3, 4, 5]], attention_mask: [[1, 1, 1]]}]"
    daemon = serve_busy(None, f"batching: {{max_size: 8}}\noptimize: {optimize}\n{samples}")
    rows = [torch.randint(50, (1, length)) for length in (1, 12, 7)]
    requests = [inputs, *({"input_ids": ids, "attention_mask": ids * 0 + 1} for ids in rows)]
    calls = enqueue(daemon, requests)
    gate.open()
    for request, call in zip(requests, calls, strict=True):
        assert_close(outputs_of(call.result()), dict(model(**request)), **CLOSE)
    assert runs(daemon) == 1


def test_checkpoints_without_a_pooler_or_with_a_pretraining_head(serve, models, inputs):
    bare = save_bert(models / "bare", add_pooling_layer=False)
    masked = save_bert(models / "masked", transformers.BertForMaskedLM)
    full = save_bert(models / "full")
    daemon = serve()
    assert_close(daemon.predict("bare", **inputs), dict(bare(**inputs)), **CLOSE)
    assert_close(daemon.predict("masked", **inputs), dict(masked.bert(**inputs)), **CLOSE)
    assert "only the encoder" in daemon.ctl("describe", "masked")["warnings"][0]
    assert_close(daemon.predict("full", **inputs), dict(full(**inputs)), **CLOSE)
    with refused("FAILED_PRECONDITION", "no output 'pooler_output'"):
        daemon.push("full", bare.state_dict())


def test_every_pooling_mode_as_sentence_transformers_saves_it(serve, models, tmp_path, inputs):
    modules = library("sentence_transformers.sentence_transformer.modules")
    save_bert(tmp_path / "bert")
    tokenizer = transformers.AutoTokenizer.from_pretrained(real_models.MINILM)
    tokenizer.save_pretrained(tmp_path / "bert")
    modes = ["lasttoken", "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"]
    steps = [modules.Transformer(str(tmp_path / "bert")), modules.Pooling(16, modes)]
    encoder = library("sentence_transformers").SentenceTransformer(modules=steps).eval()
    encoder.save(str(models / "m"), create_model_card=False)
    encoder.append(modules.LayerNorm(96))
    encoder.save(str(models / "normed"), create_model_card=False)
    daemon = serve("--ready-when", "any")
    expected = steps[1](steps[0](dict(inputs)))["sentence_embedding"]
    assert_close(daemon.predict("m", **inputs)["sentence_embedding"], expected, **CLOSE)
    assert "LayerNorm" in until(lambda: daemon.info("normed").problem)

    (models / "m/1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
    until(lambda: daemon.info("m").current_version == 2)
    assert_close(daemon.predict("m", **inputs)["sentence_embedding"], expected[:, 16:32], **CLOSE)


def test_bad_inputs_are_named(share, models, m, inputs):
    save_bert(models / m)
    daemon = share()
    ids = inputs["input_ids"]
    for change, phrase in [
        ({"input_ids": ids * 0 + 50}, "'input_ids' holds 50; expected 0 to 49"),
        ({"input_ids": ids.float()}, "'input_ids' is F32[3,5]; expected I64 or I32"),
        ({"input_ids": ids[0]}, "'input_ids' is I64[5]"),
        ({k: v.repeat(1, 3) for k, v in inputs.items()}, "expected at most 12 tokens"),
        ({"attention_mask": ids[:, :1]}, "'attention_mask' is I64[3,1]; expected the shape"),
        ({"token_type_ids": ids * 0 - 1}, "'token_type_ids' holds -1"),
    ]:
        with refused("INVALID_ARGUMENT", phrase):
            daemon.predict(m, **{**inputs, **change})
    with refused("INVALID_ARGUMENT", "'position_ids' restarts or jumps"):
        daemon.predict(m, input_ids=ids, position_ids=torch.tensor([[0, 1, 0, 1, 2]]))


def test_what_is_not_built_in_is_refused_by_name(serve, models):
    bert = {"architectures": ["BertModel"], **TINY}
    export = "`torchd-export MODEL_FOLDER NEW_FOLDER`"
    cases = [
        ({"architectures": ["GPT2LMHeadModel"]}, "'GPT2LMHeadModel' is unknown", export),
        ({"architecture": "senet154"}, "'senet154' is unknown", export),
        ({**bert, "position_embedding_type": "relative_key"}, "'position_embedding_type'", export),
        ({**bert, "is_decoder": True}, "'is_decoder' is true", export),
        ({**bert, "hidden_act": "mish"}, "'hidden_act' is \"mish\"", export),
        ({**bert, "model_type": "data2vec-text"}, "the model_type 'data2vec-text'", export),
        ({**bert, "auto_map": {"AutoModel": "mine.Bert"}}, "'auto_map'", export),
        (
            {"architecture": "resnet18", "model_args": {"output_stride": 8}},
            "'model_args.output_stride' is 8",
            export,
        ),
        ({**bert, "hidden_size": "16"}, "'hidden_size'", "expected a whole number"),
        ({**bert, "num_attention_heads": 3}, "'num_attention_heads'", "must divide"),
        (bert, "no weights of its own", "model.safetensors"),
        ({}, "config.json", 'no "architecture"'),
        (json.dumps(bert)[:-9], "config.json", "not valid JSON"),
        ("", "config.json", "not valid JSON"),
    ]
    for i, (config, *_) in enumerate(cases):
        save_folder(models / f"m{i}", {"config.json": config})
    daemon = serve(ready=False)
    for i, (_, *phrases) in enumerate(cases):
        problem = until(lambda: daemon.info(f"m{i}").problem)  # noqa: B023
        assert all(phrase in problem for phrase in phrases), problem
