"""Softmax and its kin, over the last axis of stored values, in integers alone."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sartor.ir import Array, DType, Quantization, TensorType
from sartor.kernels.expr import Expr, cast, clamp, high_product, literal, maximum, minimum, select
from sartor.kernels.fixed_point import (
    I32,
    I64,
    inverse_root,
    logarithm,
    reciprocal,
    rounding_shift,
    top_bit,
)
from sartor.kernels.primitives import Combine, Fold, Primitive, Reduce, axes, folded
from sartor.kernels.tensor import Operand, Target
from sartor.ops.base import Lowerable, require
from sartor.ops.quantized import fixed_point
from sartor.ops.quantized.lookup import entry, interpolate, require_table
from sartor.ops.quantized.requantize import Requantize, centred, require_integers

_LOG_2 = round(math.log(2) * 2**26)  # in Q5.26
_MOST_HALVINGS = 11  # of a sum whose logarithm is taken, which then stays below 16


def _along_rows(x: Operand, output: Target, folds: tuple[Fold, ...], result: Expr) -> Primitive:
    at = axes(x.shape)
    reduced = tuple(axis == len(at) - 1 for axis in range(len(at)))
    return Reduce(x.shape, reduced, folds, output.store(at, cast(result, output.element)))


def _require_byte_rows(x: TensorType, *tables: TensorType) -> None:
    require_integers(x, bits=8)
    require(x.rank > 0, "the input has no axis")
    for table in tables:
        require_table(table, 256)


def _summed_powers(x: Array, powers: Array) -> tuple[Array, Array, Array]:
    """How far each value lies below its row's peak, and the sum of their powers in Q12.19.

    A sum of 4096 or more is halved until it fits. The last result is the number of those halvings.
    """
    x = x.astype(np.int64)
    below = x.max(-1, keepdims=True, initial=-128) - x
    total = fixed_point.divided_by_power(powers[below].astype(np.int64), 12).sum(-1, keepdims=True)
    halvings = fixed_point.bit_length(total >> 31)
    return below, np.maximum(total >> halvings, 2**19), halvings


def _sum_powers(x: Operand, powers: Operand) -> tuple[Expr, Expr, Expr, tuple[Fold, ...]]:
    """The same as expressions, and the folds that they need."""
    value = cast(x[axes(x.shape)], I32)
    below = (folded(I32, 0) - value) & 255
    wide = I32 if x.shape[-1] < 2**12 else I64
    term = cast(rounding_shift(entry(powers, below), 12), wide)
    total, halvings = folded(wide, 1), literal(0, I32)
    if wide is I64:
        halvings = top_bit(cast(total >> 31, I32) * 2 + 1)
        total = total >> cast(halvings, I64)
    total = cast(clamp(total, 2**19, I32.highest), I32)
    return below, total, halvings, (Fold(Combine.MAX, value), Fold(Combine.SUM, term))


@dataclass(frozen=True)
class ByteSoftmax(Lowerable):
    """The range of the output's type stands for 0 to 1.

    The table holds, in Q0.31, the exponential of each distance below the row's peak.
    """

    dtype: DType
    quantization: Quantization | None = None

    inlines_inputs = True

    @property
    def name(self) -> str:
        return "Softmax"

    def infer(self, x: TensorType, powers: TensorType) -> TensorType:
        _require_byte_rows(x, powers)
        return TensorType(x.shape, np.dtype(self.dtype), self.quantization)

    def reference(self, x: Array, powers: Array) -> Array:
        limits = np.iinfo(self.dtype)
        below, total, halvings = _summed_powers(x, powers)
        shares = fixed_point.product(powers[below], fixed_point.inverse(total))
        shift = fixed_point.bit_length(total) + halvings + 11 - limits.bits
        steps = fixed_point.divided_by_power(shares, shift)
        return np.asarray(np.minimum(steps + limits.min, limits.max))

    def lower(self, outputs: Sequence[Target], inputs: Sequence[Operand]) -> list[Primitive]:
        (output,), (x, powers) = outputs, inputs
        below, total, halvings, folds = _sum_powers(x, powers)
        top = top_bit(total)
        inverse = reciprocal((total << (31 - top)) & I32.highest)
        shift = top + halvings + (12 - output.element.bits)
        # A shift beyond the word leaves less than half a step.
        share = high_product(entry(powers, below), select(shift > 31, 0, inverse))
        stored = rounding_shift(share, minimum(shift, 31)) + output.element.lowest
        return [_along_rows(x, output, folds, minimum(stored, output.element.highest))]


@dataclass(frozen=True)
class ByteLogSoftmax(Lowerable):
    """The output has steps of 1/16, and its highest value stands for 0.

    The tables hold each distance below the row's peak: its exponential in Q0.31, and itself, from
    -16 to 0, in Q5.26.
    """

    quantization: Quantization | None = None

    inlines_inputs = True

    @property
    def name(self) -> str:
        return "LogSoftmax"

    def infer(self, x: TensorType, powers: TensorType, distances: TensorType) -> TensorType:
        _require_byte_rows(x, powers, distances)
        return TensorType(x.shape, x.dtype, self.quantization)

    def reference(self, x: Array, powers: Array, distances: Array) -> Array:
        limits = np.iinfo(x.dtype)
        below, total, halvings = _summed_powers(x, powers)
        log_total = fixed_point.logarithm(total) + np.minimum(halvings, _MOST_HALVINGS) * _LOG_2
        steps = fixed_point.divided_by_power(distances[below] - log_total, 22)
        return np.asarray(np.clip(steps + limits.max, limits.min, limits.max))

    def lower(self, outputs: Sequence[Target], inputs: Sequence[Operand]) -> list[Primitive]:
        (output,), (x, powers, distances) = outputs, inputs
        below, total, halvings, folds = _sum_powers(x, powers)
        log_total = logarithm(total) + minimum(halvings, _MOST_HALVINGS) * _LOG_2
        steps = clamp(rounding_shift(entry(distances, below) - log_total, 22), -255, 0)
        return [_along_rows(x, output, folds, steps + output.element.highest)]


@dataclass(frozen=True)
class WordSoftmax(Lowerable):
    """Softmax over the last axis of int16 values, in Q0.15.

    The tables are to interpolate in: exp(x) from -10 to 0, and 1 / (1 + x) from 0 to 1.
    """

    distance: Requantize  # from a difference of stored values to the first table's argument
    quantization: Quantization | None = None

    inlines_inputs = True

    @property
    def name(self) -> str:
        return "Softmax"

    def infer(self, x: TensorType, powers: TensorType, inverses: TensorType) -> TensorType:
        require(x.dtype == np.int16 and x.rank > 0, "it takes int16 with at least one axis")
        require(x.shape[-1] <= 2**16, "the sum of so long a row would overflow")
        self.distance.infer(x)
        require_table(powers, 513)
        require_table(inverses, 513)
        return TensorType(x.shape, x.dtype, self.quantization)

    def reference(self, x: Array, powers: Array, inverses: Array) -> Array:
        below = x.astype(np.int64) - x.max(-1, keepdims=True, initial=-(2**15))
        terms = fixed_point.interpolated(self.distance.reference(below), powers)
        total = np.maximum(terms.sum(-1, keepdims=True), 1)
        bits = fixed_point.bit_length(total)
        fraction = fixed_point.divided_by_power(total << (31 - bits), 14) - 2**16 - 2**15
        inverse = fixed_point.interpolated(np.minimum(fraction, 2**15 - 1), inverses)
        return np.asarray(
            np.clip(fixed_point.divided_by_power(terms * inverse, bits - 1), 0, 2**15 - 1)
        )

    def lower(self, outputs: Sequence[Target], inputs: Sequence[Operand]) -> list[Primitive]:
        (output,), (x, powers, inverses) = outputs, inputs
        value = cast(x[axes(x.shape)], I32)
        term = interpolate(cast(self.distance.compute(value - folded(I32, 0)), I32), powers)
        folds = (Fold(Combine.MAX, value), Fold(Combine.SUM, term))
        total = maximum(folded(I32, 1), 2)
        top = top_bit(total)
        inverse = interpolate(rounding_shift(total << (30 - top), 14) - (3 << 15), inverses)
        share = clamp(rounding_shift(term * inverse, top), 0, 2**15 - 1)
        return [_along_rows(x, output, folds, share)]


@dataclass(frozen=True)
class ByteL2Normalization(Lowerable):
    """Each row over its length. The range of the type stands for -1 to 1."""

    zero_point: int = 0  # of the input
    quantization: Quantization | None = None

    inlines_inputs = True

    @property
    def name(self) -> str:
        return "L2Normalization"

    def infer(self, x: TensorType) -> TensorType:
        _require_byte_rows(x)
        require(x.shape[-1] <= 2**15, "the sum of so long a row would overflow")
        return TensorType(x.shape, x.dtype, self.quantization)

    def reference(self, x: Array) -> Array:
        values = x.astype(np.int64) - self.zero_point
        multiplier, shift = fixed_point.inverse_root((values * values).sum(-1, keepdims=True))
        if x.dtype == np.uint8:
            steps = fixed_point.rounded_twice(128 * values, multiplier, shift)
        else:
            steps = fixed_point.rounded_twice(values, multiplier, shift - 7)
        return np.asarray(np.clip(steps, -128, 127) + np.iinfo(x.dtype).min + 128)

    def lower(self, outputs: Sequence[Target], inputs: Sequence[Operand]) -> list[Primitive]:
        (output,), (x,) = outputs, inputs
        value = centred(x[axes(x.shape)], self.zero_point)
        multiplier, shift = inverse_root(folded(I32))
        cancelled = minimum(shift, 7 if x.element.is_signed else 0)
        doubled = high_product(value << (7 - cancelled), multiplier) << 1
        steps = clamp(rounding_shift(doubled, shift - cancelled + 1), -128, 127)
        folds = (Fold(Combine.SUM, value * value),)
        return [_along_rows(x, output, folds, steps + (x.element.lowest + 128))]
