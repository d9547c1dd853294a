"""Validates scales and zero points, for every front end."""

from __future__ import annotations

import numpy as np

from sartor.ir import DType, Quantization, Shape
from sartor.ops.base import require, require_axis
from sartor.support.errors import ModelError, quoted


def checked_quantization(
    quantization: Quantization,
    dtype: DType,
    shape: Shape,
    name: str = "",
    *,
    allows_zero: bool = False,
) -> Quantization:
    """Checks a quantization against a tensor's type and shape, and returns it in Python numbers.

    `name` is the tensor's, for errors. `allows_zero` is for TFLite files, which have a scale of 0
    for a tensor or a channel whose real values are all 0.
    """
    try:
        return _checked(quantization, dtype, shape, allows_zero)
    except ModelError as error:
        raise ModelError(f"tensor {quoted(name)}: {error}" if name else str(error)) from None


def _checked(
    quantization: Quantization, dtype: DType, shape: Shape, allows_zero: bool
) -> Quantization:
    if not isinstance(quantization, Quantization):
        raise ModelError(f"{quantization!r} is not a Quantization")
    require(dtype.kind in "iu" and dtype.itemsize <= 4, f"{dtype} cannot be quantized")
    scales, zero_points = np.ravel(quantization.scale), np.ravel(quantization.zero_point)
    if scales.dtype.kind not in "fiu":
        raise ModelError(f"scales must be numbers, not {quantization.scale!r}")
    if zero_points.dtype.kind not in "iu":
        raise ModelError(f"zero points must be integers, not {quantization.zero_point!r}")
    count = 1
    if quantization.axis is not None:
        require_axis(quantization.axis, len(shape))
        count = shape[quantization.axis]
    require(
        scales.size == zero_points.size == count,
        f"it needs {count} scale(s) and zero point(s), not {scales.size} and {zero_points.size}",
    )
    floats, integers = np.finfo(np.float32), np.iinfo(dtype)
    scales = scales.astype(np.float64)
    is_sound = (scales >= floats.smallest_subnormal) & (scales <= floats.max)
    if (bad := scales[~(is_sound | (allows_zero & (scales == 0)))]).size:
        raise ModelError(f"a scale must be positive and finite in float32, not {bad[0]}")
    if (outside := zero_points[(zero_points < integers.min) | (zero_points > integers.max)]).size:
        raise ModelError(f"a zero point of {outside[0]} does not fit {dtype}")
    return Quantization(tuple(scales.tolist()), tuple(zero_points.tolist()), quantization.axis)
