"""Plain torch.export.save's programs answer as Python does, at other sizes than the example's."""

import pytest
import torch
from torch.testing import assert_close

from tests.support import architectures as a
from tests.support.architectures import noise, tiny, tiny_timm, tokens
from tests.support.exporting import program_bytes, save_folder

CLOSE = {"rtol": 2e-4, "atol": 2e-4}


def pair(rows, length):
    return tokens(rows, length) | {"decoder_input_ids": tokens(rows, length + 2)["input_ids"]}


def images(name, side=None):
    return lambda rows, n: noise(name, rows, 3, side or 32 + 8 * n, side or 40 + 8 * n)


def waves(rows, n):
    return noise("input_values", rows, 60 * n + 200)


def mels(rows, n):
    return noise("input_features", rows, 8, 40) | {
        "decoder_input_ids": tokens(rows, n)["input_ids"]
    }


SEQ2SEQ = {"vocab_size": 60, "d_model": 32, "use_cache": False, **a.SPECIAL}
BART = {**SEQ2SEQ, "encoder_layers": 1, "decoder_layers": 1, "decoder_start_token_id": 1}
BART |= {"encoder_attention_heads": 4, "decoder_attention_heads": 4}
BART |= {"encoder_ffn_dim": 48, "decoder_ffn_dim": 48}
CAUSAL = {**a.TEXT, **a.SPECIAL, "use_cache": False}
FIXED, FREE = images("pixel_values", 32), images("pixel_values")

# The class, its settings, and its inputs for a number of rows and a size.
TRANSFORMERS = [
    ("AlbertModel", a.TEXT | {"embedding_size": 16}, tokens),
    ("BertForMaskedLM", a.TEXT, tokens),
    ("CLIPTextModel", a.TEXT | a.SPECIAL, tokens),
    ("ConvBertModel", a.TEXT | {"embedding_size": 32}, tokens),
    ("DebertaV2Model", a.TEXT | {"relative_attention": True, "position_buckets": 8}, tokens),
    ("DistilBertForQuestionAnswering", a.DISTILBERT, tokens),
    ("ElectraForTokenClassification", a.TEXT | {"embedding_size": 16}, tokens),
    ("ModernBertModel", a.MODERNBERT, tokens),
    ("MPNetModel", a.TEXT, tokens),
    ("RoFormerModel", a.TEXT, tokens),
    ("XLMRobertaForSequenceClassification", a.TEXT, tokens),
    ("Gemma2Model", a.DECODER | {"sliding_window": 4}, tokens),
    ("GPT2LMHeadModel", CAUSAL, tokens),
    ("GPTNeoXModel", CAUSAL, tokens),
    ("LlamaForCausalLM", a.DECODER, tokens),
    ("PhiModel", CAUSAL, tokens),
    ("Qwen3Model", a.DECODER, tokens),
    ("BartForConditionalGeneration", BART, pair),
    ("T5Model", SEQ2SEQ | {"d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4}, pair),
    ("BeitModel", a.VISION | {"use_relative_position_bias": True}, FIXED),
    ("ConvNextV2Model", a.STAGES | {"num_stages": 2}, FREE),
    ("Dinov2Model", a.VISION, FREE),
    ("RegNetModel", a.STAGES | {"groups_width": 4}, FIXED),
    ("SiglipVisionModel", a.VISION, FIXED),
    (
        "SwinModel",
        {"image_size": 32, "embed_dim": 8, "depths": [2], "num_heads": [2], "window_size": 4},
        FIXED,
    ),
    ("ViTForImageClassification", a.VISION, FIXED),
    ("HubertModel", a.SOUND, waves),
    ("Wav2Vec2ForCTC", a.SOUND, waves),
    ("WhisperModel", BART | {"num_mel_bins": 8, "max_source_positions": 20}, mels),
]
TIMM = [
    ("test_byobnet", {}),
    ("test_convnext", {}),
    ("test_efficientnet", {}),
    ("test_mambaout", {}),
    ("test_nfnet", {}),
    ("test_resnet", {}),
    ("test_vit3", {"img_size": 64}),
    ("tf_mobilenetv3_small_minimal_100", {}),
]


def answer(model, inputs):
    outputs = model(**inputs)
    return {"output": outputs} if isinstance(outputs, torch.Tensor) else dict(outputs)


def check(share, models, m, build, inputs_of, decompose=False):
    model, example, others = build(0), inputs_of(2, 7), [inputs_of(1, 3), inputs_of(3, 12)]
    dynamic = {
        name: {
            i: torch.export.Dim.AUTO
            for i, size in enumerate(x.shape)
            if size != others[1][name].shape[i]
        }
        for name, x in example.items()
    }
    save_folder(models / m, {"model.pt2": program_bytes(model, (), example, dynamic, decompose)})
    daemon = share()
    for inputs in others:
        assert_close(daemon.predict(m, **inputs), answer(model, inputs), **CLOSE)
    assert " layers in fp32" in daemon.ctl("describe", m)["optimization"]
    tuned = build(1)
    daemon.push(m, tuned.state_dict())
    assert_close(daemon.predict(m, **others[1]), answer(tuned, others[1]), **CLOSE)


@pytest.mark.parametrize(
    ("name", "settings", "inputs"), TRANSFORMERS, ids=[t[0] for t in TRANSFORMERS]
)
def test_transformers(share, models, m, name, settings, inputs):
    check(share, models, m, lambda seed: tiny(name, seed, **settings), inputs)


@pytest.mark.parametrize(("name", "settings"), TIMM, ids=[t[0] for t in TIMM])
def test_timm(share, models, m, name, settings):
    check(share, models, m, lambda seed: tiny_timm(name, seed, **settings), images("x", 64))


def test_a_decomposed_transformer(share, models, m):
    check(share, models, m, lambda seed: tiny("BertModel", seed, **a.TEXT), tokens, decompose=True)


def test_a_decomposed_convnet(share, models, m):
    check(
        share,
        models,
        m,
        lambda seed: tiny_timm("test_resnet", seed),
        images("x", 64),
        decompose=True,
    )
