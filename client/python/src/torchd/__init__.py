"""The client of torchd. The public names are those in `__all__`, here and in `torchd.replies`."""

from torchd import replies
from torchd._async_client import AsyncClient, AsyncStream, AsyncWatch
from torchd._client import Client
from torchd._errors import (
    AbortedError,
    DataLossError,
    DeadlineExceededError,
    Error,
    ExportError,
    FailedPreconditionError,
    InternalError,
    InvalidArgumentError,
    NotFoundError,
    PermissionDeniedError,
    ResourceExhaustedError,
    UnauthenticatedError,
    UnavailableError,
    UnimplementedError,
    UnknownError,
)
from torchd._export import Exported, export
from torchd._prediction import Prediction
from torchd._state_dict import StateDict
from torchd._streams import Stream, Watch

__version__ = "0.1.0"

__all__ = [
    "AbortedError",
    "AsyncClient",
    "AsyncStream",
    "AsyncWatch",
    "Client",
    "DataLossError",
    "DeadlineExceededError",
    "Error",
    "ExportError",
    "Exported",
    "FailedPreconditionError",
    "InternalError",
    "InvalidArgumentError",
    "NotFoundError",
    "PermissionDeniedError",
    "Prediction",
    "ResourceExhaustedError",
    "StateDict",
    "Stream",
    "UnauthenticatedError",
    "UnavailableError",
    "UnimplementedError",
    "UnknownError",
    "Watch",
    "export",
    "replies",
]
