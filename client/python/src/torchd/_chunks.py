"""Cuts a file where the daemon cuts its own. admin.proto has the rule."""

import bisect
import struct
import zlib
from collections.abc import Callable, Iterator

import numpy as np

from torchd._sources import Source

KEY_SIZE = 12
KEY_START_SIZE = 8
_HEAD_SIZE = 256
_ANCHOR = 5
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_ZIP_ENTRY = b"PK\3\4"
_ZIP_HEADER = struct.Struct("<26xHH")  # it ends with the sizes of two more parts
_SMALLEST_READ = 4 << 20


def key_start_of(chunk: memoryview) -> bytes:
    """Far quicker than the whole key."""
    return struct.pack("<II", len(chunk), zlib.crc32(chunk[:_HEAD_SIZE]))


def key_of(chunk: memoryview) -> bytes:
    return key_start_of(chunk) + struct.pack("<I", zlib.crc32(chunk))


def _places_to_cut(block: bytes, bits: int) -> list[int]:
    if len(block) < 8:
        return []
    anchors = np.flatnonzero(np.frombuffer(block, np.uint8)[:-7] == _ANCHOR)
    words = np.ndarray((len(block) - 7,), "<u8", block, strides=(1,))[anchors]
    places: list[int] = anchors[words * _MULTIPLIER < np.uint64(1 << (72 - bits))].tolist()
    return places


def _end_of_chunk(block: bytes, start: int, places: list[int], bits: int) -> int:
    limit = min(start + (8 << bits), len(block))
    if block.startswith(_ZIP_ENTRY, start) and limit - start >= _ZIP_HEADER.size:
        parts: tuple[int, int] = _ZIP_HEADER.unpack_from(block, start)
        return min(start + _ZIP_HEADER.size + sum(parts), limit)
    first = bisect.bisect_left(places, start + (1 << (bits - 2)))
    end = places[first] if first < len(places) and places[first] + 8 <= limit else limit
    entry = block.find(_ZIP_ENTRY, start + 1, end)
    return end if entry < 0 else entry


def chunks_of(
    source: Source, bits: int, guess: Callable[[memoryview], int] = lambda _: 0
) -> Iterator[memoryview]:
    """`guess` sees the bytes ahead, and gives the next chunk's size if it knows it, or else 0."""
    largest, offset = 8 << bits, 0
    while offset < source.size:
        block = source.read(offset, max(8 * largest, _SMALLEST_READ))
        view, places, start = memoryview(block), None, 0
        needed = 1 if offset + len(block) == source.size else largest
        while len(block) - start >= needed:
            if (end := start + guess(view[start:])) == start:
                places = _places_to_cut(block, bits) if places is None else places
                end = _end_of_chunk(block, start, places, bits)
            yield view[start:end]
            start = end
        offset += start
