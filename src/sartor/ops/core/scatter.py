"""Scatter, which writes elements at computed indices."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from sartor.ir import Array, Op, TensorType
from sartor.ops.base import require, require_kind, require_same_dtype, widened
from sartor.ops.core.indexing import GatherND, checked_rows
from sartor.ops.core.reductions import Reduction

_COMBINES: dict[Reduction, np.ufunc] = {
    Reduction.SUM: np.add,
    Reduction.PRODUCT: np.multiply,
    Reduction.MAX: np.maximum,
    Reduction.MIN: np.minimum,
}


@dataclass(frozen=True)
class ScatterND(Op):
    """Gives a copy of `x` with `updates` written to the places that `GatherND` would read.

    `reduction` combines the updates with what is there. Without one, the last update of a place
    wins. A mean counts what is there as one term, and rounds integers down.
    """

    reduction: Reduction | None = None

    def infer(self, x: TensorType, indices: TensorType, updates: TensorType) -> TensorType:
        require_same_dtype(x, updates)
        require(x.quantization == updates.quantization, "the inputs differ in quantization")
        if self.reduction is not None:
            require_kind("bfiu", x)
        wanted = GatherND().infer(x, indices).shape
        require(updates.shape == wanted, f"the updates must have shape {list(wanted)}")
        return x

    def reference(self, x: Array, indices: Array, updates: Array) -> Array:
        places = checked_rows(indices, x.shape)
        if self.reduction is None:
            result = x.copy()
            result[places] = updates
        elif self.reduction is Reduction.MEAN:
            totals, counts = (
                x.astype(float if x.dtype.kind == "f" else object),
                np.ones(x.shape, int),
            )
            np.add.at(totals, places, updates.astype(totals.dtype))
            np.add.at(counts, places, 1)
            result = totals / counts if x.dtype.kind == "f" else totals // counts.astype(object)
        else:
            result = widened(x).copy()
            _COMBINES[self.reduction].at(result, places, updates)
        return result
