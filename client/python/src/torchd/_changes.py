"""What every call that changes something shares: a request id, and retries under it."""

import dataclasses
import secrets
from collections.abc import Callable
from typing import Any

from torchd import _cancellation
from torchd._connection import Connection, Deadline, UnreachableError
from torchd._errors import Error, NotFoundError, UnavailableError
from torchd._options import ChangeOptions, Version, choice_of
from torchd._parsing import parse
from torchd._schema import Message, message
from torchd.replies import Change

_MAX_RETRIES = 2
_RETRY_DELAY = 2.0


def common_fields(model: str, options: ChangeOptions) -> dict[str, Any]:
    return {
        "model": model,
        "request_id": options.get("request_id") or secrets.token_hex(12),
        "if_current": options.get("if_current"),
        "message": options.get("message"),
    }


def with_retries(attempt: Callable[[], Message], request_id: str, deadline: Deadline) -> Change:
    retries = 0
    while True:
        try:
            change = parse(Change, attempt().change)
            # The first answer was lost, so to the caller this answer is not a replay.
            return dataclasses.replace(change, replayed=False) if retries else change
        except Error as error:
            error.request_id = request_id
            left = deadline.left()
            if (
                not isinstance(error, UnavailableError)
                or (isinstance(error, UnreachableError) and not retries)
                or retries == _MAX_RETRIES
                or (left is not None and left <= _RETRY_DELAY)
                or not _cancellation.pause(_RETRY_DELAY)
            ):
                raise
        retries += 1


def number_of(
    connection: Connection, model: str, version: Version | None, deadline: Deadline
) -> int:
    """For the calls that take no label. None is 0, the current version."""
    choice = choice_of(version)
    if "label" not in choice:
        return int(choice.get("version", 0))
    request = message("ListVersionsRequest", model=model)
    labels = connection.ask("Admin.ListVersions", request, deadline).model.labels
    if version not in labels:
        raise NotFoundError(f"model {model!r} has no label {version!r}; it has {sorted(labels)}")
    return int(labels[version])
