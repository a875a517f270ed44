"""Encodes a file as new bytes and ranges of the daemon's stored files."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

from torchd._chunks import KEY_SIZE, KEY_START_SIZE, chunks_of, key_of, key_start_of
from torchd._schema import Message
from torchd._sources import Source

_KNOWN_BITS = range(14, 23)
_DATA_SIZE = 1 << 20
# Ranges are kept short, so that the daemon copies while the client cuts, and sees no stall.
_MAX_RANGE = 16 << 20


def _size_in(key: bytes) -> int:
    return int.from_bytes(key[:4], "little")


@dataclasses.dataclass
class _Range:
    sha256: str
    offset: int
    size: int = 0


class Delta:
    def __init__(self, stored: Message | None) -> None:
        """`stored` is a ListChunksResponse. Without one, everything goes as bytes."""
        # For each chunk of each file in turn. Objects for them would keep the collector busy.
        self._keys: list[bytes] = []
        self._digests: list[str] = []
        self._offsets: list[int] = []
        if stored is not None and stored.bits in _KNOWN_BITS:
            self._bits: int = stored.bits
            for file in stored.files:
                data = file.chunks
                keys = [
                    data[i : i + KEY_SIZE] for i in range(0, len(data) - KEY_SIZE + 1, KEY_SIZE)
                ]
                self._keys += keys
                self._digests += [file.sha256] * len(keys)
                self._offsets += list(itertools.accumulate(map(_size_in, keys), initial=0))[:-1]
        # The first place of each key.
        self._places = dict(
            zip(reversed(self._keys), reversed(range(len(self._keys))), strict=True)
        )
        self._key_starts = {key[:KEY_START_SIZE] for key in self._places}

    def parts_of(self, source: Source) -> Iterator[tuple[dict[str, Any], int]]:
        """The fields of each message for one file, and how many of its bytes that covers."""
        yield {"file": {"name": source.name, "size": source.size}}, 0
        whole = (source.read(at, _DATA_SIZE) for at in range(0, source.size, _DATA_SIZE))
        for piece in self._cut(source) if self._keys else whole:
            if isinstance(piece, bytes):
                yield {"data": piece}, len(piece)
            else:
                yield {"range": dataclasses.asdict(piece)}, piece.size
        yield {"sha256": source.sha256()}, 0

    def _cut(self, source: Source) -> Iterator[bytes | _Range]:
        # At most one of these two is pending.
        data = bytearray()
        run: _Range | None = None
        place = 0  # of the chunk that would continue the run
        guessed = b""

        def guess(ahead: memoryview) -> int:
            """A run usually goes on, and checking that is quicker than cutting."""
            nonlocal guessed
            expected = self._keys[place] if run and place < len(self._keys) else b""
            guessed = (
                expected if expected and key_of(ahead[: _size_in(expected)]) == expected else b""
            )
            return _size_in(guessed)

        for chunk in chunks_of(source, self._bits, guess):
            key = guessed or (key_of(chunk) if key_start_of(chunk) in self._key_starts else b"")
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
                run = _Range(self._digests[place], self._offsets[place])
            run.size += len(chunk)
            place += 1
        if run or data:
            yield run or bytes(data)

    def _continues(self, place: int, key: bytes) -> bool:
        return place < len(self._keys) and self._keys[place] == key and self._offsets[place] > 0
