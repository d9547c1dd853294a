"""Fixed-point arithmetic as expressions. A Qm.n number is an int32 with n bits after the point."""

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
LIMB = 31  # bits in the low part of a split number, so that the product of two fits an int64


def rounding_shift(x: Expr, shift: Term) -> Expr:
    """x / 2**shift with ties away from zero, for a shift from 1 and any x but the lowest."""
    halves = (x + (x >> (x.type.bits - 1))) >> (literal(shift, x.type) - 1)
    return halves - (halves >> 1)


def top_bit(x: Expr) -> Expr:
    """The position of the highest set bit of a positive integer, as an int32."""
    sparse = x & ~(x >> 1)  # without the second bit, the conversion cannot round up to a power of 2
    return (bitcast(cast(sparse, Scalar.FLOAT32), I32) >> 23) - 127


def reciprocal(x: Expr) -> Expr:
    """1 / (1 + x) for x from 0 up to 1, both in Q0.31, by three of Newton's steps in Q2.29."""
    half = (x >> 1) + (1 << 30)
    guess = high_product(literal(round(-32 / 17 * 2**29), I32), half) + round(48 / 17 * 2**29)
    for _ in range(3):
        guess += high_product((1 << 29) - high_product(half, guess), guess) << 2
    return select(guess >= 1 << 30, I32.highest, guess << 1)


def double_product(x: Expr, upper: Expr, lower: Expr, shift: Expr) -> Expr:
    """What rounding x * scale gives, ties away from zero, if both and their product are float64.

    The scale is (upper + lower / 2**LIMB) / 2**shift, where the limbs hold 53 bits between them
    and the shift is from 1 to 94. The product is formed exactly. Half of its last place in float64
    is then added, which carries it over a tie just where the float's own rounding would.
    """
    limbs = (cast(cast(each, U32), U64) for each in (upper, lower, shift - 1))
    size = select(x < 0, 0 - (bits := cast(x, U64 if x.type is I64 else U32)), bits)
    halves = (_long_halves if x.type is I64 else _halves)(cast(size, U64), *limbs)
    rounded = cast(minimum(halves - (halves >> 1), 1 << 30), I32)
    return select(x < 0, -rounded, rounded)


def _highest_power(x: Expr) -> Expr:
    """The highest set bit of an unsigned integer, alone."""
    return minimum(literal(1, x.type) << cast(top_bit(maximum(x, 1)), x.type), x)


def _halves(size: Expr, upper: Expr, lower: Expr, shift: Expr) -> Expr:
    low, high = size * lower, size * upper
    half_place = _highest_power(cast((high + (low >> LIMB)) >> (53 - LIMB), U32))
    return (high + ((low + cast(half_place, U64)) >> LIMB)) >> minimum(shift, 63)


def _long_halves(size: Expr, upper: Expr, lower: Expr, shift: Expr) -> Expr:
    """The product has two words here: `top`, and 62 bits below it."""
    unit = maximum(_highest_power(size) >> 52, 1)  # of the size as a float64, where ties go to even
    size = (size + ((unit - 1 + minimum(size & unit, 1)) >> 1)) & (0 - unit)
    limb, word = 2**LIMB - 1, 2 * LIMB
    low = (size & limb) * lower
    middle = (size >> LIMB) * lower + (size & limb) * upper + (low >> LIMB)
    top, rest = (size >> LIMB) * upper + (middle >> LIMB), (middle & limb) << LIMB | low & limb
    rest += _highest_power(top << (word - 53) | rest >> 53)
    top, rest = top + (rest >> word), (rest >> LIMB) & limb
    inside = (minimum(top, 2**32) << LIMB | rest) >> minimum(shift, LIMB)
    return select(shift < LIMB, inside, top >> (maximum(shift, LIMB) - LIMB))


def _raised(x: Expr, shift: Term) -> Expr:
    """x * 2**shift for an x that is not negative, or the highest int32 if that is less."""
    return select(x > literal(I32.highest, I32) >> shift, I32.highest, x << shift)


def _fraction(number: float) -> int:
    return round(number * 2**31)


def inverse_root(x: Expr) -> tuple[Expr, Expr]:
    """1 / sqrt(x) as a Q0.31 multiplier and a further right shift. An x below 1 counts as 1."""
    pairs = (top_bit(maximum(x, 2)) - 27) >> 1  # x / 4**pairs lies from 2**27 up to 2**29
    half = rounding_shift((x >> maximum(2 * pairs, 0)) << maximum(-2 * pairs, 0) >> 1, 1)
    guess = literal(1 << 28, I32)
    for _ in range(5):  # Newton's steps, in Q3.28
        cube = _raised(high_product(high_product(guess, guess), guess), 6)
        guess = (high_product(guess, 3 << 27) - high_product(cube, half)) << 3
    multiplier = high_product(guess, _fraction(0.5**0.5)) << maximum(-11 - pairs, 0)
    return select(x > 1, multiplier, I32.highest), select(x > 1, maximum(11 + pairs, 0), 0)


def logarithm(x: Expr) -> Expr:
    """From Q12.19, for x from 1 up, to Q5.26: a rational function about the nearest half octave."""
    root, fourth = _fraction(0.5**0.5), 2**0.25
    top, lower_top = top_bit(x), top_bit(high_product(x, root))
    rest = minimum(_raised(high_product(x << (30 - top), root), 1), _raised(x, 30 - lower_top))
    octaves = maximum(4 * top - 75, 4 * lower_top - 73) << 23
    offset = rest - _fraction(1 / fourth)
    middle, offset = rest - (offset >> 1), offset << 1
    size = maximum(offset, -offset)
    square = high_product(size, size)
    cubic = high_product(high_product(offset, square), _fraction(11 / 240 * fourth))
    series = offset + high_product(square, _fraction(fourth / 20)) + _fraction(2 / fourth - fourth)
    divisor = high_product(series, middle) + high_product(offset, _fraction(fourth / 4))
    part = high_product(rounding_shift(high_product(offset, rest) + cubic, 6), reciprocal(divisor))
    return (high_product(octaves, _fraction(math.log(2))) + part) << 1
