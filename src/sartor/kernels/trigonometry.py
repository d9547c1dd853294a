"""Circular and hyperbolic functions of float32, as kernel expressions.

Like those of `maths`, each is within a few units in the last place, and passes NaN and infinity as
C does.
"""

import math

from sartor.kernels.expr import Expr, bitcast, cast, equal, fma, literal, maximum, select, unequal
from sartor.kernels.maths import (
    F32,
    I32,
    absolute,
    exp,
    expm1_of_negative,
    fit,
    log,
    log1p,
    polynomial,
    sqrt,
    with_sign_of,
)
from sartor.kernels.scalar import Scalar

U64 = Scalar.UINT64
_TURNS_IN_A_RADIAN = 0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10E4107F9458EAF7  # times 2**232
_HUGE = 2.0**30  # from here on, x * x + 1 and x * x - 1 round to x * x


def _quadrant_and_rest(magnitude: Expr) -> tuple[Expr, Expr]:
    """Reduces an angle to the nearest count of quarter turns, modulo 4, and the angle left over.

    This is Payne and Hanek's reduction. The mantissa is multiplied by just those 64 bits of 1 / 2pi
    that give the fraction of a turn, so the largest float is reduced as well as the smallest.
    """
    bits = bitcast(magnitude, I32)
    place = cast(maximum((bits >> 23) - 126, 0), U64)
    words = [literal(_TURNS_IN_A_RADIAN >> shift, U64) for shift in (192, 128, 64, 0)]
    high, low = (
        select(place < 64, first, select(place < 128, second, third))
        for first, second, third in (words[:3], words[1:])
    )
    window = (high << (place & 63)) | ((low >> 1) >> (~place & 63))
    turn = cast((bits & 0x7FFFFF) | 0x800000, U64) * window
    coarse, fine = cast(turn >> 30, I32), cast(turn >> 6, I32) & 0xFFFFFF
    rest = fma(cast(fine, F32), 2.0**-24, cast(coarse, F32)) * (math.pi * 2.0**-33)
    small = magnitude < 0.75
    quadrant = select(small, 0, cast((turn + (1 << 61)) >> 62, I32))
    return quadrant, select(small, magnitude, select(magnitude < math.inf, rest, math.nan))


def _sin_tail(square: float) -> float:
    return (math.sin(math.sqrt(square)) / math.sqrt(square) - 1) / square


def _cos_tail(square: float) -> float:
    return (math.cos(math.sqrt(square)) - 1) / square


def _sine(x: Expr, quarters: int) -> Expr:
    """Returns the sine of abs(x) plus this many quarter turns."""
    quadrant, rest = _quadrant_and_rest(absolute(x))
    quadrant, square = quadrant + quarters, rest * rest
    odd = fma(polynomial(square, fit(_sin_tail, 0.0, 0.62, 3)) * square, rest, rest)
    even = fma(polynomial(square, fit(_cos_tail, 0.0, 0.62, 3)), square, 1.0)
    value = select(equal(quadrant & 1, 0), odd, even)
    return select(equal(quadrant & 2, 0), value, -value)


def sin(x: Expr) -> Expr:
    return _sine(x, 0) * with_sign_of(x, literal(1, F32))


def cos(x: Expr) -> Expr:
    return _sine(x, 1)


def tan(x: Expr) -> Expr:
    return sin(x) / cos(x)


def _atan_tail(square: float) -> float:
    return (math.atan(math.sqrt(square)) / math.sqrt(square) - 1) / square


def atan2(y: Expr, x: Expr) -> Expr:
    rise, run = absolute(y), absolute(x)
    steep = rise > run
    slope = select(steep, run, rise) / select(steep, rise, run)
    slope = select(equal(rise, run), cast(rise > 0.0, F32), slope)  # two zeros, or two infinities
    square = slope * slope
    angle = fma(polynomial(square, fit(_atan_tail, 0.0, 1.0, 8)) * square, slope, slope)
    angle = select(steep, math.pi / 2 - angle, angle)
    return with_sign_of(y, select(bitcast(x, I32) < 0, math.pi - angle, angle))


def atan(x: Expr) -> Expr:
    return atan2(x, literal(1, F32))


def asin(x: Expr) -> Expr:
    return atan2(x, sqrt((1.0 - x) * (1.0 + x)))


def acos(x: Expr) -> Expr:
    return atan2(sqrt((1.0 - x) * (1.0 + x)), x)


def _half_exp(x: Expr) -> Expr:
    """Returns exp(x) / 2, also for the x at which exp(x) itself just overflows."""
    root = exp(x * 0.5)
    return root * 0.5 * root


def sinh(x: Expr) -> Expr:
    magnitude = absolute(x)
    return with_sign_of(x, _half_exp(magnitude) * absolute(expm1_of_negative(magnitude * -2.0)))


def cosh(x: Expr) -> Expr:
    half = _half_exp(absolute(x))
    return half + 0.25 / half


def asinh(x: Expr) -> Expr:
    magnitude = absolute(x)
    near = log1p(magnitude + magnitude * magnitude / (1.0 + sqrt(fma(magnitude, magnitude, 1.0))))
    return with_sign_of(x, select(magnitude < _HUGE, near, log(magnitude) + math.log(2)))


def acosh(x: Expr) -> Expr:
    near = log1p((x - 1.0) + sqrt((x - 1.0) * (x + 1.0)))
    return select(x < 1.0, math.nan, select(x < _HUGE, near, log(x) + math.log(2)))


def atanh(x: Expr) -> Expr:
    magnitude = absolute(x)
    inside = log1p((magnitude + magnitude) / (1.0 - magnitude)) * 0.5
    return select((magnitude > 1.0) | unequal(x, x), math.nan, with_sign_of(x, inside))
