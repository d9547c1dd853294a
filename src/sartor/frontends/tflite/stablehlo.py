"""The operators that LiteRT has from StableHLO, which converters from JAX and PyTorch write."""

from collections.abc import Sequence
from functools import partial
from typing import Literal

from sartor.frontends.compose import indexing, shapes
from sartor.frontends.compose.arithmetic import binary, cast, chain
from sartor.frontends.compose.indexing import INT64
from sartor.frontends.compose.operands import integers, number, positions, resolve_axes
from sartor.frontends.nodes import Integers
from sartor.frontends.tflite.indexing import clamped
from sartor.frontends.tflite.table import operator
from sartor.ir import Value
from sartor.ops import BinaryFunction
from sartor.ops.base import require, require_kind

_BINARY = {
    "ADD": BinaryFunction.ADD,
    "AND": BinaryFunction.AND,
    "MAXIMUM": BinaryFunction.MAX,
    "MINIMUM": BinaryFunction.MIN,
    "MULTIPLY": BinaryFunction.MUL,
    "SHIFT_LEFT": BinaryFunction.SHIFT_LEFT,
}
_FOLDS = _BINARY | {"MUL": BinaryFunction.MUL, "ALL": BinaryFunction.AND, "ANY": BinaryFunction.OR}

for name, function in _BINARY.items():
    operator(f"STABLEHLO_{name}")(partial(binary, function))


def _spaced(x: Value, gaps: Sequence[int], filling: float) -> Value:
    """With these many elements between neighbours, on each axis."""
    require(len(gaps) == x.type.rank, f"{len(gaps)} spacings do not fit {x.type}")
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
    return _spaced(x, gaps, number(value, "the value"))


@operator("STABLEHLO_PAD")
def pad(
    x: Value,
    value: Value,
    *,
    edge_padding_low: Integers,
    edge_padding_high: Integers,
    interior_padding: Integers,
) -> Value:
    """Negative padding cuts."""
    filling = number(value, "the value")
    margins = list(zip(edge_padding_low, edge_padding_high, strict=True))
    x = _spaced(x, interior_padding, filling)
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
    """One axis at a time, which each of the functions allows."""
    function = _FOLDS[reduce_function]
    by_axis = (integers(each, "the window") for each in (window, strides, dilations))
    for axis, (size, taps, stride, gap) in enumerate(zip(x.shape, *by_axis, strict=True)):
        require(min(taps, stride, gap) > 0, "window sizes, strides and dilations must be positive")
        starts = size - (taps - 1) * gap
        require(starts > 0, f"the window does not fit an axis of {size}")
        views = (slice(tap * gap, tap * gap + starts, stride) for tap in range(taps))
        x = chain(function, *[shapes.sliced(x, {axis: each}) for each in views])
    return binary(function, x, shapes.reshape(initial, ()))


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
    """A box of `slice_sizes` for each vector of starts, moved back until it lies inside."""
    require_kind("iu", starts.type)
    if index_vector_dim == starts.type.rank:
        starts = shapes.unsqueeze(starts, [-1])
    starts = shapes.move_axis(cast(starts, INT64), index_vector_dim, -1)
    indexed, (*batch, depth) = resolve_axes(start_index_map, x.type.rank), starts.shape
    fits = all(0 <= count <= size for count, size in zip(slice_sizes, x.shape, strict=True))
    require(fits and depth == len(indexed) > 0, f"its boxes do not fit {x.type}")

    others = [axis for axis in range(x.type.rank) if axis not in indexed]
    shape = (*batch, *(slice_sizes[axis] for axis in indexed))
    columns = []
    for place, (axis, start) in enumerate(
        zip(indexed, shapes.split(starts, -1, [1] * depth), strict=True)
    ):
        start = shapes.reshape(start, (*batch, *[1] * depth))
        start = clamped(start, x.shape[axis] - slice_sizes[axis])
        column = binary(BinaryFunction.ADD, start, positions(shape, len(batch) + place))
        columns.append(shapes.broadcast(column, shape))
    order = [*indexed, *others]
    x = shapes.transpose(shapes.sliced(x, {a: slice(slice_sizes[a]) for a in others}), order)
    boxes = indexing.gather_nd(x, shapes.stack(columns, -1))

    collapsed = resolve_axes(collapsed_slice_dims, x.type.rank)
    boxes = shapes.squeeze(boxes, [len(batch) + order.index(axis) for axis in collapsed])
    kept = [axis for axis in order if axis not in collapsed]
    offsets = resolve_axes(offset_dims, boxes.type.rank)
    sources = dict(zip(offsets, (len(batch) + kept.index(a) for a in sorted(kept)), strict=True))
    outer = iter(range(len(batch)))
    return shapes.transpose(
        boxes, [sources[a] if a in sources else next(outer) for a in range(boxes.type.rank)]
    )
