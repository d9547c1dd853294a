"""ONNX's operators on quantized tensors. Scales and zero points are operands, and may be computed.

Sums are rescaled by one float32 multiplier, as ONNX Runtime does it.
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
from sartor.frontends.importer.compose.operands import arange, resolve_axis, scalar
from sartor.frontends.importer.compose.shapes import gather, reshape
from sartor.frontends.importer.nodes import Integers
from sartor.frontends.onnx.narrow import (
    SmallFloatName,
    SmallIntegerName,
    convert,
    element_type,
    saturated,
    widen,
    wider,
)
from sartor.frontends.onnx.operators.layers import AutoPad, convolve
from sartor.frontends.onnx.table import operator
from sartor.ir import DType, Value, apply
from sartor.ops import BinaryFunction, Reduction
from sartor.ops.base import require
from sartor.ops.quantized.accumulation import subtract_zero_point
from sartor.support.errors import ModelError, quoted

F32, U8, I32 = np.dtype(np.float32), np.dtype(np.uint8), np.dtype(np.int32)
FloatName = Literal["undefined", "float16", "bfloat16", "float32"]
StoredName = Literal[
    "undefined", "int8", "uint8", "int16", "uint16", SmallFloatName, SmallIntegerName
]


def checked_scale(scale: Value) -> Value:
    """Refuses a stored scale that is not finite. One that is computed cannot be checked.

    ONNX Runtime's quantizers write negative scales, and a scale of 0 for a block of zeros.
    """
    if is_fixed(scale):
        numbers = contents(scale).astype(F32)
        if (bad := numbers[~np.isfinite(numbers)]).size:
            raise ModelError(f"tensor {quoted(scale.name)}: a scale must be finite, not {bad[0]}")
    return scale


def checked_zero_point(zero_point: Value | None, x: Value) -> Value:
    if zero_point is None:
        return scalar(0, x.type.dtype)
    require(
        zero_point.type.dtype == x.type.dtype,
        f"zero point {zero_point.name!r} is {zero_point.type.dtype}, "
        f"but tensor {x.name!r} is {x.type.dtype}",
    )
    return zero_point


def single(parameter: Value) -> Value:
    """A scale or a zero point that is for a whole tensor."""
    fits = parameter.type.size == 1
    require(fits, f"tensor {parameter.name!r} must be one number, not {parameter.type}")
    return reshape(parameter, ())


def one_scale(scale: Value) -> Value:
    return cast(single(checked_scale(scale)), F32)


def output_scale(scale: Value) -> Value:
    """The scale of a fused operator's result, by which its multipliers are divided."""
    is_zero = is_fixed(scale) and not contents(scale).all()
    require(not is_zero, f"tensor {quoted(scale.name)}: the scale of a result must not be 0")
    return one_scale(scale)


def along(parameter: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """Scales or zero points, shaped to broadcast against `x`."""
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
    output_dtype: StoredName = "undefined",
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
    stored = apply(ops.Quantize(), x, scales, zero_point)
    return stored if wider(stated) == stated else saturated(stored, stated)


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
    scales = _scales_along(widen(scale), x, axis, block_size)
    zero_point = along(widen(zero_point), x, axis, block_size)
    if wider(x.type.dtype) == F32 != x.type.dtype:
        real = binary(BinaryFunction.MUL, binary(BinaryFunction.SUB, widen(x), zero_point), scales)
    else:
        real = apply(ops.Dequantize(), widen(x), scales, zero_point)
    return cast(real, _dtype(output_dtype, scale.type.dtype))


def _dtype(name: str, default: DType) -> DType:
    return default if name == "undefined" else element_type(name)


@operator("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Value) -> list[Value]:
    everything = range(x.type.rank)
    low = apply(ops.Clamp(-np.inf, 0), reduce(Reduction.MIN, x, everything, keep=False))
    high = apply(ops.Clamp(), reduce(Reduction.MAX, x, everything, keep=False))
    step = with_number(BinaryFunction.DIV, binary(BinaryFunction.SUB, high, low), 255)
    scale = select(binary(BinaryFunction.EQUAL, high, low), scalar(1, x.type.dtype), step)
    depth = apply(ops.Unary(ops.UnaryFunction.NEG), low)
    zero_point = apply(ops.Quantize(), depth, scale, scalar(0, U8))
    return [apply(ops.Quantize(), x, scale, zero_point), scale, zero_point]


def _require_bytes(*tensors: Value) -> None:
    for x in tensors:
        fits = x.type.dtype in (np.int8, np.uint8)
        require(fits, f"tensor {x.name!r} must be int8 or uint8, not {x.type.dtype}")


def _source(x: Value, zero_point: Value) -> tuple[Value, int]:
    """What a kernel reads, and the one zero point that it can take off by itself."""
    if is_fixed(zero_point) and zero_point.type.size == 1:
        return x, contents(zero_point).item()
    return subtract_zero_point(x, zero_point), 0


def requantized(sums: Value, multiplier: Value, scale: Value, zero_point: Value) -> Value:
    """`multiplier` is the real value of one unit of the sums."""
    multiplier = binary(BinaryFunction.DIV, multiplier, output_scale(scale))
    return apply(ops.Rescale(), sums, multiplier, single(zero_point))


def _convolution_operands(
    x: Value, x_zero_point: Value | None, weights: Value, zero_point: Value | None
) -> tuple[Value, Value, int]:
    _require_bytes(x, weights)
    source, offset = _source(x, single(checked_zero_point(x_zero_point, x)))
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
    movement = (auto_pad, pads, strides, dilations)
    return convolve(x, weights, None, offset, movement, group, kernel_shape)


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
    movement = (auto_pad, pads, strides, dilations)
    sums = convolve(x, weights, bias, offset, movement, group, kernel_shape)
    return requantized(sums, reshape(units, units.shape[:-1]), scale, zero_point)


def _by_line(parameter: Value, x: Value, axis: int) -> Value:
    """One number, one for each row (axis -2) or column (-1), or those for each matrix too."""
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
    zero_point = _by_line(checked_zero_point(a_zero_point, a), a, -2)
    weights = subtract_zero_point(b, _by_line(checked_zero_point(b_zero_point, b), b, -1))
    if not is_fixed(zero_point) and is_fixed(weights) and min(a.type.rank, b.type.rank) > 1:
        # Taking a computed zero point off the sums leaves the source in bytes, which is quicker.
        sums = reduce(Reduction.SUM, cast(weights, I32), [b.type.rank - 2], keep=True)
        excess = binary(BinaryFunction.MUL, cast(zero_point, I32), sums)
        return binary(BinaryFunction.SUB, apply(ops.MatMul(), a, weights), excess)
    source, offset = _source(a, zero_point)
    return apply_matmul(ops.MatMul(offset), source, weights)


def product_units(a: Value, a_scale: Value, b: Value, b_scale: Value) -> Value:
    """The real value of one unit of `matmul_integer`'s sums."""
    rows = cast(_by_line(checked_scale(a_scale), a, -2), F32)
    columns = cast(_by_line(checked_scale(b_scale), b, -1), F32)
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
