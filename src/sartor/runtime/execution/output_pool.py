"""Reuses the memory of outputs that grow a little with each run, once the caller has dropped them.

A key/value cache that passes through `Model.run` is such an output. Each one is larger than any
block that the C library has seen freed, so it would be mapped anew, and its page faults would take
several times as long as copying into it.
"""

from __future__ import annotations

import sys

import numpy as np

from sartor.ir import Array, DType, Shape

LEAST_BYTES = 2**14  # of an output that is worth it
_UNUSED = 2  # the references to a buffer that no array lies in: the list's, and `getrefcount`'s


class OutputPool:
    """Has two buffers for each such output, since the caller feeds one to the next run."""

    def __init__(self) -> None:
        self._sizes: dict[int, int] = {}  # the latest of each output, in bytes
        self._buffers: dict[int, list[Array]] = {}  # the one that was used longest ago is first

    def array(self, number: int, shape: Shape, dtype: DType, nbytes: int) -> Array:
        """Returns an array for the output with this number, whose memory nothing else refers to."""
        before, self._sizes[number] = self._sizes.get(number, 0), nbytes
        if not (before >= LEAST_BYTES and before < nbytes <= before + before // 4):
            self._buffers.pop(number, None)
            return np.empty(shape, dtype)
        if (buffers := self._buffers.get(number)) is None:
            buffers = self._buffers[number] = [np.empty(0, np.uint8)] * 2
        if len(buffers[0]) < nbytes or sys.getrefcount(buffers[0]) > _UNUSED:
            buffers[0] = np.empty(nbytes + nbytes // 2, np.uint8)
        buffers.reverse()
        return np.ndarray(shape, dtype, buffers[1])
