"""The quantized operators that ONNX Runtime's quantizer writes, in its `com.microsoft` domain.

Their arithmetic is defined by ONNX Runtime's kernels, and is copied here step by step. Some kernels
add the zero point before they round, which decides how ties go.
"""

import math
from collections.abc import Callable

from sartor import ops
from sartor.frontends.importer.compose.arithmetic import cast, fold, reduce, scaled, select, unary
from sartor.frontends.importer.compose.operands import scalar
from sartor.frontends.importer.compose.shapes import channels_first, concatenate, transpose_matrices
from sartor.frontends.importer.compose.shapes import channels_last as to_channels_last
from sartor.frontends.importer.nodes import Integers
from sartor.frontends.onnx.operators.formulas import I32, add, divide, multiply, subtract
from sartor.frontends.onnx.operators.layers import AutoPad, overhang_padded, sliding
from sartor.frontends.onnx.operators.quantized import (
    F32,
    checked_zero_point,
    dynamic_quantize_linear,
    matmul_integer,
    one_scale,
    output_scale,
    product_units,
    requantized,
    single,
)
from sartor.frontends.onnx.operators.reductions import flattening_softmax, plain_softmax
from sartor.frontends.onnx.registry import operator
from sartor.ir import Value, apply
from sartor.ops import BinaryFunction, Pooling, Reduction, UnaryFunction
from sartor.ops.base import require


def _zero_point(zero_point: Value | None, x: Value) -> Value:
    return single(checked_zero_point(zero_point, x))


def _dequantized(x: Value, scale: Value, zero_point: Value | None) -> Value:
    return apply(ops.Dequantize(), x, one_scale(scale), _zero_point(zero_point, x))


def _quantized(real: Value, scale: Value, zero_point: Value) -> Value:
    return apply(ops.Quantize(), real, output_scale(scale), single(zero_point))


def _scaled_to_float(x: Value, factor: Value) -> Value:
    return apply(ops.Dequantize(), x, factor, scalar(0, x.type.dtype))


def _centred(x: Value, zero_point: Value | None) -> Value:
    """Subtracts the zero point, in int32."""
    return subtract(cast(x, I32), cast(_zero_point(zero_point, x), I32))


def _rounded(steps: Value, like: Value) -> Value:
    """Rounds floats that already include the zero point, and saturates to the type of `like`."""
    return apply(ops.Quantize(), steps, scalar(1, F32), scalar(0, like.type.dtype))


@operator("com.microsoft.QLinearAdd")
def qlinear_add(
    a: Value,
    a_scale: Value,
    a_zero_point: Value | None,
    b: Value,
    b_scale: Value,
    b_zero_point: Value | None,
    scale: Value,
    zero_point: Value | None = None,
) -> Value:
    a_ratio, b_ratio = (divide(one_scale(x), output_scale(scale)) for x in (a_scale, b_scale))
    zeros = add(
        _scaled_to_float(_zero_point(a_zero_point, a), a_ratio),
        _scaled_to_float(_zero_point(b_zero_point, b), b_ratio),
    )
    offset = subtract(cast(_zero_point(zero_point, a), F32), zeros)
    return _rounded(
        fold(
            BinaryFunction.ADD, _scaled_to_float(b, b_ratio), offset, _scaled_to_float(a, a_ratio)
        ),
        a,
    )


@operator("com.microsoft.QLinearMul")
def qlinear_mul(
    a: Value,
    a_scale: Value,
    a_zero_point: Value | None,
    b: Value,
    b_scale: Value,
    b_zero_point: Value | None,
    scale: Value,
    zero_point: Value | None = None,
) -> Value:
    products = multiply(_centred(a, a_zero_point), _centred(b, b_zero_point))
    ratio = divide(multiply(one_scale(a_scale), one_scale(b_scale)), output_scale(scale))
    offset = cast(_zero_point(zero_point, a), F32)
    return apply(ops.Rescale(), products, ratio, scalar(0, a.type.dtype), offset)


@operator("com.microsoft.QLinearLeakyRelu")
def qlinear_leaky_relu(
    x: Value,
    x_scale: Value,
    x_zero_point: Value | None,
    scale: Value,
    zero_point: Value | None = None,
    *,
    alpha: float = 0.01,
) -> Value:
    real = apply(ops.LeakyRelu(alpha), _dequantized(x, x_scale, x_zero_point))
    return _quantized(real, scale, _zero_point(zero_point, x))


@operator("com.microsoft.QLinearSigmoid")
def qlinear_sigmoid(
    x: Value,
    x_scale: Value,
    x_zero_point: Value | None,
    scale: Value,
    zero_point: Value | None = None,
) -> Value:
    real = unary(UnaryFunction.SIGMOID, _dequantized(x, x_scale, x_zero_point))
    return _quantized(real, scale, _zero_point(zero_point, x))


@operator("com.microsoft.QLinearSoftmax")
def qlinear_softmax(
    x: Value,
    x_scale: Value,
    x_zero_point: Value | None,
    scale: Value,
    zero_point: Value,
    *,
    axis: int = -1,
    opset: int,
) -> Value:
    """ONNX Runtime multiplies the probabilities by floor(1 / scale), not by 1 / scale."""
    softmax = plain_softmax if opset >= 13 else flattening_softmax
    probabilities = softmax(False, _dequantized(x, x_scale, x_zero_point), axis=axis)
    steps = unary(UnaryFunction.FLOOR, unary(UnaryFunction.RECIPROCAL, output_scale(scale)))
    return _quantized(multiply(probabilities, steps), scalar(1, F32), _zero_point(zero_point, x))


@operator("com.microsoft.QLinearConcat")
def qlinear_concat(scale: Value, zero_point: Value, *operands: Value, axis: int) -> Value:
    require(operands and len(operands) % 3 == 0, "each input needs a scale and a zero point")
    parts = [_dequantized(*operands[first : first + 3]) for first in range(0, len(operands), 3)]
    return concatenate([_quantized(part, scale, zero_point) for part in parts], axis)


@operator("com.microsoft.QLinearWhere")
def qlinear_where(
    condition: Value,
    a: Value,
    a_scale: Value,
    a_zero_point: Value,
    b: Value,
    b_scale: Value,
    b_zero_point: Value,
    scale: Value,
    zero_point: Value,
) -> Value:
    sides = _dequantized(a, a_scale, a_zero_point), _dequantized(b, b_scale, b_zero_point)
    return select(condition, *(_quantized(side, scale, zero_point) for side in sides))


def _in_layout(is_last: int, function: Callable[[Value], Value], x: Value) -> Value:
    """Applies a channels-first `function` to `x`, which is channels-last if `is_last` is set."""
    return to_channels_last(function(channels_first(x))) if is_last else function(x)


@operator("com.microsoft.QLinearGlobalAveragePool")
def qlinear_global_average_pool(
    x: Value,
    x_scale: Value,
    x_zero_point: Value | None,
    scale: Value,
    zero_point: Value | None = None,
    *,
    channels_last: int = 0,
) -> Value:
    spatial = range(1, x.type.rank - 1) if channels_last else range(2, x.type.rank)
    sums = reduce(Reduction.SUM, _centred(x, x_zero_point), spatial)
    divisor = scaled(output_scale(scale), math.prod(x.shape[axis] for axis in spatial))
    ratio = divide(one_scale(x_scale), divisor)
    return apply(ops.Rescale(), sums, ratio, _zero_point(zero_point, x))


@operator("com.microsoft.QLinearAveragePool")
def qlinear_average_pool(
    x: Value,
    x_scale: Value,
    x_zero_point: Value | None,
    scale: Value,
    zero_point: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    kernel_shape: Integers,
    pads: Integers = (),
    strides: Integers = (),
) -> Value:
    """Unlike in AveragePool, `count_include_pad` also counts what `ceil_mode` lets overhang."""
    sizes = x.shape[1:-1] if channels_last else x.shape[2:]
    if kernel_shape == sizes and not any(pads) and not auto_pad.startswith("SAME"):
        operands = (x, x_scale, x_zero_point, scale, zero_point)
        return qlinear_global_average_pool(*operands, channels_last=channels_last)

    def average(real: Value) -> Value:
        geometry = sliding(real, kernel_shape, auto_pad, pads, strides, (), ceil_mode)
        geometry = overhang_padded(geometry, real, kernel_shape)
        op = ops.Pool(Pooling.AVERAGE, kernel_shape, geometry, bool(count_include_pad))
        return channels_first(apply(op, to_channels_last(real)))

    means = _in_layout(channels_last, average, _dequantized(x, x_scale, x_zero_point))
    offset = cast(_zero_point(zero_point, x), F32)
    return _rounded(add(divide(means, output_scale(scale)), offset), x)


@operator("com.microsoft.QGemm")
def qgemm(
    a: Value,
    a_scale: Value,
    a_zero_point: Value,
    b: Value,
    b_scale: Value,
    b_zero_point: Value,
    c: Value | None = None,
    scale: Value | None = None,
    zero_point: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,  # noqa: N803
    transB: int = 0,  # noqa: N803
) -> Value:
    """C is added to the integer sums. Without an output scale and zero point it gives floats."""
    require(a.type.rank == b.type.rank == 2, f"{a.type} and {b.type} are not matrices")
    a, b = transpose_matrices(a) if transA else a, transpose_matrices(b) if transB else b
    sums = matmul_integer(a, b, single(a_zero_point), b_zero_point)
    sums = add(sums, c) if c else sums
    require(sums.shape == (a.shape[0], b.shape[1]), "C does not broadcast to the product")
    units = scaled(product_units(a, one_scale(a_scale), b, b_scale), alpha)
    if scale is None or zero_point is None:
        require(scale is zero_point, "the output needs both a scale and a zero point, or neither")
        return _scaled_to_float(sums, units)
    return requantized(sums, units, scale, zero_point)


@operator("com.microsoft.MatMulIntegerToFloat")
def matmul_integer_to_float(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero_point: Value | None = None,
    b_zero_point: Value | None = None,
    bias: Value | None = None,
) -> Value:
    sums = matmul_integer(a, b, a_zero_point, b_zero_point)
    real = cast(_scaled_to_float(sums, product_units(a, a_scale, b, b_scale)), a_scale.type.dtype)
    return add(real, bias) if bias else real


@operator("com.microsoft.DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    a: Value, b: Value, b_scale: Value, b_zero_point: Value | None = None, bias: Value | None = None
) -> Value:
    a, a_scale, a_zero_point = dynamic_quantize_linear(a)
    return matmul_integer_to_float(a, b, a_scale, b_scale, a_zero_point, b_zero_point, bias)
