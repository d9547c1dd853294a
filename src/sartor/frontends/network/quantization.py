"""Checks on scales and zero points, and the layers that apply them."""

from __future__ import annotations

import numpy as np

from sartor import ops
from sartor.ir import DType, Quantization, Shape, Value, apply, constant
from sartor.ops.base import require, require_axis


def checked(quantization: Quantization, dtype: DType, shape: Shape) -> Quantization:
    """The same in tuples of Python numbers, if it suits a tensor of this type and shape."""
    require(isinstance(quantization, Quantization), f"{quantization!r} is not a Quantization")
    require(dtype.kind in "iu" and dtype.itemsize <= 4, f"{dtype} cannot be quantized")
    scales, zero_points = np.ravel(quantization.scale), np.ravel(quantization.zero_point)
    require(scales.dtype.kind in "fiu", f"scales must be numbers, not {quantization.scale!r}")
    whole = zero_points.dtype.kind in "iu"
    require(whole, f"zero points must be integers, not {quantization.zero_point!r}")
    count = 1
    if quantization.axis is not None:
        require_axis(quantization.axis, len(shape))
        count = shape[quantization.axis]
    require(
        scales.size == zero_points.size == count,
        f"it needs {count} scale(s) and zero point(s), not {scales.size} and {zero_points.size}",
    )
    floats, integers = np.finfo(np.float32), np.iinfo(dtype)
    for scale, zero_point in zip(scales.tolist(), zero_points.tolist(), strict=True):
        usable = float(floats.tiny) <= scale <= float(floats.max)
        require(usable, f"a scale must be positive and finite in float32, not {scale}")
        fits = integers.min <= zero_point <= integers.max
        require(fits, f"a zero point of {zero_point} does not fit {dtype}")
    return Quantization(tuple(map(float, scales)), tuple(zero_points.tolist()), quantization.axis)


def operands(quantization: Quantization, dtype: DType, rank: int) -> tuple[Value, Value]:
    """The scales and the zero points, shaped to broadcast against a tensor of this rank."""
    shape = () if quantization.axis is None else (-1,) + (1,) * (rank - 1 - quantization.axis)
    scales = np.array(quantization.scale, np.float32).reshape(shape)
    return constant(scales), constant(np.array(quantization.zero_point, dtype).reshape(shape))


def dequantized(x: Value, name: str = "") -> Value:
    """As float32. A value that is not quantized stays as it is."""
    if x.type.quantization is None:
        return x
    parameters = operands(x.type.quantization, x.type.dtype, x.type.rank)
    return apply(ops.Dequantize(), x, *parameters, name=name)


def quantized(x: Value, quantization: Quantization, dtype: DType, name: str = "") -> Value:
    """From floats, or from another quantization. Ties round away from zero."""
    quantization = checked(quantization, dtype, x.shape)
    if (x.type.quantization, x.type.dtype) == (quantization, dtype):
        return x
    parameters = operands(quantization, dtype, x.type.rank)
    op = ops.Quantize(ops.Ties.AWAY, quantization)
    return apply(op, dequantized(x, name), *parameters, name=name)
