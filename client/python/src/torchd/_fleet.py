"""Waiting for the members of a fleet."""

from torchd._connection import Connection, Deadline
from torchd._errors import FailedPreconditionError, InvalidArgumentError
from torchd._parsing import parse
from torchd._schema import message
from torchd.replies import Change, Replica

_LONGEST_WAIT = 365 * 86400


def wait(connection: Connection, change: Change, seconds: float) -> list[Replica]:
    if change.dry_run:
        raise InvalidArgumentError("a dry run leaves nothing to wait for")
    if not seconds >= 0:
        raise InvalidArgumentError(f"cannot wait for {seconds} seconds")
    seconds = min(seconds, _LONGEST_WAIT)
    request = message("GetFleetRequest", model=change.model, generation=change.generation)
    request.wait.FromMilliseconds(round(1000 * seconds))
    deadline = Deadline(None if connection.timeout is None else connection.timeout + seconds)
    reply = connection.ask("Admin.GetFleet", request, deadline)
    members = [parse(Replica, member) for member in reply.replicas]
    if behind := [_describe(member, change.model) for member in members if member.behind]:
        raise FailedPreconditionError(
            f"the change to {change.model!r} is stored, but has not reached {', '.join(behind)}"
        )
    return [member for member in members if member.live]


def _describe(member: Replica, model: str) -> str:
    failures = [each for each in member.models if each.name == model and each.failed_generation]
    return repr(member.name) + "".join(f" ({each.problem})" for each in failures)
