"""Tiny random models from transformers and timm, and inputs of any size for them."""

import torch
import transformers

from tests.support.real_models import library

SIZES = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 48,
}
TEXT = {**SIZES, "vocab_size": 60, "max_position_embeddings": 64}
DECODER = {**TEXT, "num_key_value_heads": 2, "head_dim": 8, "use_cache": False, "pad_token_id": 0}
VISION = {**SIZES, "image_size": 32, "patch_size": 8}
SPECIAL = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
MODERNBERT = {**TEXT, **SPECIAL, "cls_token_id": 1, "sep_token_id": 2, "local_attention": 4}
DISTILBERT = {"vocab_size": 60, "dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 48}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 2]}
SOUND = {**SIZES, "conv_dim": [16, 16], "conv_stride": [5, 2], "conv_kernel": [10, 3]}
SOUND |= {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}


def shaken(model, seed=0):
    """Moves every weight off its initial value, so that each norm, bias and scale matters."""
    random = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, tensor in dict(model.named_parameters(), **model.state_dict()).items():
            if tensor.is_floating_point() and tensor.isfinite().all():
                noise = torch.randn(tensor.shape, generator=random)
                scale = 0.1 if tensor.ndim < 2 else 0.5 / tensor[0].numel() ** 0.5
                tensor += scale * (noise.abs() if name.endswith("running_var") else noise)
    return model.eval()


def tiny(class_name, seed=0, **settings):
    cls = getattr(transformers, class_name)
    torch.manual_seed(seed)
    return shaken(cls(cls.config_class(**settings)), seed)


def tiny_timm(name, seed=0, **settings):
    torch.manual_seed(seed)
    return shaken(library("timm").create_model(name, num_classes=5, **settings), seed)


def tokens(rows, length):
    """The last row is padded, if there is room."""
    random = torch.Generator().manual_seed(rows * 100 + length)
    mask = torch.ones(rows, length, dtype=torch.int64)
    mask[-1, max(1, length * 2 // 3) :] = 0
    ids = torch.randint(3, 59, (rows, length), generator=random)
    return {"input_ids": ids * mask, "attention_mask": mask}


def noise(name, *shape):
    return {name: torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))}
