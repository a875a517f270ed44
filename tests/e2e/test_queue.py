"""Batching, the queue's bounds, deadlines and cancellation."""

import grpc
import pytest
import torch
from torch import Tensor, nn
from torch.testing import assert_close

from tests.support.checks import refused
from tests.support.daemon import until
from tests.support.modules import Gate, Gated, Mlp, save_model
from tests.support.wire import outputs_of

BATCHING = "batching: {max_size: 8}\nsamples:\n  - x: [[0.5, 1, 2, 3]]"


@pytest.fixture
def start(serve, models, gate, x):
    """Serves `module` as "m" on one worker, which is busy until the gate opens."""

    def start(module, config, *flags):
        save_model(models / "gated", Gated())
        save_model(models / "m", module, config)
        daemon = serve("--workers", "1", *flags)
        daemon.blocker = daemon.call("gated", {"x": x, "gate": gate.path})
        until(gate.entered)
        return daemon

    return start


def enqueue(daemon, inputs, **options):
    """In order, behind whatever waits already."""
    calls = []
    for x in inputs:
        depth = daemon.metric("torchd_queue_depth", model="m")
        calls.append(daemon.call("m", {"x": x}, **options))
        until(lambda depth=depth: daemon.metric("torchd_queue_depth", model="m") == depth + 1)
    return calls


def runs(daemon):
    return daemon.metric("torchd_batch_size_count", model="m")


def assert_each_answered_as(module, inputs, calls):
    for x, call in zip(inputs, calls, strict=True):
        assert_close(outputs_of(call.result())["output"], module(x))


@pytest.mark.parametrize(
    ("config", "expected_runs"),
    [(BATCHING + "\n  - x: [[[0.5, 1, 2, 3]]]", 4), ("", 7)],
    ids=["on", "off"],
)
def test_waiting_requests_of_one_shape_share_a_run(start, gate, config, expected_runs):
    daemon = start(Mlp(), config)
    shapes = [(1, 4), (3, 4), (2, 5, 4), (4, 4), (1, 5, 4), (2, 4), (20, 4)]
    inputs = [torch.randn(shape) for shape in shapes]
    calls = enqueue(daemon, inputs)
    gate.open()
    assert_each_answered_as(Mlp(), inputs, calls)
    assert runs(daemon) == expected_runs


def test_max_wait_holds_a_batch_until_it_is_full(serve, models):
    save_model(models / "m", Mlp(), BATCHING.replace("8}", "3, max_wait: 10s}"))
    daemon = serve()
    inputs = torch.randn(3, 1, 4)
    calls = [*enqueue(daemon, inputs[:2]), daemon.call("m", {"x": inputs[2]})]
    assert_each_answered_as(Mlp(), inputs, calls)
    assert runs(daemon) == 1


class Picky(nn.Module):
    def forward(self, x: Tensor):
        assert bool(x.min() > -100), "too small"
        return x.mul_(2)


def test_one_bad_request_does_not_fail_its_batch_mates(start, gate):
    daemon = start(Picky(), BATCHING)
    good = torch.randn(2, 1, 4)
    first, bad, last = enqueue(daemon, [good[0], torch.full((1, 4), -200.0), good[1]])
    gate.open()
    assert_each_answered_as(lambda x: x * 2, good, [first, last])
    with refused("INVALID_ARGUMENT", "too small"):
        bad.result()
    assert runs(daemon) == 1 + 3


class Summed(nn.Module):
    """Four requests of one row make a batch as long as this output."""

    def forward(self, x: Tensor):
        return x.sum(0)


class Centred(nn.Module):
    def forward(self, x: Tensor):
        return x - x.mean(0)


class Pairwise(nn.Module):
    def forward(self, x: Tensor):
        return x @ x.t()


class SummedWhenLarge(nn.Module):
    def forward(self, x: Tensor):
        return x.sum() if bool(x.max() > 100) else x


class CountsWhenLarge(nn.Module):
    def __init__(self):
        super().__init__()
        self.count = 0

    def forward(self, x: Tensor):
        self.count += int((x > 100).sum())
        return x + self.count


@pytest.mark.parametrize("kind", [Summed, Centred, Pairwise, SummedWhenLarge, CountsWhenLarge])
@pytest.mark.parametrize("config", [BATCHING, "batching:"], ids=["sample", "no_sample"])
def test_a_model_whose_rows_are_not_independent_runs_one_by_one(start, gate, kind, config):
    daemon = start(kind(), config)
    inputs = torch.randn(4, 1, 4) + 200
    calls = enqueue(daemon, inputs)
    gate.open()
    assert_each_answered_as(lambda x: kind()(x), inputs, calls)
    daemon.wait_for_log("'m' version 1 runs .* one by one")
    assert daemon.ctl("describe", "m")["max_batch_size"] == 0


def test_each_rank_of_input_is_judged_apart(start, gate):
    class Softmax(nn.Module):
        def forward(self, x: Tensor):
            return x.softmax(-1)

    daemon = start(Softmax(), BATCHING)
    inputs = [*torch.randn(3, 4), *torch.randn(3, 1, 4)]
    calls = enqueue(daemon, inputs)
    gate.open()
    assert_each_answered_as(Softmax(), inputs, calls)
    assert runs(daemon) == 3 + 1


def test_integer_inputs_are_varied_too(serve, models):
    class Normalised(nn.Module):
        def forward(self, x: Tensor):
            return x.float() / x.max()

    save_model(models / "m", Normalised(), "batching:\nsamples: [{x: [[1, 2, 4]]}]")
    assert serve().ctl("describe", "m")["max_batch_size"] == 0


def test_a_reply_is_not_held_behind_a_slow_request(start, gate, tmp_path, x):
    daemon = start(Gated(), BATCHING.replace("8", "0"))
    slow_gate = Gate(tmp_path / "slow")
    quick = enqueue(daemon, [x] * 10)
    slow = daemon.call("m", {"x": x, "gate": slow_gate.path})
    until(lambda: daemon.metric("torchd_queue_depth", model="m") == 11)
    gate.open()
    try:
        assert_each_answered_as(Gated(), [x] * 10, quick)
        assert not slow.done()
    finally:
        slow_gate.open()


def test_a_full_queue_refuses_at_once_and_a_cancelled_request_frees_its_place(start, gate, x):
    daemon = start(Mlp(), "max_queue: 2")
    kept, cancelled = enqueue(daemon, [x, x])
    with refused("RESOURCE_EXHAUSTED", "model 'm'", "max_queue is 2"):
        daemon.predict("m", x=x)
    cancelled.cancel()
    until(lambda: daemon.metric("torchd_requests_total", code="CANCELLED"))
    (last,) = enqueue(daemon, [x])
    gate.open()
    assert_each_answered_as(Mlp(), [x, x], [kept, last])
    assert runs(daemon) == 2


def test_waiting_bytes_are_bounded(start):
    daemon = start(Mlp(), "", "--max-queued-size", "1MiB")
    waiting = enqueue(daemon, [torch.zeros(40_000, 4)])
    with refused("RESOURCE_EXHAUSTED", "1.0 MiB"):
        daemon.predict("m", x=torch.zeros(40_000, 4))
    assert not waiting[0].done()


def test_an_expired_request_is_not_run(start, gate, x):
    daemon = start(Mlp(), "")
    daemon.call("m", {"x": x}, timeout=1).exception()
    until(lambda: daemon.metric("torchd_requests_total", model="m", code="DEADLINE_EXCEEDED"))
    gate.open()
    daemon.predict("m", x=x)
    assert runs(daemon) == 1


def test_cancelling_a_running_request_harms_nothing(start, gate, x):
    daemon = start(Mlp(), "")
    daemon.blocker.cancel()
    with pytest.raises(grpc.FutureCancelledError):
        daemon.blocker.result()
    gate.open()
    assert_close(daemon.predict("gated", x=x)["output"], Gated()(x))
