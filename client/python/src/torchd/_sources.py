"""The bytes that an upload reads: a file on disk, or one in memory."""

import os
import stat
from pathlib import Path
from typing import TypeAlias

from torchd._errors import DataLossError, FailedPreconditionError, InvalidArgumentError
from torchd._tensors import Bytes


class MemorySource:
    def __init__(self, name: str, data: Bytes) -> None:
        self.name, self.size, self._data = name, data.size, data

    def read(self, offset: int, size: int) -> bytes:
        return bytes(self._data[offset : offset + size].data)

    def close(self) -> None:
        del self._data


class FileSource:
    """Stays open, so that a retry sends the same file even if it has been replaced or removed."""

    def __init__(self, name: str, path: Path, allow_sparse: bool) -> None:
        if not stat.S_ISREG(path.stat().st_mode):
            raise InvalidArgumentError(f"{str(path)!r} is not a regular file")
        self.name, self._path, self._file = name, path, path.open("rb")
        self._first_stamp = self._stamp()
        self.size = self._first_stamp[0]
        if not allow_sparse and self._has_holes():
            self.close()
            raise FailedPreconditionError(
                f"part of {str(path)!r} has not been written; if it is sparse on purpose, push it "
                "with allow_sparse=True"
            )

    def _has_holes(self) -> bool:
        """A file that is sized first has holes until it is filled. Windows cannot tell."""
        can_tell = self.size > 0 and hasattr(os, "SEEK_HOLE")
        return can_tell and self._file.seek(0, os.SEEK_HOLE) < self.size

    def _stamp(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    def read(self, offset: int, size: int) -> bytes:
        self._file.seek(offset)
        data = self._file.read(size)
        if self._stamp() != self._first_stamp:
            raise DataLossError(f"{str(self._path)!r} was written to while it was being sent")
        return data

    def close(self) -> None:
        self._file.close()


# Either one's `read` gives fewer bytes than were asked for only at the end.
Source: TypeAlias = MemorySource | FileSource
