"""What the daemon says, as frozen dataclasses. Read them; a later release may add fields.

The fields have the names and meanings of those in the protos. A version that the protos give as 0
for "none" is None here, a dtype is a name such as "F32", and any other enum is a lower-case word.
"""

from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path

__all__ = [
    "Change",
    "Description",
    "Diff",
    "Download",
    "Event",
    "FileInfo",
    "Inspection",
    "Memory",
    "MethodCode",
    "MethodInfo",
    "ModelInfo",
    "ModulePart",
    "Replica",
    "ReplicaModel",
    "ShadowReport",
    "Share",
    "StateTensor",
    "TensorDiff",
    "TensorType",
    "TextDiff",
    "ValueInfo",
    "VersionInfo",
    "VersionMemory",
    "Versions",
]


@dataclass(frozen=True)
class TensorType:
    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Share:
    """A version, and its part of the traffic."""

    version: int
    percent: float


@dataclass(frozen=True)
class ModelInfo:
    name: str
    state: str
    """One of "loading", "serving", "failed" and "unloaded"."""
    current_version: int | None
    held: bool
    problem: str
    labels: dict[str, int]
    canary: Share | None
    shadow: Share | None
    passed_over: tuple[str, ...] = ()
    """Checkpoints that are newer than the one in use but were not taken, each with the reason."""


@dataclass(frozen=True)
class FileInfo:
    name: str
    size: int
    sha256: str


@dataclass(frozen=True)
class VersionInfo:
    version: int
    state: str
    """One of "current", "warm", "staged", "stored", "canary" and "shadow"."""
    created: datetime
    origin: str
    digest: str
    module_kind: str
    module: FileInfo
    checkpoint: tuple[FileInfo, ...]
    metadata: dict[str, str]
    notes: tuple[str, ...]
    message: str
    labels: tuple[str, ...]
    weights_time: datetime | None
    requests: int
    errors: int
    on_trial: bool
    non_finite: int = 0
    """Of `errors`, the answers that had NaN or an infinity."""
    is_adapter: bool = False
    base_version: int | None = None
    """The version that the adapter was put on, unless it came with its own weights."""
    added_bytes: int = 0
    """Only from `versions`: the stored bytes that no earlier version has."""
    assets: tuple[FileInfo, ...] = ()
    """The tokenizer, image preprocessing, prompts and labels."""


@dataclass(frozen=True)
class ValueInfo:
    """An input or an output."""

    name: str
    type: str
    """One of "tensor", "int", "float", "bool", "string", "none" and "any"."""
    optional: bool
    dtype: str | None
    shape: tuple[int, ...]
    """-1 is any size, and empty is any shape."""
    example: TensorType | None
    kind: str


@dataclass(frozen=True)
class MethodInfo:
    name: str
    inputs: tuple[ValueInfo, ...]
    outputs: tuple[ValueInfo, ...]
    problem: str
    labels: tuple[str, ...] = ()
    """For classify and tag: the name of each class."""


@dataclass(frozen=True)
class Description:
    """The fields from `methods` on are given only for a version in memory."""

    model: ModelInfo
    version: VersionInfo | None
    methods: tuple[MethodInfo, ...]
    """The default is first."""
    weight_bytes: int
    max_batch_size: int
    device: str
    warnings: tuple[str, ...]
    kinds: tuple[str, ...]
    optimization: str
    """The optimisations that were applied to the version, or why there are none."""


@dataclass(frozen=True)
class ShadowReport:
    compared: int
    mismatched: int
    errors: int
    dropped: int
    last_error: str
    latency: timedelta
    live_latency: timedelta
    largest_change: float
    mean_relative_change: float
    largest_relative_change: float


@dataclass(frozen=True)
class Versions:
    model: ModelInfo
    versions: tuple[VersionInfo, ...]
    """The oldest first."""
    rollback_version: int | None
    shadow: ShadowReport | None


@dataclass(frozen=True)
class TensorDiff:
    name: str
    before: TensorType | None
    after: TensorType | None
    changed_values: int
    largest_change: float
    relative_change: float


@dataclass(frozen=True)
class TextDiff:
    key: str
    before: str | None
    after: str | None


@dataclass(frozen=True)
class Diff:
    """Only what differs is listed."""

    before: int
    after: int
    module_changed: bool
    config: tuple[TextDiff, ...]
    metadata: tuple[TextDiff, ...]
    tensors: tuple[TensorDiff, ...]
    unchanged_tensors: int
    problem: str
    assets: tuple[TextDiff, ...] = ()


@dataclass(frozen=True)
class Change:
    """What a change did, or for a dry run would have done."""

    model: str
    version: int
    previous_version: int | None
    staged: bool
    replayed: bool
    """This is the answer to an earlier call with the same request id."""
    notes: tuple[str, ...]
    dry_run: bool
    diff: Diff | None
    received_bytes: int
    """The bytes of an upload that crossed the wire."""
    reused_bytes: int
    """The bytes of an upload that the daemon already had."""
    generation: int = 0


@dataclass(frozen=True)
class ModulePart:
    path: str
    type: str


@dataclass(frozen=True)
class StateTensor:
    name: str
    type: TensorType
    is_parameter: bool
    tied_to: tuple[str, ...]
    kind: str


@dataclass(frozen=True)
class MethodCode:
    name: str
    schema: str
    graph: str


@dataclass(frozen=True)
class Inspection:
    version: VersionInfo
    tree: tuple[ModulePart, ...]
    tensors: tuple[StateTensor, ...]
    methods: tuple[MethodCode, ...]


@dataclass(frozen=True)
class Event:
    model: str
    time: datetime
    action: str
    version: int | None
    current_version: int | None
    detail: str
    message: str
    request_id: str
    author: str


@dataclass(frozen=True)
class VersionMemory:
    model: str
    version: int
    weight_bytes: int
    device: str
    held_by: tuple[str, ...]
    open_streams: int
    stream_bytes: int
    added_bytes: int = 0
    """The part of `weight_bytes` that no earlier version of the model has in memory."""


@dataclass(frozen=True)
class Memory:
    """The parts from `weight_bytes` to `unexplained_bytes` add up to `resident_bytes`."""

    resident_bytes: int
    weight_bytes: int
    pool_bytes: int
    stream_bytes: int
    upload_bytes: int
    other_tensor_bytes: int
    program_bytes: int
    slack_bytes: int
    unexplained_bytes: int
    versions: tuple[VersionMemory, ...]
    open_uploads: int
    shared_bytes: int = 0
    """What the weights would take in addition, if versions shared nothing."""


@dataclass(frozen=True)
class ReplicaModel:
    name: str
    state: str
    version: int | None
    digest: str
    generation: int
    failed_generation: int | None
    problem: str


@dataclass(frozen=True)
class Replica:
    """A member of a fleet, as it last described itself."""

    name: str
    live: bool
    ready: bool
    behind: bool
    models: tuple[ReplicaModel, ...]
    heartbeat: timedelta
    silent_for: timedelta


@dataclass(frozen=True)
class Download:
    version: VersionInfo
    files: tuple[Path, ...]
    """The files that were written. An index comes before its shards."""
