"""The queue's order and bounds, deadlines and cancellation."""

import grpc
import pytest
import torch
from torch.testing import assert_close

from tests.support.checks import refused
from tests.support.daemon import until
from tests.support.modules import Gate, Gated, Mlp, save_model
from tests.support.queues import assert_each_answered_as, enqueue, runs


def test_a_reply_is_not_held_behind_a_slow_request(serve_busy, gate, tmp_path, x):
    daemon = serve_busy(Gated(), "samples: [{x: [[0.5, 1, 2, 3]]}]")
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


def test_a_full_queue_refuses_at_once_and_a_cancelled_request_frees_its_place(serve_busy, gate, x):
    daemon = serve_busy(Mlp(), "max_queue: 2")
    kept, cancelled = enqueue(daemon, [x, x])
    with refused("RESOURCE_EXHAUSTED", "model 'm'", "max_queue is 2"):
        daemon.predict("m", x=x)
    cancelled.cancel()
    until(lambda: daemon.metric("torchd_requests_total", code="CANCELLED"))
    (last,) = enqueue(daemon, [x])
    gate.open()
    assert_each_answered_as(Mlp(), [x, x], [kept, last])
    assert runs(daemon) == 2


def test_waiting_bytes_are_bounded(serve_busy):
    daemon = serve_busy(Mlp(), "", "--max-queued-size", "1MiB")
    waiting = enqueue(daemon, [torch.zeros(40_000, 4)])
    with refused("RESOURCE_EXHAUSTED", "1.0 MiB"):
        daemon.predict("m", x=torch.zeros(40_000, 4))
    assert not waiting[0].done()


def test_an_expired_request_is_not_run(serve_busy, gate, x):
    daemon = serve_busy(Mlp(), "")
    daemon.call("m", {"x": x}, timeout=1).exception()
    until(lambda: daemon.metric("torchd_requests_total", model="m", code="DEADLINE_EXCEEDED"))
    gate.open()
    daemon.predict("m", x=x)
    assert runs(daemon) == 1


def test_cancelling_a_running_request_harms_nothing(serve_busy, gate, x):
    daemon = serve_busy(Mlp(), "")
    daemon.blocker.cancel()
    with pytest.raises(grpc.FutureCancelledError):
        daemon.blocker.result()
    gate.open()
    assert_close(daemon.predict("gated", x=x)["output"], Gated()(x))


def test_a_higher_priority_goes_first_and_takes_a_place_in_a_full_queue(
    serve_busy, gate, tmp_path, x
):
    daemon = serve_busy(Gated(), "max_queue: 3")
    usual, lowest = enqueue(daemon, [x]) + enqueue(daemon, [x], priority=-1)
    (second,) = enqueue(daemon, [x])
    urgent_gate = Gate(tmp_path / "urgent")
    urgent = daemon.call("m", {"x": x, "gate": urgent_gate.path}, priority=5)
    with refused("RESOURCE_EXHAUSTED", "gave way"):
        lowest.result()
    with refused("RESOURCE_EXHAUSTED", "max_queue is 3"):
        daemon.predict("m", x=x)
    gate.open()
    try:
        until(urgent_gate.entered)
        assert daemon.metric("torchd_queue_depth", model="m") == 2
    finally:
        urgent_gate.open()
    assert_each_answered_as(Gated(), [x] * 3, [urgent, usual, second])


def test_a_flood_of_bytes_makes_room_for_another_model(serve_busy, gate, x):
    daemon = serve_busy(Mlp(), "", "--max-queued-size", "1MiB")
    first, last = enqueue(daemon, torch.zeros(2, 2**15, 4))
    other = daemon.call("gated", {"x": x})
    with refused("RESOURCE_EXHAUSTED", "gave way"):
        last.result()
    gate.open()
    assert_each_answered_as(Mlp(), [torch.zeros(2**15, 4), x], [first, other])


def test_max_workers_leaves_workers_for_other_models(serve, models, gate, x):
    save_model(models / "m", Gated(), "max_workers: 1")
    save_model(models / "other", Mlp())
    daemon = serve("--workers", "2")
    calls = [daemon.call("m", {"x": x, "gate": gate.path}) for _ in range(3)]
    until(lambda: gate.entered() and daemon.metric("torchd_queue_depth", model="m") == 2)
    assert_close(daemon.predict("other", x=x)["output"], Mlp()(x))
    gate.open()
    assert_each_answered_as(Gated(), [x] * 3, calls)
