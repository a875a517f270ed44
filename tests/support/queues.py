"""For a daemon whose one worker is busy, so that requests to "m" wait."""

from torch.testing import assert_close

from tests.support.daemon import until
from tests.support.wire import outputs_of


def enqueue(daemon, inputs, **options):
    """In order, behind whatever waits already."""
    calls = []
    for x in inputs:
        depth = daemon.metric("torchd_queue_depth", model="m")
        calls.append(daemon.call("m", x if isinstance(x, dict) else {"x": x}, **options))
        until(lambda depth=depth: daemon.metric("torchd_queue_depth", model="m") == depth + 1)
    return calls


def runs(daemon):
    return daemon.metric("torchd_batch_size_count", model="m")


def assert_each_answered_as(module, inputs, calls):
    for x, call in zip(inputs, calls, strict=True):
        assert_close(outputs_of(call.result())["output"], module(x))
