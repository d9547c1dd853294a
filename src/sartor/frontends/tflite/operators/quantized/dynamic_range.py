"""Dynamic-range quantization: layers on float32 inputs with 8-bit weights.

LiteRT calls these layers hybrid. They quantize their input in each run, from its actual range.
"""

from __future__ import annotations

from functools import partial

import numpy as np

from sartor import ops
from sartor.frontends.importer.compose.arithmetic import (
    binary,
    cast,
    reduce,
    select,
    unary,
    with_number,
)
from sartor.frontends.importer.compose.operands import scalar
from sartor.frontends.importer.compose.shapes import reshape
from sartor.frontends.tflite.operators.quantized.scales import INT8, INT16, INT32
from sartor.ir import Array, Value, apply, constant
from sartor.ops import BinaryFunction, Reduction, UnaryFunction
from sartor.ops.nn.linear import Convolution

F32 = np.dtype(np.float32)
_add, _subtract, _multiply, _divide = (
    partial(binary, BinaryFunction[name]) for name in ("ADD", "SUB", "MUL", "DIV")
)


def _round_to_int8(x: Value) -> Value:
    return apply(ops.Quantize(ops.Ties.AWAY), x, scalar(1, F32), scalar(0, INT8))


def _never_zero(width: Value) -> Value:
    """Replaces a range of 0 by 1. The values are then all zero, so any scale will do."""
    return select(with_number(BinaryFunction.EQUAL, width, 0), scalar(1, F32), width)


def quantize_symmetric(x: Value, axes: range) -> tuple[Value, Value]:
    """Returns `x` as int8 without a zero point, and a scale for each slice along `axes`."""
    peak = _never_zero(reduce(Reduction.MAX, unary(UnaryFunction.ABS, x), axes))
    most = scalar(127, F32)
    return _round_to_int8(_multiply(x, _divide(most, peak))), _divide(peak, most)


def quantize_with_zero_points(x: Value, axes: range) -> tuple[Value, Value, Value]:
    """Returns `x` as int8, and a scale and a zero point for each slice along `axes`."""
    low = with_number(BinaryFunction.MIN, reduce(Reduction.MIN, x, axes), 0)
    high = with_number(BinaryFunction.MAX, reduce(Reduction.MAX, x, axes), 0)
    scale = with_number(BinaryFunction.DIV, _never_zero(_subtract(high, low)), 255)
    zero_point = _round_to_int8(_subtract(scalar(-128, F32), _divide(low, scale)))
    quantized = _round_to_int8(
        _add(cast(zero_point, F32), _multiply(x, _divide(scalar(1, F32), scale)))
    )
    return quantized, scale, zero_point


def quantize_asymmetric(x: Value, axes: range) -> tuple[Value, Value]:
    """Returns `x` quantized to int8 minus its zero point, as int16, and the scales."""
    quantized, scale, zero_point = quantize_with_zero_points(x, axes)
    return _subtract(cast(quantized, INT16), cast(zero_point, INT16)), scale


def fake_quantize_int4_blocks(rows: Value, dilation: float) -> Value:
    """Rounds each block of 32 values to int4 multiples of a power of 2, and returns floats.

    The power is the smallest at which the block's largest magnitude is at most 7 + `dilation`
    steps.
    """
    blocks = reshape(rows, (rows.shape[0], rows.shape[1] // 32, 32))
    peak = _never_zero(reduce(Reduction.MAX, unary(UnaryFunction.ABS, blocks), [2]))
    bits = apply(ops.Reinterpret(INT32), with_number(BinaryFunction.DIV, peak, 7 + dilation))
    # Any bit of the fraction carries into the exponent, and the fraction is then cleared.
    exponent = with_number(
        BinaryFunction.SHIFT_RIGHT, with_number(BinaryFunction.ADD, bits, 2**23 - 1), 23
    )
    exponent = with_number(BinaryFunction.MAX, exponent, 1)
    step = apply(ops.Reinterpret(F32), with_number(BinaryFunction.SHIFT_LEFT, exponent, 23))
    quantized = apply(ops.Quantize(ops.Ties.EVEN), blocks, step, scalar(0, INT8))
    return reshape(_multiply(apply(ops.Clamp(-8, 7), cast(quantized, F32)), step), rows.shape)


def hybrid_layer(
    op: Convolution | ops.MatMul,
    x: Value,
    weights: Value,
    scales: Array,
    bias: Value | None,
    asymmetric: bool,
) -> Value:
    """Quantizes `x`, applies the layer in integers, and returns floats with the bias added.

    Each image of a convolution gets a scale of its own, and so does each row of a matrix. The
    weights are int8 or int16, with their zero point already subtracted.
    """
    axes = range(1 if isinstance(op, Convolution) else x.type.rank - 1, x.type.rank)
    quantized, scale = (quantize_asymmetric if asymmetric else quantize_symmetric)(x, axes)
    sums = apply(op, quantized, weights)
    result = _multiply(
        apply(ops.Dequantize(), sums, constant(scales.astype(F32)), scalar(0, INT32)), scale
    )
    return result if bias is None else _add(result, bias)
