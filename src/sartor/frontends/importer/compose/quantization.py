"""Builds the Quantize and Dequantize layers for values whose types carry a quantization."""

from __future__ import annotations

import numpy as np

from sartor import ops
from sartor.frontends.importer.scales import checked_quantization
from sartor.ir import DType, Quantization, Value, apply, constant


def scale_and_zero_point(
    quantization: Quantization, dtype: DType, rank: int
) -> tuple[Value, Value]:
    """Returns both as constants, shaped to broadcast against a tensor of this rank."""
    shape = () if quantization.axis is None else (-1,) + (1,) * (rank - 1 - quantization.axis)
    scales = np.array(quantization.scale, np.float32).reshape(shape)
    return constant(scales), constant(np.array(quantization.zero_point, dtype).reshape(shape))


def dequantized(x: Value, name: str = "") -> Value:
    """Returns the real values of a quantized `x` as float32, and any other `x` as it is."""
    if x.type.quantization is None:
        return x
    parameters = scale_and_zero_point(x.type.quantization, x.type.dtype, x.type.rank)
    return apply(ops.Dequantize(), x, *parameters, name=name)


def quantized(x: Value, quantization: Quantization, dtype: DType, name: str = "") -> Value:
    """Quantizes floats, or requantizes a quantized `x`. Ties round away from zero."""
    quantization = checked_quantization(quantization, dtype, x.shape)
    if (x.type.quantization, x.type.dtype) == (quantization, dtype):
        return x
    parameters = scale_and_zero_point(quantization, dtype, x.type.rank)
    op = ops.Quantize(ops.Ties.AWAY, quantization)
    return apply(op, dequantized(x, name), *parameters, name=name)
