"""Models of many kinds, each with requests of one shape. Weights are random unless named."""

from functools import partial

import torch
import transformers
from torch import nn

from tests.bench import workloads
from tests.support import real_models

REQUESTS = 4


class FirstOutput(nn.Module):
    """A transformers model with one input and one output."""

    def __init__(self, model, **options):
        super().__init__()
        self.model, self.options = model, options

    def forward(self, x):
        return self.model(x, **self.options)[0]


class Masked(FirstOutput):
    def forward(self, x, mask):
        return self.model(x, attention_mask=mask, **self.options)[0]


class Segments(FirstOutput):
    def forward(self, x):
        return self.model(x)["out"]


class UNet(nn.Module):
    def __init__(self, widths=(32, 64, 128, 256)):
        super().__init__()

        def block(inputs, outputs):
            return nn.Sequential(
                *(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()),
                *(nn.Conv2d(outputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()),
            )

        self.down = nn.ModuleList(map(block, (3, *widths), widths))
        self.grow = nn.ModuleList(nn.ConvTranspose2d(2 * n, n, 2, 2) for n in widths[-2::-1])
        self.up = nn.ModuleList(block(2 * n, n) for n in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, x):
        skipped = []
        for block in self.down:
            x = block(nn.functional.max_pool2d(x, 2) if skipped else x)
            skipped.append(x)
        for grow, block, skip in zip(self.grow, self.up, skipped[-2::-1], strict=True):
            x = block(torch.cat([grow(x), skip], 1))
        return self.head(x)


class Tagger(nn.Module):
    def __init__(self, kind, width, directions):
        super().__init__()
        self.embedding = nn.Embedding(20_000, 128)
        self.recurrent = kind(128, width, 2, batch_first=True, bidirectional=directions == 2)
        self.head = nn.Linear(width * directions, 17)

    def forward(self, x):
        return self.head(self.recurrent(self.embedding(x))[0])


class Recommender(nn.Module):
    """In the manner of DLRM: bags of ids and dense features meet in dot products."""

    TABLES, ROWS, WIDTH = 26, 20_000, 64

    def __init__(self):
        super().__init__()

        def layers(*widths):
            pairs = map(nn.Linear, widths, widths[1:])
            return nn.Sequential(*(part for layer in pairs for part in (layer, nn.ReLU())))

        self.bags = nn.ModuleList(
            nn.EmbeddingBag(self.ROWS, self.WIDTH, mode="sum") for _ in range(self.TABLES)
        )
        self.bottom = layers(13, 512, 256, self.WIDTH)
        self.top = layers(self.WIDTH + (self.TABLES + 1) ** 2, 512, 256)
        self.score = nn.Linear(256, 1)

    def forward(self, dense, ids):
        dense = self.bottom(dense)
        features = torch.stack([dense, *(bag(ids[:, i]) for i, bag in enumerate(self.bags))], 1)
        products = (features @ features.transpose(1, 2)).flatten(1)
        return self.score(self.top(torch.cat([dense, products], 1) / 8)).sigmoid()


def traced(module, requests):
    return workloads.Workload(module.eval(), real_models.trace(module, requests[0]), requests)


def on_images(module, side=224):
    requests = [{"x": torch.randn(1, 3, side, side)} for _ in range(REQUESTS)]
    # Without fitted batch norms, a random network's values fade or explode.
    for layer in module.eval().modules():
        if isinstance(layer, nn.BatchNorm2d) and layer.num_batches_tracked == 0:
            layer.momentum = None
            layer.train()
    module(torch.cat([request["x"] for request in requests]))
    return traced(module.eval(), requests)


def timm(name):
    create = real_models.library("timm").create_model
    return on_images(create(name, pretrained=name.startswith("hf_hub:")))


def deeplab():
    models = real_models.library("torchvision.models.segmentation")
    return on_images(Segments(models.deeplabv3_mobilenet_v3_large(weights_backbone=None)), 320)


def published(name, task=""):
    kind = getattr(transformers, f"AutoModel{task}")
    return kind.from_pretrained(name, dtype=torch.float32).eval()


def on_tokens(name, length, task="", **options):
    ids = transformers.AutoTokenizer.from_pretrained(name)(workloads.PROSE * 5)["input_ids"]
    rows = (torch.tensor([ids[first : first + length]]) for first in range(REQUESTS))
    requests = [{"x": row, "mask": torch.ones_like(row)} for row in rows]
    return traced(Masked(published(name, task), **options), requests)


def decoder(name):
    """Scores the next token after 64."""
    return on_tokens(name, 64, "ForCausalLM", use_cache=False, logits_to_keep=1)


def on_noise(module, *shape):
    return traced(module, [{"x": torch.randn(shape)} for _ in range(REQUESTS)])


def tagger(*design):
    requests = [{"x": torch.randint(20_000, (1, 64))} for _ in range(REQUESTS)]
    return traced(Tagger(*design), requests)


def recommender():
    bags = 128, Recommender.TABLES, 8
    requests = [
        {"dense": torch.randn(128, 13), "ids": torch.randint(Recommender.ROWS, bags)}
        for _ in range(REQUESTS)
    ]
    return traced(Recommender(), requests)


MODELS = {
    "ResNet-18": partial(timm, f"hf_hub:{real_models.RESNET}"),
    "ResNet-50": partial(timm, "hf_hub:timm/resnet50.a1_in1k"),
    "ConvNeXt-atto": partial(timm, "convnext_atto"),
    "DenseNet-121": partial(timm, "densenet121"),
    "MobileNetV3-large": partial(timm, "mobilenetv3_large_100"),
    "EfficientNet-B0": partial(timm, "efficientnet_b0"),
    "U-Net": lambda: on_images(UNet(), 128),
    "DeepLabV3-MobileNet": deeplab,
    "DINOv2-small": lambda: on_images(FirstOutput(published("facebook/dinov2-small"))),
    "Swin-T": partial(timm, "swin_tiny_patch4_window7_224"),
    "MiniLM, 16 tokens": partial(on_tokens, real_models.MINILM, 16),
    "DistilBERT, 128 tokens": partial(on_tokens, real_models.SENTIMENT, 128),
    "MiniLM, 512 tokens": partial(on_tokens, real_models.MINILM, 512),
    "DistilGPT2": partial(decoder, real_models.GPT2),
    "SmolLM2-135M": partial(decoder, "HuggingFaceTB/SmolLM2-135M-Instruct"),
    "wav2vec2-base, 2 s": lambda: on_noise(
        FirstOutput(published("facebook/wav2vec2-base-960h", "ForCTC")), 1, 32_000
    ),
    "Whisper-tiny's encoder": lambda: on_noise(
        FirstOutput(published("openai/whisper-tiny").encoder), 1, 80, 3000
    ),
    "Bidirectional LSTM": partial(tagger, nn.LSTM, 256, 2),
    "GRU": partial(tagger, nn.GRU, 256, 1),
    "Recommender": recommender,
}
