"""Operators whose results have sizes that depend on the data.

Each pads its results with zeros to the greatest size that they can have. Its last output is the
true count, by which the importer then slices them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sartor.ir import Array, Op, TensorType
from sartor.kernels.expr import cast, literal
from sartor.kernels.primitives import Combine, Fold, Map, Primitive, axes, folded
from sartor.kernels.routines.scan import Scan
from sartor.kernels.scalar import Scalar
from sartor.kernels.tensor import Operand, Target
from sartor.ops.base import Lowerable, require_axis

_INDEX = np.dtype(np.int64)
COUNT = TensorType((), _INDEX)


def zero_padded(array: Array, size: int, axis: int = 0) -> Array:
    result = np.zeros((*array.shape[:axis], size, *array.shape[axis + 1 :]), array.dtype)
    np.moveaxis(result, axis, 0)[: array.shape[axis]] = np.moveaxis(array, axis, 0)
    return result


@dataclass(frozen=True)
class NonZero(Lowerable):
    """Gives the index of each element that is not zero, as one row each."""

    def infer(self, x: TensorType) -> tuple[TensorType, ...]:
        return TensorType((x.size, x.rank), _INDEX), COUNT

    def reference(self, x: Array) -> tuple[Array, ...]:
        found = np.argwhere(x)
        return zero_padded(found, x.size), np.array(len(found))

    def lower(self, outputs: Sequence[Target], inputs: Sequence[Operand]) -> list[Primitive]:
        (rows, count), (x,) = outputs, inputs
        zeros = Map(rows.shape, rows.store(axes(rows.shape), literal(0, Scalar.INT64)))
        at, found = axes(x.shape), folded(Scalar.INT32)
        row = cast(found, Scalar.INDEX)
        stores = tuple(rows.store((row, n), cast(each, Scalar.INT64)) for n, each in enumerate(at))
        counting = Fold(Combine.SUM, literal(1, Scalar.INT32))
        last = count.store((), cast(found, Scalar.INT64))
        is_set = cast(x[at], Scalar.BOOL)
        return [zeros, Scan(x.shape, (True,) * len(at), stores, is_set, counting, last)]


@dataclass(frozen=True)
class Unique(Op):
    """Finds the distinct slices along an axis, sorted or in order of first appearance.

    The further outputs are those of `numpy.unique`: the index of each one's first appearance, the
    inverse indices, and how often each appears.
    """

    axis: int
    sorts: bool

    def infer(self, x: TensorType) -> tuple[TensorType, ...]:
        require_axis(self.axis, x.rank)
        return x, *[TensorType((x.shape[self.axis],), _INDEX)] * 3, COUNT

    def reference(self, x: Array) -> tuple[Array, ...]:
        _, firsts, inverse, counts = np.unique(x, True, True, True, self.axis)
        if not self.sorts:
            order = np.argsort(firsts)
            firsts, inverse, counts = firsts[order], np.argsort(order)[inverse], counts[order]
        size = x.shape[self.axis]
        values = zero_padded(x.take(firsts, self.axis), size, self.axis)
        lists = zero_padded(firsts, size), inverse.ravel(), zero_padded(counts, size)
        return values, *lists, np.array(len(firsts))
