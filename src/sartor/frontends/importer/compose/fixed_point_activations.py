"""The sigmoid and tanh of an integer LSTM, bit for bit as in gemmlowp's 16-bit arithmetic.

Each is computed here for all 65,536 inputs, and becomes a lookup table in the graph. Inputs are
int16 in fixed point: Qm.n has m integer bits and n fractional bits. Results are in Q0.15.
"""

from __future__ import annotations

import math

import numpy as np

from sartor import ops
from sartor.ir import Array, Constant, TensorType, Value, apply
from sartor.ops.quantized.fixed_point import divided_by_power

ONE = 2**15 - 1
_ALL_INT16 = np.arange(-(2**15), 2**15)


def _saturated(x: Array) -> Array:
    return np.asarray(np.clip(x, -(2**15), ONE))


def _multiply_q15(a: Array | int, b: Array | int) -> Array:
    return np.asarray((np.asarray(a, np.int64) * b + 2**14) >> 15)


def _q15(number: float) -> int:
    return round(number * 2**15)


def _exp_of_negative(magnitude: Array, integer_bits: int) -> Array:
    """Computes exp(-magnitude): a Taylor series around -1/8, times a factor for each high bit."""
    point = 15 - integer_bits
    quarter = 1 << (point - 2)
    rest = -magnitude % quarter - quarter
    y = (rest << integer_bits) + 2**12
    square = _multiply_q15(y, y)
    higher = divided_by_power(_multiply_q15(square, square), 2) + _multiply_q15(square, y)
    series = y + divided_by_power(_multiply_q15(higher, _q15(1 / 3)) + square, 1)
    centre = _q15(math.exp(-1 / 8))
    result = _saturated(centre + _multiply_q15(centre, series))
    for power in range(-2, min(integer_bits, 5)):
        scaled = _multiply_q15(result, _q15(math.exp(-(2.0**power))))
        result = np.where((rest + magnitude) & (1 << (point + power)), scaled, result)
    return np.where(magnitude > 32 << point, 0, result)


def _twice_inverse(x: Array) -> Array:
    """Computes 2 / (1 + x) in Q2.13, by three steps of Newton's method."""
    half = (x + ONE + 1) // 2
    guess = _q15(48 / 17 / 4) + _multiply_q15(half, _q15(-32 / 17 / 4))
    for _ in range(3):
        guess = guess + 4 * _multiply_q15(guess, 2**13 - _multiply_q15(half, guess))
    return guess


def _sigmoid_table() -> Array:
    above = _saturated(2 * _twice_inverse(_exp_of_negative(np.abs(_ALL_INT16), 3)))
    return np.select([_ALL_INT16 > 0, _ALL_INT16 < 0], [above, ONE - above], 2**14).astype(np.int16)


def _tanh_table(integer_bits: int, factor: int) -> Array:
    x = _saturated(_ALL_INT16 * factor)
    above = _saturated(4 * (_twice_inverse(_exp_of_negative(np.abs(x), integer_bits + 1)) - 2**13))
    return np.asarray(np.sign(x) * above, np.int16)


def _looked_up(x: Value, table: Constant) -> Value:
    return apply(ops.Lookup(), x, Value(TensorType((2**16,), np.dtype(np.int16)), constant=table))


def sigmoid(x: Value) -> Value:
    """Applies the sigmoid to `x`, which is in Q3.12."""
    return _looked_up(x, Constant.derived(_sigmoid_table))


def tanh(x: Value, integer_bits: int = 3, factor: int = 1) -> Value:
    """Applies tanh to `x`, after multiplying it by `factor` with saturation."""
    return _looked_up(x, Constant.derived(_tanh_table, integer_bits, factor))
