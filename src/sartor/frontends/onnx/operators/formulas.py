"""Arithmetic helpers that accept Python numbers, so that converters read like formulas."""

from collections.abc import Callable, Hashable
from functools import partial

import numpy as np

from sartor import ops
from sartor.frontends.importer.compose.arithmetic import binary, select
from sartor.frontends.importer.compose.operands import scalar
from sartor.ir import Array, Constant, DType, Shape, TensorType, Value, apply
from sartor.ops import BinaryFunction

F32, I32, I64 = np.dtype(np.float32), np.dtype(np.int32), np.dtype(np.int64)


def _alike(a: Value | float, b: Value | float) -> tuple[Value, Value]:
    """Makes values of both operands. A Python number takes the type of the other operand."""
    dtype = next(each.type.dtype for each in (a, b) if isinstance(each, Value))
    first, second = (each if isinstance(each, Value) else scalar(each, dtype) for each in (a, b))
    return first, second


def _binary(function: BinaryFunction, a: Value | float, b: Value | float) -> Value:
    return binary(function, *_alike(a, b))


add = partial(_binary, BinaryFunction.ADD)
subtract = partial(_binary, BinaryFunction.SUB)
multiply = partial(_binary, BinaryFunction.MUL)
divide = partial(_binary, BinaryFunction.DIV)
modulo = partial(_binary, BinaryFunction.FLOOR_MOD)
equal = partial(_binary, BinaryFunction.EQUAL)
less = partial(_binary, BinaryFunction.LESS)
at_most = partial(_binary, BinaryFunction.LESS_EQUAL)


def where(condition: Value, then: Value | float, otherwise: Value | float) -> Value:
    return select(condition, *_alike(then, otherwise))


def clamp(x: Value, low: float, high: float) -> Value:
    return apply(ops.Clamp(low, high), x)


def plus(x: Value, bias: Value | None) -> Value:
    """Adds an optional bias."""
    return x if bias is None else add(x, bias)


def tabulated(
    shape: Shape, dtype: DType, function: Callable[..., Array], *arguments: Hashable
) -> Value:
    """Makes a constant with the contents `function(*arguments)`, computed when first needed.

    As for any `Constant.derived`, the result must depend on the arguments alone, and
    symbolic sizes are pinned.
    """
    contents = Constant.derived(np.asarray, Constant.derived(function, *arguments), dtype)
    return Value(TensorType(tuple(map(int, shape)), dtype), constant=contents)
