"""Fixed-point arithmetic as kernel expressions.

A Qm.n number is an int32 with n bits after the point. `ops.quantized.fixed_point` has the NumPy
counterparts, which references use.
"""

from __future__ import annotations

import math

from sartor.kernels.expr import (
    Expr,
    Term,
    bitcast,
    cast,
    high_product,
    literal,
    maximum,
    minimum,
    select,
)
from sartor.kernels.scalar import Scalar

I32, I64, U32, U64 = Scalar.INT32, Scalar.INT64, Scalar.UINT32, Scalar.UINT64
# A wide number is split into limbs of this many bits, so that the product of two fits an int64.
LIMB = 31


def rounding_shift(x: Expr, shift: Term) -> Expr:
    """Returns x / 2**shift with ties away from zero.

    The shift must be at least 1, and x must not be the lowest value of its type.
    """
    halves = (x + (x >> (x.type.bits - 1))) >> (literal(shift, x.type) - 1)
    return halves - (halves >> 1)


def top_bit(x: Expr) -> Expr:
    """Returns the position of the highest set bit of a positive integer, as an int32."""
    sparse = x & ~(x >> 1)  # without the second bit, the conversion cannot round up to a power of 2
    return (bitcast(cast(sparse, Scalar.FLOAT32), I32) >> 23) - 127


def reciprocal(x: Expr) -> Expr:
    """Returns 1 / (1 + x) for 0 <= x < 1, both in Q0.31, by three Newton steps in Q2.29."""
    half = (x >> 1) + (1 << 30)
    guess = high_product(literal(round(-32 / 17 * 2**29), I32), half) + round(48 / 17 * 2**29)
    for _ in range(3):
        guess += high_product((1 << 29) - high_product(half, guess), guess) << 2
    return select(guess >= 1 << 30, I32.highest, guess << 1)


def double_product(x: Expr, upper: Expr, lower: Expr, shift: Expr) -> Expr:
    """Returns x * scale as float64 would compute it, rounded with ties away from zero.

    It uses integers, since kernels have no float64. The scale is (upper + lower / 2**LIMB) /
    2**shift, where the limbs hold 53 bits between them and the shift is from 1 to 94. The product
    is formed exactly. Half of its last place in float64 is then added, which carries it over a tie
    just where the float's own rounding would.
    """
    limbs = (cast(cast(each, U32), U64) for each in (upper, lower, shift - 1))
    magnitude = select(x < 0, 0 - (bits := cast(x, U64 if x.type is I64 else U32)), bits)
    halves = (_doubled_product_64 if x.type is I64 else _doubled_product_32)(
        cast(magnitude, U64), *limbs
    )
    rounded = cast(minimum(halves - (halves >> 1), 1 << 30), I32)
    return select(x < 0, -rounded, rounded)


def _highest_power(x: Expr) -> Expr:
    """Returns an unsigned integer with all but its highest set bit cleared."""
    return minimum(literal(1, x.type) << cast(top_bit(maximum(x, 1)), x.type), x)


def _doubled_product_32(magnitude: Expr, upper: Expr, lower: Expr, shift: Expr) -> Expr:
    """Returns twice the product of `double_product`, rounded down, for a 32-bit magnitude."""
    low, high = magnitude * lower, magnitude * upper
    half_place = _highest_power(cast((high + (low >> LIMB)) >> (53 - LIMB), U32))
    return (high + ((low + cast(half_place, U64)) >> LIMB)) >> minimum(shift, 63)


def _doubled_product_64(magnitude: Expr, upper: Expr, lower: Expr, shift: Expr) -> Expr:
    """Does what `_doubled_product_32` does, for a 64-bit magnitude.

    The product then takes two words: `top`, and the 62 bits below it.
    """
    # First round the magnitude to a float64's 53 bits, with ties to even.
    unit = maximum(_highest_power(magnitude) >> 52, 1)
    magnitude = (magnitude + ((unit - 1 + minimum(magnitude & unit, 1)) >> 1)) & (0 - unit)
    limb, word = 2**LIMB - 1, 2 * LIMB
    low = (magnitude & limb) * lower
    middle = (magnitude >> LIMB) * lower + (magnitude & limb) * upper + (low >> LIMB)
    top, rest = (magnitude >> LIMB) * upper + (middle >> LIMB), (middle & limb) << LIMB | low & limb
    rest += _highest_power(top << (word - 53) | rest >> 53)
    top, rest = top + (rest >> word), (rest >> LIMB) & limb
    inside = (minimum(top, 2**32) << LIMB | rest) >> minimum(shift, LIMB)
    return select(shift < LIMB, inside, top >> (maximum(shift, LIMB) - LIMB))


def _saturating_shift_left(x: Expr, shift: Term) -> Expr:
    """Returns x * 2**shift, saturated to int32, for an x that is not negative."""
    return select(x > literal(I32.highest, I32) >> shift, I32.highest, x << shift)


def _fraction(number: float) -> int:
    """Returns a number in Q0.31."""
    return round(number * 2**31)


def inverse_root(x: Expr) -> tuple[Expr, Expr]:
    """Returns 1 / sqrt(x) as a Q0.31 multiplier and a right shift. An x below 1 counts as 1."""
    pairs = (top_bit(maximum(x, 2)) - 27) >> 1  # x / 4**pairs lies from 2**27 up to 2**29
    half = rounding_shift((x >> maximum(2 * pairs, 0)) << maximum(-2 * pairs, 0) >> 1, 1)
    guess = literal(1 << 28, I32)
    for _ in range(5):  # Newton's steps, in Q3.28
        cube = _saturating_shift_left(high_product(high_product(guess, guess), guess), 6)
        guess = (high_product(guess, 3 << 27) - high_product(cube, half)) << 3
    multiplier = high_product(guess, _fraction(0.5**0.5)) << maximum(-11 - pairs, 0)
    return select(x > 1, multiplier, I32.highest), select(x > 1, maximum(11 + pairs, 0), 0)


def logarithm(x: Expr) -> Expr:
    """Returns log(x) in Q5.26, for an x of at least 1 in Q12.19.

    It evaluates a rational function around the nearest half octave, which is a factor of sqrt(2).
    """
    root, fourth = _fraction(0.5**0.5), 2**0.25
    top, lower_top = top_bit(x), top_bit(high_product(x, root))
    rest = minimum(
        _saturating_shift_left(high_product(x << (30 - top), root), 1),
        _saturating_shift_left(x, 30 - lower_top),
    )
    octaves = maximum(4 * top - 75, 4 * lower_top - 73) << 23
    offset = rest - _fraction(1 / fourth)
    middle, offset = rest - (offset >> 1), offset << 1
    magnitude = maximum(offset, -offset)
    square = high_product(magnitude, magnitude)
    cubic = high_product(high_product(offset, square), _fraction(11 / 240 * fourth))
    series = offset + high_product(square, _fraction(fourth / 20)) + _fraction(2 / fourth - fourth)
    divisor = high_product(series, middle) + high_product(offset, _fraction(fourth / 4))
    part = high_product(rounding_shift(high_product(offset, rest) + cubic, 6), reciprocal(divisor))
    return (high_product(octaves, _fraction(math.log(2))) + part) << 1
