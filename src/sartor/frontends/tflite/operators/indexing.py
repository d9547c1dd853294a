"""Converters for operators that read or write at computed indices, such as gather and scatter."""

import math
from functools import partial
from typing import Literal

import numpy as np

from sartor import ops
from sartor.frontends.importer.compose import indexing, shapes
from sartor.frontends.importer.compose.arithmetic import (
    binary,
    cast,
    reduce,
    select,
    unary,
    with_number,
)
from sartor.frontends.importer.compose.indexing import INT64
from sartor.frontends.importer.compose.operands import (
    integer,
    integers,
    iota,
    resolve_axis,
    scalar,
)
from sartor.frontends.importer.nodes import Node
from sartor.frontends.tflite.table import operator
from sartor.ir import Value, apply, apply_all
from sartor.ir.symbolic import is_one, known_equal, size_min
from sartor.ops import BinaryFunction, Reduction, UnaryFunction
from sartor.ops.base import require, require_kind


def _full(value: float, like: Value, shape: tuple[int, ...]) -> Value:
    return shapes.broadcast(scalar(value, like.type.dtype), shape)


def _with_trailing_axes(x: Value, rank: int) -> Value:
    """Appends axes of size 1, so that `x` broadcasts along the first axes of this rank."""
    return shapes.unsqueeze(x, range(x.type.rank, rank))


@operator("GATHER")
def gather(x: Value, indices: Value, *, axis: int = 0, batch_dims: int = 0) -> Value:
    axis = resolve_axis(axis, x.type.rank)
    batch = batch_dims + indices.type.rank if batch_dims < 0 else batch_dims
    if batch == 0:
        return shapes.gather(x, indices, axis)
    fits = 0 < batch <= axis and x.shape[:batch] == indices.shape[:batch]
    require(fits, f"the inputs do not have {batch} axes in common before axis {axis}")
    before, picks, after = x.shape[:axis], indices.shape[batch:], x.shape[axis + 1 :]
    count = math.prod(picks)
    line = (*x.shape[:batch], *[1] * (axis - batch), count, *[1] * len(after))
    spread = shapes.broadcast(shapes.reshape(indices, line), (*before, count, *after))
    return shapes.reshape(indexing.gather_elements(x, spread, axis), (*before, *picks, *after))


@operator("SCATTER_ND")
def scatter_nd(indices: Value, updates: Value, shape: Value) -> Value:
    """Scatters into zeros. Updates with the same index are added together."""
    zeros = _full(0, updates, integers(shape, "the shape"))
    return indexing.scatter_nd(zeros, indices, updates, Reduction.SUM)


@operator("SPARSE_TO_DENSE", ignores=["validate_indices"])
def sparse_to_dense(indices: Value, shape: Value, values: Value, default: Value) -> Value:
    rows = indices if indices.type.rank == 2 else shapes.reshape(indices, (indices.type.size, 1))
    background = shapes.broadcast(shapes.reshape(default, ()), integers(shape, "the shape"))
    return apply(ops.ScatterND(), background, rows, shapes.broadcast(values, rows.shape[:1]))


@operator("ONE_HOT")
def one_hot(indices: Value, depth: Value, on: Value, off: Value, *, axis: int = -1) -> Value:
    on, off = shapes.reshape(on, ()), shapes.reshape(off, ())
    return indexing.one_hot(indices, integer(depth, "the depth"), axis, on, off)


def _diagonal_mask(shape: tuple[int, ...]) -> Value:
    return binary(BinaryFunction.EQUAL, iota(shape, 0), iota(shape, 1))


@operator("MATRIX_DIAG")
def matrix_diag(x: Value) -> Value:
    require(x.type.rank > 0, "the diagonal is a scalar")
    rows = shapes.unsqueeze(x, [-1])
    return select(_diagonal_mask(x.shape[-1:] * 2), rows, scalar(0, x.type.dtype))


@operator("MATRIX_SET_DIAG")
def matrix_set_diag(x: Value, diagonal: Value) -> Value:
    fits = x.type.rank >= 2 and diagonal.shape == (*x.shape[:-2], size_min(*x.shape[-2:]))
    require(fits, f"{diagonal.type} is not the diagonal of {x.type}")
    margins = [(0, 0)] * (x.type.rank - 2) + [(0, x.shape[-2] - diagonal.shape[-1])]
    rows = shapes.unsqueeze(shapes.pad(diagonal, margins), [-1])
    return select(_diagonal_mask(x.shape[-2:]), rows, x)


@operator("REVERSE_SEQUENCE")
def reverse_sequence(x: Value, lengths: Value, *, seq_dim: int = 0, batch_dim: int = 0) -> Value:
    return indexing.reverse_sequence(x, lengths, seq_dim, batch_dim)


def clamp_index(x: Value, highest: int) -> Value:
    """Limits indices to lie between 0 and `highest`."""
    return with_number(BinaryFunction.MIN, with_number(BinaryFunction.MAX, x, 0), highest)


@operator("DYNAMIC_UPDATE_SLICE")
def dynamic_update_slice(x: Value, update: Value, starts: Value) -> Value:
    """Overwrites a slice of `x`. A start that would take it outside moves until it fits."""
    require_kind("iu", starts.type)
    fits = starts.shape == (x.type.rank,) and update.type.rank == x.type.rank
    require(fits, f"the update and its start do not fit {x.type}")
    inside = scalar(True, np.dtype(bool))
    for axis, (size, count) in enumerate(zip(x.shape, update.shape, strict=True)):
        require(count <= size, f"{update.type} is larger than {x.type}")
        if count == 0:
            return x
        if not known_equal(count, size):
            start = cast(shapes.sliced(starts, {0: slice(axis, axis + 1)}), INT64)
            offsets = binary(
                BinaryFunction.SUB, iota(x.shape, axis), clamp_index(start, size - count)
            )
            nearest = clamp_index(offsets, count - 1)
            inside = binary(
                BinaryFunction.AND, inside, binary(BinaryFunction.EQUAL, offsets, nearest)
            )
            if not is_one(count):
                update = shapes.gather(update, shapes.reshape(nearest, (size,)), axis)
    return select(inside, update, x)


@operator("TOPK_V2")
def top_k(x: Value, count: Value, *, node: Node) -> list[Value]:
    dtype = node.declared[-1].dtype
    require(dtype in (np.int16, np.int32), f"an index cannot be {dtype}")
    op = ops.TopK(resolve_axis(-1, x.type.rank), integer(count, "the count"), dtype=dtype)
    return apply_all(op, x)


@operator("CUMSUM")
def cumsum(x: Value, axis: Value, *, exclusive: bool = False, reverse: bool = False) -> Value:
    along = resolve_axis(integer(axis, "the axis"), x.type.rank)
    return apply(ops.Cumulative(along, exclusive=exclusive, reverse=reverse), x)


def _segment_reduce(reduction: Reduction, x: Value, segments: Value, count: int) -> Value:
    """Reduces the rows of `x` that have the same segment id.

    Rows with a negative id go to an extra first segment, which is then dropped.
    """
    require_kind("fi", x.type)
    require(count >= 0, f"there cannot be {count} segments")
    limits = np.finfo(x.type.dtype) if x.type.dtype.kind == "f" else np.iinfo(x.type.dtype)
    neutral = {Reduction.PRODUCT: 1, Reduction.MAX: limits.min, Reduction.MIN: limits.max}
    shape = (count + 1, *x.shape[segments.type.rank :])
    empty = _full(neutral.get(reduction, 0), x, shape)
    moved = with_number(BinaryFunction.ADD, cast(segments, INT64), 1)
    rows = shapes.unsqueeze(with_number(BinaryFunction.MAX, moved, 0), [-1])
    return shapes.sliced(indexing.scatter_nd(empty, rows, x, reduction), {0: slice(1, None)})


def _unsorted_segments(reduction: Reduction, x: Value, segments: Value, count: Value) -> Value:
    return _segment_reduce(reduction, x, segments, integer(count, "the number of segments"))


for reduction in (Reduction.MAX, Reduction.MIN, Reduction.PRODUCT, Reduction.SUM):
    operator(f"UNSORTED_SEGMENT_{reduction.value.upper()}")(partial(_unsorted_segments, reduction))


@operator("SEGMENT_SUM")
def segment_sum(x: Value, segments: Value) -> Value:
    require(segments.type.rank == 1, "the segments must be a vector")
    last = shapes.sliced(segments, {0: slice(-1, None)})
    count = integer(last, "the last segment") + 1 if segments.type.size else 0
    return _segment_reduce(Reduction.SUM, x, segments, count)


@operator("EMBEDDING_LOOKUP_SPARSE")
def embedding_lookup_sparse(
    ids: Value,
    places: Value,
    shape: Value,
    weights: Value,
    table: Value,
    *,
    combiner: Literal["SUM", "MEAN", "SQRTN"] = "SUM",
) -> Value:
    """Combines weighted rows of the table over the last axis of a sparse tensor of ids.

    `places` are the indices of that sparse tensor's entries, and `shape` is its dense shape.
    """
    bags = integers(shape, "the shape")[:-1]
    require(places.shape[1:] == (len(bags) + 1,), "the places do not fit the shape")
    if not bags:
        places = _full(0, places, (places.shape[0], 2))
    rows = shapes.sliced(places, {1: slice(-1)})

    def total(terms: Value) -> Value:
        zeros = _full(0, terms, (*(bags or (1,)), *terms.shape[1:]))
        return indexing.scatter_nd(zeros, rows, terms, Reduction.SUM)

    weights = _with_trailing_axes(weights, table.type.rank)
    result = total(binary(BinaryFunction.MUL, shapes.gather(table, ids, 0), weights))
    if combiner != "SUM":
        norm = total(weights if combiner == "MEAN" else unary(UnaryFunction.SQUARE, weights))
        norm = norm if combiner == "MEAN" else unary(UnaryFunction.SQRT, norm)
        used = with_number(BinaryFunction.GREATER, total(_full(1, weights, weights.shape)), 0)
        result = select(used, binary(BinaryFunction.DIV, result, norm), result)
    return result if bags else shapes.squeeze(result, [0])


@operator("HASHTABLE_LOOKUP")
def hashtable_lookup(wanted: Value, keys: Value, table: Value) -> list[Value]:
    """Returns the table's row for each wanted key, or zeros, and whether the key was found."""
    fits = wanted.type.rank == 1 and keys.shape == table.shape[:1]
    require(fits, "it takes a vector of keys to find, and one key for each row")
    matches = binary(BinaryFunction.EQUAL, shapes.unsqueeze(wanted, [1]), keys)
    numbered = select(matches, iota(matches.shape, 1), scalar(0, INT64))
    rows = shapes.gather(table, reduce(Reduction.MAX, numbered, [1], keep=False), 0)
    found = reduce(Reduction.MAX, matches, [1], keep=False)
    result = select(_with_trailing_axes(found, table.type.rank), rows, scalar(0, table.type.dtype))
    return [result, cast(found, np.dtype(np.uint8))]
