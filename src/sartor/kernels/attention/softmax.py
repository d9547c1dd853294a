"""The arithmetic of the running softmax, which all the schedules for attention share.

A schedule takes the keys a block at a time. For each query it keeps the *peak*, which is the
greatest score so far, the *total* of the weights exp(score - peak), and the *sums* of the weighted
values. When a block raises the peak, the total and the sums are scaled down to match. The result is
the sums over the total, so no more than one block of scores is ever in memory.
"""

from __future__ import annotations

import math

from sartor.kernels import maths
from sartor.kernels.builder import Builder
from sartor.kernels.expr import (
    Expr,
    Size,
    bitcast,
    cast,
    fma,
    maximum,
)
from sartor.kernels.maths import F32, I32
from sartor.kernels.routines.base import as_float

# A peak starts at the lowest finite float. From -inf, a score of -inf would get the weight NaN.
FIRST_PEAK = -(2 - 2.0**-23) * 2.0**127
NEGLIGIBLE = 104.0  # a score this far below the peak has the weight 0 in float32


def _power_tail(r: float) -> float:
    """Returns the t for which 2**r = 1 + t * r."""
    return math.expm1(r * math.log(2)) / r


class Weigher:
    """Turns scores into weights.

    All weights are divided by a power of two that is no less than the number of keys. Their total
    then stays below 1, so the sums overflow only where the result does.
    """

    def __init__(self, k: Builder, keys: Size) -> None:
        exponent = (bitcast(as_float(maximum(keys, 1)), I32) >> 23) - 126
        bias = cast(127 - exponent, F32)
        self._rounder, self._floor = k.let(bias + maths.ROUNDER), k.let(bias * -math.log(2))

    def __call__(self, score: Expr, peak: Expr) -> Expr:
        x = maximum(score - peak, self._floor)  # there, the exponent's bits are all 0
        shifted = fma(x, 1 / math.log(2), self._rounder)
        fraction = fma(x, 1 / math.log(2), self._rounder - shifted)
        power = maths.polynomial(fraction, [1.0, *maths.fit(_power_tail, -0.5, 0.501, 4)])
        return power * bitcast(bitcast(shifted, I32) << 23, F32)


def decay(peak: Expr, raised: Expr) -> Expr:
    """Returns the factor for the total and the sums, when the peak is raised."""
    return maths.exp_of_negative(peak - raised)
