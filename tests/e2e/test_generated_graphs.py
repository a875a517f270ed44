"""Whatever the optimiser does to a graph, each request is answered as eager PyTorch would."""

import importlib.util
import random

import pytest
import torch
from torch.testing import assert_close

from tests.support.modules import save_model

GRAPHS = 40

HEAD = """
import torch
import torch.nn.functional as F
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide = nn.Conv2d(32, 32, 3, padding=1)
        self.narrow = nn.Conv2d(32, 32, 1)
        self.count = nn.Conv2d(32, 32, 3, padding=1, bias=False)
        self.count.weight.data.fill_(1)
        self.linear = nn.Linear(8, 8)
        self.norm = nn.BatchNorm2d(32)
        self.norm.running_mean.normal_()
        self.own_norm = nn.BatchNorm2d(32, track_running_stats=False)

    def forward(self, x, mask):
        v0 = self.wide(x)
"""

# Each makes {new} from the earlier values {a} and {b}, all of them F32[2, 32, 8, 8].
STEPS = [
    "{new} = self.wide({a})",
    "{new} = self.narrow({a})",
    "{new} = F.relu(self.norm(self.wide({a})) + {b})",
    "{new} = self.narrow({a}); {new} += {b}; {new} = F.silu({new}, inplace=True)",
    "{new} = F.gelu(self.linear({a}))",
    "{new} = {a} * {b}.tanh()",
    "{new} = self.own_norm({a})",
    "{new} = F.group_norm({a}, 4)",
    "{new} = F.max_pool2d({a}, 3, 1, 1)",
    "{new} = {a}.transpose(2, 3).contiguous()",
    "{new} = {a}.view(2, -1).cumsum(1).view(2, 32, 8, 8) / 40",
    "{new} = {a}.contiguous().as_strided([2, 32, 8, 8], [2048, 64, 1, 8]) * 1",
    "{new} = torch.cat([{a}[:, :16], {b}[:, 16:]], 1)",
    # Exact zeros and counts.
    "{new} = {a}.masked_fill(self.count(mask) == 0, 3.0)",
    "{new} = {a} + (self.count(mask) / 32).floor()",
    "{new} = {a} + self.count(mask).abs().sqrt()",
    "{new} = {a} + self.count(mask).sign()",
    "{new} = {a} + (self.count(mask) / 1e-8).tanh()",
    # Writes through what is a view in PyTorch's layout.
    "{new} = self.narrow({a}); {new}.flatten(1)[:, :100].mul_(2)",
    "{new} = self.narrow({a}); {new}.reshape(2, -1).add_(1)",
    "{new} = self.narrow({a}); {new}.contiguous().neg_()",
    "{new} = self.narrow({a}); {new}.permute(0, 2, 3, 1).reshape(-1, 32).zero_()",
    "{new} = self.narrow({a}); [{new}.ravel()][0].mul_(3)",
    "{new} = self.narrow({a}); {new}[:, :4] = {b}[:, 4:8]",
    # Writes through what returns its input without saying so. torch.jit.script itself drops
    # such a write unless its result is used.
    *(
        "{new} = torch.zeros(2, 32, 8, 8); w = " + alias + "; w.add_({a}); {new} = {new} + w"
        for alias in (
            "torch.broadcast_tensors({new}, {a})[0]",
            "{new}.type_as({a})",
            "torch.atleast_3d([{new}, {b}])[0]",
            "F.dropout({new}, 0.5, False)",
            "torch.einsum('abcd->abcd', [{new}])",
            "{new}.sum_to_size(2, 32, 8, 8)",
            "torch.meshgrid([{new}.view(-1)], indexing='ij')[0].view(2, 32, 8, 8)",
            "{new}.unsafe_chunk(1)[0]",
            "{new}.dequantize()",
        )
    ),
]


def source_of(seed):
    chance = random.Random(seed)
    steps = [STEPS[seed % len(STEPS)], *chance.choices(STEPS if seed % 2 else STEPS[:13], k=3)]
    chance.shuffle(steps)
    lines = [
        step.format(new=f"v{i}", a=f"v{i - 1}", b=f"v{chance.randrange(i)}")
        for i, step in enumerate(steps, 1)
    ]
    lines.append(f"return v{len(steps)} * 1, v{chance.randrange(len(steps))} * 1")
    return HEAD + "".join(f"        {part}\n" for line in lines for part in line.split("; "))


def module_of(seed, folder, monkeypatch):
    path = folder / f"generated_{seed}.py"
    path.write_text(source_of(seed))
    monkeypatch.syspath_prepend(folder)
    importlib.invalidate_caches()
    return importlib.import_module(path.stem).Net().eval()


def inputs_of(seed):
    torch.manual_seed(seed)
    mask = torch.ones(2, 32, 8, 8)
    mask[..., seed % 3 : 6, 1:7] = 0
    return {"x": torch.randn(2, 32, 8, 8), "mask": mask}


@pytest.mark.parametrize("first_seed", [0, 1000])
def test_generated_graphs_answer_as_pytorch_does(serve, models, tmp_path, monkeypatch, first_seed):
    config = "inputs: {x: &t {dtype: F32, shape: [2, 32, 8, 8]}, mask: *t}"
    seeds = range(first_seed, first_seed + GRAPHS)
    modules = {seed: module_of(seed, tmp_path, monkeypatch) for seed in seeds}
    for seed, module in modules.items():
        save_model(models / f"g{seed}", module, config)
    daemon = serve("--workers", "1")
    optimized = 0
    for seed, module in modules.items():
        for request in range(4):
            inputs = inputs_of(request)
            got = daemon.predict(f"g{seed}", **inputs).values()
            for answer, expected in zip(got, module(**inputs), strict=True):
                tolerance = 1e-4 * float(expected.abs().max())
                assert_close(answer, expected, rtol=0, atol=tolerance, msg=source_of(seed))
        optimized += "layer" in daemon.ctl("describe", f"g{seed}")["optimization"].split(",")[0]
    assert optimized >= GRAPHS // 3
