"""The rules for convolutions and matrix products that accumulate quantized integers in int32.

These operators subtract their input's zero point themselves, but take weights without one, and do
not check their sums for overflow. Whoever builds such a layer, be it an importer, `Network` or a
pass, prepares the weights and checks the range with the functions here.
"""

from __future__ import annotations

import math

import numpy as np
import numpy.typing as npt

from sartor.ir import DType, Shape, Value, apply
from sartor.ops.core.elementwise import Binary, BinaryFunction, Cast
from sartor.ops.nn.linear import Convolution, MatMul

_INT8, _INT16 = np.dtype(np.int8), np.dtype(np.int16)
_INT32_MAX = 2**31 - 1


def subtract_zero_point(x: Value, zero_point: Value, name: str = "") -> Value:
    """Returns `x - zero_point` as int16, or as int8 if every value of the type of `x` then fits.

    That holds for int8 with zero point 0 and for uint8 with zero point 128, and int8 weights have
    the faster kernels. `x` must be 8-bit, or int16 with zero point 0. `name` names the new layers.
    """
    known = zero_point.constant
    zero_points = None if known is None else set(known.array().flat)
    if zero_points == {0}:
        return x if x.type.dtype in (_INT8, _INT16) else apply(Cast(_INT16), x, name=name)
    widened = (apply(Cast(_INT16), each, name=name) for each in (x, zero_point))
    difference = apply(Binary(BinaryFunction.SUB), *widened, name=name)
    if zero_points == {128} and x.type.dtype == np.uint8:
        return apply(Cast(_INT8), difference, name=name)
    return difference


def largest_magnitude(dtype: DType, zero_points: npt.ArrayLike) -> int:
    """Returns how far an integer of this type can lie from any of these zero points."""
    limits, numbers = np.iinfo(dtype), np.ravel(zero_points).tolist()
    return int(max(limits.max - min(numbers), max(numbers) - limits.min))


def products_per_sum(op: Convolution | MatMul, weights_shape: Shape) -> int:
    """Returns how many products are added up for each element of the output."""
    summed_axes = weights_shape[:-1] if isinstance(op, Convolution) else weights_shape[-2:-1]
    return int(math.prod(summed_axes))


def headroom(
    op: Convolution | MatMul, weights_shape: Shape, largest_input: int, largest_weight: int
) -> int:
    """Returns the largest bias that can join the worst-case sum without overflowing int32.

    A negative result means that the sum alone could overflow. The two bounds are magnitudes after
    the zero points have been subtracted.
    """
    return _INT32_MAX - products_per_sum(op, weights_shape) * largest_input * largest_weight
