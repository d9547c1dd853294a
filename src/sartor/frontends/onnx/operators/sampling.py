"""Operators that sample images at computed coordinates: GridSample, DeformConv and ROI pools."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from sartor.frontends.importer.compose.arithmetic import as_declared, cast, matmul, reduce, unary
from sartor.frontends.importer.compose.operands import iota, scalar
from sartor.frontends.importer.compose.shapes import (
    channels_first,
    channels_last,
    gather,
    reshape,
    sliced,
    split_evenly,
    squeeze,
    transpose,
    unsqueeze,
)
from sartor.frontends.importer.nodes import Integers, Node
from sartor.frontends.onnx.operators.formulas import (
    F32,
    I32,
    I64,
    add,
    clamp,
    divide,
    equal,
    less,
    multiply,
    plus,
    subtract,
    tabulated,
    where,
)
from sartor.frontends.onnx.operators.layers import sliding
from sartor.frontends.onnx.operators.normalization import by_channel
from sartor.frontends.onnx.operators.window_indices import coordinates
from sartor.frontends.onnx.registry import operator
from sartor.ir import Value, apply, constant
from sartor.ops import Reduction, RegionPool, RegionPooling, UnaryFunction
from sartor.ops.base import require

# The pixels to blend along one axis, and their weights. Both have the shape (batch, points, taps).
Taps = tuple[Value, Value]
_CUBIC = -0.75  # the coefficient of the cubic filter


def _taps(at: Value, mode: str) -> Taps:
    """Returns the taps that interpolate at the coordinates `at`, of shape (batch, points, 1)."""
    if mode == "nearest":
        return unary(UnaryFunction.ROUND, at), constant(np.ones((1, 1, 1), at.type.dtype))
    reach = 2 if mode == "cubic" else 1
    offsets = constant(np.arange(1 - reach, 1 + reach, dtype=at.type.dtype))
    pixels = add(unary(UnaryFunction.FLOOR, at), offsets)
    distance = unary(UnaryFunction.ABS, subtract(pixels, at))
    if mode == "linear":
        return pixels, subtract(1, distance)
    inner, outer = subtract(distance, 1), subtract(distance, 2)
    near = subtract(multiply(subtract(multiply(distance, _CUBIC + 2), 1), distance), 1)
    far = multiply(multiply(outer, outer), _CUBIC)
    return pixels, multiply(inner, where(less(distance, 1), near, far))


def _zero_outside(taps: Taps, size: int) -> Taps:
    pixels, weights = taps
    return pixels, where(equal(clamp(pixels, 0, size - 1), pixels), weights, 0)


def _reflected(at: Value, low: float, high: float) -> Value:
    if high == low:
        return clamp(at, low, high)
    period, at = 2 * (high - low), subtract(at, low)
    nearest = multiply(unary(UnaryFunction.ROUND, divide(at, period)), period)
    return add(unary(UnaryFunction.ABS, subtract(at, nearest)), low)


def _sample(x: Value, taps: Sequence[Taps]) -> Value:
    """Interpolates a channels-last `x` with one set of taps for each spatial axis.

    The result has the shape (batch, points, channels). A tap outside the image reads the nearest
    edge.
    """
    batch, *sizes, channels = x.shape
    rows = iota((batch, *[1] * (1 + len(sizes))), 0)
    weights = constant(np.ones((), x.type.dtype))
    for axis, (size, pair) in enumerate(zip(sizes, taps, strict=True)):
        pixels, own = (
            unsqueeze(each, [2 + n for n in range(len(sizes)) if n != axis]) for each in pair
        )
        inside = cast(clamp(cast(pixels, I32), 0, size - 1), I64)
        rows, weights = add(multiply(rows, size), inside), multiply(weights, own)
    values = gather(reshape(x, (batch * math.prod(sizes), channels)), rows, 0)
    weights = unsqueeze(weights, [-1])
    terms = where(equal(weights, 0), 0, multiply(values, weights))  # the edge may be infinite
    return reduce(Reduction.SUM, terms, range(2, 2 + len(sizes)), keep=False)


@operator("GridSample")
def grid_sample(
    x: Value,
    grid: Value,
    *,
    align_corners: int = 0,
    mode: Literal["nearest", "linear", "bilinear", "cubic", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Value:
    rank, dtype = x.type.rank - 2, np.promote_types(x.type.dtype, F32)
    fits = grid.type.rank == x.type.rank > 2 and grid.shape[:: rank + 1] == (x.shape[0], rank)
    require(fits, f"a grid of {grid.type} does not fit {x.type}")
    points = reshape(cast(grid, dtype), (x.shape[0], math.prod(grid.shape[1:-1]), rank))
    kind, margin = mode.removeprefix("bi"), 0 if align_corners else 0.5
    taps = []
    for size, column in zip(x.shape[2:], reversed(split_evenly(points, 2, rank)), strict=True):
        half = multiply(scalar(size - 1 if align_corners else size, dtype), 0.5)
        at = subtract(multiply(add(column, 1), half), margin)
        if padding_mode == "border" and kind != "cubic":
            at = clamp(at, 0, size - 1)
        elif padding_mode == "reflection" and kind == "linear":
            at = _reflected(at, -margin, size - 1 + margin)
        pixels, weights = _taps(at, kind)
        if padding_mode == "zeros":
            pixels, weights = _zero_outside((pixels, weights), size)
        elif padding_mode == "reflection" and kind != "linear":
            # Reflect after rounding, because the reflection would send a tie the other way.
            pixels = _reflected(pixels, -margin, size - 1 + margin)
        taps.append((pixels, weights))
    result = _sample(channels_last(cast(x, dtype)), taps)
    return as_declared(
        channels_first(reshape(result, (*grid.shape[:-1], x.shape[1]))), x.type.dtype
    )


@operator("DeformConv")
def deformable_conv(
    x: Value,
    weights: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    dilations: Integers = (),
    group: int = 1,
    kernel_shape: Integers = (),
    offset_group: int = 1,
    pads: Integers = (),
    strides: Integers = (),
) -> Value:
    window, sizes = weights.shape[2:], x.shape[2:]
    require(kernel_shape in ((), window), f"kernel_shape does not fit weights of {weights.type}")
    geometry = sliding(x, window, "NOTSET", pads, strides, dilations)
    counts, dtype = geometry.output_sizes(sizes, window), np.promote_types(x.type.dtype, F32)
    (batch, channels), rank = x.shape[:2], len(sizes)
    windows, count, images = math.prod(counts), math.prod(window), batch * offset_group
    fits = offsets.shape == (batch, offset_group * count * rank, *counts)
    require(fits, f"offsets of {offsets.type} do not fit the windows")
    require(weights.shape[1] * group == channels, f"{weights.type} does not fit {x.type}")

    regular = tabulated((rank, windows, count), dtype, coordinates, geometry, sizes, window)
    moves = reshape(cast(offsets, dtype), (images, count, rank, windows))
    at = add(transpose(moves, (0, 1, 3, 2)), transpose(regular, (2, 1, 0)))
    columns = split_evenly(reshape(at, (images, count * windows, rank)), 2, rank)
    taps = [_zero_outside(_taps(a, "linear"), n) for a, n in zip(columns, sizes, strict=True)]
    image = reshape(cast(x, dtype), (images, channels // offset_group, *sizes))
    patches = channels_first(_sample(channels_last(image), taps))
    if mask is not None:
        patches = multiply(patches, reshape(cast(mask, dtype), (images, 1, count * windows)))
    depth = weights.shape[1] * count
    filters = reshape(cast(weights, dtype), (group, weights.shape[0] // group, depth))
    sums = matmul(filters, reshape(patches, (batch, group, depth, windows)))
    result = as_declared(reshape(sums, (batch, weights.shape[0], *counts)), x.type.dtype)
    return plus(result, bias and by_channel(bias, result))


@operator("RoiAlign")
def roi_align(
    x: Value,
    boxes: Value,
    images: Value,
    *,
    coordinate_transformation_mode: Literal["", "half_pixel", "output_half_pixel"] = "",
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    node: Node,
) -> Value:
    default = "half_pixel" if node.version >= 16 else "output_half_pixel"
    centred = (coordinate_transformation_mode or default) == "half_pixel"
    pooling = RegionPooling.AVERAGE if mode == "avg" else RegionPooling.WEIGHTED_MAX
    op = RegionPool(pooling, (output_height, output_width), spatial_scale, sampling_ratio, centred)
    return channels_first(apply(op, channels_last(x), boxes, images))


@operator("MaxRoiPool")
def max_roi_pool(
    x: Value, regions: Value, *, pooled_shape: Integers, spatial_scale: float = 1.0
) -> Value:
    images = cast(squeeze(sliced(regions, {1: slice(1)}), [1]), I64)
    op = RegionPool(RegionPooling.MAX, pooled_shape, spatial_scale)
    return channels_first(apply(op, channels_last(x), sliced(regions, {1: slice(1, None)}), images))
