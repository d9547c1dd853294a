"""ONNX's operators on quantized tensors.

Scales and zero points are inputs of a node, so they may be computed at run time. Integer sums are
requantized with one float32 multiplier, as in ONNX Runtime.
"""

from typing import Literal

import numpy as np

from sartor import ops
from sartor.compiler.passes.matching import contents, is_fixed
from sartor.frontends.importer.compose.arithmetic import (
    apply_matmul,
    binary,
    cast,
    reduce,
    select,
    with_number,
)
from sartor.frontends.importer.compose.blocked import PackedMatrix
from sartor.frontends.importer.compose.operands import arange, resolve_axis, scalar
from sartor.frontends.importer.compose.shapes import broadcast, gather, reshape, transpose_matrices
from sartor.frontends.importer.nodes import Integers
from sartor.frontends.onnx.narrow_types import (
    SmallFloatName,
    SmallIntegerName,
    bits,
    convert,
    element_type,
    saturated,
    widen,
    wider,
)
from sartor.frontends.onnx.operators.layers import AutoPad, convolve
from sartor.frontends.onnx.registry import operator
from sartor.ir import DType, Value, apply
from sartor.ops import BinaryFunction, Reduction
from sartor.ops.base import require
from sartor.ops.quantized.accumulation import subtract_zero_point
from sartor.support.errors import ModelError, quoted

F32, U8, I32 = np.dtype(np.float32), np.dtype(np.uint8), np.dtype(np.int32)
FloatName = Literal["undefined", "float16", "bfloat16", "float32"]
QuantizedName = Literal[
    "undefined", "int8", "uint8", "int16", "uint16", SmallFloatName, SmallIntegerName
]


def checked_scale(scale: Value) -> Value:
    """Refuses a constant scale that is not finite. One that is computed cannot be checked.

    Other values must pass, because ONNX Runtime's quantizers write negative scales, and a scale of
    0 for a block of zeros.
    """
    if is_fixed(scale):
        numbers = contents(scale).astype(F32)
        if (bad := numbers[~np.isfinite(numbers)]).size:
            raise ModelError(f"tensor {quoted(scale.name)}: a scale must be finite, not {bad[0]}")
    return scale


def checked_zero_point(zero_point: Value | None, x: Value) -> Value:
    """Returns the zero point of `x`, which must have its type and defaults to 0."""
    if zero_point is None:
        return scalar(0, x.type.dtype)
    require(
        zero_point.type.dtype == x.type.dtype,
        f"zero point {zero_point.name!r} is {zero_point.type.dtype}, "
        f"but tensor {x.name!r} is {x.type.dtype}",
    )
    return zero_point


def single(parameter: Value) -> Value:
    """Returns a per-tensor scale or zero point as a scalar."""
    fits = parameter.type.size == 1
    require(fits, f"tensor {parameter.name!r} must be one number, not {parameter.type}")
    return reshape(parameter, ())


def one_scale(scale: Value) -> Value:
    """Returns a per-tensor scale as a checked float32 scalar."""
    return cast(single(checked_scale(scale)), F32)


def output_scale(scale: Value) -> Value:
    """Like `one_scale`, for the scale of a result, which is a divisor and so must not be 0."""
    is_zero = is_fixed(scale) and not contents(scale).all()
    require(not is_zero, f"tensor {quoted(scale.name)}: the scale of a result must not be 0")
    return one_scale(scale)


def along(parameter: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """Shapes per-tensor, per-axis or blocked scales or zero points to broadcast against `x`."""
    if parameter.type.size == 1:
        return reshape(parameter, ())
    axis = resolve_axis(axis, x.type.rank)
    size = x.shape[axis]
    blocks = (*x.shape[:axis], -(-size // max(block_size, 1)), *x.shape[axis + 1 :])
    require(
        parameter.shape == (blocks if block_size > 0 else (size,)),
        f"tensor {parameter.name!r} is {parameter.type}, "
        f"which does not fit axis {axis} of tensor {x.name!r}, {x.type}",
    )
    if block_size <= 0:
        return reshape(parameter, (size, *[1] * (x.type.rank - 1 - axis)))
    positions = arange(*(scalar(each, np.dtype(np.int64)) for each in (0, size, 1)))
    return gather(parameter, with_number(BinaryFunction.DIV, positions, block_size), axis)


def _scales_along(scale: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    return cast(along(checked_scale(scale), x, axis, block_size), F32)


@operator("QuantizeLinear")
@operator("com.microsoft.QuantizeLinear")
def quantize_linear(
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: QuantizedName = "undefined",
    precision: FloatName = "undefined",
    saturate: int = 1,
) -> Value:
    stated = _dtype(output_dtype, U8 if zero_point is None else zero_point.type.dtype)
    zero_point = zero_point or scalar(0, stated)
    fits = zero_point.type.dtype == stated
    require(fits, f"zero point {zero_point.name!r} is {zero_point.type.dtype}, not {stated}")
    zero_point = along(widen(zero_point), x, axis, block_size)
    x, scales = cast(x, F32), _scales_along(widen(scale), x, axis, block_size)
    if (half := _dtype(precision, scale.type.dtype)).itemsize == 2:
        operands = (cast(cast(each, half), F32) for each in (x, scales))
        x, scales = widen(cast(binary(BinaryFunction.DIV, *operands), half)), scalar(1, F32)
    if wider(stated) == F32:
        steps = binary(BinaryFunction.DIV, cast(x, F32), scales)
        return convert(binary(BinaryFunction.ADD, steps, zero_point), stated, bool(saturate))
    quantized = apply(ops.Quantize(), x, scales, zero_point)
    return quantized if wider(stated) == stated else saturated(quantized, stated)


@operator("DequantizeLinear")
@operator("com.microsoft.DequantizeLinear")
def dequantize_linear(
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: FloatName = "undefined",
) -> Value:
    zero_point = checked_zero_point(zero_point, x)
    if x.type.dtype == np.int32 and is_fixed(zero_point):
        require(not contents(zero_point).any(), f"zero point {zero_point.name!r} of int32 is not 0")
    dtype, tables = _dtype(output_dtype, scale.type.dtype), (widen(scale), widen(zero_point))
    scales = _scales_along(tables[0], x, axis, block_size)
    if block_size > 0 and (real := _packed_blocks(x, *tables, axis, block_size, dtype)):
        return real
    zero_point = along(tables[1], x, axis, block_size)
    if wider(x.type.dtype) == F32 != x.type.dtype:
        real = binary(BinaryFunction.MUL, binary(BinaryFunction.SUB, widen(x), zero_point), scales)
    else:
        real = apply(ops.Dequantize(), widen(x), scales, zero_point)
    return cast(real, dtype)


def _packed_blocks(
    x: Value, scales: Value, zero_points: Value, axis: int, block: int, dtype: DType
) -> Value | None:
    """Dequantizes a constant matrix by way of its packed form, which products and lookups read.

    Returns None for any other tensor.
    """
    if x.type.rank != 2 or scales.type.size == 1 or dtype not in (np.float16, np.float32):
        return None
    if zero_points.shape != scales.shape and zero_points.type.size != 1:
        return None

    def turned(matrix: Value) -> Value:
        return matrix if resolve_axis(axis, 2) == 1 else transpose_matrices(matrix)

    if zero_points.type.size == 1:
        zero_points = broadcast(single(zero_points), scales.shape)
    operands = map(turned, (widen(x), scales, zero_points))
    matrix = PackedMatrix.of(*operands, bits=bits(x.type.dtype), block=block, is_half=dtype != F32)
    return cast(turned(matrix.dequantize()), dtype) if matrix else None


def _dtype(name: str, default: DType) -> DType:
    return default if name == "undefined" else element_type(name)


@operator("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Value) -> list[Value]:
    everything = range(x.type.rank)
    low = apply(ops.Clamp(-np.inf, 0), reduce(Reduction.MIN, x, everything, keep=False))
    high = apply(ops.Clamp(), reduce(Reduction.MAX, x, everything, keep=False))
    step = with_number(BinaryFunction.DIV, binary(BinaryFunction.SUB, high, low), 255)
    scale = select(binary(BinaryFunction.EQUAL, high, low), scalar(1, x.type.dtype), step)
    below_zero = apply(ops.Unary(ops.UnaryFunction.NEG), low)
    zero_point = apply(ops.Quantize(), below_zero, scale, scalar(0, U8))
    return [apply(ops.Quantize(), x, scale, zero_point), scale, zero_point]


def _require_bytes(*tensors: Value) -> None:
    for x in tensors:
        fits = x.type.dtype in (np.int8, np.uint8)
        require(fits, f"tensor {x.name!r} must be int8 or uint8, not {x.type.dtype}")


def _kernel_input(x: Value, zero_point: Value) -> tuple[Value, int]:
    """Returns the tensor for an integer kernel, and the zero point that the kernel subtracts.

    A kernel handles only one constant zero point, so any other kind is subtracted here.
    """
    if is_fixed(zero_point) and zero_point.type.size == 1:
        return x, contents(zero_point).item()
    return subtract_zero_point(x, zero_point), 0


def requantized(sums: Value, multiplier: Value, scale: Value, zero_point: Value) -> Value:
    """Requantizes integer sums, each unit of which has the real value `multiplier`."""
    multiplier = binary(BinaryFunction.DIV, multiplier, output_scale(scale))
    return apply(ops.Rescale(), sums, multiplier, single(zero_point))


def _convolution_operands(
    x: Value, x_zero_point: Value | None, weights: Value, zero_point: Value | None
) -> tuple[Value, Value, int]:
    _require_bytes(x, weights)
    source, offset = _kernel_input(x, single(checked_zero_point(x_zero_point, x)))
    by_channel = along(checked_zero_point(zero_point, weights), weights, 0)
    return source, subtract_zero_point(weights, by_channel), offset


@operator("ConvInteger")
def conv_integer(
    x: Value,
    weights: Value,
    x_zero_point: Value | None = None,
    weights_zero_point: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Integers = (),
    group: int = 1,
    kernel_shape: Integers = (),
    pads: Integers = (),
    strides: Integers = (),
) -> Value:
    x, weights, offset = _convolution_operands(x, x_zero_point, weights, weights_zero_point)
    geometry = (auto_pad, pads, strides, dilations)
    return convolve(x, weights, None, offset, geometry, group, kernel_shape)


@operator("QLinearConv")
def qlinear_conv(
    x: Value,
    x_scale: Value,
    x_zero_point: Value,
    weights: Value,
    weights_scale: Value,
    weights_zero_point: Value,
    scale: Value,
    zero_point: Value,
    bias: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Integers = (),
    group: int = 1,
    kernel_shape: Integers = (),
    pads: Integers = (),
    strides: Integers = (),
) -> Value:
    units = binary(BinaryFunction.MUL, one_scale(x_scale), _scales_along(weights_scale, weights, 0))
    x, weights, offset = _convolution_operands(x, x_zero_point, weights, weights_zero_point)
    geometry = (auto_pad, pads, strides, dilations)
    sums = convolve(x, weights, bias, offset, geometry, group, kernel_shape)
    return requantized(sums, reshape(units, units.shape[:-1]), scale, zero_point)


def _by_row_or_column(parameter: Value, x: Value, axis: int) -> Value:
    """Shapes a matrix operand's scales or zero points to broadcast against it.

    There is one in all, or one for each row (axis -2) or column (axis -1), optionally for each
    matrix of the batch.
    """
    if parameter.type.rank <= 1 or parameter.type.size == 1:
        fits = x.type.rank > 1 or parameter.type.size == 1
        return along(parameter, x, axis) if fits else single(parameter)
    wanted = (*x.shape[:-1], 1) if axis == -2 else (*x.shape[:-2], 1, x.shape[-1])
    require(
        parameter.shape == wanted,
        f"tensor {parameter.name!r} is {parameter.type}, "
        f"which does not fit tensor {x.name!r}, {x.type}",
    )
    return parameter


@operator("MatMulInteger")
def matmul_integer(
    a: Value, b: Value, a_zero_point: Value | None = None, b_zero_point: Value | None = None
) -> Value:
    _require_bytes(a, b)
    zero_point = _by_row_or_column(checked_zero_point(a_zero_point, a), a, -2)
    weights = subtract_zero_point(b, _by_row_or_column(checked_zero_point(b_zero_point, b), b, -1))
    if not is_fixed(zero_point) and is_fixed(weights) and min(a.type.rank, b.type.rank) > 1:
        # The zero point is known only at run time. Subtracting its share from the sums, rather
        # than from `a`, keeps the product in 8 bits, which is faster.
        sums = reduce(Reduction.SUM, cast(weights, I32), [b.type.rank - 2], keep=True)
        excess = binary(BinaryFunction.MUL, cast(zero_point, I32), sums)
        return binary(BinaryFunction.SUB, apply(ops.MatMul(), a, weights), excess)
    source, offset = _kernel_input(a, zero_point)
    return apply_matmul(ops.MatMul(offset), source, weights)


def product_units(a: Value, a_scale: Value, b: Value, b_scale: Value) -> Value:
    """Returns the real value of one unit of the sums that `matmul_integer` gives."""
    rows = cast(_by_row_or_column(checked_scale(a_scale), a, -2), F32)
    columns = cast(_by_row_or_column(checked_scale(b_scale), b, -1), F32)
    units = binary(BinaryFunction.MUL, rows, columns)
    # A vector leaves no axis in the product.
    if a.type.rank == 1:
        return reshape(units, (*units.shape[:-2], *units.shape[-1:]))
    return reshape(units, units.shape[:-1]) if b.type.rank == 1 else units


@operator("QLinearMatMul")
def qlinear_matmul(
    a: Value,
    a_scale: Value,
    a_zero_point: Value,
    b: Value,
    b_scale: Value,
    b_zero_point: Value,
    scale: Value,
    zero_point: Value,
) -> Value:
    sums = matmul_integer(a, b, a_zero_point, b_zero_point)
    return requantized(sums, product_units(a, a_scale, b, b_scale), scale, zero_point)
