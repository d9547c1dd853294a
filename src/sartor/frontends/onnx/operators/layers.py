"""Convolution, matrix products, pooling and batch normalization.

ONNX is channels-first and Sartor is channels-last, so each convolution and pool is put between two
transposes. The layout pass later cancels those.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Literal

from sartor import ops
from sartor.frontends.importer.compose.arithmetic import cast, dense, matmul, reduce, scaled
from sartor.frontends.importer.compose.shapes import (
    channels_first,
    channels_last,
    flatten,
    reshape,
    transpose,
    transpose_matrices,
)
from sartor.frontends.importer.nodes import Integers, Node
from sartor.frontends.onnx.operators.formulas import plus
from sartor.frontends.onnx.operators.reductions import lp_norm
from sartor.frontends.onnx.registry import operator
from sartor.ir import Shape, Value, apply
from sartor.ir.symbolic import size_max
from sartor.ops import Pooling, Reduction
from sartor.ops.base import require
from sartor.support.errors import UnsupportedError

AutoPad = Literal["", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]

operator("MatMul")(matmul)


@operator("Det")
def determinant(x: Value) -> Value:
    return apply(ops.Determinant(), x)


def sliding(
    x: Value,
    taps: Shape,
    auto_pad: AutoPad,
    pads: Integers,
    strides: Integers,
    dilations: Integers,
    ceil_mode: int = 0,
) -> ops.Sliding:
    """Returns the strides, dilations and padding of a window of size `taps` over `x`.

    `x` is channels-first. An attribute that the node leaves out is passed as an empty tuple.
    """
    count = x.type.rank - 2
    strides, dilations = strides or (1,) * count, dilations or (1,) * count
    pads = pads if pads and auto_pad in ("", "NOTSET") else (0, 0) * count
    fits = len(taps) == len(strides) == len(dilations) == count > 0 and len(pads) == 2 * count
    require(fits, f"the window, strides, dilations and pads do not fit {x.type}")
    if auto_pad.startswith("SAME"):
        return ops.Sliding.same(x.shape[2:], taps, strides, dilations, auto_pad == "SAME_LOWER")
    padding = tuple(zip(pads[:count], pads[count:], strict=True))
    return ops.Sliding(strides, dilations, padding, bool(ceil_mode))


def overhang_padded(geometry: ops.Sliding, x: Value, taps: Shape) -> ops.Sliding:
    """Returns the same windows without `ceil_mode`, by padding where the last one overhangs."""
    counts = geometry.output_sizes(x.shape[2:], taps)
    padding = tuple(
        (
            window_axis.padding,
            size_max(0, (count - 1) * stride - window_axis.padding + window_axis.span - size),
        )
        for window_axis, stride, count, size in zip(
            geometry.window_axes(taps), geometry.strides, counts, x.shape[2:], strict=True
        )
    )
    return replace(geometry, padding=padding, ceiling=False)


@operator("Conv")
def conv(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Integers = (),
    group: int = 1,
    kernel_shape: Integers = (),
    pads: Integers = (),
    strides: Integers = (),
) -> Value:
    return convolve(x, weights, bias, 0, (auto_pad, pads, strides, dilations), group, kernel_shape)


def convolve(
    x: Value,
    weights: Value,
    bias: Value | None,
    zero_point: int,
    geometry: tuple[AutoPad, Integers, Integers, Integers],
    group: int,
    kernel_shape: Integers,
) -> Value:
    """Convolves a channels-first `x`. `geometry` is (auto_pad, pads, strides, dilations)."""
    taps = weights.shape[2:]
    require(kernel_shape in ((), taps), f"kernel_shape does not fit weights of {weights.type}")
    op = ops.Conv(sliding(x, taps, *geometry), group, zero_point)
    filters = transpose(weights, (*range(2, weights.type.rank), 1, 0))
    return channels_first(apply(op, channels_last(x), filters, *([bias] if bias else [])))


@operator("Gemm")
def gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,  # noqa: N803
    transB: int = 0,  # noqa: N803
) -> Value:
    require(a.type.rank >= 1 and b.type.rank == 2, f"{a.type} and {b.type} have the wrong ranks")
    a = transpose_matrices(a) if transA and a.type.rank > 1 else a
    b = transpose_matrices(b) if transB else b
    addend = scaled(c, beta) if c and beta else None
    # Alpha scales the product, since either factor might overflow or underflow with it.
    result = dense(a, b, addend) if alpha == 1 else plus(scaled(dense(a, b, None), alpha), addend)
    require(result.shape == (*a.shape[:-1], b.shape[1]), "C does not broadcast to the product")
    return result


def pool(
    pooling: Pooling,
    x: Value,
    *,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Integers = (),
    kernel_shape: Integers,
    pads: Integers = (),
    strides: Integers = (),
) -> Value:
    geometry = sliding(x, kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    if count_include_pad and max(geometry.dilations) > 1:
        # Where the last window overhangs the padding, ONNX's tests count the overhang and runtimes
        # do not. Without dilation Sartor follows PyTorch; with it there is nothing to follow.
        counts = geometry.output_sizes(x.shape[2:], kernel_shape)
        if counts != replace(geometry, ceiling=False).output_sizes(x.shape[2:], kernel_shape):
            raise UnsupportedError(
                "count_include_pad is ambiguous for a dilated, overhanging window"
            )
    op = ops.Pool(pooling, kernel_shape, geometry, bool(count_include_pad))
    return channels_first(apply(op, channels_last(x)))


operator("AveragePool")(partial(pool, Pooling.AVERAGE))


@operator("LpPool")
def lp_pool(
    x: Value,
    *,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Integers = (),
    kernel_shape: Integers,
    p: int = 2,
    pads: Integers = (),
    strides: Integers = (),
) -> Value:
    """Computes each window's sum as its average times its size, with all padding counted."""
    geometry = sliding(x, kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    op = ops.Pool(Pooling.AVERAGE, kernel_shape, overhang_padded(geometry, x, kernel_shape))

    def total(powers: Value) -> Value:
        return scaled(apply(replace(op, count_padding=True), powers), math.prod(kernel_shape))

    return channels_first(lp_norm(channels_last(x), p, total))


def _global_pool(reduction: Reduction, x: Value) -> Value:
    return reduce(reduction, x, range(2, x.type.rank))


operator("GlobalAveragePool")(partial(_global_pool, Reduction.MEAN))
operator("GlobalMaxPool")(partial(_global_pool, Reduction.MAX))


@operator("GlobalLpPool")
def global_lp_pool(x: Value, *, p: int = 2) -> Value:
    return lp_norm(x, p, partial(_global_pool, Reduction.SUM))


@operator("BatchNormalization", ignores=["momentum"])
def batch_normalization(
    x: Value,
    gamma: Value,
    beta: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    spatial: int = 1,
    training_mode: Literal[0] = 0,
    node: Node,
) -> Value:
    if any(node.outputs[1:]):  # older opsets mark training by these extra outputs
        raise UnsupportedError("it is in training mode")
    statistics = [mean, variance, beta, gamma]
    if x.type.dtype.itemsize > 2:  # a variance may be too large or too small for float16
        statistics = [cast(each, x.type.dtype) for each in statistics]
    op = ops.BatchNorm(1, epsilon)
    if spatial and x.type.rank > 1:
        return apply(op, x, *statistics)
    # Each element has statistics of its own, or there is only a batch axis.
    return reshape(apply(op, flatten(x, 1), *(reshape(s, [-1]) for s in statistics)), x.shape)
