"""Tiny models for texts and images, with real tokenizers, and inputs for them."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import torch
import transformers
from huggingface_hub import snapshot_download
from PIL import Image
from sklearn.datasets import load_sample_images

from tests.support.architectures import SIZES, VISION, tiny
from tests.support.real_models import MINILM, library

TEXTS = [
    "The film was slow at first, but I would gladly see it again.",
    "Non.",
    "",
    "  Größe, Tür: 你好, 🙂 and a\ttab ",
    "A far longer text, which goes on and on. " * 40,
]
BERT = {**SIZES, "vocab_size": 30522, "max_position_embeddings": 64}
TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC", "MISC"]


def tokenizer_files(name):
    patterns = ["tokenizer*.json", "*tokens*.json", "vocab.*", "merges.txt", "config.json"]
    return Path(snapshot_download(name, allow_patterns=patterns))


def labelled(*labels):
    return {"id2label": dict(enumerate(labels)), "label2id": {x: i for i, x in enumerate(labels)}}


def save_bert(folder, task="Model", seed=0, **settings):
    model = tiny(f"Bert{task}", seed, **BERT | settings)
    model.save_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_files(MINILM))
    tokenizer.model_max_length = 48
    tokenizer.save_pretrained(folder)
    return folder


def save_reranker(folder, seed=0, **settings):
    return save_bert(folder, "ForSequenceClassification", seed, num_labels=1, **settings)


def save_classifier(folder, seed=0, labels=("bad", "fair", "good"), **settings):
    return save_bert(folder, "ForSequenceClassification", seed, **labelled(*labels), **settings)


def save_tagger(folder, seed=0):
    return save_bert(folder, "ForTokenClassification", seed, **labelled(*TAGS))


def save_embedder(folder, seed=0, pooling="mean", normalize=True, include_prompt=True, **settings):
    parts = library("sentence_transformers.sentence_transformer.modules")
    encoder = save_bert(folder.parent / f".{folder.name}-{seed}", seed=seed)
    steps = [
        parts.Transformer(str(encoder), max_seq_length=32),
        parts.Pooling(32, pooling, include_prompt=include_prompt),
        *[parts.Normalize()] * normalize,
    ]
    sentence_transformer(modules=steps, **settings).save(str(folder), create_model_card=False)
    shutil.rmtree(encoder)
    return folder


def sentence_transformer(folder=None, **settings):
    cls = library("sentence_transformers").SentenceTransformer
    return cls(folder and str(folder), device="cpu", **settings)


def cross_encoder(folder, **settings):
    return library("sentence_transformers").CrossEncoder(str(folder), device="cpu", **settings)


def save_vit(folder, task="ForImageClassification", seed=0):
    labels = labelled(*(f"class {number}" for number in range(7)))
    tiny(f"ViT{task}", seed, **VISION, **labels).save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder)
    return folder


def edit_json(file, **changes):
    settings = json.loads(file.read_text()) if file.exists() else {}
    file.unlink(missing_ok=True)  # it may be a link into the hub's cache
    file.write_text(json.dumps(settings | changes))


def photo(which=0, size=None):
    """Public sample photographs, which come with scikit-learn."""
    image = Image.fromarray(load_sample_images().images[which])
    return image.resize(size) if size else image


def encoded(image, format="JPEG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def opened(file):
    return transformers.image_utils.load_image(Image.open(io.BytesIO(file)))


def assert_near(got, expected, tolerance=1e-4):
    got, expected = (torch.tensor(np.asarray(x), dtype=torch.float64) for x in (got, expected))
    torch.testing.assert_close(got, expected, rtol=tolerance, atol=tolerance)
