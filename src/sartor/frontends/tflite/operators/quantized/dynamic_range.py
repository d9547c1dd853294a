"""Products of float32 values with int8 weights. The values are quantized afresh in each run."""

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


def _rounded(x: Value) -> Value:
    return apply(ops.Quantize(ops.Ties.AWAY), x, scalar(1, F32), scalar(0, INT8))


def _never_zero(width: Value) -> Value:
    """Values that are all zero may have any scale."""
    return select(with_number(BinaryFunction.EQUAL, width, 0), scalar(1, F32), width)


def symmetric_steps(x: Value, axes: range) -> tuple[Value, Value]:
    """Stored values, and the scale of each stretch along `axes`."""
    peak = _never_zero(reduce(Reduction.MAX, unary(UnaryFunction.ABS, x), axes))
    most = scalar(127, F32)
    return _rounded(_multiply(x, _divide(most, peak))), _divide(peak, most)


def asymmetric_steps(x: Value, axes: range) -> tuple[Value, Value]:
    """Likewise, but the stored values are less their zero point, and so have nine bits."""
    low = with_number(BinaryFunction.MIN, reduce(Reduction.MIN, x, axes), 0)
    high = with_number(BinaryFunction.MAX, reduce(Reduction.MAX, x, axes), 0)
    scale = with_number(BinaryFunction.DIV, _never_zero(_subtract(high, low)), 255)
    zero_point = _rounded(_subtract(scalar(-128, F32), _divide(low, scale)))
    stored = _rounded(_add(cast(zero_point, F32), _multiply(x, _divide(scalar(1, F32), scale))))
    return _subtract(cast(stored, INT16), cast(zero_point, INT16)), scale


def in_four_bit_blocks(rows: Value, dilation: float) -> Value:
    """Each block of 32 values rounded to int4 steps, whose size is a power of 2.

    It is the least power at which the block's peak is within `dilation` steps of fitting.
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
    stored = apply(ops.Quantize(ops.Ties.EVEN), blocks, step, scalar(0, INT8))
    return reshape(_multiply(apply(ops.Clamp(-8, 7), cast(stored, F32)), step), rows.shape)


def products(
    op: Convolution | ops.MatMul,
    x: Value,
    weights: Value,
    scales: Array,
    bias: Value | None,
    asymmetric: bool,
) -> Value:
    """Each image of a convolution has a scale of its own, and so has each row of a matrix.

    The weights are int8 or int16, less their zero point.
    """
    axes = range(1 if isinstance(op, Convolution) else x.type.rank - 1, x.type.rank)
    stored, scale = (asymmetric_steps if asymmetric else symmetric_steps)(x, axes)
    sums = apply(op, stored, weights)
    result = _multiply(
        apply(ops.Dequantize(), sums, constant(scales.astype(F32)), scalar(0, INT32)), scale
    )
    return result if bias is None else _add(result, bias)
