"""Between real values and the integers that stand for them.

Scales and zero points are inputs that broadcast, so they may differ by channel or be computed.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

import numpy as np

from sartor.ir import Array, Quantization, TensorType
from sartor.kernels import maths
from sartor.kernels.expr import Expr, cast, clamp, known, select, unequal
from sartor.kernels.scalar import Scalar
from sartor.ops.base import Pointwise, broadcast_shape, require, require_kind


class Ties(Enum):
    """Which way a value rounds that lies halfway between two integers."""

    EVEN = "even"  # ONNX
    AWAY = "away"  # from zero: TFLite and Arm NN


@dataclass(frozen=True)
class Quantize(Pointwise):
    """round(x / scale) + zero_point, saturated to the zero point's type. NaN gives real zero."""

    ties: Ties = Ties.EVEN
    quantization: Quantization | None = None  # for the output's type; the arithmetic ignores it

    def infer(self, x: TensorType, scale: TensorType, zero_point: TensorType) -> TensorType:
        require_kind("f", x, scale)
        require_kind("iu", zero_point)
        require(zero_point.dtype.itemsize <= 2, "the zero point must have 8 or 16 bits")
        shape = broadcast_shape(x.shape, scale.shape, zero_point.shape)
        return TensorType(shape, zero_point.dtype, self.quantization)

    def reference(self, x: Array, scale: Array, zero_point: Array) -> Array:
        steps = (x.astype(np.float32) / scale.astype(np.float32)).astype(np.float64)
        steps = np.nan_to_num(steps)
        away = np.trunc(steps + np.copysign(0.5, steps))
        limits = np.iinfo(zero_point.dtype)
        rounded = np.rint(steps) if self.ties is Ties.EVEN else away
        return np.asarray(np.clip(rounded + zero_point, limits.min, limits.max))

    def compute(self, x: Expr, scale: Expr, zero_point: Expr) -> Expr:
        steps = clamp(select(unequal(x, x), 0, x / scale), -(2.0**17), 2.0**17)
        rounded = maths.round_even(steps) if self.ties is Ties.EVEN else maths.round_away(steps)
        stored = cast(rounded, Scalar.INT32) + cast(zero_point, Scalar.INT32)
        return cast(clamp(stored, zero_point.type.lowest, zero_point.type.highest), zero_point.type)


@dataclass(frozen=True)
class Dequantize(Pointwise):
    """(x - zero_point) * scale, in the scale's type."""

    def infer(self, x: TensorType, scale: TensorType, zero_point: TensorType) -> TensorType:
        require_kind("f", scale)
        require(
            x.dtype.kind in "iu" and x.dtype.itemsize <= 4, "it takes integers of up to 32 bits"
        )
        require(x.dtype == zero_point.dtype, "the zero point must have the input's type")
        return TensorType(broadcast_shape(x.shape, scale.shape, zero_point.shape), scale.dtype)

    def reference(self, x: Array, scale: Array, zero_point: Array) -> Array:
        return np.asarray((x.astype(np.int64) - zero_point).astype(np.float32) * scale)

    def compute(self, x: Expr, scale: Expr, zero_point: Expr) -> Expr:
        steps = cast(x, Scalar.INT32)
        if known(zero_point) != 0:
            steps -= cast(zero_point, Scalar.INT32)
        return cast(steps, Scalar.FLOAT32) * scale
