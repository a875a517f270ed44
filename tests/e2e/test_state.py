"""No request sees what another did to the model."""

import copy

import pytest
import torch
from torch import Tensor, nn
from torch.testing import assert_close

from tests.support.modules import save_model
from tests.support.sanitizers import measures_memory
from tests.support.wire import outputs_of


class Stateful(nn.Module):
    history: list[Tensor]
    table: dict[str, int]

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4))
        self.register_buffer("total", torch.zeros(4))
        self.register_buffer("variance", torch.ones(4))
        self.count = 0
        self.history = []
        self.table = {"n": 0}


class Attribute(Stateful):
    def forward(self, x: Tensor):
        self.count += 1
        return x + self.count


class BufferInPlace(Stateful):
    def forward(self, x: Tensor):
        self.total += x.sum(0)
        return x + self.total


class BufferReplaced(Stateful):
    def forward(self, x: Tensor):
        self.total = self.total + x.sum(0)
        return self.total


class BufferReshaped(Stateful):
    def forward(self, x: Tensor):
        return self.total.unsqueeze_(0)


class ThroughData(Stateful):
    def forward(self, x: Tensor):
        self.weight.data.mul_(2)
        return x * self.weight


class RunningStatistics(Stateful):
    def forward(self, x: Tensor):
        torch.batch_norm(x, None, None, self.total, self.variance, True, 0.5, 1e-5, False)
        return x + self.total


class ListAppend(Stateful):
    def forward(self, x: Tensor):
        self.history.append(x * 2)
        return torch.cat(self.history)


class DictUpdate(Stateful):
    def forward(self, x: Tensor):
        self.table["n"] += 1
        return x + self.table["n"]


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([Attribute(), BufferInPlace()])

    def forward(self, x: Tensor):
        for layer in self.layers:
            x = layer(x)
        return x


class TracedConstant(nn.Module):
    def __init__(self):
        super().__init__()
        self.plain = torch.zeros(4)

    def forward(self, x):
        return x + self.plain.add_(x.sum(0))


@pytest.mark.parametrize(
    "kind",
    [
        Attribute,
        BufferInPlace,
        BufferReplaced,
        BufferReshaped,
        ThroughData,
        RunningStatistics,
        ListAppend,
        DictUpdate,
        Nested,
    ],
)
def test_every_request_starts_from_the_versions_state(serve, models, kind):
    module = kind()
    save_model(models / "m", module, "batching: {max_size: 16}\nallow_train_mode: true")
    daemon = serve("--workers", "2")
    inputs = torch.randn(40, 2, 4)
    calls = [daemon.call("m", {"x": x}) for x in inputs]
    for x, call in zip(inputs, calls, strict=True):
        assert_close(outputs_of(call.result())["output"], copy.deepcopy(module)(x))
    daemon.wait_for_log("one by one, because it writes to its own state")
    assert daemon.metric("torchd_batch_size_sum") == daemon.metric("torchd_batch_size_count")
    assert daemon.metric("torchd_scope_escaped_live_bytes") == 0


def test_a_tensor_that_tracing_made_a_constant_is_reset_too(serve, models, x):
    save_model(
        models / "m", torch.jit.trace(TracedConstant(), torch.zeros(1, 4), check_trace=False)
    )
    daemon = serve()
    for _ in range(6):
        assert_close(daemon.predict("m", x=x)["output"], TracedConstant()(x))


class Forking(nn.Module):
    def __init__(self, child):
        super().__init__()
        self.child = child

    def forward(self, x: Tensor) -> Tensor:
        return torch.jit.wait(torch.jit.fork(self.child, x))


class Stepping(Forking):
    def forward(self, x: Tensor) -> Tensor:
        return self.step(x)

    @torch.jit.export
    def step(self, x: Tensor) -> Tensor:
        return self.child(x)


class Hooked(Forking):
    def forward(self, x: Tensor) -> Tensor:
        return x


def through_child(module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    return module.child(output)


def test_such_a_constant_is_reset_in_a_fork_a_hook_or_a_method_that_another_calls(serve, models, x):
    hooked = Hooked(torch.jit.trace(TracedConstant(), x, check_trace=False))
    hooked.register_forward_hook(through_child)
    save_model(models / "hook", hooked)
    save_model(models / "fork", Forking(torch.jit.trace(TracedConstant(), x, check_trace=False)))
    stepping = Stepping(torch.jit.trace(TracedConstant(), x, check_trace=False))
    save_model(models / "step", stepping, "method: step")
    daemon = serve("--workers", "1")
    for model in ("hook", "fork", "step"):
        expected = torch.jit.load(models / model / "model.pt")(x)
        for _ in range(4):
            assert_close(daemon.predict(model, x=x)["output"], expected)


class NeedsGrad(Stateful):
    def forward(self, x: Tensor) -> bool:
        before = self.total.requires_grad
        self.total.requires_grad_(True)
        return before


def test_a_change_of_requires_grad_is_a_write(serve, models, x):
    save_model(models / "m", NeedsGrad())
    daemon = serve("--workers", "1")
    assert [daemon.predict("m", x=x)["output"] for _ in range(2)] == [False, False]


def test_a_failed_request_leaves_no_state_behind(serve, models, x):
    class WritesThenFails(Stateful):
        def forward(self, x: Tensor):
            self.total += 1
            return x + self.total

    save_model(models / "m", WritesThenFails())
    daemon = serve("--workers", "1")
    assert daemon.call("m", {"x": torch.zeros(3)}).exception() is not None
    assert_close(daemon.predict("m", x=x)["output"], x + 1)


@measures_memory
def test_replicas_share_one_copy_of_the_weights(serve, models):
    def resident(daemon):
        return daemon.metric("torchd_process_resident_memory_bytes")

    daemon = serve("--workers", "8", poll="0")
    idle = resident(daemon)
    module = nn.Linear(8192, 8192)
    save_model(models / "big", module, "optimize: false")
    daemon.ctl("load", "big")
    x = torch.randn(1, 8192)
    for call in [daemon.call("big", {"input": x}) for _ in range(64)]:
        assert_close(outputs_of(call.result())["output"], module(x), rtol=1e-4, atol=1e-4)
    assert daemon.metric("torchd_weight_bytes") == module.weight.nbytes + module.bias.nbytes
    assert resident(daemon) - idle < 1.5 * module.weight.nbytes


def double_input(module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0] * 2


def name_output(module, inputs: tuple[Tensor], output: Tensor) -> dict[str, Tensor]:
    return {"sum": output + inputs[0]}


def test_a_scripted_modules_own_hooks_run(serve, models, x):
    module = nn.Linear(4, 4)
    module.register_forward_pre_hook(double_input)
    module.register_forward_hook(name_output)
    save_model(models / "m", module)
    assert_close(serve().predict("m", input=x), module(x))


class Gradient(nn.Linear):
    def forward(self, x: Tensor):
        energy = torch.tanh(x.requires_grad_(True) @ self.weight).sum()
        return torch.autograd.grad([energy], [x])[0]


class Backward(nn.Linear):
    def forward(self, x: Tensor):
        torch.tanh(x @ self.weight).sum().backward()
        return self.weight.grad


@pytest.mark.parametrize("kind", [Gradient, Backward])
def test_a_model_can_differentiate_and_its_gradients_do_not_add_up(serve, models, x, kind):
    module = kind(4, 4)
    save_model(models / "m", module, "batching:")
    daemon = serve("--workers", "1")
    with torch.enable_grad():
        expected = module(x.clone())
    for call in [daemon.call("m", {"x": x}) for _ in range(20)]:
        assert_close(outputs_of(call.result())["output"], expected)
    assert daemon.metric("torchd_scope_escaped_live_bytes") == 0


def test_a_worker_with_several_threads_answers_alike(serve, models):
    module = nn.Sequential(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Flatten(), nn.LazyLinear(10))
    x = torch.randn(4, 3, 64, 64)
    expected = module(x)
    save_model(models / "m", torch.jit.trace(module, x))
    assert_close(
        serve("--threads", "2").predict("m", input=x)["output"], expected, rtol=1e-4, atol=1e-4
    )
