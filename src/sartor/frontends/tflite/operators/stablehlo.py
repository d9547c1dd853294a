"""Converters for the StableHLO operators, which models from JAX and PyTorch have."""

from collections.abc import Sequence
from functools import partial
from typing import Literal

import numpy as np

from sartor.frontends.importer.compose import indexing, shapes
from sartor.frontends.importer.compose.arithmetic import binary, cast, fold, scaled, select
from sartor.frontends.importer.compose.indexing import INT64
from sartor.frontends.importer.compose.operands import (
    integers,
    iota,
    number,
    resolve_axes,
    scalar,
)
from sartor.frontends.importer.nodes import Integers, Subgraph
from sartor.frontends.tflite.operators.indexing import clamp_index
from sartor.frontends.tflite.table import operator
from sartor.ir import Value
from sartor.ops import BinaryFunction, Reduction
from sartor.ops.base import require, require_kind
from sartor.support.errors import UnsupportedError

_BINARY = {
    "ADD": BinaryFunction.ADD,
    "AND": BinaryFunction.AND,
    "MAXIMUM": BinaryFunction.MAX,
    "MINIMUM": BinaryFunction.MIN,
    "MULTIPLY": BinaryFunction.MUL,
}
_FOLDS = _BINARY | {"MUL": BinaryFunction.MUL, "ALL": BinaryFunction.AND}
_FOLDS |= dict.fromkeys(("ANY", "OR"), BinaryFunction.OR)
_SCATTER_REDUCTIONS = {
    BinaryFunction.ADD: Reduction.SUM,
    BinaryFunction.MAX: Reduction.MAX,
    BinaryFunction.MIN: Reduction.MIN,
    BinaryFunction.MUL: Reduction.PRODUCT,
}

for name, function in (*_BINARY.items(), ("SHIFT_LEFT", BinaryFunction.SHIFT_LEFT)):
    operator(f"STABLEHLO_{name}")(partial(binary, function))


def _require_one_per_axis(x: Value, *lists: Sequence[int]) -> None:
    for each in lists:
        require(len(each) == x.type.rank, f"{len(each)} numbers do not fit the axes of {x.type}")


def _pad_interior(x: Value, gaps: Sequence[int], filling: float) -> Value:
    """Inserts `gaps[axis]` elements of `filling` between neighbours along each axis."""
    _require_one_per_axis(x, gaps)
    for axis, gap in enumerate(gaps):
        if gap and (size := x.shape[axis]):
            before, after = x.shape[:axis], x.shape[axis + 1 :]
            margins = [(0, gap * (each == axis + 1)) for each in range(x.type.rank + 1)]
            x = shapes.pad(shapes.unsqueeze(x, [axis + 1]), margins, value=filling)
            x = shapes.reshape(x, (*before, size * (gap + 1), *after))
            x = shapes.sliced(x, {axis: slice(-gap)})
    return x


@operator("DILATE")
def dilate(x: Value, dilations: Value, value: Value) -> Value:
    gaps = [each - 1 for each in integers(dilations, "the dilations")]
    return _pad_interior(x, gaps, number(value, "the value"))


@operator("STABLEHLO_PAD")
def pad(
    x: Value,
    value: Value,
    *,
    edge_padding_low: Integers,
    edge_padding_high: Integers,
    interior_padding: Integers,
) -> Value:
    """Pads between the elements and at the edges. Negative padding at an edge crops."""
    _require_one_per_axis(x, edge_padding_low, edge_padding_high)
    margins = list(zip(edge_padding_low, edge_padding_high, strict=True))
    return _padded(x, interior_padding, margins, number(value, "the value"))


def _padded(
    x: Value, gaps: Sequence[int], margins: Sequence[tuple[int, int]], filling: float
) -> Value:
    x = _pad_interior(x, gaps, filling)
    x = shapes.pad(x, [(max(low, 0), max(high, 0)) for low, high in margins], value=filling)
    return shapes.crop(x, [(max(-low, 0), max(-high, 0)) for low, high in margins])


@operator("REDUCE_WINDOW")
def reduce_window(
    x: Value,
    initial: Value,
    window: Value,
    strides: Value,
    dilations: Value,
    *,
    reduce_function: Literal["ADD", "MUL", "MINIMUM", "MAXIMUM", "ALL", "ANY"],
) -> Value:
    by_axis = (integers(each, "the window") for each in (window, strides, dilations))
    return _reduce_windows(_FOLDS[reduce_function], x, initial, *by_axis)


@operator("STABLEHLO_REDUCE_WINDOW")
def padded_reduce_window(
    x: Value,
    initial: Value,
    *,
    window_dimensions: Integers,
    window_strides: Integers,
    base_dilations: Integers,
    window_dilations: Integers,
    padding: Integers,
    body_subgraph: Subgraph,
) -> Value:
    ones = (1,) * x.type.rank
    flat = padding or (0, 0) * x.type.rank
    _require_one_per_axis(x, flat[::2], flat[1::2])
    margins = list(zip(flat[::2], flat[1::2], strict=True))
    gaps = [each - 1 for each in base_dilations or ones]
    x = _padded(x, gaps, margins, number(initial, "the initial value"))
    by_axis = (window_dimensions, window_strides or ones, window_dilations or ones)
    return _reduce_windows(_function_of(body_subgraph), x, initial, *by_axis)


def _function_of(graph: Subgraph) -> BinaryFunction:
    """Recognises a subgraph that is one binary operator on its two inputs."""
    match graph.body.nodes:
        case [node] if sorted(node.inputs) == sorted(graph.inputs) and not any(
            value != "NONE" for key, value in node.attributes.items() if "activation" in key
        ):
            name = node.operator.removeprefix("STABLEHLO_").removeprefix("LOGICAL_")
            if name in _FOLDS and list(node.outputs) == list(graph.outputs):
                return _FOLDS[name]
    raise UnsupportedError("its subgraph must be one sum, product, minimum, maximum, and or or")


def _reduce_windows(
    function: BinaryFunction, x: Value, initial: Value, *by_axis: Integers
) -> Value:
    """Reduces each window one axis at a time, which all the supported functions allow.

    `by_axis` are the window's sizes, its strides and its dilations.
    """
    _require_one_per_axis(x, *by_axis)
    for axis, (size, taps, stride, gap) in enumerate(zip(x.shape, *by_axis, strict=True)):
        require(min(taps, stride, gap) > 0, "window sizes, strides and dilations must be positive")
        starts = size - (taps - 1) * gap
        require(starts > 0, f"the window does not fit an axis of {size}")
        views = (slice(tap * gap, tap * gap + starts, stride) for tap in range(taps))
        x = fold(function, *[shapes.sliced(x, {axis: each}) for each in views])
    return binary(function, x, shapes.reshape(initial, ()))


def _index_vectors(starts: Value, axis: int) -> Value:
    """Moves the axis along which the index vectors lie to the end.

    If `axis` equals the rank, each element is a vector of one index.
    """
    require_kind("iu", starts.type)
    starts = shapes.unsqueeze(starts, [-1]) if axis == starts.type.rank else starts
    return shapes.move_axis(cast(starts, INT64), axis, -1)


@operator("STABLEHLO_SCATTER", ignores=["indices_are_sorted", "unique_indices"])
def scatter(
    x: Value,
    starts: Value,
    updates: Value,
    *,
    update_window_dims: Integers,
    inserted_window_dims: Integers,
    scatter_dims_to_operand_dims: Integers,
    index_vector_dim: int,
    update_computation_subgraph: Subgraph,
) -> Value:
    """Computes each update's index in the flattened `x`, and scatters there.

    Updates that would fall outside go to one extra element, which is then dropped.
    """
    body, reduction = update_computation_subgraph, None
    if body.body.nodes or list(body.outputs) != list(body.inputs[1:]):
        reduction = _SCATTER_REDUCTIONS.get(_function_of(body))
        if reduction is None:
            raise UnsupportedError("updates cannot be combined bit by bit")
    starts = _index_vectors(starts, index_vector_dim)
    windows = resolve_axes(update_window_dims, updates.type.rank)
    batch = [1 if axis in windows else size for axis, size in enumerate(updates.shape)]
    columns = [
        shapes.reshape(each, batch) for each in shapes.split(starts, -1, [1] * starts.shape[-1])
    ]
    require(len(scatter_dims_to_operand_dims) == len(columns), "its starts do not fit their axes")
    first = dict(zip(resolve_axes(scatter_dims_to_operand_dims, x.type.rank), columns, strict=True))
    inserted = resolve_axes(inserted_window_dims, x.type.rank)
    require(len(inserted) + len(windows) == x.type.rank, f"its windows do not fit {x.type}")
    along = dict(zip([a for a in range(x.type.rank) if a not in inserted], windows, strict=True))

    flat, inside = scalar(0, INT64), scalar(True, np.dtype(bool))
    for axis, size in enumerate(x.shape):
        place = first.get(axis, scalar(0, INT64))
        if axis in along:
            place = binary(BinaryFunction.ADD, place, iota(updates.shape, along[axis]))
        fits = binary(BinaryFunction.EQUAL, place, clamp_index(place, size - 1))
        inside = binary(BinaryFunction.AND, inside, fits)
        flat = binary(BinaryFunction.ADD, scaled(flat, size), place)
    rows = shapes.broadcast(select(inside, flat, scalar(x.type.size, INT64)), updates.shape)
    line = shapes.pad(shapes.reshape(x, [x.type.size]), [(0, 1)])
    line = indexing.scatter_nd(line, shapes.unsqueeze(rows, [-1]), updates, reduction)
    return shapes.reshape(shapes.sliced(line, {0: slice(-1)}), x.shape)


@operator("STABLEHLO_GATHER", ignores=["indices_are_sorted"])
def gather(
    x: Value,
    starts: Value,
    *,
    offset_dims: Integers,
    collapsed_slice_dims: Integers,
    start_index_map: Integers,
    index_vector_dim: int,
    slice_sizes: Integers,
) -> Value:
    """Takes a slice of `slice_sizes` at each vector of starts, moved until it lies inside."""
    starts = _index_vectors(starts, index_vector_dim)
    indexed, (*batch, depth) = resolve_axes(start_index_map, x.type.rank), starts.shape
    _require_one_per_axis(x, slice_sizes)
    fits = all(0 <= count <= size for count, size in zip(slice_sizes, x.shape, strict=True))
    require(fits and depth == len(indexed) > 0, f"its boxes do not fit {x.type}")

    others = [axis for axis in range(x.type.rank) if axis not in indexed]
    shape = (*batch, *(slice_sizes[axis] for axis in indexed))
    columns = []
    for place, (axis, start) in enumerate(
        zip(indexed, shapes.split(starts, -1, [1] * depth), strict=True)
    ):
        start = shapes.reshape(start, (*batch, *[1] * depth))
        start = clamp_index(start, x.shape[axis] - slice_sizes[axis])
        column = binary(BinaryFunction.ADD, start, iota(shape, len(batch) + place))
        columns.append(shapes.broadcast(column, shape))
    order = [*indexed, *others]
    x = shapes.transpose(shapes.sliced(x, {a: slice(slice_sizes[a]) for a in others}), order)
    boxes = indexing.gather_nd(x, shapes.stack(columns, -1))

    collapsed = resolve_axes(collapsed_slice_dims, x.type.rank)
    boxes = shapes.squeeze(boxes, [len(batch) + order.index(axis) for axis in collapsed])
    kept = [axis for axis in order if axis not in collapsed]
    offsets = resolve_axes(offset_dims, boxes.type.rank)
    require(len(offsets) == len(kept), "its offset axes are not those that a box keeps")
    sources = dict(zip(offsets, (len(batch) + kept.index(a) for a in sorted(kept)), strict=True))
    outer = iter(range(len(batch)))
    return shapes.transpose(
        boxes, [sources[a] if a in sources else next(outer) for a in range(boxes.type.rank)]
    )
