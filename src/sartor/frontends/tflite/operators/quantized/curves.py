"""The contents of tables, entry for entry as LiteRT works them out."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable

import numpy as np

from sartor import ops
from sartor.frontends.tflite.operators.quantized.scales import BYTES, Grid, fixed_point
from sartor.ir import Array, Constant, DType, TensorType, Value, apply
from sartor.ops.quantized import fixed_point as fractions
from sartor.ops.quantized.fixed_point import divided_by_power, product, rounded_away, rounded_twice

F32 = np.float32
Curve = Callable[[Array], Array]


def table(fill: Callable[..., Array], type: TensorType, *arguments: Hashable) -> Value:
    """`fill(*arguments)`, saturated. It is worked out only when a back end first needs it."""
    return Value(type, constant=Constant.derived(_filled, fill, type.dtype, *arguments))


def _filled(fill: Callable[..., Array], dtype: DType, *arguments: Hashable) -> Array:
    limits = np.iinfo(dtype)
    return np.asarray(np.clip(np.nan_to_num(fill(*arguments)), limits.min, limits.max), dtype)


def looked_up(
    x: Value, fill: Callable[..., Array], source: Grid, target: Grid, *more: Hashable
) -> Value:
    """`fill` takes the two grids, and gives the stored result for each of the source's steps."""
    type = TensorType((256**source.dtype.itemsize,), target.dtype, target.quantization)
    return apply(ops.Lookup(), x, table(fill, type, source, target, *more))


def single(function: Curve, x: Array) -> Array:
    """Correctly rounded to float32, so that no table depends on the host's own functions."""
    return np.asarray(function(x.astype(np.float64)), F32)


def _segments(curve: Curve, first: Array, last: Array, gain: Array | float) -> Array:
    """513 entries to interpolate between, each moved to halve the error in its segment's middle."""
    step = (last - first) / 512
    starts = first + np.arange(513, dtype=step.dtype) * step
    values = curve(starts) * gain
    entries = rounded_away(values[:-1])
    middles = rounded_away(curve(starts[:-1] + step / 2) * gain)
    errors = rounded_away((values[1:] + entries) / 2) - middles
    found = np.append(entries - rounded_away(errors / 2), rounded_away(curve(last) * gain))
    return np.asarray(np.clip(np.nan_to_num(found, nan=2**15), -(2**15), 2**15 - 1), np.int64)


def sampled(source: Grid, target: Grid, curve: Callable[[Array, Grid], Array]) -> Array:
    """A float32 function: at each value of a byte, or by interpolation for int16."""
    reals = source.reals()
    if source.dtype in BYTES:
        values, inverse = curve(reals, target), 1 / F32(target.scale)
        steps = np.nan_to_num(values * inverse if np.isfinite(inverse) else values / target.scale)
        return rounded_away(steps) + target.zero_point
    lowest, highest = target.steps()[[0, -1]].astype(F32) * target.scale
    entries = _segments(lambda x: curve(x, target), reals[0], reals[-1], 2**16 / (highest - lowest))
    return fractions.interpolated(np.arange(-(2**15), 2**15), entries)


def byte_distances(step: float) -> Array:
    """-step * n in Q5.26 for each n of a byte. Where that might overflow it is the lowest int32."""
    (multiplier,), (shift,) = fixed_point(min(step * 2**26, fractions.HIGHEST))
    raised = np.arange(256) << max(31 - shift, 0)
    inside = raised <= 31 * 2**26
    return np.where(inside, rounded_twice(-np.arange(256), multiplier, shift), -(2**31))


def byte_powers(step: float) -> Array:
    distances = byte_distances(step)
    return np.where(distances > -(2**31), fractions.exponential(distances), 0)


def byte_logarithms(step: float) -> Array:
    return np.asarray(np.maximum(byte_distances(step), -(2**30)))


def word_powers() -> Array:
    return _segments(np.exp, np.array(-10.0), np.array(0.0), 2.0**15)


def word_inverses() -> Array:
    return _segments(lambda x: 1 / (1 + x), np.array(0.0), np.array(1.0), 2.0**15)


def exponent_of(scale: float) -> int | None:
    """If the scale is a power of 2, give or take a little."""
    logarithm = math.log2(scale)
    return round(logarithm) if abs(logarithm - round(logarithm)) < 1e-3 else None


def word_sigmoid(source: Grid, target: Grid, is_tanh: bool) -> Array:
    """Both functions interpolate in one table, of the sigmoid at each 1/24 in Q0.16."""
    exponent = exponent_of(source.scale)
    multiplier, shift = source.scale * 3 * 2**12, 0
    if exponent == -12 or (is_tanh and exponent == -11):
        multiplier = 3 << (exponent + 12)
    else:
        while multiplier <= 32767 / 2 and shift <= 30:
            multiplier, shift = 2 * multiplier, shift + 1
    x = (source.steps() * int(min(multiplier, 2**31)) + (1 << shift >> 1)) >> shift

    exact = 2**16 / (1 + np.exp(-np.arange(513) / 48))
    knots = exact[:-1:2] + (exact[1::2] - (exact[:-1:2] + exact[2::2]) / 2) / 2
    knots = np.append(np.rint(knots[:-1]), 2**16 - 1).astype(np.int64)
    bits = 8 if is_tanh else 9
    segment, offset = np.divmod(np.abs(x), 2**bits)
    first, second = (knots.take(segment + side, mode="clip") for side in (0, 1))
    values = (first << bits) + offset * (second - first)
    if is_tanh:
        values = np.where(segment < 255, values, (2**16 - 1) << 8) - 2**23
        return np.asarray(np.where(x >= 0, values + 2**7, 2**7 - 1 - values) >> 8)
    values = np.where(segment < 255, values, (2**15 - 1) << 10)
    return np.where(x >= 0, values + 2**9, 2**25 + 2**9 - 1 - values) >> 10


def hard_swish(source: Grid, target: Grid) -> Array:
    """In Q0.15: the input on the output's scale, times a gate that goes from 0 to 1."""
    fine, x = F32(source.scale) / 128, source.steps() * 128
    (slope, gain), (slope_shift, gain_shift) = fixed_point(
        [fine / F32(3 / 2**15), fine / target.scale], ops.Rounding.ONCE
    )

    def saturated(values: Array) -> Array:
        return np.asarray(np.clip(values, -(2**15), 2**15 - 1))

    if slope_shift < 15:
        gate = saturated(2 * product(saturated(x << min(14 - slope_shift, 32)), slope << 16))
    else:
        gate = divided_by_power(product(x, slope << 16), slope_shift - 15)
    gated = np.trunc(((gate + 2**15) >> 1) * product(x, gain << 16) / 2**15).astype(np.int64)
    return divided_by_power(gated, gain_shift - 15) + target.zero_point


def byte_inverse_root(source: Grid, target: Grid) -> Array:
    """Zero and what lies below it give the highest value."""
    steps = source.steps()
    multiplier, shift = fractions.inverse_root(steps)
    roots = rounded_twice(np.ones_like(steps), multiplier, shift - 20)
    (multiplier,), (shift,) = fixed_point(1 / (math.sqrt(source.scale) * target.scale))
    places = min(int(shift) + 20, 62) if shift else 0  # a vast ratio stays one that saturates
    stored = rounded_twice(roots, multiplier, places) + target.zero_point
    return np.where(steps > 0, stored, 255)


def root(source: Grid, target: Grid) -> Array:
    reals = np.maximum(source.reals(), 0)
    return np.asarray(
        np.trunc(np.sqrt(reals) / target.scale).astype(np.float64) + target.zero_point
    )


def rescaled_in_floats(source: Grid, target: Grid) -> Array:
    ratio = source.scale * (1 / F32(target.scale))
    if not ratio < 2**16:  # float32 could overflow, and every step but 0 saturates
        return source.steps() * min(source.scale / target.scale, 2**16) + target.zero_point
    stored = (source.steps() + source.zero_point).astype(F32)
    return rounded_away(stored * ratio - source.zero_point * ratio) + target.zero_point
