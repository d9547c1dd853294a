"""A 32-bit stand-in for rescaling by a float64, used only where it is shown to give the same."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from sartor.ir import Array
from sartor.kernels.expr import Expr, cast, clamp, high_product, literal, shift_to_nearest
from sartor.kernels.fixed_point import I32
from sartor.ops.quantized import fixed_point

_FRACTION_BITS = 21  # of the product, which leaves room for a byte and its zero point


@dataclass(frozen=True)
class ShortProduct:
    """x is brought within ±`reach`, raised, multiplied, and shifted with ties away from zero."""

    reach: int
    raised: int
    multiplier: int

    @staticmethod
    def equal_to(ratio: float, bounds: tuple[int, int], zero_point: int) -> ShortProduct | None:
        """One that rounds x * ratio as float64 does, for all x, once stored within `bounds`.

        Both rise with x, so it is enough that they agree on either side of every step.
        """
        fraction, exponent = math.frexp(ratio)
        raised = _FRACTION_BITS + exponent
        low, high = (each - zero_point for each in bounds)
        fits = low <= high and all(abs(each) < 256 for each in (low, high, zero_point))
        if ratio <= 0 or not 0 <= raised <= _FRACTION_BITS or not fits:
            return None
        multiplier = min(round(fraction * 2**31), 2**31 - 1)
        short = ShortProduct(math.ceil(257 / ratio), raised, multiplier)
        steps = np.floor((np.arange(low, high + 2) - 0.5) / ratio).astype(np.int64)
        x = np.append(steps[:, None] + np.arange(-1, 3), [-short.reach, short.reach])
        wanted, got = fixed_point.rounded_away(x * ratio), short._evaluate(x)
        return short if np.array_equal(wanted.clip(low, high), got.clip(low, high)) else None

    def _evaluate(self, x: Array) -> Array:
        product = ((x.clip(-self.reach, self.reach) << self.raised) * self.multiplier + 2**30) >> 31
        return np.asarray((product - (product < 0) + 2 ** (_FRACTION_BITS - 1)) >> _FRACTION_BITS)

    def compute(self, x: Expr, zero_point: int) -> Expr:
        within = cast(clamp(x, -self.reach, self.reach), I32)
        product = high_product(within << self.raised, self.multiplier)
        addend = literal((2 * zero_point + 1) << (_FRACTION_BITS - 1), I32)
        shift = literal(_FRACTION_BITS, I32)
        return shift_to_nearest(product + (product >> 31), shift, zero_point, addend)
