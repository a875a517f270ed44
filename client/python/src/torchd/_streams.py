"""The calls that stay open: a stream of predictions, and a watch."""

import contextlib
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torchd import _tensors
from torchd._connection import Connection, Conversation, Deadline, Replies
from torchd._errors import DeadlineExceededError, Error, FailedPreconditionError, UnavailableError
from torchd._options import Version
from torchd._parsing import parse
from torchd._prediction import Prediction, Question
from torchd._schema import Message
from torchd.replies import Event


class Stream(contextlib.AbstractContextManager["Stream"]):
    """Requests that share the model's state, on one version. `Client.stream` makes one."""

    def __init__(
        self, connection: Connection, model: str, version: Version | None, routing_key: str | None
    ) -> None:
        self._connection, self._model = connection, model
        self._version, self._routing_key = version, routing_key
        self._call: Conversation | None = None
        self._ended = ""  # why the stream ended; empty while it is open
        self._turn = threading.Lock()

    def predict(
        self,
        inputs: Mapping[str, Any] | None = None,
        /,
        *,
        method: str | None = None,
        outputs: str | Sequence[str] = (),
        kinds: Mapping[str, str] | None = None,
        framework: _tensors.Framework | None = None,
        request_id: str | None = None,
        timeout: float | None = None,
        **named_inputs: Any,
    ) -> Prediction:
        """As `Client.predict`. A request that is sent and fails, or times out, ends the stream."""
        with self._turn:
            if self._ended:
                raise FailedPreconditionError(f"the stream {self._ended}")
            is_first = self._call is None
            question = Question(
                self._connection,
                self._model,
                inputs,
                named_inputs,
                version=self._version if is_first else None,
                method=method,
                outputs=outputs,
                routing_key=self._routing_key if is_first else None,
                priority=0,
                kinds=kinds,
                framework=framework,
                request_id=request_id,
                timeout=timeout,
            )
            try:
                with question.explaining():
                    response = self._exchange(question.request, question.deadline)
            except BaseException as error:
                self._ended = self._ended or f"ended at an earlier request: {error!r}"
                raise
        return question.read(response)

    def _exchange(self, request: Message, deadline: Deadline) -> Message:
        if self._call is None:
            self._call = self._connection.converse("Inference.PredictStream", Deadline(None))
        with _cancelled_at(deadline, self._call):
            self._call.write(request)
            response = self._call.read()
        if response is None:
            raise UnavailableError("the daemon closed the stream")
        return response

    def close(self) -> None:
        """Gives up the stream's place and state. A request in progress is cancelled."""
        was_open, self._ended = not self._ended, self._ended or "is closed"
        if self._call is None:
            return
        with self._call:
            if was_open and not self._turn.locked():
                # Waiting for the daemon's side to end means that the place is free on return.
                self._call.finish_writing()
                with contextlib.suppress(Error), _cancelled_at(Deadline(5), self._call):
                    self._call.read()

    def __exit__(self, *error: object) -> None:
        self.close()


@contextlib.contextmanager
def _cancelled_at(deadline: Deadline, call: Replies) -> Iterator[None]:
    """gRPC's own deadline could only cover the whole stream."""
    if (left := deadline.left()) is None:
        yield
        return
    expired = threading.Event()

    def expire() -> None:
        expired.set()
        call.cancel()

    timer = threading.Timer(left, expire)
    timer.start()
    try:
        yield
    except Error:
        if not expired.is_set():
            raise
    finally:
        timer.cancel()
        timer.join()
    if expired.is_set():
        raise DeadlineExceededError("the request was not answered within its timeout")


class Watch(Iterator[Event], contextlib.AbstractContextManager["Watch"]):
    """An iterator of events. `Client.watch` makes one."""

    def __init__(self, call: Replies) -> None:
        self._call, self._closed = call, False

    def __next__(self) -> Event:
        try:
            response = self._call.read()
        except Error:
            if not self._closed:
                raise
            response = None
        if response is None:
            raise StopIteration
        return parse(Event, response.event)

    def close(self) -> None:
        """Ends the iteration, from any thread."""
        self._closed = True
        self._call.cancel()

    def __exit__(self, *error: object) -> None:
        self.close()
