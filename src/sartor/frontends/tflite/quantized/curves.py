"""The contents of tables, entry for entry as LiteRT works them out."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable

import numpy as np

from sartor.frontends.tflite.quantized.scales import fixed_point
from sartor.ir import Array, Constant, DType, Quantization, TensorType, Value
from sartor.ops.fixed_point import divided_by_power, fraction_product, rounded_away


def table(
    fill: Callable[..., Array],
    entries: int,
    dtype: DType,
    *arguments: Hashable,
    quantization: Quantization | None = None,
) -> Value:
    contents = Constant.derived(_filled, fill, dtype, *arguments)
    return Value(TensorType((entries,), dtype, quantization), constant=contents)


def _filled(fill: Callable[..., Array], dtype: DType, *arguments: Hashable) -> Array:
    limits = np.iinfo(dtype)
    return np.asarray(np.clip(fill(*arguments), limits.min, limits.max), dtype)


def _fraction(number: float) -> int:
    return round(number * 2**31)


def _exp_of_negative(x: Array) -> Array:
    """From Q5.26 to Q0.31: a series about -1/8 for the last quarter, then a factor for each bit."""
    rest = x % 2**24 - 2**24
    y = rest * 32 + 2**28
    square = fraction_product(y, y)
    quartic = divided_by_power(fraction_product(square, square), 2)
    higher = fraction_product(quartic + fraction_product(square, y), _fraction(1 / 3)) + square
    centre = _fraction(math.exp(-1 / 8))
    result = centre + fraction_product(y + divided_by_power(higher, 1), centre)
    for power in range(-2, 5):
        scaled = fraction_product(result, _fraction(math.exp(-(2.0**power))))
        result = np.where((rest - x) & (1 << (26 + power)), scaled, result)
    return np.where(x == 0, 2**31 - 1, result)


def byte_powers(step: float) -> Array:
    """exp(-step * n) in Q0.31 for each n of a byte, and 0 where the argument might leave Q5.26."""
    (multiplier,), (shift,) = fixed_point(min(step * 2**26, 2**31 - 1))
    raised = np.arange(256) << max(31 - shift, 0)
    inside = raised <= 31 * 2**26
    powers = _exp_of_negative(fraction_product(np.where(inside, -raised, 0), multiplier))
    return np.where(inside, powers, 0)


def segments(
    function: Callable[[Array], Array],
    first: Array | float,
    last: Array | float,
    gain: Array | float,
) -> Array:
    """513 entries to interpolate between, each moved to halve the error in its segment's middle."""
    step = (last - first) / 512
    starts = first + np.arange(513, dtype=np.asarray(step).dtype) * step
    values = function(starts) * gain
    entries = rounded_away(values[:-1])
    middles = rounded_away(function(starts[:-1] + step / 2) * gain)
    errors = rounded_away((values[1:] + entries) / 2) - middles
    end = rounded_away(function(np.asarray(last)) * gain)
    return np.append(entries - rounded_away(errors / 2), end)


def word_powers() -> Array:
    return segments(np.exp, -10.0, 0.0, 2.0**15)


def word_inverses() -> Array:
    return segments(lambda x: 1 / (1 + x), 0.0, 1.0, 2.0**15)
