"""The blocking client."""

import concurrent.futures
import functools
import logging
import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchd import _download, _fleet, _tensors, replies
from torchd._changes import common_fields, number_of, with_retries
from torchd._config import config_message
from torchd._connection import Connection, Deadline
from torchd._errors import InvalidArgumentError
from torchd._options import (
    ChangeOptions,
    PathLike,
    Progress,
    PushOptions,
    Version,
    as_list,
    check_options,
    choice_of,
)
from torchd._parsing import parse
from torchd._prediction import Prediction, Question
from torchd._schema import Message, message
from torchd._security import Security, SecurityOptions
from torchd._state_dict import StateDict
from torchd._streams import Stream, Watch
from torchd._upload import Upload, Weights

if TYPE_CHECKING:
    from typing_extensions import Unpack

_DEFAULT_ADDRESS = "127.0.0.1:8001"
# These Pythons start no thread once the main thread has ended, even while other threads still run.
_NO_THREADS_AT_EXIT = (3, 12, 0) <= sys.version_info[:3] < (3, 12, 3)


class Client(AbstractContextManager["Client"]):
    """A connection to torchd, made at the first call. Threads can share it.

    `address` is HOST:PORT, by default `$TORCHD_SERVER` or 127.0.0.1:8001. `timeout` is the seconds
    that each call has, unless it gives its own. A version is a number or a label.

    `token` or `token_file` gives a bearer token. `tls=True` turns on TLS, as do the PEM files
    `server_ca`, and `client_cert` with `client_key`. Each has a variable, such as `$TORCHD_TOKEN`.
    """

    def __init__(
        self,
        address: str | None = None,
        *,
        timeout: float | None = None,
        **security: "Unpack[SecurityOptions]",
    ) -> None:
        check_options(security, SecurityOptions)
        address = address or os.environ.get("TORCHD_SERVER") or _DEFAULT_ADDRESS
        self._connection = Connection(address, timeout, Security(security))
        self._background = concurrent.futures.ThreadPoolExecutor(1, "torchd-push")
        self._background_turn = threading.Semaphore()

    def close(self) -> None:
        """Waits for a background push, and cancels every other call."""
        self._background.shutdown()
        self._connection.close()

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Client({self._connection.address!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        connection = self._connection
        make = functools.partial(
            type(self), timeout=connection.timeout, **connection.security.options
        )
        return make, (connection.address,)

    def predict(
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
        """Runs a model on inputs that are given as keywords, in `inputs`, or both.

        An input that has the name of an option must go in `inputs`. The outputs are tensors if any
        input is a tensor, and otherwise arrays, unless `framework` says which. `request_id` names
        the request in the daemon's log.
        `outputs` names the only ones to send. An image is given as bytes, or as a `Path`.
        Of a model's waiting requests, the one of highest `priority` runs first.
        """
        question = Question(
            self._connection,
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
        with question.explaining():
            response = self._connection.ask(
                "Inference.Predict", question.request, question.deadline
            )
        return question.read(response)

    def stream(
        self, model: str, *, version: Version | None = None, routing_key: str | None = None
    ) -> Stream:
        """A series of requests between which the model keeps its state. Close it when done."""
        return Stream(self._connection, model, version, routing_key)

    def push(
        self,
        model: str,
        weights: Weights,
        *,
        metadata: Mapping[str, object] | None = None,
        kinds: Mapping[str, str] | None = None,
        **options: "Unpack[PushOptions]",
    ) -> replies.Change:
        """Makes a state dict, a module's, or a checkpoint on disk the model's next version.

        It copies the tensors, sends only what the daemon lacks, and returns when the version
        serves. Metadata that is not a str is stored as JSON.
        """
        upload = Upload(self._connection, model, options)
        return upload.send_weights(upload.capture(weights, metadata, kinds))

    def push_in_background(
        self,
        model: str,
        weights: Weights,
        *,
        metadata: Mapping[str, object] | None = None,
        kinds: Mapping[str, str] | None = None,
        **options: "Unpack[PushOptions]",
    ) -> concurrent.futures.Future[replies.Change]:
        """As `push`, but returns once the tensors are copied, so that training can go on.

        It first waits for this client's last such push, so versions are made in order.
        """
        self._background_turn.acquire()
        try:
            self._connection.check_open()
            upload = Upload(self._connection, model, options)
            captured = upload.capture(weights, metadata, kinds)
            future = self._background.submit(upload.send_weights, captured)
        except BaseException:
            self._background_turn.release()
            raise
        future.add_done_callback(lambda _: self._background_turn.release())
        future.add_done_callback(functools.partial(_log_failure, model))
        if _NO_THREADS_AT_EXIT:
            future.add_done_callback(lambda _: upload.has_begun.set())
            upload.has_begun.wait()
        return future

    def create(
        self, model: str, path: PathLike, **options: "Unpack[PushOptions]"
    ) -> replies.Change:
        """Makes a model folder, or a module file, a version of a model that need not exist.

        The daemon must run with --allow-module-upload.
        """
        return Upload(self._connection, model, options).send_path("UploadModel", Path(path))

    def pull(
        self,
        model: str,
        version: Version | None = None,
        *,
        fitted: bool | None = None,
        tensors: str | Sequence[str] = (),
        framework: _tensors.Framework | None = None,
        progress: Progress | None = None,
        timeout: float | None = None,
    ) -> StateDict:
        """A version's weights: as tensors if torch is installed, and otherwise as arrays.

        They have the served module's names and dtypes if `fitted`, and else the checkpoint's. By
        default they are fitted, unless they were pushed as a state dict or the module is an
        AOTInductor package. `tensors` keeps only the names that match; `*` matches anything.
        """
        _tensors.check_framework(framework)
        framework = framework or ("torch" if _tensors.has_torch() else "numpy")
        deadline = self._connection.deadline(timeout)
        number = number_of(self._connection, model, version, deadline)
        patterns = as_list(tensors)
        if fitted is None:
            listed = self._ask("Admin.ListVersions", deadline, model=model)
            number = number or listed.model.current_version
            pulled = (each for each in listed.versions if each.version == number)
            fitted = all(map(_download.is_best_fitted, pulled))
        if not patterns and not fitted:
            # With a pattern, the daemon writes one safetensors file whatever format was pushed.
            patterns = ["*"]
        request = message(
            "DownloadStateDictRequest", model=model, version=number, fitted=fitted, tensors=patterns
        )
        call = self._connection.listen("Admin.DownloadStateDict", request, deadline)
        return _download.load(call, framework, progress)

    def download(
        self,
        model: str,
        path: PathLike,
        version: Version | None = None,
        *,
        fitted: bool = False,
        tensors: str | Sequence[str] = (),
        progress: Progress | None = None,
        timeout: float | None = None,
    ) -> replies.Download:
        """Writes the files that were pushed, or with `fitted` or `tensors` one safetensors file.

        `path` is a file, or a folder, which gets the version's assets too.
        Nothing appears there until every digest is right.
        """
        deadline = self._connection.deadline(timeout)
        request = message(
            "DownloadStateDictRequest",
            model=model,
            version=number_of(self._connection, model, version, deadline),
            fitted=fitted,
            tensors=as_list(tensors),
            files_beside=_download.files_beside(path),
            with_assets=_download.is_folder(path) and not tensors,
            names_beside=_download.names_in(path),
        )
        call = self._connection.listen("Admin.DownloadStateDict", request, deadline)
        as_pushed = not fitted and not request.tensors
        return _download.save(call, path, as_pushed, progress, request.with_assets)

    def download_module(
        self,
        model: str,
        path: PathLike,
        version: Version | None = None,
        *,
        progress: Progress | None = None,
        timeout: float | None = None,
    ) -> replies.Download:
        """Writes a version's program or TorchScript with its weights inside, or its config.json."""
        deadline = self._connection.deadline(timeout)
        number = number_of(self._connection, model, version, deadline)
        request = message("ExportModuleRequest", model=model, version=number)
        call = self._connection.listen("Admin.ExportModule", request, deadline)
        return _download.save(call, path, False, progress)

    def models(self, *, timeout: float | None = None) -> list[replies.ModelInfo]:
        """Every model's state and routing."""
        listed = self._ask("Admin.ListModels", self._connection.deadline(timeout))
        return [parse(replies.ModelInfo, info) for info in listed.models]

    def describe(
        self, model: str, version: Version | None = None, *, timeout: float | None = None
    ) -> replies.Description:
        """A version's files, metadata, warnings, inputs and outputs."""
        deadline = self._connection.deadline(timeout)
        reply = self._ask("Inference.GetModel", deadline, model=model, **choice_of(version))
        return parse(replies.Description, reply)

    def inspect(
        self, model: str, version: Version | None = None, *, timeout: float | None = None
    ) -> replies.Inspection:
        """The tree, tensors, methods and graphs of a version's module."""
        deadline = self._connection.deadline(timeout)
        number = number_of(self._connection, model, version, deadline)
        reply = self._ask("Admin.InspectModule", deadline, model=model, version=number)
        return parse(replies.Inspection, reply)

    def versions(self, model: str, *, timeout: float | None = None) -> replies.Versions:
        """A model's stored versions, and how its shadow compares."""
        reply = self._ask("Admin.ListVersions", self._connection.deadline(timeout), model=model)
        return parse(replies.Versions, reply)

    def diff(
        self,
        model: str,
        before: Version,
        after: Version | None = None,
        *,
        timeout: float | None = None,
    ) -> replies.Diff:
        """What changed from one version to another, by default the current one."""
        deadline = self._connection.deadline(timeout)
        old, new = (number_of(self._connection, model, each, deadline) for each in (before, after))
        reply = self._ask("Admin.DiffVersions", deadline, model=model, before=old, after=new)
        return parse(replies.Diff, reply.diff)

    def memory(self, *, timeout: float | None = None) -> replies.Memory:
        """Where the daemon's memory is, and what keeps each version in it."""
        reply = self._ask("Admin.GetMemory", self._connection.deadline(timeout))
        return parse(replies.Memory, reply)

    def fleet(self, *, timeout: float | None = None) -> list[replies.Replica]:
        """What each member of the daemon's fleet serves."""
        reply = self._ask("Admin.GetFleet", self._connection.deadline(timeout))
        return [parse(replies.Replica, replica) for replica in reply.replicas]

    def wait(self, change: replies.Change, seconds: float = 300) -> list[replies.Replica]:
        """Returns the fleet's live members once all have the change.

        Raises FailedPreconditionError, with their names, if some have failed to take it, or still
        lack it after `seconds`; and AbortedError if it has been rolled back since.
        """
        return _fleet.wait(self._connection, change, seconds)

    def watch(
        self,
        model: str | None = None,
        *,
        history: int = 0,
        follow: bool = True,
        timeout: float | None = None,
    ) -> Watch:
        """The last `history` events of one model or of all, and then each as it happens.

        `timeout` is for the whole watch. The client's own applies only without `follow`.
        """
        deadline = Deadline(timeout) if follow else self._connection.deadline(timeout)
        request = message(
            "WatchEventsRequest", model=model, history=history, history_only=not follow
        )
        return Watch(self._connection.listen("Admin.WatchEvents", request, deadline))

    def load(
        self,
        model: str,
        config: Mapping[str, Any] | None = None,
        **options: "Unpack[ChangeOptions]",
    ) -> replies.Change:
        """Starts serving, and takes in the folder's changes at once.

        `config` has the form of torchd.yaml, with arrays for the values of samples and gates. A
        new version gets it in place of the folder's.
        """
        parsed = None if config is None else config_message(config)
        return self._change("LoadModel", model, options, lambda _: {"config": parsed})

    def unload(self, model: str, **options: "Unpack[ChangeOptions]") -> replies.Change:
        """Stops serving, and keeps the versions."""
        return self._change("UnloadModel", model, options)

    def delete(self, model: str, **options: "Unpack[ChangeOptions]") -> replies.Change:
        """Removes the model and all its versions."""
        return self._change("DeleteModel", model, options)

    def activate(
        self, model: str, version: Version, **options: "Unpack[ChangeOptions]"
    ) -> replies.Change:
        """Makes a stored version current, and ends a hold."""
        return self._change("SetRouting", model, options, lambda n: {"activate": n}, version)

    def rollback(self, model: str, **options: "Unpack[ChangeOptions]") -> replies.Change:
        """Ends any canary, goes back to the version before, and holds the model."""
        return self._change("Rollback", model, options)

    def resume(self, model: str, **options: "Unpack[ChangeOptions]") -> replies.Change:
        """Ends a hold, and activates the newest version that it staged."""
        return self._change("SetRouting", model, options, lambda _: {"resume": True})

    def label(
        self, model: str, name: str, version: Version | None, **options: "Unpack[ChangeOptions]"
    ) -> replies.Change:
        """Points a label at a version. None removes the label."""
        return self._change(
            "SetRouting", model, options, lambda n: {"label": {"name": name, "version": n}}, version
        )

    def canary(
        self,
        model: str,
        version: Version | None,
        percent: float | None = None,
        **options: "Unpack[ChangeOptions]",
    ) -> replies.Change:
        """Sends this share of the requests to a version. None ends the canary."""
        if version is not None and percent is None:
            raise InvalidArgumentError("a canary needs a percent")
        return self._share("canary", model, version, percent, options)

    def shadow(
        self,
        model: str,
        version: Version | None,
        percent: float = 100,
        **options: "Unpack[ChangeOptions]",
    ) -> replies.Change:
        """Gives a version copies of this share of the requests. None ends the shadow."""
        return self._share("shadow", model, version, percent, options)

    def _share(
        self,
        role: str,
        model: str,
        version: Version | None,
        percent: float | None,
        options: ChangeOptions,
    ) -> replies.Change:
        def fields(number: int) -> dict[str, Any]:
            share = {} if version is None else {"version": number, "percent": percent}
            return {role: message("Share", **share)}

        return self._change("SetRouting", model, options, fields, version)

    def _ask(self, rpc: str, deadline: Deadline, **fields: Any) -> Message:
        request = message(f"{rpc.partition('.')[2]}Request", **fields)
        return self._connection.ask(rpc, request, deadline)

    def _change(
        self,
        rpc: str,
        model: str,
        options: ChangeOptions,
        fields_for: Callable[[int], dict[str, Any]] = lambda _: {},
        version: Version | None = None,
    ) -> replies.Change:
        """`fields_for` gives the request's own fields, from the number of `version`."""
        check_options(options, ChangeOptions)
        deadline = self._connection.deadline(options.get("timeout"))
        fields = common_fields(model, options)
        fields |= fields_for(number_of(self._connection, model, version, deadline))
        attempt = functools.partial(self._ask, f"Admin.{rpc}", deadline, **fields)
        return with_retries(attempt, fields["request_id"], deadline)


def _log_failure(model: str, push: concurrent.futures.Future[replies.Change]) -> None:
    """A training loop may never look at its futures."""
    if not push.cancelled() and (error := push.exception()) is not None:
        logging.getLogger("torchd").error("a background push to %r failed: %s", model, error)
