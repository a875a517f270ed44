"""A tiny sentence-transformers model with Dense steps."""

import torch
import transformers
from torch.testing import assert_close

from tests.support.architectures import TEXT, tiny, tokens
from tests.support.real_models import library

INPUTS = tokens(3, 7)


def save_sentence_model(folder, seed=0, width=6, pooling="mean", pickled=False):
    parts = library("sentence_transformers.sentence_transformer.modules")
    tiny("BertModel", seed, **TEXT).save_pretrained(encoder := folder.parent / f".{folder.name}")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    transformers.BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained(encoder)
    steps = [parts.Transformer(str(encoder)), parts.Pooling(32, pooling), parts.Dense(32, 12)]
    steps += [parts.Normalize(), parts.Dense(12, width, False, torch.nn.GELU(), use_residual=True)]
    model = library("sentence_transformers").SentenceTransformer(modules=steps, device="cpu").eval()
    model.save(str(folder), create_model_card=False, safe_serialization=not pickled)
    return model


def check_embedding(daemon, name, model):
    expected = model(dict(INPUTS))["sentence_embedding"]
    assert_close(
        daemon.predict(name, **INPUTS)["sentence_embedding"], expected, rtol=1e-4, atol=1e-4
    )
