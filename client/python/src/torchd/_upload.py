"""Pushes of weights and of whole models."""

import contextlib
import dataclasses
import os
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from torchd._changes import common_fields, number_of, with_retries
from torchd._connection import Connection, Deadline, check_threads
from torchd._delta import Delta
from torchd._errors import DataLossError, Error, InvalidArgumentError, NotFoundError
from torchd._folders import choose_files
from torchd._options import PathLike, PushOptions, as_list, check_options
from torchd._schema import Message, message
from torchd._sources import FileSource, MemorySource, Source
from torchd._state_dict import is_storable, to_safetensors
from torchd.replies import Change

STATE_DICT_FILE = "state_dict.safetensors"  # a pull knows by this name where a version came from
_SMALLEST_DELTA = 128 << 10
# A partial push is mostly new, and the daemon may read the whole model to list its chunks.
_SMALLEST_PARTIAL_DELTA = 64 << 20
_PASSED_ON = ("stage", "dry_run", "automatic", "partial", "key")
_ALLOWANCES = ("allow_narrowing", "allow_non_finite")


class HasStateDict(Protocol):
    def state_dict(self) -> Mapping[str, Any]: ...


Weights: TypeAlias = Mapping[str, Any] | HasStateDict | PathLike


def _matches(name: object, patterns: Sequence[str]) -> bool:
    expressions = (".*".join(map(re.escape, pattern.split("*"))) for pattern in patterns)
    return any(re.fullmatch(expression, str(name)) for expression in expressions)


class Upload:
    """One push. The constructor checks the options, and sends nothing."""

    def __init__(self, connection: Connection, model: str, options: PushOptions) -> None:
        check_options(options, PushOptions)
        self._connection, self._options = connection, options
        self._start = message(
            "UploadStateDictRequest.Start",
            labels=as_list(options.get("labels", ())),
            ignore=as_list(options.get("ignore", ())),
            **common_fields(model, options),
            **{name: options.get(name) for name in _PASSED_ON + _ALLOWANCES},
        )
        self._sources: list[Source] = []
        self._whole = options.get("whole", False)
        self._used_ranges = False
        self.has_begun = threading.Event()
        """Set once gRPC has started the threads that the upload needs."""

    def capture(
        self,
        weights: Weights,
        metadata: Mapping[str, object] | None,
        kinds: Mapping[str, str] | None,
    ) -> Path | MemorySource:
        """Copies tensors, so that later writes to them change neither the push nor a retry."""
        if isinstance(weights, str | os.PathLike):
            if metadata or kinds:
                raise InvalidArgumentError(
                    "a file is pushed as it is; metadata and kinds can only go with a state dict"
                )
            return Path(weights)
        state: object = weights.state_dict() if hasattr(weights, "state_dict") else weights
        if not isinstance(state, Mapping):
            raise InvalidArgumentError(
                f"the weights are a {type(weights).__name__}; expected a state dict, a module or "
                "a path"
            )
        if kinds is None:  # a pulled state dict carries its kinds
            kinds = {k: v for k, v in getattr(state, "kinds", {}).items() if k in state}
        # The daemon ignores only the tensors that it has no use for, so they are all sent.
        ignore = self._start.ignore
        kept = {k: v for k, v in state.items() if is_storable(v) or not _matches(k, ignore)}
        check_threads()
        return MemorySource(STATE_DICT_FILE, partial(to_safetensors, kept, metadata or {}, kinds))

    def send_weights(self, weights: Path | MemorySource) -> Change:
        if isinstance(weights, Path):
            return self.send_path("UploadStateDict", weights)
        deadline = self._connection.deadline(self._options.get("timeout"))
        return self._run("UploadStateDict", iter([weights]), deadline)

    def send_path(self, rpc: str, path: Path) -> Change:
        deadline = self._connection.deadline(self._options.get("timeout"))
        model, allow_sparse = self._start.model, self._options.get("allow_sparse", False)
        files, chosen = choose_files(self._connection, model, path, rpc == "UploadModel", deadline)
        self._start.folder_files.update(chosen.folder_files)
        sources = (FileSource(name, file, allow_sparse) for name, file in files.items())
        change = self._run(rpc, sources, deadline)
        return dataclasses.replace(change, notes=(*change.notes, *chosen.notes))

    def _run(self, rpc: str, sources: Iterator[Source], deadline: Deadline) -> Change:
        start = self._start
        with contextlib.ExitStack() as stack:
            self._sources = [stack.enter_context(contextlib.closing(each)) for each in sources]
            self._total = sum(source.size for source in self._sources)
            base = self._options.get("base")
            start.base_version = number_of(self._connection, start.model, base, deadline)
            return with_retries(lambda: self._attempt(rpc, deadline), start.request_id, deadline)

    def _attempt(self, rpc: str, deadline: Deadline) -> Message:
        self._used_ranges = False
        try:
            return self._send(rpc, Delta(self._stored_chunks(rpc, deadline)), deadline)
        except (NotFoundError, DataLossError):
            if not self._used_ranges:
                raise
        # A stored file has been removed since it was listed, or is damaged.
        self._whole = True
        return self._send(rpc, Delta(None), deadline)

    def _stored_chunks(self, rpc: str, deadline: Deadline) -> Message | None:
        smallest = _SMALLEST_PARTIAL_DELTA if self._start.partial else _SMALLEST_DELTA
        # An adapter has nothing in common with the checkpoints that the daemon lists.
        is_adapter = self._sources[0].name == "adapter_config.json"
        if self._whole or is_adapter or self._total < smallest:
            return None
        with_modules = rpc == "UploadModel"
        request = message("ListChunksRequest", model=self._start.model, with_modules=with_modules)
        try:
            return self._connection.ask("Admin.ListChunks", request, deadline)
        except Error:  # the upload will say why, if it matters
            return None

    def _send(self, rpc: str, delta: Delta, deadline: Deadline) -> Message:
        progress, done = self._options.get("progress"), 0
        call = self._connection.converse(f"Admin.{rpc}", deadline)
        self.has_begun.set()
        with call:
            call.write(message(f"{rpc}Request", start=self._start))
            for fields, size in (part for each in self._sources for part in delta.parts_of(each)):
                if not call.write(message(f"{rpc}Request", **fields)):
                    break
                self._used_ranges |= "range" in fields
                done += size
                if progress and size:
                    progress(done, self._total)
            call.finish_writing()
            reply = call.read()
            call.read()  # the status
            return reply
