"""The asyncio client: the blocking one's calls, each awaited from a thread of its own.

Threads keep hashing and files off the loop. The loop's own executor is not used, because a few
watches would fill it. `predict` needs no thread. grpc.aio is not used, because it would tie a
client to one loop, and can report a refused upload as an internal error.
"""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import functools
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeVar

from torchd import _cancellation, _tensors, replies
from torchd._client import Client
from torchd._options import PushOptions, Version
from torchd._prediction import Prediction, Question
from torchd._security import SecurityOptions
from torchd._streams import Stream, Watch
from torchd._upload import Upload, Weights

if TYPE_CHECKING:
    from typing_extensions import Unpack

_P = ParamSpec("_P")
_T = TypeVar("_T")
_Blocking = TypeVar("_Blocking")


async def _in_thread(work: Callable[[], _T]) -> _T:
    cancellation = _cancellation.Cancellation()
    outcome: concurrent.futures.Future[_T] = concurrent.futures.Future()

    def run() -> None:
        try:
            outcome.set_result(cancellation.run(work))
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True).start()
    try:
        await _until_done(outcome)
    except asyncio.CancelledError:
        cancellation.cancel()
        await _until_done(outcome)  # so that it has tidied up, and does nothing later
        raise
    return outcome.result()


async def _until_done(future: Any) -> None:
    """For gRPC's futures and the standard library's."""
    loop, done = asyncio.get_running_loop(), asyncio.Event()

    def wake(_future: object) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(done.set)

    future.add_done_callback(wake)
    await done.wait()


class _Twin(Generic[_Blocking]):
    _blocking: _Blocking


def _awaited(
    method: Callable[Concatenate[_Blocking, _P], _T],
) -> Callable[Concatenate[_Twin[_Blocking], _P], Coroutine[Any, Any, _T]]:
    @functools.wraps(method)
    async def call(self: _Twin[_Blocking], /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        return await _in_thread(lambda: method(self._blocking, *args, **kwargs))

    return call


class AsyncStream(_Twin[Stream], AbstractAsyncContextManager["AsyncStream"]):
    """A `Stream` for asyncio. Cancelling a request ends the stream."""

    def __init__(self, stream: Stream) -> None:
        self._blocking = stream
        self._turn = asyncio.Lock()  # it is fair, so requests go in the order of their tasks

    async def predict(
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
        """As `Stream.predict`."""
        predict = functools.partial(
            self._blocking.predict,
            inputs,
            method=method,
            outputs=outputs,
            kinds=kinds,
            framework=framework,
            request_id=request_id,
            timeout=timeout,
            **named_inputs,
        )
        async with self._turn:
            return await _in_thread(predict)

    close = _awaited(Stream.close)

    async def __aexit__(self, *error: object) -> None:
        await self.close()


class AsyncWatch(AsyncIterator[replies.Event], AbstractAsyncContextManager["AsyncWatch"]):
    """A `Watch` for asyncio. Cancelling a wait loses no event."""

    def __init__(self, watch: Watch) -> None:
        self._blocking = watch
        self._next: asyncio.Future[replies.Event | None] | None = None

    async def __anext__(self) -> replies.Event:
        if self._next is None:
            self._next = asyncio.ensure_future(_in_thread(lambda: next(self._blocking, None)))
        waiting = self._next
        await asyncio.wait([waiting])
        self._next = None
        if (event := waiting.result()) is None:
            raise StopAsyncIteration
        return event

    async def close(self) -> None:
        """Ends the iteration."""
        self._blocking.close()
        if self._next is not None:
            await asyncio.gather(self._next, return_exceptions=True)

    async def __aexit__(self, *error: object) -> None:
        await self.close()


class AsyncClient(_Twin[Client], AbstractAsyncContextManager["AsyncClient"]):
    """A `Client` for asyncio, on any loop. Cancelling a task cancels its call."""

    def __init__(
        self,
        address: str | None = None,
        *,
        timeout: float | None = None,
        **security: "Unpack[SecurityOptions]",
    ) -> None:
        self._blocking = Client(address, timeout=timeout, **security)

    async def __aexit__(self, *error: object) -> None:
        await self.close()

    def __repr__(self) -> str:
        return f"Async{self._blocking!r}"

    async def predict(
        self,
        model: str,
        inputs: Mapping[str, Any] | None = None,
        /,
        *,
        version: Version | None = None,
        method: str | None = None,
        outputs: str | Sequence[str] = (),
        routing_key: str | None = None,
        priority: int = 0,
        kinds: Mapping[str, str] | None = None,
        framework: _tensors.Framework | None = None,
        request_id: str | None = None,
        timeout: float | None = None,
        **named_inputs: Any,
    ) -> Prediction:
        """As `Client.predict`."""
        connection = self._blocking._connection
        question = Question(
            connection,
            model,
            inputs,
            named_inputs,
            version=version,
            method=method,
            outputs=outputs,
            routing_key=routing_key,
            priority=priority,
            kinds=kinds,
            framework=framework,
            request_id=request_id,
            timeout=timeout,
        )
        with question.explaining(), connection.errors():
            call = connection.start("Inference.Predict", question.request, question.deadline)
            try:
                await _until_done(call)
            finally:
                call.cancel()
            response = call.result()
        return question.read(response)

    def push(
        self,
        model: str,
        weights: Weights,
        *,
        metadata: Mapping[str, object] | None = None,
        kinds: Mapping[str, str] | None = None,
        **options: "Unpack[PushOptions]",
    ) -> Coroutine[Any, Any, replies.Change]:
        """As `Client.push`. The tensors are copied by this call, before anything is awaited."""
        upload = Upload(self._blocking._connection, model, options)
        captured = upload.capture(weights, metadata, kinds)
        return _in_thread(lambda: upload.send_weights(captured))

    def stream(
        self, model: str, *, version: Version | None = None, routing_key: str | None = None
    ) -> AsyncStream:
        """As `Client.stream`."""
        return AsyncStream(self._blocking.stream(model, version=version, routing_key=routing_key))

    def watch(
        self,
        model: str | None = None,
        *,
        history: int = 0,
        follow: bool = True,
        timeout: float | None = None,
    ) -> AsyncWatch:
        """As `Client.watch`."""
        watch = self._blocking.watch(model, history=history, follow=follow, timeout=timeout)
        return AsyncWatch(watch)

    close = _awaited(Client.close)
    create = _awaited(Client.create)
    pull = _awaited(Client.pull)
    download = _awaited(Client.download)
    download_module = _awaited(Client.download_module)
    models = _awaited(Client.models)
    describe = _awaited(Client.describe)
    inspect = _awaited(Client.inspect)
    versions = _awaited(Client.versions)
    diff = _awaited(Client.diff)
    memory = _awaited(Client.memory)
    fleet = _awaited(Client.fleet)
    wait = _awaited(Client.wait)
    load = _awaited(Client.load)
    unload = _awaited(Client.unload)
    delete = _awaited(Client.delete)
    activate = _awaited(Client.activate)
    rollback = _awaited(Client.rollback)
    resume = _awaited(Client.resume)
    label = _awaited(Client.label)
    canary = _awaited(Client.canary)
    shadow = _awaited(Client.shadow)
