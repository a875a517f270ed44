"""Lets one thread stop the calls and waits of another."""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

_T = TypeVar("_T")


class Cancellation:
    def __init__(self) -> None:
        self._cancelled = threading.Event()
        self._calls: list[Any] = []

    def run(self, work: Callable[[], _T]) -> _T:
        """Does `work` on this thread, where `cancel` reaches it."""
        token = _current.set(self)
        try:
            return work()
        finally:
            _current.reset(token)

    def cancel(self) -> None:
        self._cancelled.set()
        for call in list(self._calls):
            call.cancel()


_current: contextvars.ContextVar[Cancellation | None] = contextvars.ContextVar(
    "torchd.cancellation", default=None
)


def is_possible() -> bool:
    return _current.get() is not None


@contextlib.contextmanager
def waiting_on(call: Any) -> Iterator[None]:
    """Cancels a gRPC call if this work is cancelled, or the block is left by an exception."""
    current = _current.get()
    if current is not None:
        current._calls.append(call)
        if current._cancelled.is_set():
            call.cancel()
    try:
        yield
    except BaseException:
        call.cancel()
        raise
    finally:
        if current is not None:
            current._calls.remove(call)


def pause(seconds: float) -> bool:
    """False if the work was cancelled."""
    return not (_current.get() or Cancellation())._cancelled.wait(seconds)
