"""Fixed-point arithmetic as expressions. A Qm.n number is an int32 with n bits after the point."""

from __future__ import annotations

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

I32, I64 = Scalar.INT32, Scalar.INT64
LIMB = 31  # bits in the low part of a split number, so that the product of two fits an int64
MOST_MAGNITUDE = 2**41 - 1  # of what `double_product` multiplies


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
    """What rounding x * scale gives, ties away from zero, if that product is itself a float64.

    The scale is (upper + lower / 2**LIMB) / 2**shift, where the limbs hold 53 bits between them
    and the shift is from 1 to 63. The product is formed exactly. Half of its last place in float64
    is then added, which carries it over a tie just where the float's own rounding would.
    """
    wide = cast(x, I64)
    upper, lower, shift = (cast(cast(each, Scalar.UINT32), I64) for each in (upper, lower, shift))
    size = maximum(wide, -wide)
    if x.type is I64:
        size = minimum(size, MOST_MAGNITUDE)
        low = (size & (2**LIMB - 1)) * lower
        high = size * upper + (size >> LIMB) * lower
    else:
        size &= 2**32 - 1  # changes nothing, but lets a compiler use 32-bit multiplies
        low, high = size * lower, size * upper
    excess = (high + (low >> LIMB)) >> (53 - LIMB)
    position = top_bit(maximum(excess if x.type is I64 else cast(excess, I32), 1))
    half_place = minimum(literal(1, I64) << cast(position, I64), excess)
    halves = (high + ((low + half_place) >> LIMB)) >> (shift - 1)
    rounded = cast(minimum(halves - (halves >> 1), 1 << 30), I32)
    return select(x < 0, -rounded, rounded)
