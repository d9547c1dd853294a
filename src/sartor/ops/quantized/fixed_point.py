"""Fixed-point arithmetic in NumPy's int64, for references and for filling lookup tables.

A Qm.n number is an int32 with n bits after the point. `kernels.fixed_point` has the counterparts
that kernels use.
"""

from __future__ import annotations

import math

import numpy as np

from sartor.ir import Array

HIGHEST = 2**31 - 1
# An interpolated table has an entry for every 2**7th value of int16, and one more at its end.
SEGMENT_BITS = 7


def rounded_away(x: Array) -> Array:
    """Rounds floats to whole numbers, with ties away from zero."""
    whole = np.trunc(x)
    return np.asarray(whole + np.trunc(2 * (x - whole)))


def divided_by_power(x: Array, shift: Array | int) -> Array:
    """Returns x / 2**shift, with ties away from zero."""
    return np.asarray(np.sign(x) * ((np.abs(x) + (np.int64(1) << shift >> 1)) >> shift))


def fraction(number: float) -> int:
    """Returns a number in Q0.31."""
    return round(number * 2**31)


def product(a: Array | int, b: Array | int) -> Array:
    """Returns a * b / 2**31 with ties up, which is the rounding doubling high multiply."""
    return np.asarray((np.asarray(a, np.int64) * b + 2**30) // 2**31)


def rounded_twice(x: Array, multiplier: Array | int, shift: Array | int) -> Array:
    """Returns x * multiplier / 2**shift, rounded as `Rounding.TWICE` describes."""
    raised = (x.astype(np.int64) << np.maximum(31 - shift, 0)).astype(np.int32)
    raised = np.where(shift == 0, np.sign(x).astype(np.int64) * HIGHEST, raised)
    return divided_by_power(product(raised, multiplier), np.maximum(shift - 31, 0))


def bit_length(x: Array) -> Array:
    return np.asarray(np.frexp(x)[1], np.int64)


def inverse(x: Array) -> Array:
    """Scales a positive int32 by a power of 2 to lie in [1, 2), and returns 1 / that in Q0.31."""
    half = x << (31 - bit_length(x))
    guess = 1515870810 + product(half, -1010580540)  # 48/17 - 32/17 * half, in Q2.29
    for _ in range(3):
        guess = guess + 4 * product(guess, 2**29 - product(half, guess))
    return np.asarray(np.minimum(2 * guess, HIGHEST))


def inverse_root(x: Array) -> tuple[Array, Array]:
    """Returns 1 / sqrt(x) as a multiplier and a shift for `rounded_twice`.

    An x below 1 counts as 1.
    """
    safe = np.maximum(x.astype(np.int64), 2)
    pairs = (29 - bit_length(safe)) // 2
    half = divided_by_power(np.ldexp(safe, 2 * pairs - 1).astype(np.int64), 1)
    guess = np.full_like(safe, 2**28)
    for _ in range(5):
        cube = np.minimum(64 * product(product(guess, guess), guess), HIGHEST)
        guess = 8 * (product(guess, 3 * 2**27) - product(half, cube))
    multiplier = product(guess, fraction(math.sqrt(0.5))) << np.maximum(pairs - 11, 0)
    return np.where(x > 1, multiplier, HIGHEST), np.where(x > 1, np.maximum(42 - pairs, 31), 31)


def exponential(x: Array) -> Array:
    """Returns exp(x) in Q0.31, for an x of at most 0 in Q5.26.

    A Taylor series around -1/8 covers the low bits of x, and each high bit then adds a factor.
    """
    rest = x % 2**24 - 2**24
    y = rest * 32 + 2**28
    square = product(y, y)
    quartic = divided_by_power(product(square, square), 2)
    higher = product(quartic + product(square, y), fraction(1 / 3)) + square
    centre = fraction(math.exp(-1 / 8))
    result = centre + product(y + divided_by_power(higher, 1), centre)
    for power in range(-2, 5):
        scaled = product(result, fraction(math.exp(-(2.0**power))))
        result = np.where((rest - x) & (1 << (26 + power)), scaled, result)
    return np.where(x == 0, HIGHEST, result)


def logarithm(x: Array) -> Array:
    """Returns log(x) in Q5.26, for an x of at least 1 in Q12.19."""
    bits, fewer_bits = bit_length(x), bit_length(product(x, 1518500250))  # times sqrt(1/2)
    candidates = (2 * product(x << (31 - bits), 1518500250), x << (31 - fewer_bits))
    r = np.minimum(np.minimum(*candidates), HIGHEST)
    octaves = np.maximum((bits - 20) * 2**25 + 2**23, (fewer_bits - 19) * 2**25 - 2**23)
    p, q = divided_by_power(r + 1805811301, 1), 2 * (r - 1805811301)  # about 2**-0.25
    square = product(q, q)
    above = product(q, r) + product(product(q, square), 117049297)
    below = product(p, 1057819769 + q + product(square, 127690142)) + product(q, 638450708)
    part = product(divided_by_power(above, 6), inverse((below + 2**31) // 2))
    return np.asarray(2 * (product(octaves, 1488522236) + part))  # octaves times log(2)


def interpolated(x: Array, table: Array) -> Array:
    """Looks up an x in the range of int16, interpolating between the table's 513 entries."""
    segment, offset = np.divmod(x.astype(np.int64) + 2**15, 2**SEGMENT_BITS)
    first, second = table[segment].astype(np.int64), table[segment + 1]
    return np.asarray(first + ((second - first) * offset + 64) // 2**SEGMENT_BITS)
