"""Pulls, into memory and onto disk. Nothing is handed over until every digest is right."""

import contextlib
import hashlib
import io
import os
import posixpath
import secrets
from pathlib import Path

import numpy as np

from torchd import _tensors
from torchd._connection import Replies
from torchd._errors import DataLossError, FailedPreconditionError, InvalidArgumentError
from torchd._options import PathLike, Progress
from torchd._parsing import parse
from torchd._schema import Message
from torchd._state_dict import StateDict, from_safetensors
from torchd._upload import STATE_DICT_FILE
from torchd.replies import Download, VersionInfo

_USUAL_NAMES = ("model.safetensors", "pytorch_model.bin", "weights.pt")  # of a folder's weights


def _receive(
    call: Replies, sink: "_Memory | _Disk", as_pushed: bool, progress: Progress | None
) -> Message:
    """Returns the VersionInfo."""
    version: Message = None
    digest = hashlib.sha256()
    files = verified = done = total = 0
    with call:
        while (part := call.read()) is not None:
            kind = part.WhichOneof("part")
            if kind == "version":
                version = part.version
            elif kind == "file":
                sink.begin(version, part.file)
                files, digest = files + 1, hashlib.sha256()
                stored = sum(file.size for file in version.checkpoint) if as_pushed else 0
                total = max(stored, done + part.file.size)
            elif kind == "data":
                data = part.data
                digest.update(data)
                sink.write(data)
                done += len(data)
                if progress:
                    progress(done, total)
            elif kind == "sha256":
                verified += part.sha256 == digest.hexdigest()
    if not files or verified != files:
        raise DataLossError("the download's SHA-256 is not the daemon's; try again")
    return version


class _Memory:
    def begin(self, version: Message, file: Message) -> None:
        self.file, self._end = np.empty(file.size, np.uint8), 0

    def write(self, data: bytes) -> None:
        start, self._end = self._end, self._end + len(data)
        if self._end > self.file.size:
            raise DataLossError("the download is longer than the daemon said; try again")
        self.file[start : self._end] = np.frombuffer(data, np.uint8)


def is_best_fitted(version: Message) -> bool:
    """Whether a model is likelier to load the module's names than the checkpoint's.

    A state dict loads back into the model that it came from, and a package may lack some tensors.
    """
    from_python = [file.name for file in version.checkpoint] == [STATE_DICT_FILE]
    return not from_python and version.module_kind != "aotinductor"


def load(call: Replies, framework: _tensors.Framework, progress: Progress | None) -> StateDict:
    """`call` gives one safetensors file."""
    sink = _Memory()
    version = _receive(call, sink, False, progress)
    state = from_safetensors(sink.file, framework)
    state.version, state.metadata = version.version, dict(version.metadata)
    return state


def _model_folder_at(path: Path) -> Path | None:
    """The folder whose weights a download to `path` becomes."""
    if path.is_dir():
        return path
    return path.parent if path.name in _USUAL_NAMES else None


def is_folder(path: PathLike) -> bool:
    return Path(path).is_dir() or os.fspath(path).endswith(("/", os.sep))


def names_in(path: PathLike) -> list[str]:
    """Those that an asset could have."""
    return [name for name in os.listdir(path) if name.isascii()] if Path(path).is_dir() else []


def files_beside(path: PathLike) -> dict[str, bytes]:
    """What describes the model of the folder that `path` is, or is the weights of."""
    if (folder := _model_folder_at(Path(path))) is None:
        return {}
    patterns = ["config.json", "modules.json", "config_sentence_transformers.json"]
    if (folder / "modules.json").exists():
        patterns.append("*/config.json")
    files = (file for pattern in patterns for file in folder.glob(pattern) if file.is_file())
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


class _Disk:
    def __init__(self, path: PathLike, as_pushed: bool, with_assets: bool) -> None:
        self._path, self._as_pushed, self._with_assets = Path(path), as_pushed, with_assets
        self._is_folder = is_folder(path)
        self._outputs: dict[Path, io.BufferedWriter] = {}

    def _place_of(self, version: Message, name: str) -> Path:
        is_sharded = self._as_pushed and len(version.checkpoint) > 1
        if not self._is_folder and not is_sharded:
            return self._path
        if not self._is_folder and (self._path.suffix or self._path.is_file()):
            raise InvalidArgumentError(
                f"version {version.version} has several files, and {str(self._path)!r} is not a "
                "folder; end the path with '/', or ask for one file with fitted=True"
            )
        parts = name.replace("\\", "/").split("/")
        if not name.isprintable() or "" in parts or ".." in parts or Path(name).drive:
            raise InvalidArgumentError(
                f"the file name {name!r} must be printable and relative, without '..'"
            )
        name = posixpath.normpath(name)
        is_asset = self._with_assets and any(asset.name == name for asset in version.assets)
        if not is_sharded and not is_asset:
            name = posixpath.basename(name)
            if name.endswith(".safetensors"):
                name = "model.safetensors"
            if self._as_pushed and name == "model.pt":  # in a model folder, the module's name
                name = "weights.pt"
        return self._path / name

    def begin(self, version: Message, file: Message) -> None:
        place = self._place_of(version, file.name)
        target = Path(os.path.realpath(place))
        if target.exists() and not target.is_file():
            raise InvalidArgumentError(f"{str(place)!r} is not a regular file")
        place.parent.mkdir(parents=True, exist_ok=True)
        self._output = place.with_name(f".torchd-{secrets.token_hex(8)}").open("xb")
        self._outputs[place] = self._output

    def write(self, data: bytes) -> None:
        self._output.write(data)

    def _check_no_other_adapter(self) -> None:
        if (folder := _model_folder_at(self._path)) is None:
            return
        for name in ("adapter_config.json", "adapter_model.safetensors"):
            old = folder / name
            if old.exists() and old not in self._outputs:
                raise FailedPreconditionError(
                    "the folder has an adapter, which would change this version's answers; choose "
                    f"another folder, or remove {str(old)!r} and the adapter's other files"
                )

    def commit(self) -> tuple[Path, ...]:
        self._check_no_other_adapter()
        for output in self._outputs.values():
            output.flush()
            os.fsync(output.fileno())
            output.close()
        # An index comes first, and must appear last.
        for place, output in reversed(self._outputs.items()):
            os.replace(output.name, place)
        return tuple(self._outputs)

    def close(self) -> None:
        for output in self._outputs.values():
            with contextlib.suppress(OSError):
                output.close()
            Path(output.name).unlink(missing_ok=True)


def save(
    call: Replies,
    path: PathLike,
    as_pushed: bool,
    progress: Progress | None,
    with_assets: bool = False,
) -> Download:
    """`as_pushed` says that the files are the version's own, of which there may be several."""
    with call, contextlib.closing(_Disk(path, as_pushed, with_assets)) as disk:
        version = _receive(call, disk, as_pushed, progress)
        return Download(parse(VersionInfo, version), disk.commit())
