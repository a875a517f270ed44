"""Each kind of layer and chain that the optimiser knows, scripted, traced and exported."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import rnn
from torch.testing import assert_close

import torchd
from tests.support.checks import refused
from tests.support.modules import save_model


def fitted(norm):
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        tensor.uniform_(0.5, 1.5)
    return norm


class Audio(nn.Module):
    LAYERS, SHAPES = 5, ((2, 1, 50), (1, 1, 333), (3, 1, 10))

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv1d(1, 24, 10, 5), nn.GroupNorm(4, 24), nn.GELU()),
            *(nn.Conv1d(24, 48, 4, padding="same", groups=24), fitted(nn.BatchNorm1d(48))),
            *(nn.Hardswish(), nn.Conv1d(48, 20, 3, padding=4, dilation=4, groups=2), nn.ReLU6()),
            nn.ConvTranspose1d(20, 7, 5, 3, padding=1, output_padding=2),
        )
        self.head = nn.Linear(7, 3)

    def forward(self, x: Tensor):
        return self.head(self.layers(x).transpose(1, 2))


class DenseAndExcited(nn.Module):
    LAYERS, SHAPES = 5, ((2, 3, 20, 20), (1, 3, 33, 9), (3, 3, 2, 2))

    def __init__(self):
        super().__init__()
        self.stem, self.grow = nn.Conv2d(3, 32, 3, padding=1), nn.Conv2d(32, 17, 3, padding=1)
        self.norm = fitted(nn.BatchNorm2d(49))
        self.squeeze, self.excite = nn.Conv2d(49, 8, 1), nn.Conv2d(8, 49, 1)
        self.up = nn.Sequential(nn.ConvTranspose2d(49, 5, 4, 2, 1), fitted(nn.BatchNorm2d(5)))

    def forward(self, x: Tensor):
        x = F.max_pool2d(self.stem(x), 3, 2, 1, ceil_mode=True)
        x = self.norm(torch.cat([x, self.grow(x)], 1)).relu()
        squeezed = self.squeeze(F.adaptive_avg_pool2d(x, 1))
        x = x * F.hardsigmoid(self.excite(squeezed * squeezed.sigmoid()))
        return self.up(x).flatten(1)


class WrittenOut(nn.Module):
    """Norms, activations and attention as formulas, with a head that is tied to another use."""

    LAYERS, SHAPES = 4, ((2, 9, 24), (1, 70, 24), (3, 1, 24))

    def __init__(self):
        super().__init__()
        self.qkv, self.tied = nn.Linear(24, 72), nn.Linear(24, 24)
        self.first, self.second, self.third = (nn.Linear(24, 24) for _ in range(3))

    def forward(self, x: Tensor):
        x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) + self.tied.weight[0]
        q, k, v = self.qkv(x).unflatten(2, (3, 2, 12)).permute(2, 0, 3, 1, 4).unbind()
        scores = q @ k.transpose(-1, -2) / math.sqrt(12) + x[:, None, None, :, 0]
        x = self.first((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))
        x = 0.5 * x * (1.0 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x.pow(3.0))))
        x = self.second(x)
        x = self.third(x * torch.sigmoid(1.702 * x))
        return self.tied(x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0))))


class NearlyFormulas(WrittenOut):
    """Each differs from a known chain in one way, or lets a part of the chain be seen."""

    def forward(self, x: Tensor):
        x = x * torch.rsqrt(x.pow(2).mean(-2, keepdim=True) + 1e-2) + self.tied.weight[0]
        q, k, v = self.qkv(x).chunk(3, -1)
        weights = (q @ k.transpose(-1, -2)).softmax(-1)
        x = weights @ v + weights[..., :1] + (q @ k.transpose(-1, -2)).softmax(-2) @ v
        x = self.first(x)
        x = x * torch.sigmoid(1.7 * x)
        y = self.second(x)
        x = self.third(y * y.sigmoid() + y)
        gate = x.sigmoid()
        x.mul_(2)
        return x * gate


class Shuffled(nn.Module):
    """Views of one branch meet a branch that is written in place."""

    LAYERS, SHAPES = 3, ((2, 3, 6, 6), (1, 3, 9, 4))

    def __init__(self):
        super().__init__()
        self.stem, self.branch, self.last = (
            nn.Conv2d(3, 8, 3, padding=1),
            nn.Conv2d(4, 4, 1),
            nn.Conv2d(8, 2, 1),
        )
        self.norm = nn.InstanceNorm2d(8, affine=True)

    def forward(self, x: Tensor):
        x = self.norm(self.stem(x))
        kept, x = x.view(x.size(0), 2, 4, x.size(2), -1).transpose(1, 2).flatten(1, 2).chunk(2, 1)
        return self.last(torch.cat([kept, self.branch(x).relu_()], 1))


class Segmenter(nn.Module):
    """Goes between images and tokens, and returns an upsampled image."""

    LAYERS, SHAPES = 3, ((2, 3, 6, 6), (1, 3, 9, 4), (1, 3, 2, 2))

    def __init__(self):
        super().__init__()
        self.stem, self.mix, self.head = nn.Conv2d(3, 8, 1), nn.Linear(8, 8), nn.Conv2d(16, 7, 1)

    def forward(self, x: Tensor):
        x = self.stem(x).contiguous()
        tokens = x.view(x.size(0), 8, -1).transpose(1, 2).contiguous()
        scores = (tokens @ tokens.transpose(1, 2)).clamp(max=2.0)
        y = self.mix(scores.softmax(-1) @ tokens).permute(0, 2, 1).reshape(x.shape)
        parts = [F.interpolate(each, scale_factor=2.0, mode="bilinear") for each in [x, y]]
        return F.interpolate(self.head(torch.cat(parts, 1)), size=[23, 17], mode="bilinear")


class Video(nn.Module):
    LAYERS, SHAPES = 3, ((2, 3, 4, 6, 6), (1, 3, 2, 9, 4))

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv3d(3, 16, (3, 5, 5), (1, 2, 2), (1, 2, 2))
        self.norm = fitted(nn.BatchNorm3d(16))
        self.body = nn.Conv3d(16, 16, (3, 2, 3), padding="same", dilation=(2, 1, 1))
        self.down, self.up = nn.Conv3d(16, 4, 1, 2), nn.ConvTranspose3d(4, 2, 2, 2)

    def forward(self, x: Tensor):
        x = self.norm(self.stem(x)).relu()
        return self.up(self.down(F.max_pool3d((self.body(x) + x).relu(), 3, 1, 1)))


class Encoders(nn.Module):
    """PyTorch's own blocks, which each call a single operator."""

    LAYERS, SHAPES = 14, ((2, 5, 16), (1, 40, 16), (3, 2, 16))

    def __init__(self):
        super().__init__()
        self.first = nn.TransformerEncoderLayer(16, 2, 24, batch_first=True)
        layer = nn.TransformerEncoderLayer(16, 4, 8, 0.0, "gelu", batch_first=True, norm_first=True)
        self.rest = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.attention = nn.MultiheadAttention(16, 2, batch_first=True)

    def forward(self, x: Tensor):
        padding = x[..., 0] > x[:, :1, 0]
        x = self.rest(self.first(x), src_key_padding_mask=padding)
        later = torch.ones(x.size(1), x.size(1), dtype=torch.bool).triu(1)
        return self.attention(x, x, x, need_weights=False, attn_mask=later)[0]


class Recurrent(nn.Module):
    LAYERS, SHAPES = 10, ((2, 5, 6), (1, 40, 6), (4, 1, 6))

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(6, 19, 2, batch_first=True, bidirectional=True, dropout=0.5)
        self.gru = nn.GRU(38, 7, bias=False)

    def forward(self, x: Tensor):
        x, (hidden, memory) = self.lstm(x)
        x, last = self.gru(x.transpose(0, 1))
        return torch.cat([each.transpose(0, 1).flatten(1) for each in (x, hidden, memory, last)], 1)


@pytest.mark.parametrize("form", ["scripted", "traced", "exported"])
@pytest.mark.parametrize(
    "kind",
    [
        *(Audio, DenseAndExcited, Shuffled, Segmenter, Video),
        *(WrittenOut, NearlyFormulas, Encoders, Recurrent),
    ],
)
def test_the_optimized_module_answers_as_python_does(share, models, m, kind, form):
    module, example = kind().eval(), torch.randn(kind.SHAPES[0])
    shapes = kind.SHAPES[:1] if form == "exported" else kind.SHAPES
    if form == "exported":
        torchd.export(module, {"x": example}, models / m)
    else:
        script = torch.jit.trace(module, example) if form == "traced" else module
        save_model(models / m, script, f"samples: [{{x: {example.tolist()}}}]")
    # A scripted block also has a slow branch, which uses some of the weights in other ways.
    layers = 9 if (kind, form) == (Encoders, "scripted") else kind.LAYERS
    daemon = share()
    for weights in (module, kind().eval()):
        assert daemon.ctl("describe", m)["optimization"].startswith(f"{layers} layers in fp32")
        daemon.push(m, weights.state_dict())
        for shape in shapes:
            [got] = daemon.predict(m, x=(x := torch.randn(shape))).values()
            assert_close(got, weights(x), rtol=1e-4, atol=1e-4)


class NearlyDoubled(nn.Conv2d):
    def forward(self, x: Tensor):
        return F.interpolate(F.conv2d(x, self.weight).contiguous(), scale_factor=2.05)


@pytest.mark.parametrize("traced", [False, True])
def test_resizing_by_a_fraction_picks_the_same_pixels(share, models, m, traced):
    module, example = NearlyDoubled(16, 16, 1).eval(), torch.randn(1, 16, 20, 20)
    script = torch.jit.trace(module, example) if traced else module
    save_model(models / m, script, f"samples: [{{x: {example.tolist()}}}]")
    daemon, x = share(), torch.randn(1, 16, 9, 70)
    assert daemon.ctl("describe", m)["optimization"].startswith("1 layer")
    assert_close(daemon.predict(m, x=x)["output"], module(x))


class Autocast(nn.Linear):
    def forward(self, x: Tensor):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            return torch.mm(x, self.weight.t())


@pytest.mark.parametrize("config", ["", "kinds: {mel: }"])
def test_a_scripted_module_keeps_its_autocast(share, models, m, config):
    save_model(models / m, module := Autocast(4, 4), config)
    x = torch.randn(2, 4)
    assert_close(share().predict(m, x=x)["output"], module(x))


class Ragged(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 9, bidirectional=True, batch_first=True)

    def forward(self, x: Tensor, lengths: Tensor, state: Tensor):
        packed = rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        output, (hidden, _) = self.lstm(packed, (state, -state))
        return rnn.pad_packed_sequence(output, batch_first=True)[0], hidden


def test_packed_sequences_with_a_given_state(share, models, m):
    def request(*lengths):
        rows = len(lengths)
        x, state = torch.randn(rows, max(lengths), 4), torch.randn(2, rows, 9)
        return {"x": x, "lengths": torch.tensor(lengths), "state": state}

    module, sample = Ragged(), {name: each.tolist() for name, each in request(2, 3).items()}
    save_model(models / m, module, f"samples: [{sample}]")
    daemon = share()
    assert daemon.ctl("describe", m)["optimization"].startswith("4 layers")
    for inputs in (request(1), request(3, 7, 1, 7, 2)):
        assert_close(tuple(daemon.predict(m, **inputs).values()), module(**inputs))
    with refused("INVALID_ARGUMENT", "hidden"):
        daemon.predict(m, **request(3, 2) | {"state": torch.randn(2, 2, 8)})
