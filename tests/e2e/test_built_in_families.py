"""Each built-in family, head and option answers as transformers does."""

import json

import pytest
import torch
import transformers
from torch.testing import assert_close

from tests.support import architectures as a
from tests.support.architectures import noise, tiny, tokens
from tests.support.checks import refused
from tests.support.daemon import until
from tests.support.queues import enqueue, runs
from tests.support.wire import outputs_of

CLOSE = {"rtol": 1e-4, "atol": 1e-4}
TEXT_TASKS = [
    "Model",
    "ForSequenceClassification",
    "ForTokenClassification",
    "ForQuestionAnswering",
]
TEXT = {
    "Bert": a.TEXT,
    "Roberta": a.TEXT,
    "XLMRoberta": a.TEXT | {"pad_token_id": 0, "type_vocab_size": 1},
    "Camembert": a.TEXT,
    "DistilBert": a.DISTILBERT,
    "MPNet": a.TEXT,
    "ModernBert": a.MODERNBERT,
    "Qwen3": a.DECODER,
}
CLIP_TEXT = a.TEXT | a.SPECIAL | {"eos_token_id": 7, "projection_dim": 6}
CLIP = {"text_config": CLIP_TEXT, "vision_config": a.VISION, "projection_dim": 6}
RESNET = a.STAGES | {"embedding_size": 8}


def tensors_of(outputs):
    return {name: value for name, value in outputs.items() if isinstance(value, torch.Tensor)}


def check(share, folder, model, *requests):
    model.save_pretrained(folder)
    daemon = share()
    for inputs in requests:
        assert_close(daemon.predict(folder.name, **inputs), tensors_of(model(**inputs)), **CLOSE)
    assert " in fp32" in daemon.ctl("describe", folder.name)["optimization"]
    return daemon


def texts(length=9):
    """With padding at the end, at the start, and none."""
    padded = tokens(3, length)
    return (
        padded,
        {k: v.flip(1) for k, v in padded.items()},
        {"input_ids": tokens(2, 1)["input_ids"][:1]},
    )


@pytest.mark.parametrize("task", TEXT_TASKS)
@pytest.mark.parametrize("family", TEXT)
def test_text_heads(share, models, m, family, task):
    labels = {} if task == "ForQuestionAnswering" else {"num_labels": 5}
    check(share, models / m, tiny(family + task, **TEXT[family], **labels), *texts())


ROPE = {"rope_type": "default", "rope_theta": 50.0}
LONG = {"max_position_embeddings": 400}
WIDE_HEADS = {"hidden_size": 64, "num_attention_heads": 2}  # which torchd's own kernel takes


@pytest.mark.parametrize(
    ("name", "settings", "length"),
    [
        ("DistilBertModel", a.DISTILBERT | {"sinusoidal_pos_embds": True, "activation": "relu"}, 9),
        ("MPNetModel", a.TEXT | LONG | WIDE_HEADS, 300),
        ("ModernBertModel", a.MODERNBERT | WIDE_HEADS | {"local_attention": 40}, 300),
        (
            "ModernBertModel",
            a.MODERNBERT | {"global_attn_every_n_layers": 1, "global_rope_theta": 9.0},
            9,
        ),
        (
            "ModernBertModel",
            a.MODERNBERT | {"norm_bias": True, "mlp_bias": True, "attention_bias": True},
            9,
        ),
        (
            "ModernBertForSequenceClassification",
            a.MODERNBERT
            | {
                "classifier_pooling": "mean",
                "classifier_bias": True,
                "classifier_activation": "silu",
            },
            9,
        ),
        ("Qwen3Model", a.DECODER | WIDE_HEADS | {"head_dim": 32, "rope_parameters": ROPE}, 300),
        (
            "Qwen3Model",
            a.DECODER | {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
            300,
        ),
        ("Qwen3Model", a.DECODER | {"attention_bias": True, "head_dim": 6, "rms_norm_eps": 0.1}, 9),
        ("CLIPTextModel", CLIP_TEXT, 40),
        ("CLIPTextModelWithProjection", CLIP_TEXT | {"eos_token_id": 2, "hidden_act": "gelu"}, 9),
    ],
)
def test_text_options(share, models, m, name, settings, length):
    check(share, models / m, tiny(name, **settings), *texts(length))


@pytest.mark.parametrize(
    ("name", "settings", "sizes"),
    [
        ("ViTModel", a.VISION | {"pooler_output_size": 7, "pooler_act": "relu"}, [(32, 32)]),
        (
            "ViTForImageClassification",
            a.VISION | {"image_size": [16, 40], "qkv_bias": False},
            [(16, 40)],
        ),
        ("DeiTModel", a.VISION, [(32, 32)]),
        ("DeiTForImageClassification", a.VISION | {"num_labels": 0}, [(32, 32)]),
        ("DeiTForImageClassificationWithTeacher", a.VISION, [(32, 32)]),
        ("Dinov2Model", a.VISION, [(32, 32), (35, 33), (16, 64), (8, 8)]),
        (
            "Dinov2ForImageClassification",
            a.VISION | {"use_swiglu_ffn": True, "mlp_ratio": 2},
            [(48, 40)],
        ),
        ("CLIPVisionModel", a.VISION, [(32, 32)]),
        ("CLIPVisionModelWithProjection", a.VISION | {"projection_dim": 6}, [(32, 32)]),
        ("CLIPForImageClassification", CLIP, [(32, 32)]),
        (
            "ResNetModel",
            RESNET | {"layer_type": "basic", "downsample_in_first_stage": True},
            [(40, 56)],
        ),
        (
            "ResNetForImageClassification",
            RESNET | {"downsample_in_bottleneck": True, "hidden_act": "silu"},
            [(40, 56)],
        ),
    ],
)
def test_image_heads_and_options(share, models, m, name, settings, sizes):
    requests = [noise("pixel_values", 2, 3, *size) for size in sizes]
    check(share, models / m, tiny(name, **settings), *requests)


def test_clip_takes_texts_or_images_or_both(share, models, m):
    model, text, images = (
        tiny("CLIPModel", **CLIP),
        tokens(3, 9),
        noise("pixel_values", 2, 3, 32, 32),
    )
    daemon = check(share, models / m, model, text | images, tokens(2, 9) | images)
    both = model(**text, **images)
    assert_close(daemon.predict(m, **text), {"text_embeds": both.text_embeds}, **CLOSE)
    assert_close(daemon.predict(m, **images), {"image_embeds": both.image_embeds}, **CLOSE)
    with refused("INVALID_ARGUMENT", "'input_ids' or 'pixel_values' is needed"):
        daemon.predict(m)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("RobertaForQuestionAnswering", a.TEXT),
        ("MPNetModel", a.TEXT),
        ("ModernBertForSequenceClassification", a.MODERNBERT | {"classifier_pooling": "mean"}),
        ("Qwen3ForSequenceClassification", a.DECODER | {"pad_token_id": 1}),
        ("CLIPTextModel", CLIP_TEXT | {"eos_token_id": 0}),
    ],
)
@pytest.mark.parametrize("has_masks", [True, False])
def test_any_lengths_share_a_batch_with_no_config(
    serve_busy, models, gate, name, settings, has_masks
):
    (model := tiny(name, **settings)).save_pretrained(models / "m")
    daemon = serve_busy(None, "")
    requests = [tokens(2, 12), tokens(1, 1), tokens(3, 7)]
    if not has_masks:
        requests = [{"input_ids": each["input_ids"].clamp_min(3)} for each in requests]
    calls = enqueue(daemon, requests)
    gate.open()
    for request, call in zip(requests, calls, strict=True):
        assert_close(outputs_of(call.result()), tensors_of(model(**request)), **CLOSE)
    assert runs(daemon) == 1


def test_batching_can_be_turned_off(share, models, m):
    tiny("BertModel", **a.TEXT).save_pretrained(models / m)
    daemon = share()
    assert daemon.ctl("describe", m)["max_batch_size"] == 64
    (models / m / "torchd.yaml").write_text("batching: false")
    until(lambda: daemon.ctl("describe", m)["max_batch_size"] == 0)


def edit_config(folder, *removed, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(
        json.dumps({k: v for k, v in config.items() if k not in removed})
    )


@pytest.mark.parametrize("family", ["Roberta", "DistilBert", "ModernBert"])
def test_a_config_without_architectures_serves_the_encoder_of_any_task(share, models, m, family):
    tiny(family + "ForTokenClassification", **TEXT[family]).save_pretrained(models / m)
    edit_config(models / m, "architectures", best_loss=float("inf"), note='a "NaN" \\ Infinity')
    expected = transformers.AutoModel.from_pretrained(models / m)(**tokens(2, 7)).last_hidden_state
    assert_close(share().predict(m, **tokens(2, 7)), {"last_hidden_state": expected}, **CLOSE)


@pytest.mark.parametrize("name", ["ViTForImageClassification", "Dinov2Model"])
def test_a_state_dict_with_the_names_in_memory_is_taken(share, models, m, name):
    images = noise("pixel_values", 1, 3, 32, 32)
    daemon = check(share, models / m, tiny(name, **a.VISION), images)
    daemon.push(m, (tuned := tiny(name, 1, **a.VISION)).state_dict())
    assert_close(daemon.predict(m, **images), dict(tuned(**images)), **CLOSE)


def test_a_pushed_folder_brings_its_config(serve, models, tmp_path):
    name, inputs = "RobertaForSequenceClassification", tokens(2, 7)
    (first := tiny(name, **a.TEXT)).save_pretrained(models / "m")
    (
        other := tiny(name, 1, **a.TEXT | {"num_labels": 7, "num_attention_heads": 2})
    ).save_pretrained(tmp_path / "other")
    tiny("BertForSequenceClassification", **a.TEXT).save_pretrained(tmp_path / "bert")
    daemon = serve()
    assert "model_type (bert, not roberta)" in daemon.refusal("push", "m", tmp_path / "bert")
    tiny("RobertaForMaskedLM", **a.TEXT).save_pretrained(tmp_path / "masked")
    assert "'classifier.dense.weight' is missing" in daemon.refusal(
        "push", "m", tmp_path / "masked"
    )
    assert "heads (2, not 4)" in daemon.ctl("push", "m", tmp_path / "other")["notes"][0]
    assert "heads (4, not 2)" in daemon.refusal("pull", "m", "-o", models / "m")
    for command in ("pull", "export"):
        daemon.ctl(command, "m", "-o", f"{models}/copy/")
    daemon.stop()
    daemon = serve()
    assert daemon.ctl("describe", "m")["methods"][0]["outputs"][0]["shape"] == [-1, 7]
    assert_close(daemon.predict("m", **inputs), dict(other(**inputs)), **CLOSE)
    assert_close(daemon.predict("copy", **inputs), dict(other(**inputs)), **CLOSE)
    daemon.ctl("rollback", "m")
    assert_close(daemon.predict("m", **inputs), dict(first(**inputs)), **CLOSE)


def test_settings_that_are_not_built_in_are_refused_by_name(serve, models):
    yarn = {"rope_type": "yarn", "factor": 2.0}
    cases = [
        ("Qwen3Model", {"rope_parameters": yarn}, "'rope_parameters.rope_type'"),
        ("Qwen3Model", {"rope_scaling": yarn}, "'rope_scaling'"),
        ("Qwen3Model", {"is_causal": False}, "'is_causal'"),
        ("ModernBertModel", {"layer_types": ["linear_attention"] * 2}, "'layer_types'"),
        ("RobertaModel", {"is_decoder": True}, "'is_decoder'"),
        ("RobertaModel", {"architectures": ["RobertaForMultipleChoice"]}, "is unknown"),
    ]
    for i, (name, changes, _) in enumerate(cases):
        tiny(name, **TEXT[name.removesuffix("Model")]).save_pretrained(models / f"m{i}")
        edit_config(models / f"m{i}", **changes)
    daemon = serve(ready=False)
    for i, (*_, phrase) in enumerate(cases):
        problem = until(lambda: (info := daemon.info(f"m{i}")) and info.problem)  # noqa: B023
        assert phrase in problem
        assert "torchd-export" in problem
