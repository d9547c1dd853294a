"""Gathers, scatters and other operations whose indices are tensors."""

from __future__ import annotations

import numpy as np

from sartor import ops
from sartor.frontends.importer.compose.arithmetic import binary, cast, select, with_number
from sartor.frontends.importer.compose.operands import iota, resolve_axis
from sartor.frontends.importer.compose.shapes import broadcast, concatenate, unsqueeze
from sartor.ir import Value, apply, apply_all
from sartor.ops.base import require, require_kind

INT64 = np.dtype(np.int64)


def gather_elements(x: Value, indices: Value, axis: int) -> Value:
    return apply(ops.GatherElements(resolve_axis(axis, x.type.rank)), x, indices)


def gather_nd(x: Value, indices: Value, batch: int = 0) -> Value:
    """GatherND, in which the first `batch` axes are common to `x` and `indices`."""
    if batch:
        fits = 0 < batch < indices.type.rank and x.shape[:batch] == indices.shape[:batch]
        require(fits, f"the inputs do not have {batch} axes in common")
        require_kind("iu", indices.type)
        column = (*indices.shape[:-1], 1)
        own = [broadcast(iota(column, axis), column) for axis in range(batch)]
        indices = concatenate([*own, cast(indices, INT64)], -1)
    return apply(ops.GatherND(), x, indices)


def scatter_elements(
    x: Value, indices: Value, updates: Value, axis: int, reduction: ops.Reduction | None = None
) -> Value:
    """Writes `updates` to the positions from which `gather_elements` would read."""
    op = ops.ScatterElements(reduction, resolve_axis(axis, x.type.rank))
    return apply_all(op, x, indices, updates)[0]


def scatter_nd(
    x: Value, indices: Value, updates: Value, reduction: ops.Reduction | None = None
) -> Value:
    """Writes `updates` to the positions from which `gather_nd` would read."""
    return apply_all(ops.ScatterND(reduction), x, indices, updates)[0]


def one_hot(indices: Value, depth: int, axis: int, on: Value, off: Value) -> Value:
    """Encodes indices along a new axis, which is `axis` of the result.

    An index that is negative or too large gives a row that is all `off`.
    """
    require(depth >= 0, f"the depth is {depth}")
    axis = resolve_axis(axis, indices.type.rank + 1)
    indices = unsqueeze(cast(indices, INT64), [axis])
    places = iota((depth,) * indices.type.rank, axis)
    return select(binary(ops.BinaryFunction.EQUAL, indices, places), on, off)


def reverse_sequence(x: Value, lengths: Value, axis: int, batch_axis: int) -> Value:
    """Reverses the first `lengths[i]` elements along `axis`, for each item i of the batch."""
    axis, batch_axis = (resolve_axis(each, x.type.rank) for each in (axis, batch_axis))
    require(axis != batch_axis, "the sequence and the batch lie on one axis")
    require(lengths.shape == (x.shape[batch_axis],), "there must be one length for each item")
    others = [each for each in range(x.type.rank) if each != batch_axis]
    ends, places = unsqueeze(cast(lengths, INT64), others), iota(x.shape, axis)
    back = with_number(ops.BinaryFunction.SUB, binary(ops.BinaryFunction.SUB, ends, places), 1)
    sources = select(binary(ops.BinaryFunction.LESS, places, ends), back, places)
    return gather_elements(x, broadcast(sources, x.shape), axis)
