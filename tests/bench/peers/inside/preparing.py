"""Turns texts and image files into batches of inputs, as a small service of one's own would."""

import io
import itertools

import numpy as np
from PIL import Image
from tokenizers import Tokenizer

MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


class Texts:
    def __init__(self, file, max_length):
        self._tokenizer = Tokenizer.from_file(file)
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(max_length)

    def __call__(self, texts, rows):
        encodings = sorted(self._tokenizer.encode_batch_fast(texts), key=len)
        for batch in itertools.batched(encodings, rows, strict=True):
            ids, mask, types = np.zeros((3, rows, len(batch[-1])), np.int64)
            for row, each in enumerate(batch):
                ids[row, : len(each)], types[row, : len(each)] = each.ids, each.type_ids
                mask[row, : len(each)] = 1
            yield {"input_ids": ids, "attention_mask": mask, "token_type_ids": types}


def pixels(file):
    image = Image.open(io.BytesIO(file)).convert("RGB")
    width, height = (side * 256 // min(image.size) for side in image.size)
    left, top = (width - 224) // 2, (height - 224) // 2
    image = image.resize((width, height), Image.BICUBIC).crop((left, top, left + 224, top + 224))
    return ((np.float32(image) / 255 - MEAN) / DEVIATION).transpose(2, 0, 1)


def images(files, rows):
    for batch in itertools.batched(files, rows, strict=True):
        yield {"pixel_values": np.stack([pixels(file) for file in batch])}
