"""An optimised version must answer as Python does, on inputs that its warm-up never saw."""

import os

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.testing import assert_close

from tests.support.checks import refused
from tests.support.daemon import until
from tests.support.modules import Accumulator, Mlp, Tied, save_model

IMAGES = "inputs: {x: {dtype: F32, shape: [-1, 3, -1, -1]}}"
ROWS = "samples: [{x: [[0.5, 1, 2, 3]]}]\n"


def optimization(daemon, model):
    return daemon.ctl("describe", model)["optimization"]


def assert_answers_as(module, daemon, model, **inputs):
    got = daemon.predict(model, **inputs)["output"]
    assert_close(got, module(**inputs), rtol=1e-4, atol=1e-4, equal_nan=True)


def normed(inputs, outputs, size, **options):
    norm = nn.BatchNorm2d(outputs)
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        tensor.uniform_(0.5, 1.5)
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, **options), norm)


class Convolutions(nn.Module):
    """Each way in which a convolution is packed, and what is fused with it."""

    def __init__(self):
        super().__init__()
        self.stem = normed(3, 32, 5, stride=2, padding=2, bias=False)
        self.tiled = normed(32, 32, 3, padding=1)
        self.depthwise = normed(32, 32, 3, padding=2, dilation=2, groups=32)
        self.grouped = nn.Conv2d(32, 40, (1, 3), padding=(0, 1), groups=4)
        self.gate = nn.Conv2d(40, 40, 1)
        self.head = nn.Linear(40, 5)

    def forward(self, x: Tensor):
        x = F.max_pool2d(F.relu(self.stem(x)), 3, 2, 1)
        y = self.tiled(x)
        y += x
        y = F.silu(self.depthwise(y.relu_()))
        y = F.gelu(self.grouped(y))
        y = self.gate(y.mean((2, 3), keepdim=True)) + y  # the sum broadcasts the layer's output
        return torch.cat([self.head(y.amax((2, 3))), y.view(y.size(0), -1)], 1)


@pytest.mark.parametrize("form", ["scripted", "traced"])
def test_convolutions_at_any_size(share, models, m, form):
    module = Convolutions().eval()
    traced = torch.jit.trace(module, torch.randn(1, 3, 32, 32))
    save_model(models / m, traced if form == "traced" else module, IMAGES)
    daemon = share()
    assert optimization(daemon, m).startswith("6 layers in fp32")
    for shape in [(1, 3, 1, 1), (2, 3, 17, 5), (1, 3, 64, 64), (3, 3, 51, 110), (1, 3, 64, 64)]:
        assert_answers_as(module, daemon, m, x=torch.randn(shape))


class Rectified(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 32, 1), nn.Conv2d(32, 32, 3, padding=1)

    def forward(self, x: Tensor):
        return F.max_pool2d(self.second(self.first(x).relu()).relu(), 2)


@pytest.mark.parametrize("mark", [torch.nan, -1e7, 3e37])
def test_a_mark_for_missing_data_reaches_only_the_outputs_that_see_it(share, models, m, mark):
    module = Rectified()
    save_model(models / m, module, IMAGES.replace("-1, -1]", "16, 16]"))
    daemon = share()
    assert optimization(daemon, m).startswith("2 layers")
    x = torch.randn(2, 3, 16, 16)
    x[0, 1, 5, 5] = mark
    assert_close(daemon.predict(m, x=x)["output"], module(x), rtol=1e-2, atol=1e-4, equal_nan=True)


def test_group_norm_keeps_the_variance_of_a_flat_image(share, models, m):
    module = nn.Sequential(nn.Conv2d(3, 32, 3, padding=1), nn.GroupNorm(32, 32))
    save_model(models / m, torch.jit.trace(module, torch.randn(1, 3, 64, 64)))
    daemon = share()
    assert optimization(daemon, m).startswith("1 layer ")
    page = torch.ones(1, 3, 256, 256)
    page[:, :, 100] = 0
    assert_close(daemon.predict(m, input=page)["output"], module(page), rtol=1e-3, atol=1e-3)


class Linears(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.shared = nn.Linear(4, 70), nn.Linear(70, 70, bias=False)
        self.matrix, self.offset = nn.Parameter(torch.randn(70, 9)), nn.Parameter(torch.randn(70))

    def forward(self, x: Tensor):
        x = F.gelu(self.wide(x), approximate="tanh")
        x = x + self.shared(self.shared(x).tanh())
        x = x.transpose(0, -2) + self.offset
        return x @ self.matrix


def test_linear_layers_at_any_size(share, models, m):
    module = Linears()
    save_model(models / m, module, ROWS)
    daemon = share()
    assert optimization(daemon, m).startswith("4 layers")
    for shape in [(1, 4), (0, 4), (127, 4), (128, 4), (300, 4), (3, 50, 4)]:
        assert_answers_as(module, daemon, m, x=torch.randn(shape))
    with refused("INVALID_ARGUMENT", "2x5 and 4x70"):
        daemon.predict(m, x=torch.randn(2, 5))
    with refused("INVALID_ARGUMENT", "dtype"):
        daemon.predict(m, x=torch.randn(2, 4).double())


class WritesToTheResidual(Mlp):
    def forward(self, x: Tensor):
        residual = x.repeat(1, 2)
        y = self.first(x)
        residual.mul_(x.size(0))
        return y + residual


class KeepsTheResidual(Mlp):
    def forward(self, x: Tensor):
        residual = x.repeat(1, 2)
        view = residual[1:]
        residual += self.first(x)
        return torch.cat([residual, view])


class UsesBothSides(Mlp):
    def forward(self, x: Tensor):
        y = self.first(x)
        return y.relu() - y


def scale_if_long(x: Tensor):
    return x.mul_(5) if x.size(0) > 2 else x


class WritesInAFork(Mlp):
    def forward(self, x: Tensor):
        residual = x.repeat(1, 2)
        y = self.first(x)
        torch.jit.wait(torch.jit.fork(scale_if_long, residual))
        return y + residual


class AttendsToItsWeights(Mlp):
    def forward(self, x: Tensor):
        weights = (self.first(x) @ x.repeat(1, 2).t()).softmax(-1)
        return weights @ weights


class ViewsAfterANorm(Mlp):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm2d(8).eval()

    def forward(self, x: Tensor):
        y = self.first(x)[:, :, None, None]
        return F.interpolate(
            self.norm(y if x.size(0) > 2 else y.repeat(1, 1, 2, 2)), scale_factor=2.0
        ).view(x.size(0), -1)


@pytest.mark.parametrize(
    "kind",
    [
        WritesToTheResidual,
        KeepsTheResidual,
        UsesBothSides,
        WritesInAFork,
        AttendsToItsWeights,
        ViewsAfterANorm,
    ],
)
def test_fusing_keeps_what_the_rest_of_the_code_sees(share, models, m, kind):
    save_model(models / m, kind(), ROWS)
    daemon = share()
    assert optimization(daemon, m).startswith("1 layer ")
    assert_answers_as(kind(), daemon, m, x=torch.randn(3, 4))


class AddsToItsCast(Mlp):
    def forward(self, x: Tensor):
        total = torch.zeros(8).type_as(x)
        for row in x:
            part = torch.atleast_1d(self.second.weight[0].exp()).type_as(x)
            part += self.first(row)
            total += part
        return total * 1


@pytest.mark.parametrize("config", ["", "optimize: false"])
def test_a_write_through_an_unmarked_alias_reaches_no_later_run(share, models, m, config):
    save_model(models / m, AddsToItsCast(), ROWS + config)
    daemon = share()
    assert optimization(daemon, m).startswith("no" if config else "1 layer ")
    for rows in (1, 3, 3, 2, 3):
        assert_answers_as(AddsToItsCast(), daemon, m, x=torch.randn(rows, 4))


class Attends(Mlp):
    def forward(self, x: Tensor, keys: Tensor, mask: Tensor | None = None, causal: bool = False):
        x = x + self.first(x[..., :4]).sum(-1, keepdim=True)
        x = x.transpose(1, 2).contiguous().transpose(1, 2)
        x = F.scaled_dot_product_attention(x, keys, keys.flip(-1), mask, is_causal=causal)
        return x + int(x.is_contiguous())


def test_attention_with_each_kind_of_mask(share, models, m):
    shape = "{dtype: F32, shape: [-1, -1, -1, 64]}"
    save_model(models / m, Attends(), f"inputs: {{x: {shape}, keys: {shape}}}")
    daemon = share()
    assert optimization(daemon, m).startswith("1 layer ")
    for queries, keys in [(1, 1), (5, 33), (40, 7), (3, 600)]:
        inputs = {"x": torch.randn(2, 3, queries, 64), "keys": torch.randn(2, 3, keys, 64)}
        allowed = torch.rand(2, 1, queries, keys) > 0.4
        allowed[0, 0, 0] = False
        added = torch.randn(queries, keys).masked_fill(~allowed[0, 0], -torch.inf)
        for more in [
            {},
            {"causal": True},
            {"mask": allowed},
            {"mask": added},
            {"mask": added[None]},
        ]:
            assert_answers_as(Attends(), daemon, m, **inputs, **more)


class Magnifies(Mlp):
    """Its answer is the rounding error of a layer."""

    def __init__(self):
        super().__init__()
        self.second = nn.Linear(8, 512)
        self.third = nn.Linear(512, 64)

    def forward(self, x: Tensor):
        return torch.sin(self.third(self.second(self.first(x)).tanh()) * 1e8)


def test_a_form_that_answers_otherwise_is_not_used(share, models, m):
    save_model(models / m, Magnifies(), ROWS)
    daemon = share()
    daemon.wait_for_log(f"WARNING.*'{m}' version 1 runs as it is.*answers differ")
    assert optimization(daemon, m).startswith("no, because that form's answers differ")


@pytest.mark.parametrize(
    ("module", "config", "reason"),
    [
        (Mlp, ROWS + "optimize: false", "the config turns it off"),
        (Accumulator, ROWS, "writes to its own state"),
        (lambda: Tied(0), ROWS, "no F32 linear layer"),
    ],
)
def test_describe_says_why_not(share, models, m, x, module, config, reason):
    save_model(models / m, module(), config)
    daemon = share()
    assert reason in optimization(daemon, m)
    assert_answers_as(module(), daemon, m, x=x)


def test_a_module_with_no_known_input_is_optimized_after_its_first_request(serve, models, x):
    save_model(models / "m", Mlp())
    for _ in ("new", "restarted"):
        daemon = serve()
        assert "its first request will do" in optimization(daemon, "m")
        answered = 0
        while answered < 3 or not optimization(daemon, "m").startswith("2 layers in fp32"):
            assert_answers_as(Mlp(), daemon, "m", x=x)
            answered += 1
            assert answered < 5000
        assert_answers_as(Mlp(), daemon, "m", x=x * 2)
        assert list(daemon.versions("m")) == [1]
        assert daemon.versions("m")[1].requests == answered + 1
        daemon.stop()


def test_push_pull_rollback_and_restart(serve, models, x):
    save_model(models / "m", Mlp(0), ROWS + "keep_warm: 0")
    daemon = serve()
    for seed in (1, 2):
        daemon.push("m", Mlp(seed).state_dict())
        assert optimization(daemon, "m").startswith("2 layers")
        assert_answers_as(Mlp(seed), daemon, "m", x=x)
    for version in (1, 3):
        pulled = safetensors.torch.load(daemon.pull("m", version, fitted=True))
        assert_close(pulled, dict(Mlp(version - 1).state_dict()), rtol=0, atol=0)
    daemon.ctl("rollback", "m")
    assert_answers_as(Mlp(1), daemon, "m", x=x)
    daemon.stop()
    assert_answers_as(Mlp(1), serve(), "m", x=x)


def test_swaps_keep_one_copy_of_the_weights(serve, models):
    def wide():
        return nn.Sequential(nn.Linear(4, 1024), nn.Linear(1024, 1024), nn.LayerNorm(1024))

    save_model(models / "m", torch.jit.trace(wide(), torch.zeros(1, 4)), "keep_warm: 0")
    daemon = serve("--workers", "4")
    for _ in range(20):
        module = wide()
        daemon.push("m", module.state_dict())
        assert_answers_as(module, daemon, "m", input=torch.randn(2, 4))
    assert optimization(daemon, "m").startswith("2 layers")
    size = sum(parameter.nbytes for parameter in module.parameters())
    assert size <= daemon.metric("torchd_weight_bytes", version="21") < 1.1 * size
    parts = ("weights", "other_tensors")
    until(lambda: sum(daemon.metric("torchd_memory_bytes", part=p) for p in parts) < 1.1 * size)


@pytest.mark.skipif(bool(torch.version.cuda), reason="GNU OpenMP gives each worker its own helpers")
def test_a_lone_request_borrows_the_idle_cores_unless_threads_are_set(serve, models):
    if (workers := len(os.sched_getaffinity(0))) < 2:
        pytest.skip("needs two cores")
    module, x = nn.Sequential(nn.Linear(1024, 1024)), torch.randn(2048, 1024)
    save_model(models / "m", torch.jit.trace(module, x[:1]))

    def helpers_ticks(daemon):
        """CPU time. A helper that a loan had to start would have a worker's name."""
        threads = daemon.threads()
        assert [name for name, _ in threads].count("torchd-worker") == workers
        return sum(ticks for name, ticks in threads if name == "torchd-lent")

    def borrows(*flags):
        daemon = serve("--workers", workers, *flags)
        before = helpers_ticks(daemon)
        for _ in range(8):
            assert_answers_as(module, daemon, "m", input=x)
        after = helpers_ticks(daemon)
        daemon.stop()
        return after > before

    assert borrows()
    assert not borrows("--threads", 1)
