"""Convolutions, matrix products and pooling."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np

from sartor import ops
from sartor.frontends.compose.arithmetic import binary, cast, with_number
from sartor.frontends.compose.shapes import reshape, transpose
from sartor.frontends.nodes import Node
from sartor.frontends.tflite.elementwise import Activation
from sartor.frontends.tflite.layers import Padding, convolution, sliding
from sartor.frontends.tflite.quantized.scales import (
    BYTES,
    INT8,
    INT16,
    INT32,
    INT64,
    Grid,
    grids,
    quantization_of,
    quantized,
)
from sartor.frontends.tflite.quantized.shapes import labelled
from sartor.ir import Array, Shape, Value, apply
from sartor.ops import BinaryFunction, Rounding
from sartor.ops.base import require
from sartor.support.errors import UnsupportedError, quoted

Products = ops.Conv | ops.MatMul


def _filters(weights: Value) -> tuple[Value, Array]:
    """Weights without a zero point, and the float64 scale of each index of their last axis."""
    if weights.type.dtype not in BYTES:
        raise UnsupportedError(f"it has no form for {weights.type.dtype} weights")
    quantization = quantization_of(weights.type, weights.name)
    by_output = quantization.axis in (None, weights.type.rank - 1)
    require(by_output, f"the scales of {quoted(weights.name)} do not follow its output channels")
    if quantization.axis is not None and any(quantization.zero_point):
        raise UnsupportedError("weights with a scale for each channel must have zero points of 0")
    zero_point, middle = quantization.zero_point[0], np.iinfo(weights.type.dtype).min + 128
    if zero_point:
        weights = with_number(BinaryFunction.SUB, cast(weights, INT16), zero_point)
    weights = cast(weights, INT8 if zero_point == middle else INT16)
    return weights, np.broadcast_to(quantization.scale, weights.shape[-1:])


def _wide_sums(op: Products, x: Value, weights: Value) -> Value:
    """Of int16 values, in int64. Where int32 could overflow, their bytes are summed apart."""
    terms = math.prod(weights.shape[:-1]) if isinstance(op, ops.Conv) else weights.shape[-2]
    largest = terms * 256**weights.type.dtype.itemsize // 2
    if largest * 2**15 < 2**31:
        return cast(apply(op, x, weights), INT64)
    if largest * 255 >= 2**31:
        raise UnsupportedError(f"a sum of {terms} products of int16 values is too long")
    upper = cast(with_number(BinaryFunction.FLOOR_DIV, cast(x, INT32), 256), INT8)
    high, low = (cast(apply(op, part, weights), INT64) for part in (upper, cast(x, BYTES[1])))
    return binary(BinaryFunction.ADD, with_number(BinaryFunction.MUL, high, 256), low)


def _sums(op: Products, x: Value, weights: Value, bias: Value | None) -> Value:
    """In the type of the bias. Without one, int16 values are summed in int64."""
    op = replace(op, zero_point=Grid.of(x).zero_point)
    if x.type.dtype != INT16 or (bias and bias.type.dtype != INT64):
        return apply(op, x, weights, *([bias] if bias else []))
    sums = _wide_sums(op, x, weights)
    if bias is None:
        return sums
    require(bias.shape == sums.shape[-1:], f"the bias must have shape [{sums.shape[-1]}]")
    return binary(BinaryFunction.ADD, sums, labelled(bias, None))


def _layer(
    op: Products, x: Value, weights: Value, bias: Value | None, activation: Activation, node: Node
) -> Value:
    source, target = Grid.of(x), Grid.after(node)
    weights, scales = _filters(weights)
    sums = _sums(op, x, weights, bias)
    rounding = Rounding.ONCE if sums.type.dtype == INT64 else Rounding.TWICE
    if isinstance(op, ops.MatMul):
        rounding = Rounding.DOUBLE
    ratios = float(source.scale) * scales / float(target.scale)
    rescaling = target.rescaling(ratios, activation, rounding)
    return apply(replace(rescaling, axis=sums.type.rank - 1), sums)


def _conv_2d(
    order: Shape,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    padding: Padding,
    stride_h: int,
    stride_w: int,
    dilation_h_factor: int,
    dilation_w_factor: int,
    fused_activation_function: Activation,
    node: Node,
) -> Value:
    require(weights.type.rank == 4, "the weights must have rank 4")
    weights = _arranged(weights, order)
    strides, dilations = (stride_h, stride_w), (dilation_h_factor, dilation_w_factor)
    op = convolution(x, weights, padding, strides, dilations)
    return _layer(op, x, weights, bias, fused_activation_function, node)


def _arranged(weights: Value, order: Shape) -> Value:
    """Transposed, under the same name for the sake of errors."""
    arranged = transpose(weights, order)
    arranged.name = weights.name
    return arranged


quantized("CONV_2D", ignores=["quantized_bias_type"])(partial(_conv_2d, (1, 2, 3, 0)))
quantized("DEPTHWISE_CONV_2D", ignores=["depth_multiplier"])(partial(_conv_2d, (1, 2, 0, 3)))


@quantized("FULLY_CONNECTED", ignores=["quantized_bias_type"])
def fully_connected(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    keep_num_dims: bool = False,
    weights_format: Literal["DEFAULT"] = "DEFAULT",
    fused_activation_function: Activation = "NONE",
    asymmetric_quantize_inputs: bool = False,
    node: Node,
) -> Value:
    require(weights.type.rank == 2, "the weights must have rank 2")
    channels, depth = weights.shape
    if bias is not None and bias.shape != (channels,):
        bias = reshape(bias, (channels,))
    if x.type.dtype.kind != "f":
        Grid.of(x)
    rows = x if x.shape[1:] == (depth,) else reshape(x, (-1, depth))
    weights = _arranged(weights, (1, 0))
    result = _layer(ops.MatMul(), rows, weights, bias, fused_activation_function, node)
    return reshape(result, (*x.shape[:-1], channels)) if keep_num_dims else result


def _pool(
    pooling: ops.Pooling,
    x: Value,
    *,
    padding: Padding,
    stride_h: int,
    stride_w: int,
    filter_height: int,
    filter_width: int,
    fused_activation_function: Activation,
    node: Node,
) -> Value:
    """As in LiteRT, it works on stored values, whatever the output's scale."""
    _, target = grids(node, x)
    window = (filter_height, filter_width)
    movement = sliding(x, window, padding, (stride_h, stride_w), (1, 1))
    result = apply(ops.Pool(pooling, window, movement), x)
    if (bounds := target.bounds(fused_activation_function)) != target.bounds():
        result = apply(ops.Clamp(*bounds), labelled(result, None))
    return labelled(result, target.quantization)


quantized("AVERAGE_POOL_2D")(partial(_pool, ops.Pooling.AVERAGE))
quantized("MAX_POOL_2D")(partial(_pool, ops.Pooling.MAX))
