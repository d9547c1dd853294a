"""Float32 powers that are exact wherever the true result is a float32, as 7 ** 2 and 49 ** 0.5 are.

Models cast such results to integers or compare them, so an error in the last place would show.
"""

import math

from sartor.kernels import maths
from sartor.kernels.expr import Expr, bitcast, equal, fma, known, select, unequal
from sartor.kernels.maths import I32, LN2_HIGH, LN2_LOW, absolute, floor, high_bits, sqrt

_LARGEST_LOGARITHM = 105.0  # e to this is infinite in float32, and e to its negative is 0


def power(x: Expr, y: Expr) -> Expr:
    """Returns x ** y, with C's results for zeros, infinities, NaN and negative bases."""
    if (exponent := known(y)) == -1:
        return 1 / x
    if exponent in (0.5, -0.5, -0.75):  # the last is the usual one in response normalization
        # Unlike their square roots, these powers of -0 and of -infinity are positive.
        root = select((x < 0.0) & (x > -math.inf), math.nan, sqrt(absolute(x)))
        return root if exponent == 0.5 else 1 / (root if exponent == -0.5 else root * sqrt(root))
    base = absolute(x)
    magnitude = select(equal(y, 0.0) | equal(base, 1.0), 1.0, _power_of_magnitude(base, y))
    whole = equal(floor(y), y)
    odd = whole & unequal(floor(y * 0.5) * 2.0, y)
    result = select(odd, maths.with_sign_of(x, magnitude), magnitude)
    return select((x < 0.0) & (x > -math.inf) & ~whole, math.nan, result)


def _power_of_magnitude(x: Expr, y: Expr) -> Expr:
    """Returns exp(y * log(x)) for an x that is not negative.

    The exponential multiplies the logarithm's error by up to 100. So each step keeps its result as
    the sum of two floats, a high part and a low one. The high parts have 12 bits, which makes their
    products exact whether or not the device fuses a multiply-add.
    """
    log_high, log_low = _log_in_parts(x)
    y_high = high_bits(y)
    high, low = y_high * log_high, fma(y, log_low, (y - y_high) * log_high)
    # For 0, infinity and NaN, only the sign of the logarithm is needed, or that it is NaN.
    is_regular = (x > 0.0) & (x < math.inf)
    rough = y * select(is_regular, log_high, (x - 1.0) * math.inf)
    beyond = select(rough < 0.0, 0.0, rough * math.inf)
    return select(absolute(rough) < _LARGEST_LOGARITHM, _exp_of_parts(high, low), beyond)


def _log_in_parts(x: Expr) -> tuple[Expr, Expr]:
    """Returns log(x) to about 30 bits, as a high and a low part, for a positive, finite x."""
    exponent, mantissa = maths.exponent_and_mantissa(x)
    # log(1 + u) = 2 * atanh(s), where s = u / (2 + u).
    u, inverse = mantissa - 1.0, maths.bounded_quotient(1.0, mantissa + 1.0)
    s_high, u_high = high_bits(u * inverse), high_bits(u)
    remainder = fma(s_high, u_high - u, fma(s_high, -u_high, fma(s_high, -2.0, u)))
    s_low = remainder * inverse
    s = s_high + s_low
    small = fma(exponent, LN2_LOW, fma(maths.log_series(s * s), s, s_low + s_low))
    large, lost = _fast_two_sum(exponent * LN2_HIGH, s_high + s_high)
    high = high_bits(large + small)
    return high, (large - high) + small + lost


def _exp_of_parts(high: Expr, low: Expr) -> Expr:
    """Returns exp(high + low), which is rounded only by its last addition."""
    shifted = fma(high + low, 1 / math.log(2), maths.ROUNDER)
    n = shifted - maths.ROUNDER
    r, r_low = _fast_two_sum(fma(n, -LN2_HIGH, high), fma(n, -LN2_LOW, low))
    # exp(r) = 1 + r + r * r / 2 + ..., and exp(r + r_low) is that times 1 + r_low.
    tail = maths.polynomial(r, maths.fit(maths.exp_tail, -0.347, 0.348, 5)) * (r * r)
    head = r + 1.0
    lost = r - (head - 1.0)
    result = head + (tail + fma(r_low, head + tail, lost))
    return maths.times_power_of_two(result, bitcast(shifted, I32) - maths.ROUNDER_BITS)


def _fast_two_sum(larger: Expr, smaller: Expr) -> tuple[Expr, Expr]:
    """Returns the rounded sum, and the error of that rounding."""
    total = larger + smaller
    return total, smaller - (total - larger)
