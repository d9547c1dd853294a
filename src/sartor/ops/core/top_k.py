"""The greatest or least elements along an axis."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from sartor.ir import Array, DType, Op, TensorType
from sartor.ops.base import require, require_axis, require_kind


@dataclass(frozen=True)
class TopK(Op):
    """Gives the `count` greatest or least elements along `axis` in order, and their indices.

    Among equals the lowest index comes first. NaN is greater than any number.
    """

    axis: int
    count: int
    least: bool = False
    dtype: DType = field(default=np.dtype(np.int64))

    def infer(self, x: TensorType) -> tuple[TensorType, TensorType]:
        require_kind("fiu", replace(x, quantization=None))
        require_axis(self.axis, x.rank)
        size = x.shape[self.axis]
        require(0 <= self.count <= size, f"{self.count} elements cannot be taken from {size}")
        shape = (*x.shape[: self.axis], self.count, *x.shape[self.axis + 1 :])
        return x.with_shape(shape), TensorType(shape, np.dtype(self.dtype))

    def reference(self, x: Array) -> tuple[Array, Array]:
        if self.least:
            order = np.argsort(x, self.axis, kind="stable")
        else:
            backward = np.argsort(np.flip(x, self.axis), self.axis, kind="stable")
            order = x.shape[self.axis] - 1 - np.flip(backward, self.axis)
        indices = np.take(order, np.arange(self.count), self.axis)
        return np.take_along_axis(x, indices, self.axis), indices
