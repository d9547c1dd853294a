"""Functions of stored values that go through tables."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sartor.ir import Array, DType, Quantization, Shape, TensorType
from sartor.kernels.expr import Expr, cast, clamp, high_product, maximum, minimum, select
from sartor.kernels.fixed_point import I32, I64, reciprocal, rounding_shift, top_bit
from sartor.kernels.primitives import Combine, Fold, Primitive, Reduce, axes, folded
from sartor.kernels.scalar import Scalar
from sartor.kernels.tensor import Index, Operand, Target
from sartor.ops.base import Aligned, Lowerable, require
from sartor.ops.fixed_point import Requantize, divided_by_power, fraction_product, require_integers

SEGMENT_BITS = 7  # a table for int16 has an entry for every 2**7th value, and one for the end


def _require_table(table: TensorType, entries: int) -> None:
    require(table.shape == (entries,), f"the table must have {entries} entries")


def _entry(table: Operand, position: Expr) -> Expr:
    return table[[cast(position, Scalar.INDEX)]]


@dataclass(frozen=True)
class Lookup(Aligned):
    """The table has an entry for each value of x's type, from the lowest up."""

    def infer(self, x: TensorType, table: TensorType) -> TensorType:
        require_integers(x, bits=16)
        _require_table(table, 256**x.dtype.itemsize)
        return table.with_shape(x.shape)

    def reference(self, x: Array, table: Array) -> Array:
        return np.asarray(table[x.astype(np.int64) - np.iinfo(x.dtype).min])

    def element(self, at: Index, shape: Shape, x: Operand, table: Operand) -> Expr:
        return _entry(table, cast(x[at], I32) - x.element.lowest)


def interpolated(x: Array, table: Array) -> Array:
    """For x in the range of int16, between two of the table's 513 entries."""
    segment, offset = np.divmod(x.astype(np.int64) + 2**15, 2**SEGMENT_BITS)
    first, second = table[segment].astype(np.int64), table[segment + 1]
    return np.asarray(first + ((second - first) * offset + 64) // 2**SEGMENT_BITS)


def _interpolate(x: Expr, table: Operand) -> Expr:
    x = clamp(x, -(2**15), 2**15 - 1) + 2**15
    first, second = (cast(_entry(table, (x >> SEGMENT_BITS) + step), I32) for step in (0, 1))
    return first + (((second - first) * (x & 127) + 64) >> SEGMENT_BITS)


def _bit_length(x: Array) -> Array:
    return np.asarray(np.frexp(x)[1], np.int64)


def inverse_of(x: Array) -> tuple[Array, Array]:
    """For a positive int32: 1 / x in Q0.31 once x is scaled to lie from 1 up to 2, and its bits."""
    bits = _bit_length(x)
    half = x << (31 - bits)
    guess = 1515870810 + fraction_product(half, -1010580540)  # 48/17 - 32/17 * half, in Q2.29
    for _ in range(3):
        guess = guess + 4 * fraction_product(guess, 2**29 - fraction_product(half, guess))
    return np.minimum(2 * guess, 2**31 - 1), bits


def _softmax_rows(x: Operand, output: Target, folds: tuple[Fold, ...], result: Expr) -> Primitive:
    at = axes(x.shape)
    reduced = tuple(axis == len(at) - 1 for axis in range(len(at)))
    return Reduce(x.shape, reduced, folds, output.store(at, cast(result, output.element)))


@dataclass(frozen=True)
class ByteSoftmax(Lowerable):
    """Softmax over the last axis of 8-bit values. The output's range stands for 0 to 1.

    The table holds, in Q0.31, the exponential of each distance below the row's peak.
    """

    dtype: DType
    quantization: Quantization | None = None

    inlines_inputs = True

    @property
    def name(self) -> str:
        return "Softmax"

    def infer(self, x: TensorType, powers: TensorType) -> TensorType:
        require_integers(x, bits=8)
        require(x.rank > 0, "the input has no axis")
        _require_table(powers, 256)
        return TensorType(x.shape, np.dtype(self.dtype), self.quantization)

    def reference(self, x: Array, powers: Array) -> Array:
        limits = np.iinfo(self.dtype)
        x = x.astype(np.int64)
        terms = powers[x.max(-1, keepdims=True, initial=-128) - x].astype(np.int64)
        total = divided_by_power(terms, 12).sum(-1, keepdims=True)  # in Q12.19
        inverse, bits = inverse_of(np.clip(total, 1, 2**31 - 1))
        shares = divided_by_power(fraction_product(terms, inverse), bits + 11 - limits.bits)
        return np.asarray(np.minimum(shares + limits.min, limits.max))

    def lower(self, outputs: Sequence[Target], inputs: Sequence[Operand]) -> list[Primitive]:
        (output,), (x, powers) = outputs, inputs
        value = cast(x[axes(x.shape)], I32)
        term = _entry(powers, (folded(I32, 0) - value) & 255)
        wide = I32 if x.shape[-1] < 2**12 else I64
        folds = (Fold(Combine.MAX, value), Fold(Combine.SUM, cast(rounding_shift(term, 12), wide)))
        total = cast(minimum(folded(wide, 1), I32.highest), I32)
        top = top_bit(total)
        inverse = reciprocal((total << (31 - top)) & I32.highest)
        shift = top + (12 - output.element.bits)
        # A shift beyond the word leaves less than half a step.
        share = high_product(term, select(shift > 31, 0, inverse))
        stored = rounding_shift(share, minimum(shift, 31)) + output.element.lowest
        return [_softmax_rows(x, output, folds, minimum(stored, output.element.highest))]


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
        _require_table(powers, 513)
        _require_table(inverses, 513)
        return TensorType(x.shape, x.dtype, self.quantization)

    def reference(self, x: Array, powers: Array, inverses: Array) -> Array:
        below = x.astype(np.int64) - x.max(-1, keepdims=True, initial=-(2**15))
        terms = interpolated(self.distance.reference(below), powers)
        total = np.maximum(terms.sum(-1, keepdims=True), 1)
        bits = _bit_length(total)
        fraction = divided_by_power(total << (31 - bits), 14) - 2**16 - 2**15
        inverse = interpolated(np.minimum(fraction, 2**15 - 1), inverses)
        return np.asarray(np.clip(divided_by_power(terms * inverse, bits - 1), 0, 2**15 - 1))

    def lower(self, outputs: Sequence[Target], inputs: Sequence[Operand]) -> list[Primitive]:
        (output,), (x, powers, inverses) = outputs, inputs
        value = cast(x[axes(x.shape)], I32)
        term = _interpolate(cast(self.distance.compute(value - folded(I32, 0)), I32), powers)
        folds = (Fold(Combine.MAX, value), Fold(Combine.SUM, term))
        total = maximum(folded(I32, 1), 2)
        top = top_bit(total)
        inverse = _interpolate(rounding_shift(total << (30 - top), 14) - (3 << 15), inverses)
        share = clamp(rounding_shift(term * inverse, top), 0, 2**15 - 1)
        return [_softmax_rows(x, output, folds, share)]
