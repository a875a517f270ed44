"""Published models answer real text and pictures as their libraries do, built in or exported."""

import numpy as np
import pytest
import torch
import transformers
from sklearn.datasets import load_sample_images
from torch.testing import assert_close

from tests.support.real_models import SENTIMENT, library, published_folder
from torchd._export.command import main as torchd_export

SENTENCES = [
    "The film was slow at first, but I would gladly see it again.",
    "Non.",
    "Ein ganz anderer Satz, mit Umlauten: Größe, Tür. " * 20,
]


def large(*values):
    return pytest.param(*values, marks=pytest.mark.gigabytes)


def text(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return dict(tokenizer(SENTENCES, padding=True, truncation=True, return_tensors="pt"))


def pictures(folder):
    first, second = load_sample_images().images
    images = [np.array(image) for image in (first, second, second[100:400, 50:300])]
    return dict(
        transformers.AutoImageProcessor.from_pretrained(folder)(images, return_tensors="pt")
    )


def sound(folder):
    extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)
    time = np.arange(37_000) / 16_000
    waves = [np.sin(time * pitch * (1 + time)) * np.sin(time * 9) for pitch in (900, 1400, 2500)]
    return dict(extractor(waves, sampling_rate=16_000, return_tensors="pt"))


def check(answer, expected):
    assert answer
    for name, value in answer.items():
        assert_close(value, expected[name], rtol=0, atol=2e-4 * expected[name].abs().max().item())


@pytest.mark.parametrize(
    ("name", "cls", "inputs_for"),
    [
        (SENTIMENT, "AutoModelForSequenceClassification", text),
        ("facebook/dinov2-small", "AutoModel", pictures),
        ("microsoft/resnet-50", "AutoModelForImageClassification", pictures),
        large("google/vit-base-patch16-224", "AutoModelForImageClassification", pictures),
        large("FacebookAI/roberta-base", "AutoModel", text),
        large("FacebookAI/xlm-roberta-base", "AutoModel", text),
        large("answerdotai/ModernBERT-base", "AutoModel", text),
        large(
            "distilbert/distilbert-base-cased-distilled-squad",
            "AutoModelForQuestionAnswering",
            text,
        ),
    ],
)
@torch.no_grad()
def test_a_folder_serves_as_downloaded(serve, models, name, cls, inputs_for):
    (folder := models / "m").symlink_to(published_folder(name))
    inputs = inputs_for(folder)
    expected = getattr(transformers, cls).from_pretrained(folder)(**inputs)
    check(serve().predict("m", **inputs), expected)


@pytest.mark.gigabytes
@pytest.mark.parametrize("name", ["all-mpnet-base-v2", "distiluse-base-multilingual-cased-v2"])
def test_a_sentence_model_serves_as_downloaded(serve, models, name):
    (folder := models / "m").symlink_to(published_folder(f"sentence-transformers/{name}"))
    model = library("sentence_transformers").SentenceTransformer(str(folder), device="cpu")
    features = model.preprocess(SENTENCES)
    answer = serve().predict("m", **{key: features[key] for key in ("input_ids", "attention_mask")})
    expected = model.encode(SENTENCES, convert_to_tensor=True)
    assert_close(answer["sentence_embedding"], expected, rtol=0, atol=1e-5)


@pytest.mark.gigabytes
@pytest.mark.parametrize(
    ("name", "cls", "inputs_for"),
    [
        ("openai/whisper-tiny", "WhisperModel", sound),
        ("facebook/wav2vec2-base-960h", "AutoModelForCTC", sound),
        ("facebook/detr-resnet-50", "AutoModelForObjectDetection", pictures),
    ],
)
@torch.no_grad()
def test_an_exported_model_takes_its_own_checkpoint(serve, models, name, cls, inputs_for):
    source, is_encoder = published_folder(name), "whisper" in name
    assert torchd_export([str(source), str(models / "m"), *["--encoder"] * is_encoder]) == 0
    model = getattr(transformers, cls).from_pretrained(source)
    inputs = {name: value[-2:] for name, value in inputs_for(models / "m").items()}
    expected = (model.get_encoder() if is_encoder else model)(**inputs)
    daemon = serve()
    check(daemon.predict("m", **inputs), expected)
    daemon.ctl("push", "m", source)
    check(daemon.predict("m", **inputs), expected)
