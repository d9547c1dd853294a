"""MaxPool with its indices, MaxUnpool and Col2Im.

They are built from gathers and scatters, with constant tables of the pixels that each window
covers.
"""

import math
from typing import Literal

import numpy as np

from sartor import ops
from sartor.frontends.importer.compose.arithmetic import arg_extreme, reduce
from sartor.frontends.importer.compose.indexing import gather_elements
from sartor.frontends.importer.compose.operands import integers, iota, scalar
from sartor.frontends.importer.compose.shapes import broadcast, flatten, gather, pad, reshape
from sartor.frontends.importer.nodes import Integers, Node
from sartor.frontends.onnx.operators.formulas import I64, add, multiply, tabulated
from sartor.frontends.onnx.operators.layers import AutoPad, pool, sliding
from sartor.frontends.onnx.registry import operator
from sartor.ir import Array, Shape, Value, apply
from sartor.ops import Pooling, Reduction, Sliding
from sartor.ops.base import require


def coordinates(geometry: Sliding, sizes: Shape, taps: Shape) -> Array:
    """Returns the input coordinate for each axis, window and tap. It may lie in the padding."""
    rank = len(sizes)
    windows = np.indices(geometry.output_sizes(sizes, taps)).reshape(rank, -1, 1)
    offsets = np.indices(taps).reshape(rank, 1, -1)
    axes = zip(geometry.window_axes(taps), windows, offsets, strict=True)
    return np.stack(
        [
            window_axis.start(window) + tap * window_axis.dilation
            for window_axis, window, tap in axes
        ]
    )


def _pixels(geometry: Sliding, sizes: Shape, taps: Shape, order: Literal["C", "F"]) -> Array:
    """Returns the flat pixel index for each window and tap, or -1 for a tap in the padding."""
    at = coordinates(geometry, sizes, taps)
    inside = ((at >= 0) & (at < np.reshape(sizes, (-1, 1, 1)))).all(0)
    return np.where(inside, np.ravel_multi_index(tuple(at), sizes, "clip", order), -1)


def _candidates(geometry: Sliding, sizes: Shape, taps: Shape, order: Literal["C", "F"]) -> Array:
    """Like `_pixels`, but a tap in the padding repeats the first real pixel of its window.

    That pixel wins any tie with its copies, so the arg-max does not change.
    """
    pixels = _pixels(geometry, sizes, taps, order)
    first = np.take_along_axis(pixels, (pixels >= 0).argmax(1, keepdims=True), 1)
    return np.where(pixels < 0, first, pixels)


@operator("MaxPool")
def max_pool(
    x: Value,
    *,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Integers = (),
    kernel_shape: Integers,
    pads: Integers = (),
    storage_order: Literal[0, 1] = 0,
    strides: Integers = (),
    node: Node,
) -> list[Value]:
    peaks = pool(
        Pooling.MAX,
        x,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
        dilations=dilations,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    if not any(node.outputs[1:]):
        return [peaks]
    geometry = sliding(x, kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    planes, area = math.prod(x.shape[:2]), math.prod(x.shape[2:])
    shape = (math.prod(peaks.shape[2:]), math.prod(kernel_shape))
    read, reported = (
        tabulated(shape, I64, _candidates, geometry, x.shape[2:], kernel_shape, order)
        for order in ("C", "CF"[storage_order])
    )
    windows = gather(reshape(x, (planes, area)), read, 1)
    winners = arg_extreme(windows, 2, I64, least=False, keep=True)
    pixels = gather_elements(broadcast(reported, windows.shape), winners, 2)
    return [peaks, reshape(add(pixels, multiply(iota(pixels.shape, 0), area)), peaks.shape)]


@operator("MaxUnpool")
def max_unpool(
    x: Value,
    indices: Value,
    output_shape: Value | None = None,
    *,
    kernel_shape: Integers,
    pads: Integers = (),
    strides: Integers = (),
) -> Value:
    require(indices.shape == x.shape, "the inputs differ in shape")
    if output_shape is None:
        geometry = sliding(x, kernel_shape, "NOTSET", pads, strides, ())
        shape = (*x.shape[:2], *geometry.covered_sizes(x.shape[2:], kernel_shape))
    else:
        shape = integers(output_shape, "the output shape")
    zeros = broadcast(scalar(0, x.type.dtype), [math.prod(shape)])
    places = flatten(indices, indices.type.rank)
    return reshape(apply(ops.ScatterND(), zeros, places, reshape(x, [x.type.size])), shape)


def _contributions(geometry: Sliding, sizes: Shape, taps: Shape) -> Array:
    """Returns, for each tap and pixel, the window whose tap falls on that pixel.

    Where there is none, the entry is the number of windows, which indexes an added column of zeros.
    """
    pixels = _pixels(geometry, sizes, taps, "C").T
    count, windows = pixels.shape
    table = np.full((count, math.prod(sizes) + 1), windows)  # the last column takes the padding
    np.put_along_axis(table, pixels, np.arange(windows), 1)
    return table[:, :-1]


@operator("Col2Im")
def columns_to_image(
    x: Value,
    image_shape: Value,
    block_shape: Value,
    *,
    dilations: Integers = (),
    pads: Integers = (),
    strides: Integers = (),
) -> Value:
    sizes, taps = integers(image_shape, "the image shape"), integers(block_shape, "the block shape")
    image = broadcast(scalar(0, x.type.dtype), (1, 1, *sizes))
    geometry = sliding(image, taps, "NOTSET", pads, strides, dilations)
    windows, count = math.prod(geometry.output_sizes(sizes, taps)), math.prod(taps)
    fits = x.type.rank == 3 and x.shape[1] % count == 0 and x.shape[2] == windows
    require(fits, f"{x.type} does not hold {windows} blocks of {list(taps)}")
    outer, shape = (x.shape[0], x.shape[1] // count), (count, math.prod(sizes))
    columns = pad(reshape(x, (*outer, count, windows)), [(0, 0)] * 3 + [(0, 1)])
    table = tabulated(shape, I64, _contributions, geometry, sizes, taps)
    terms = gather_elements(columns, broadcast(table, (*outer, *shape)), 3)
    return reshape(reduce(Reduction.SUM, terms, [2]), (*outer, *sizes))
