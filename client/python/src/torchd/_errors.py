"""The exceptions, one for each status code that torchd gives."""


class Error(Exception):
    """The base of this package's exceptions."""

    code: str = "UNKNOWN"
    """The name of the gRPC status code."""

    request_id: str | None = None
    """The id of a change that failed. A retry with this id cannot make the change twice."""


class InvalidArgumentError(Error, ValueError):
    """An input, an option or a checkpoint is wrong, or the model raised an error on the inputs."""

    code = "INVALID_ARGUMENT"


class NotFoundError(Error, LookupError):
    """There is no such model, version, label or tensor."""

    code = "NOT_FOUND"


class FailedPreconditionError(Error):
    """The model is in no state for this, or a new version failed its warm-up or a gate."""

    code = "FAILED_PRECONDITION"


class UnavailableError(Error, ConnectionError):
    """The daemon or its bucket cannot be reached, it is stopping, or the model is loading."""

    code = "UNAVAILABLE"


class DeadlineExceededError(Error, TimeoutError):
    """The timeout passed. A change may still be made."""

    code = "DEADLINE_EXCEEDED"


class ResourceExhaustedError(Error):
    """A queue, a size limit, memory or the disk is full."""

    code = "RESOURCE_EXHAUSTED"


class AbortedError(Error):
    """`if_current` did not match."""

    code = "ABORTED"


class PermissionDeniedError(Error):
    """The token lacks the role, or the daemon does not allow admin calls or module uploads."""

    code = "PERMISSION_DENIED"


class UnauthenticatedError(Error):
    """The daemon needs a token or a client certificate, or does not know the token."""

    code = "UNAUTHENTICATED"


class UnimplementedError(Error):
    """The daemon, the wire or NumPy lacks what this needs."""

    code = "UNIMPLEMENTED"


class DataLossError(Error):
    """A digest did not match, or a file changed while it was being sent."""

    code = "DATA_LOSS"


class InternalError(Error):
    """The daemon could not read or write its state folder."""

    code = "INTERNAL"


class UnknownError(Error):
    """A change may or may not have been made."""


class ExportError(Error):
    """`export` could not capture the module, or the result gave other answers."""

    code = "FAILED_PRECONDITION"


_BY_CODE = {cls.code: cls for cls in Error.__subclasses__() if cls is not ExportError}


def error_for(code: str, message: str) -> Error:
    error = _BY_CODE.get(code, Error)(message)
    error.code = code
    return error
