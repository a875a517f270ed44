"""Example inputs for a transformers model, made by its own preprocessing where it has any."""

import importlib
import inspect
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchd._errors import ExportError
from torchd._export.adapter import Tensors

_TEXTS = (
    ["A short example sentence.", "Another one"],
    ["A longer example, which has more words in it than the first one had.", "Two", "And three"],
)
_IMAGES = ([(120, 160)] * 2, [(200, 130)] * 3)  # each a height and a width
_SECONDS = ([1.0] * 2, [1.7] * 3)


def _transformers() -> Any:
    return importlib.import_module("transformers")


def _text(folder: Path, config: Any, which: int) -> dict[str, Any]:
    if not any(folder.glob("*token*")) and not any(folder.glob("vocab*")):
        shape = (len(_TEXTS[which]), 7 + 4 * which)
        ids = torch.arange(shape[0] * shape[1]).view(shape) % (config.vocab_size - 5) + 5
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    tokenizer = _transformers().AutoTokenizer.from_pretrained(folder)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return dict(tokenizer(_TEXTS[which], padding=True, return_tensors="pt"))


def _images(folder: Path, config: Any, which: int, extra: int) -> dict[str, Any]:
    sizes = _IMAGES[which] + _IMAGES[which][:1] * extra
    if not any(folder.glob("*processor_config.json")):
        config = getattr(config, "vision_config", config)
        side = getattr(config, "image_size", 224)
        shape = side if isinstance(side, list | tuple) else (side, side)
        return {"pixel_values": torch.rand(len(sizes), getattr(config, "num_channels", 3), *shape)}
    random = np.random.default_rng(0)
    images = [random.integers(0, 256, (*size, 3), dtype=np.uint8) for size in sizes]
    processor = _transformers().AutoImageProcessor.from_pretrained(folder)
    size = dict(getattr(processor, "size", None) or {})
    if size.get("shortest_edge") and size.get("longest_edge"):
        # A detector takes any size, and its usual one makes the export's checks take minutes.
        processor.size = type(processor.size)(shortest_edge=160, longest_edge=320)
    return dict(processor(images, return_tensors="pt"))


def _sound(folder: Path, which: int) -> dict[str, Any]:
    extractor = _transformers().AutoFeatureExtractor.from_pretrained(folder)
    rate, random = extractor.sampling_rate, np.random.default_rng(0)
    waves = [random.normal(0, 0.1, int(rate * time)).astype(np.float32) for time in _SECONDS[which]]
    return dict(extractor(waves, sampling_rate=rate, return_tensors="pt"))


def _example(model: Any, config: Any, folder: Path, which: int) -> Tensors:
    taken = inspect.signature(model.forward).parameters
    inputs: dict[str, Any] = {}
    if "input_ids" in taken:
        inputs |= _text(folder, config.get_text_config(), which)
    if "pixel_values" in taken:
        # Beside texts, the number of images is a size of its own.
        inputs |= _images(folder, config, which, extra=2 if inputs else 0)
    if "input_values" in taken or "input_features" in taken:
        inputs |= _sound(folder, which)
    if not inputs:
        raise ExportError(
            f"{type(model).__name__} takes no text, image or sound; call torchd.export instead"
        )
    # A classifier makes its decoder's input from the text.
    makes_its_own = type(model).__name__.endswith(("Classification", "QuestionAnswering"))
    if "decoder_input_ids" in taken and not makes_its_own:
        start = getattr(config, "decoder_start_token_id", None) or 0
        rows = len(next(iter(inputs.values())))
        inputs["decoder_input_ids"] = torch.full((rows, 4 + which), start)
    return {name: value for name, value in inputs.items() if name in taken}


def example_and_free_sizes(
    model: Any, config: Any, folder: Path
) -> tuple[Tensors, dict[str, dict[int, str]]]:
    """The sizes that are free are those that preprocessing changes with the data."""
    first, second = (_example(model, config, folder, which) for which in range(2))
    dynamic = {
        name: {
            dimension: f"{size} or {other}"
            for dimension, (size, other) in enumerate(zip(x.shape, second[name].shape, strict=True))
            if size != other
        }
        for name, x in first.items()
    }
    return first, dynamic
