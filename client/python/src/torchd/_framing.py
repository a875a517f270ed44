"""Predict's messages as bytes, with the data of large tensors kept out of protobuf.

Protobuf copies a bytes field three times on its way to the wire, and twice on its way back. So this
module frames those fields itself, and protobuf does all the rest.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np

from torchd._schema import Message, message

Buffer: TypeAlias = bytes | memoryview

LARGE = 256 << 10
"""Below this many bytes, protobuf's copies cost less than framing in Python."""

# Field numbers.
_INPUTS = 5  # of PredictRequest
_OUTPUTS = 3  # of PredictResponse
_TENSOR = 2  # of Value
_DATA = 3  # of Tensor

# Wire types.
_VARINT = 0
_DELIMITED = 2
_FIXED_SIZES = {1: 8, 5: 4}


@functools.cache
def _keep_freed_memory() -> None:
    """Lets each call reuse the last one's buffers. New pages cost more than all the rest of a call.

    glibc keeps as much free memory as twice the largest block, below 32 MiB, that the process has
    freed. See "dynamic mmap threshold" in mallopt(3).
    """
    np.empty(31 << 20, np.uint8)


def _framed(number: int, *parts: Buffer) -> list[Buffer]:
    """The field `number`, which is below 16, with `parts` as its content."""
    head, size = [number << 3 | _DELIMITED], sum(map(len, parts))
    while size >= 0x80:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    return [bytes([*head, size]), *parts]


def flush(request: Message, data: Buffer) -> list[Buffer]:
    """Empties a PredictRequest into pieces of bytes, with `data` as its last input's data.

    More inputs can follow, since a parser merges messages that are joined end to end.
    """
    _keep_freed_memory()
    last = request.inputs.pop().SerializeToString()
    head = request.SerializeToString()
    request.Clear()
    return [head, *_framed(_INPUTS, last, *_framed(_TENSOR, *_framed(_DATA, data)))]


def _read_varint(data: memoryview, at: int) -> tuple[int, int]:
    """The number that starts at `at`, and the place where it ends."""
    number = shift = 0
    while (byte := data[at]) >= 0x80:
        number |= (byte & 0x7F) << shift
        at, shift = at + 1, shift + 7
    return number | byte << shift, at + 1


def _fields(data: memoryview) -> Iterator[tuple[int, memoryview, memoryview]]:
    """Each field's number, its content, and the whole field."""
    end = 0
    while (start := end) < len(data):
        key, at = _read_varint(data, start)
        if key & 7 == _VARINT:
            end = _read_varint(data, at)[1]
        elif key & 7 == _DELIMITED:
            size, at = _read_varint(data, at)
            end = at + size
        else:
            end = at + _FIXED_SIZES[key & 7]
        if end > len(data):
            raise ValueError("the message is cut off")
        yield key >> 3, data[at:end], data[start:end]


def _cut_out(data: memoryview, path: Sequence[int]) -> tuple[list[Buffer], memoryview | None]:
    """A message without the field that `path` leads to, and that field's content if it is there."""
    if not path:
        return [], data
    rest: list[Buffer] = []
    found = None
    for number, content, whole in _fields(data):
        if number == path[0]:
            inner, found = _cut_out(content, path[1:])
            rest += _framed(number, *inner)
        else:
            rest.append(whole)
    return rest, found


class Response:
    """A PredictResponse. `data` has the data that its tensors lack, by their index as outputs."""

    def __init__(self, wire: bytes) -> None:
        self.data: dict[int, memoryview | None] = {}
        self.message = message("PredictResponse")
        self.message.ParseFromString(wire if len(wire) < LARGE else self._without_data(wire))

    def _without_data(self, wire: bytes) -> bytes:
        _keep_freed_memory()
        parts: list[Buffer] = []
        index = end = 0
        # Stepping over a field costs as much as copying 8 KiB, so give up on many small outputs.
        for number, content, whole in itertools.islice(_fields(memoryview(wire)), len(wire) >> 13):
            if number == _OUTPUTS and len(content) >= LARGE:
                rest, self.data[index] = _cut_out(content, (_TENSOR, _DATA))
                parts += _framed(number, *rest)
            else:
                parts.append(whole)
            index += number == _OUTPUTS
            end += len(whole)
        return b"".join([*parts, memoryview(wire)[end:]])
