"""The bytes that an upload reads: a file on disk, or one in memory."""

import contextlib
import hashlib
import os
import queue
import stat
import struct
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

from torchd._errors import DataLossError, FailedPreconditionError, InvalidArgumentError
from torchd._tensors import Bytes

# From linux/fiemap.h: a request for the first extent in a range, and the reply to it.
_FS_IOC_FIEMAP = 0xC020660B
_FIEMAP_REQUEST = struct.Struct("=QQI4xI60x")  # start, length, flags, room for extents
_FIEMAP_REPLY = struct.Struct("=20xI8xQ8xQ16xI12x")  # extents, and the first's start, length, flags
_FIEMAP_EXTENT_UNWRITTEN = 0x800


def _has_unwritten_extent(file: int, size: int, sync: bool) -> bool:
    import fcntl  # Windows lacks it

    start, found = 0, True
    with contextlib.suppress(OSError):  # not every file system lists extents
        while found and start < size:
            request = _FIEMAP_REQUEST.pack(start, size - start, sync, 1)
            reply = fcntl.ioctl(file, _FS_IOC_FIEMAP, request)
            found, start, length, flags = _FIEMAP_REPLY.unpack(reply)
            if flags & _FIEMAP_EXTENT_UNWRITTEN:
                return True
            start += length
    return False


class MemorySource:
    def __init__(self, name: str, write: Callable[[Callable[[Bytes], object]], Bytes]) -> None:
        """`write` makes the file, and reports each part in turn, which another thread hashes."""
        parts: queue.SimpleQueue[memoryview | None] = queue.SimpleQueue()
        self._digest = hashlib.sha256()

        def hash_parts() -> None:
            while (part := parts.get()) is not None:
                self._digest.update(part)

        # An executor would take no work from an atexit handler.
        self._hasher = threading.Thread(target=hash_parts, daemon=True)
        self._hasher.start()
        try:
            self._data = write(lambda part: parts.put(part.data))
        finally:
            parts.put(None)
        self.name, self.size = name, self._data.size

    def sha256(self) -> str:
        self._hasher.join()
        return self._digest.hexdigest()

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
        self._digest, self._hashed = hashlib.sha256(), 0
        if not allow_sparse and self._has_holes():
            self.close()
            raise FailedPreconditionError(
                f"part of {str(path)!r} has not been written; if it is sparse on purpose, push it "
                "with allow_sparse=True"
            )

    def _has_holes(self) -> bool:
        """A file that is sized first has holes until it is filled. Windows cannot tell."""
        if self.size and hasattr(os, "SEEK_HOLE") and self._file.seek(0, os.SEEK_HOLE) < self.size:
            return True
        # SEEK_HOLE misses space that fallocate reserved, once any reader has had it cached. Data on
        # its way to the disk is unwritten too, so such an extent counts only if it outlasts a sync.
        return sys.platform == "linux" and all(
            _has_unwritten_extent(self._file.fileno(), self.size, sync) for sync in (False, True)
        )

    def _stamp(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    def read(self, offset: int, size: int) -> bytes:
        self._file.seek(offset)
        data = self._file.read(size)
        if self._stamp() != self._first_stamp:
            raise DataLossError(f"{str(self._path)!r} was written to while it was being sent")
        self._digest.update(memoryview(data)[self._hashed - offset :])
        self._hashed = max(self._hashed, offset + len(data))
        return data

    def sha256(self) -> str:
        return self._digest.hexdigest()

    def close(self) -> None:
        self._file.close()


# Either one's `read` gives fewer bytes than were asked for only at the end. Reads may go
# back but may not skip ahead, and `sha256` comes after every byte has been read.
Source: TypeAlias = MemorySource | FileSource
