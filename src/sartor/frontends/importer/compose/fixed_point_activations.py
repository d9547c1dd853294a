"""The sigmoid and tanh of an integer LSTM, bit for bit as gemmlowp's 16-bit arithmetic gives them.

Inputs are int16 with some bits before the point, and results are in Q0.15.
"""

from __future__ import annotations

import math

import numpy as np

from sartor import ops
from sartor.ir import Array, Constant, TensorType, Value, apply
from sartor.ops.quantized.fixed_point import divided_by_power

ONE = 2**15 - 1
_EVERY = np.arange(-(2**15), 2**15)


def _saturated(x: Array) -> Array:
    return np.asarray(np.clip(x, -(2**15), ONE))


def _product(a: Array | int, b: Array | int) -> Array:
    return np.asarray((np.asarray(a, np.int64) * b + 2**14) >> 15)


def _fraction(number: float) -> int:
    return round(number * 2**15)


def _decay(size: Array, whole_bits: int) -> Array:
    """exp(-size): a series about -1/8, then a factor for each high bit."""
    point = 15 - whole_bits
    quarter = 1 << (point - 2)
    rest = -size % quarter - quarter
    y = (rest << whole_bits) + 2**12
    square = _product(y, y)
    higher = divided_by_power(_product(square, square), 2) + _product(square, y)
    series = y + divided_by_power(_product(higher, _fraction(1 / 3)) + square, 1)
    centre = _fraction(math.exp(-1 / 8))
    result = _saturated(centre + _product(centre, series))
    for power in range(-2, min(whole_bits, 5)):
        scaled = _product(result, _fraction(math.exp(-(2.0**power))))
        result = np.where((rest + size) & (1 << (point + power)), scaled, result)
    return np.where(size > 32 << point, 0, result)


def _twice_inverse(x: Array) -> Array:
    """2 / (1 + x) in Q2.13, by Newton's steps."""
    half = (x + ONE + 1) // 2
    guess = _fraction(48 / 17 / 4) + _product(half, _fraction(-32 / 17 / 4))
    for _ in range(3):
        guess = guess + 4 * _product(guess, 2**13 - _product(half, guess))
    return guess


def _sigmoids() -> Array:
    above = _saturated(2 * _twice_inverse(_decay(np.abs(_EVERY), 3)))
    return np.select([_EVERY > 0, _EVERY < 0], [above, ONE - above], 2**14).astype(np.int16)


def _tanhs(whole_bits: int, factor: int) -> Array:
    x = _saturated(_EVERY * factor)
    above = _saturated(4 * (_twice_inverse(_decay(np.abs(x), whole_bits + 1)) - 2**13))
    return np.asarray(np.sign(x) * above, np.int16)


def _looked_up(x: Value, table: Constant) -> Value:
    return apply(ops.Lookup(), x, Value(TensorType((2**16,), np.dtype(np.int16)), constant=table))


def sigmoid(x: Value) -> Value:
    """Of Q3.12."""
    return _looked_up(x, Constant.derived(_sigmoids))


def tanh(x: Value, whole_bits: int = 3, factor: int = 1) -> Value:
    """`x` is first multiplied by `factor`, and saturated."""
    return _looked_up(x, Constant.derived(_tanhs, whole_bits, factor))
