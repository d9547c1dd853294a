"""Reductions and softmax."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from sartor.frontends.importer.compose.arithmetic import (
    arg_extreme,
    binary,
    reduce,
    select,
    softmax,
    unary,
    with_number,
    without_overflow,
)
from sartor.frontends.importer.compose.operands import integers, resolve_axis, scalar
from sartor.frontends.importer.compose.shapes import flatten, reshape, squeeze
from sartor.frontends.importer.nodes import Integers
from sartor.frontends.onnx.registry import operator
from sartor.ir import Value, is_one
from sartor.ops import BinaryFunction, Reduction, UnaryFunction
from sartor.ops.base import require

# Reduces a value over these axes, and keeps them.
Reducer = Callable[[Value, Integers], Value]

_sum = partial(reduce, Reduction.SUM)


def lp_norm(x: Value, p: int, total: Callable[[Value], Value]) -> Value:
    """Computes `total(abs(x) ** p) ** (1 / p)`, where `total` sums over some axes or windows."""
    require(p > 0, "p must be positive")

    def norm(x: Value) -> Value:
        if p == 1:
            return total(unary(UnaryFunction.ABS, x))
        if p == 2:
            return unary(UnaryFunction.SQRT, total(unary(UnaryFunction.SQUARE, x)))
        powers = with_number(BinaryFunction.POW, unary(UnaryFunction.ABS, x), p)
        return with_number(BinaryFunction.POW, total(powers), 1 / p)

    return without_overflow(norm, x)


def _log_sum(x: Value, axes: Integers) -> Value:
    return unary(UnaryFunction.LOG, _sum(x, axes))


def _log_sum_exp(x: Value, axes: Integers) -> Value:
    """Subtracts the maximum first, unless that is infinite, so that exp cannot overflow."""
    peak = reduce(Reduction.MAX, x, axes)
    finite = with_number(BinaryFunction.LESS, unary(UnaryFunction.ABS, peak), math.inf)
    shift = select(finite, peak, scalar(0, x.type.dtype))
    powers = unary(UnaryFunction.EXP, binary(BinaryFunction.SUB, x, shift))
    return binary(BinaryFunction.ADD, _log_sum(powers, axes), shift)


_REDUCERS: dict[str, Reducer] = {
    "ReduceL1": lambda x, axes: lp_norm(x, 1, partial(_sum, axes=axes)),
    "ReduceL2": lambda x, axes: lp_norm(x, 2, partial(_sum, axes=axes)),
    "ReduceLogSum": lambda x, axes: without_overflow(partial(_log_sum, axes=axes), x),
    "ReduceLogSumExp": lambda x, axes: without_overflow(partial(_log_sum_exp, axes=axes), x),
    "ReduceMax": partial(reduce, Reduction.MAX),
    "ReduceMean": partial(reduce, Reduction.MEAN),
    "ReduceMin": partial(reduce, Reduction.MIN),
    "ReduceProd": partial(reduce, Reduction.PRODUCT),
    "ReduceSum": _sum,
    "ReduceSumSquare": lambda x, axes: _sum(unary(UnaryFunction.SQUARE, x), axes),
}


def _reduce(
    reducer: Reducer,
    x: Value,
    operand: Value | None = None,
    *,
    axes: Integers = (),
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Value:
    """The axes are an attribute in older versions and an operand in newer ones."""
    if operand is not None and operand.type.size > 0:
        axes = integers(operand, "the axes")
    if not axes and not noop_with_empty_axes:
        axes = tuple(range(x.type.rank))
    axes = tuple({resolve_axis(axis, x.type.rank) for axis in axes})
    result = reducer(x, axes)
    return result if keepdims else squeeze(result, axes)


def _arg_extreme(
    least: bool, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Value:
    last, keep = bool(select_last_index), bool(keepdims)
    return arg_extreme(x, axis, np.dtype(np.int64), least=least, last=last, keep=keep)


def plain_softmax(log: bool, x: Value, *, axis: int = -1) -> Value:
    return softmax(x, axis, log=log)


def flattening_softmax(log: bool, x: Value, *, axis: int = 1) -> Value:
    """Softmax as before opset 13, which treats all the axes from `axis` on as one."""
    axis = resolve_axis(axis, x.type.rank)
    if all(is_one(size) for size in x.shape[axis + 1 :]):
        return plain_softmax(log, x, axis=axis)
    return reshape(plain_softmax(log, flatten(x, axis)), x.shape)


for name, reducer in _REDUCERS.items():
    operator(name)(partial(_reduce, reducer))
operator("ArgMax")(partial(_arg_extreme, False))
operator("ArgMin")(partial(_arg_extreme, True))
for name, log in (("Softmax", False), ("LogSoftmax", True)):
    operator(name)(partial(flattening_softmax, log))
    operator(name, since=13)(partial(plain_softmax, log))
