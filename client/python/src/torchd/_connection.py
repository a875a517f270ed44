"""The channel, and each shape of call on it. gRPC's exceptions stop here."""

import contextlib
import math
import numbers
import queue
import re
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any

import grpc

from torchd import _cancellation, _framing, _schema
from torchd._errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    UnavailableError,
    error_for,
)
from torchd._schema import Message
from torchd._security import Security

_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_metadata_size", 1 << 20),  # a refusal's text travels there
    # By default, a daemon that has been away for long may go unnoticed for two minutes.
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
]
_LOOPBACK = ("127.", "localhost:", "[::1]")
# gRPC tells a call that never left from one that broke only in words.
_NEVER_CONNECTED = re.compile("failed to connect to all|errors resolving|DNS resolution failed")
_HUNG_UP = re.compile("Socket closed|reset by peer")
_LONGEST_TIMEOUT = 1e9  # gRPC's clock overflows on more
_MESSAGES_AHEAD = 4


class UnreachableError(UnavailableError):
    """The call was never sent."""


class Deadline:
    def __init__(self, timeout: float | None) -> None:
        seconds: object = math.inf if timeout is None else timeout
        if not isinstance(seconds, numbers.Real) or not float(seconds) >= 0:
            raise InvalidArgumentError(f"timeout is {timeout!r:.80}; expected seconds")
        self._end = time.monotonic() + float(seconds)

    def left(self) -> float | None:
        left = max(self._end - time.monotonic(), 0)
        return left if left < _LONGEST_TIMEOUT else None


def _serialize(request: Message | bytes) -> Any:
    return request if isinstance(request, bytes) else request.SerializeToString()


def check_threads() -> None:
    """gRPC needs threads for a call that streams, and hangs the exit if it cannot start one."""
    try:
        threading.Thread(daemon=True).start()
    except RuntimeError as error:
        raise FailedPreconditionError(f"the call cannot be made: {error}") from None


class Connection:
    def __init__(self, address: str, timeout: float | None, security: Security) -> None:
        if not isinstance(address, str) or address.startswith(("http://", "https://", "grpc://")):
            raise InvalidArgumentError(f"the address is {address!r}; expected HOST:PORT")
        Deadline(timeout)
        self.address, self.timeout, self.security = address, timeout, security
        # gRPC would send even loopback through $http_proxy.
        direct = [("grpc.enable_http_proxy", 0)] if address.startswith(_LOOPBACK) else []
        if security.credentials is None:
            self._channel = grpc.insecure_channel(address, _OPTIONS + direct)
        else:
            self._channel = grpc.secure_channel(address, security.credentials, _OPTIONS + direct)
        self._methods: dict[str, Any] = {}
        self._closed = False

    def close(self) -> None:
        self._closed = True
        self._channel.close()

    def deadline(self, timeout: float | None) -> Deadline:
        return Deadline(self.timeout if timeout is None else timeout)

    def check_open(self) -> None:
        if self._closed:
            raise FailedPreconditionError("the client is closed")

    def _method(self, shape: str, name: str) -> Any:
        self.check_open()
        if shape != "unary_unary":
            check_threads()
        if name not in self._methods:
            path, reply = _schema.method(name)
            read = _framing.Response if name.startswith("Inference.Predict") else reply.FromString
            self._methods[name] = getattr(self._channel, shape)(path, _serialize, read)
        return self._methods[name]

    def options(self, deadline: Deadline) -> dict[str, Any]:
        """For every call."""
        return {"timeout": deadline.left(), "metadata": self.security.metadata}

    @contextlib.contextmanager
    def errors(self) -> Iterator[None]:
        try:
            yield
        except grpc.FutureCancelledError:
            raise error_for("CANCELLED", "the call was cancelled") from None
        except grpc.RpcError as error:
            status: Any = error
            code, text = status.code().name, status.details() or ""
            if code == "UNAVAILABLE" and _NEVER_CONNECTED.search(text):
                may_need_tls = self.security.credentials is None and _HUNG_UP.search(text)
                place = self.address + (", which may need TLS" if may_need_tls else "")
                raise UnreachableError(f"cannot reach torchd at {place}: {text}") from None
            raise error_for(code, text or code) from None

    def start(self, name: str, request: Message, deadline: Deadline) -> Any:
        """gRPC's future of a call with one reply. Take its result within `errors`."""
        return self._method("unary_unary", name).future(request, **self.options(deadline))

    def ask(self, name: str, request: Message, deadline: Deadline) -> Message:
        with self.errors():
            if not _cancellation.is_possible():  # this way needs no second thread
                return self._method("unary_unary", name)(request, **self.options(deadline))
            call = self.start(name, request, deadline)
            with _cancellation.waiting_on(call):
                return call.result()

    def listen(self, name: str, request: Message, deadline: Deadline) -> "Replies":
        return Replies(self, self._method("unary_stream", name)(request, **self.options(deadline)))

    def converse(self, name: str, deadline: Deadline) -> "Conversation":
        """For any call that streams its requests. On the wire, one reply is a stream of one."""
        return Conversation(self, self._method("stream_stream", name), deadline)


class Replies(contextlib.AbstractContextManager["Replies"]):
    """A call in progress. It is cancelled at the end of a `with` block, or when it is dropped."""

    def __init__(self, connection: Connection, call: Any) -> None:
        self._connection, self._call = connection, call
        weakref.finalize(self, call.cancel)

    def __exit__(self, *error: object) -> None:
        self.cancel()

    def cancel(self) -> None:
        self._call.cancel()

    def read(self) -> Message | None:
        """None at the end."""
        with self._connection.errors(), _cancellation.waiting_on(self._call):
            return next(self._call, None)


class Conversation(Replies):
    """Turns gRPC's pulling of requests, on a thread of its own, into writes."""

    def __init__(self, connection: Connection, method: Any, deadline: Deadline) -> None:
        outbox: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        room = threading.Semaphore(_MESSAGES_AHEAD)

        def requests() -> Iterator[Message]:
            while (request := outbox.get()) is not None:
                yield request
                room.release()

        def wake_both(_call: object) -> None:
            outbox.put(None)
            room.release()

        super().__init__(connection, method(requests(), **connection.options(deadline)))
        self._outbox, self._room = outbox, room
        self._call.add_done_callback(wake_both)

    def write(self, request: Message) -> bool:
        """False if the call has ended; `read` says why."""
        with _cancellation.waiting_on(self._call):
            if self._call.done():
                return False
            self._room.acquire()
        self._outbox.put(request)
        return True

    def finish_writing(self) -> None:
        self._outbox.put(None)
