"""Tensors as one run of bytes: the cheapest form for a peer that takes opaque data."""

import math

import numpy as np


class Layout:
    """Both ends know `tensors`, as Model.describe gives them. The size tells the free length."""

    def __init__(self, tensors):
        self.tensors = tensors
        self.names = [name for name, _, _ in tensors]
        self.padded = [-1 in shape for _, _, shape in tensors]
        self._parts = [(np.dtype(dtype), shape, math.prod(shape)) for _, dtype, shape in tensors]
        sizes = [dtype.itemsize * count for dtype, _, count in self._parts]
        self._fixed_bytes = sum(size for size in sizes if size > 0)
        self._bytes_per_step = -sum(size for size in sizes if size < 0)

    def pack(self, arrays):
        return b"".join([array.tobytes() for array in arrays])

    def unpack(self, data):
        """Views of `data`."""
        length = self._bytes_per_step and (len(data) - self._fixed_bytes) // self._bytes_per_step
        arrays, offset = [], 0
        for dtype, shape, count in self._parts:
            array = np.frombuffer(data, dtype, count if count > 0 else -count * length, offset)
            arrays.append(array.reshape(shape))
            offset += array.nbytes
        return arrays
