"""Turns ratios of scales into the integer multipliers and shifts that requantization uses."""

from __future__ import annotations

import numpy as np
import numpy.typing as npt

from sartor import ops
from sartor.ir import Array
from sartor.ops import Rounding
from sartor.ops.base import require
from sartor.ops.quantized.fixed_point import rounded_away

INT32, INT64 = np.dtype(np.int32), np.dtype(np.int64)


def rescaling(ratios: npt.ArrayLike, rounding: Rounding = Rounding.TWICE) -> ops.Requantize:
    """Returns the operator that multiplies by `ratios` and gives int32 without a zero point."""
    multipliers, shifts = fixed_point(ratios, rounding)
    limits = np.iinfo(INT32)
    parts = (tuple(multipliers.tolist()), tuple(shifts.tolist()))
    return ops.Requantize(*parts, INT32, (limits.min, limits.max), rounding=rounding)


def fixed_point(ratios: npt.ArrayLike, rounding: Rounding = Rounding.TWICE) -> tuple[Array, Array]:
    """Returns a multiplier and a right shift for each ratio: ratio = multiplier / 2**shift.

    A tensor that was all zeros during calibration has a tiny scale, so a ratio can be huge. It is
    then capped at one that still saturates every value but 0.
    """
    exact = np.atleast_1d(np.asarray(ratios, np.float64))
    require(not np.isnan(exact).any(), "the ratio of its scales is not a number")
    if rounding is Rounding.DOUBLE:
        # Above 2**20 every value but 0 saturates, and with a shift over 125 every result is 0.
        fractions, exponents = np.frexp(np.minimum(exact, 2.0**20))
        multipliers, shifts = np.ldexp(fractions, 53).astype(INT64), 53 - exponents
        return np.where(shifts > 125, 0, multipliers), np.minimum(shifts, 125)
    largest = 2.0**16 if rounding is Rounding.ONCE else 2.0**31 - 1
    fractions, exponents = np.frexp(np.minimum(exact, largest))
    multipliers = rounded_away(np.ldexp(fractions, 31)).astype(INT64)
    carried = multipliers == 2**31
    multipliers, shifts = multipliers >> carried, 31 - exponents - carried
    # A ratio whose shift would be too long becomes 0. Any shift is then right, and 32 is one for
    # which kernels need no extra steps.
    vanishes = (shifts > 62) | (multipliers == 0)
    multipliers, shifts = np.where(vanishes, 0, multipliers), np.where(vanishes, 32, shifts)
    if rounding is Rounding.ONCE:
        short, shifts = np.minimum((multipliers + 2**15) >> 16, 2**15 - 1), shifts - 16
        return short << np.maximum(1 - shifts, 0), np.maximum(shifts, 1)
    return multipliers, shifts
