"""Asks the daemon which files a path stands for. admin.proto describes the ChooseFiles call."""

import contextlib
import os
import stat
from pathlib import Path

from torchd._connection import Connection, Deadline
from torchd._errors import InvalidArgumentError, NotFoundError, UnimplementedError
from torchd._schema import Message, message

_DISTRIBUTED_INDEX = ".metadata"  # of a torch.distributed.checkpoint folder


def _may_stand_for_folder(file: Path) -> bool:
    """Whether the file could be a shard index or a part of a model folder."""
    if not stat.S_ISREG(file.stat().st_mode):
        return False
    with file.open("rb") as opened:
        is_json = opened.read(256).lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{")
    stems = ("model", "pytorch_model", "weights", "config", "adapter_model")
    return is_json or file.name == _DISTRIBUTED_INDEX or file.name.partition(".")[0] in stems


def _is_offered(name: str) -> bool:
    """The daemon may see nothing that is outside the folder, or hidden, but for one index."""
    parts = Path(name).parts
    return name == _DISTRIBUTED_INDEX or (
        not Path(name).anchor and all(part[0] != "." for part in parts)
    )


def _as_text(name: str) -> str:
    """Escapes the bytes of a name that is not UTF-8, so that the name still counts."""
    return name.encode(errors="backslashreplace").decode()


def _describe(path: Path, head_size: int, entry: Message) -> None:
    entry.exists = os.path.lexists(path)
    with contextlib.suppress(OSError):
        entry.modified_ns = path.stat().st_mtime_ns
    if path.is_dir():
        entry.names.extend(map(_as_text, filter(_is_offered, os.listdir(path))))
    elif path.is_file():
        entry.size = path.stat().st_size
        if head_size:
            with path.open("rb") as file:
                entry.head = file.read(head_size)


def choose_files(
    connection: Connection, model: str, path: Path, whole_model: bool, deadline: Deadline
) -> tuple[dict[str, Path], Message]:
    """The files to send, by their names in the upload, and the daemon's ChooseFilesResponse."""
    folder, file = (path, "") if path.is_dir() else (path.parent, path.name)
    if file and not _may_stand_for_folder(path):
        module = "model.pt2" if path.suffix == ".pt2" else "model.pt"
        return {module if whole_model else file: path}, message("ChooseFilesResponse")
    label = _as_text(str(folder))

    def path_of(name: str) -> Path:
        if name != file and not _is_offered(name):
            raise InvalidArgumentError(f"{name!r} is hidden, or outside {str(folder)!r}")
        return folder / name

    request = message(
        "ChooseFilesRequest", model=model, whole_model=whole_model, folder=label, file=file
    )
    while True:
        try:
            reply = connection.ask("Admin.ChooseFiles", request, deadline)
        except NotFoundError as error:  # the path is at fault, not the model
            raise InvalidArgumentError(str(error)) from None
        except UnimplementedError as error:
            raise UnimplementedError(f"torchd is older than this client: {error}") from None
        if not reply.wanted:
            break
        for name, head_size in reply.wanted.items():
            entry = request.entries[name]
            entry.Clear()
            _describe(path_of(name), head_size, entry)
    return {chosen.name: path_of(chosen.path) for chosen in reply.files}, reply
