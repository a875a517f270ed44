"""Encodes a file as new bytes and ranges of the daemon's stored files."""

import dataclasses
import hashlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from torchd._chunks import KEY_SIZE, KEY_START_SIZE, chunks_of, key_of, key_start_of
from torchd._schema import Message
from torchd._sources import Source

_KNOWN_BITS = range(14, 23)
_DATA_SIZE = 1 << 20
# Ranges are kept short, so that the daemon copies while the client cuts, and sees no stall.
_MAX_RANGE = 16 << 20


class _Chunk(NamedTuple):
    key: bytes
    sha256: str
    offset: int


@dataclasses.dataclass
class _Range:
    sha256: str
    offset: int
    size: int = 0


class Delta:
    def __init__(self, stored: Message | None) -> None:
        """`stored` is a ListChunksResponse. Without one, everything goes as bytes."""
        self._chunks: list[_Chunk] = []  # of each file in turn
        self._places: dict[bytes, int] = {}
        self._key_starts: set[bytes] = set()
        if stored is None or stored.bits not in _KNOWN_BITS:
            return
        self._bits: int = stored.bits
        for file in stored.files:
            keys, sha256, offset = file.chunks, file.sha256, 0
            for start in range(0, len(keys) - KEY_SIZE + 1, KEY_SIZE):
                key = keys[start : start + KEY_SIZE]
                self._places.setdefault(key, len(self._chunks))
                self._chunks.append(_Chunk(key, sha256, offset))
                self._key_starts.add(key[:KEY_START_SIZE])
                offset += int.from_bytes(key[:4], "little")

    def parts_of(self, source: Source) -> Iterator[tuple[dict[str, Any], int]]:
        """The fields of each message for one file, and how many of its bytes that covers."""
        yield {"file": {"name": source.name, "size": source.size}}, 0
        digest = hashlib.sha256()
        for piece in self._cut(source, digest) if self._chunks else self._whole(source, digest):
            if isinstance(piece, bytes):
                yield {"data": piece}, len(piece)
            else:
                yield {"range": dataclasses.asdict(piece)}, piece.size
        yield {"sha256": digest.hexdigest()}, 0

    def _whole(self, source: Source, digest: Any) -> Iterator[bytes]:
        for offset in range(0, source.size, _DATA_SIZE):
            data = source.read(offset, _DATA_SIZE)
            digest.update(data)
            yield data

    def _cut(self, source: Source, digest: Any) -> Iterator[bytes | _Range]:
        # At most one of these two is pending.
        data = bytearray()
        run: _Range | None = None
        place = 0  # of the chunk that would continue the run
        for chunk in chunks_of(source, self._bits):
            digest.update(chunk)
            key = key_of(chunk) if key_start_of(chunk) in self._key_starts else b""
            if run and (run.size >= _MAX_RANGE or not self._continues(place, key)):
                yield run
                run = None
            if data and (len(data) >= _DATA_SIZE or key in self._places):
                yield bytes(data)
                data.clear()
            if key not in self._places:
                data += chunk
                continue
            if run is None:
                place = self._places[key]
                run = _Range(self._chunks[place].sha256, self._chunks[place].offset)
            run.size += len(chunk)
            place += 1
        if run or data:
            yield run or bytes(data)

    def _continues(self, place: int, key: bytes) -> bool:
        if place == len(self._chunks):
            return False
        return self._chunks[place].key == key and self._chunks[place].offset > 0
