"""Elementwise functions, reductions and matrix products."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable

import numpy as np

from sartor import ops
from sartor.frontends.importer.compose.operands import resolve_axis, scalar
from sartor.frontends.importer.compose.shapes import squeeze, unsqueeze
from sartor.ir import DType, Value, apply
from sartor.ir.symbolic import is_one, known_equal


def unary(function: ops.UnaryFunction, x: Value) -> Value:
    return apply(ops.Unary(function), x)


def binary(function: ops.BinaryFunction, a: Value, b: Value) -> Value:
    return apply(ops.Binary(function), a, b)


def with_number(function: ops.BinaryFunction, x: Value, number: float) -> Value:
    """Applies a binary function to `x` and a Python number, which takes the type of `x`."""
    return binary(function, x, scalar(number, x.type.dtype))


def scaled(x: Value, factor: float) -> Value:
    return x if factor == 1 else with_number(ops.BinaryFunction.MUL, x, factor)


def fold(function: ops.BinaryFunction, first: Value, *rest: Value) -> Value:
    """Combines the values from left to right with a binary function."""
    return functools.reduce(functools.partial(binary, function), rest, first)


def select(condition: Value, then: Value, otherwise: Value) -> Value:
    return apply(ops.Select(), condition, then, otherwise)


def prelu(x: Value, alpha: Value) -> Value:
    return apply(ops.PRelu(), x, alpha)


def cast(x: Value, dtype: DType) -> Value:
    return x if x.type.dtype == dtype else apply(ops.Cast(dtype), x)


def as_declared(x: Value, dtype: DType) -> Value:
    """Converts a result that was computed in a wider type to the type that the model declares.

    Unlike `cast`, it lets the arithmetic that follows see the value before it is rounded to
    float16.
    """
    return (
        apply(ops.NarrowToFloat16(), x) if dtype == np.float16 != x.type.dtype else cast(x, dtype)
    )


def without_overflow(function: Callable[[Value], Value], x: Value) -> Value:
    """Applies `function` in float32 if `x` is float16, whose range its steps might exceed."""
    if x.type.dtype != np.float16:
        return function(x)
    return as_declared(function(cast(x, np.dtype(np.float32))), x.type.dtype)


def softmax(x: Value, axis: int, beta: float = 1.0, log: bool = False) -> Value:
    return apply(ops.Softmax(resolve_axis(axis, x.type.rank), beta, log), x)


def reduce(reduction: ops.Reduction, x: Value, axes: Iterable[int], keep: bool = True) -> Value:
    """Reduces over `axes`, which may repeat. With no axes, `x` is returned as it is."""
    over = tuple(sorted({resolve_axis(axis, x.type.rank) for axis in axes}))
    if not over:
        return x
    result = apply(ops.Reduce(reduction, over), x)
    return result if keep else squeeze(result, over)


def arg_extreme(
    x: Value, axis: int, dtype: DType, *, least: bool, last: bool = False, keep: bool = False
) -> Value:
    """ArgMax, or ArgMin if `least` is set. `last` picks the last of equal elements."""
    result = apply(ops.ArgExtreme(resolve_axis(axis, x.type.rank), least, last, dtype), x)
    return result if keep else squeeze(result, [axis])


def matmul(a: Value, b: Value) -> Value:
    return apply_matmul(ops.MatMul(), a, b)


def apply_matmul(op: ops.MatMul, a: Value, b: Value) -> Value:
    """Applies `op` with NumPy's rule for vectors: a row on the left, a column on the right.

    The axis that was added to a vector is dropped from the result.
    """
    row, column = a.type.rank == 1, b.type.rank == 1
    left, right = unsqueeze(a, [0]) if row else a, unsqueeze(b, [1]) if column else b
    return squeeze(apply(op, left, right), [-2] * row + [-1] * column)


def dense(x: Value, weights: Value, bias: Value | None) -> Value:
    """Computes `x @ weights`, plus a bias that broadcasts to the product."""
    if x.type.rank == 1:
        return squeeze(dense(unsqueeze(x, [0]), weights, bias), [-2])
    if bias is None:
        return apply(ops.MatMul(), x, weights)
    is_row = known_equal(bias.shape[-1:], weights.shape[-1:]) and all(map(is_one, bias.shape[:-1]))
    if is_row and 0 < bias.type.rank <= x.type.rank:
        return apply(ops.MatMul(), x, weights, squeeze(bias, range(bias.type.rank - 1)))
    return binary(ops.BinaryFunction.ADD, apply(ops.MatMul(), x, weights), bias)
