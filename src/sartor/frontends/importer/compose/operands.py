"""Reads constant operands as Python numbers, and makes constants from Python numbers.

A parameter called `what` names the operand in errors, as in "the axes".
"""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from sartor.ir import Array, Constant, DType, Shape, TensorType, Value, apply, constant
from sartor.ir.types import require_possible
from sartor.ops.base import require
from sartor.ops.core.narrowing import NarrowToFloat16
from sartor.ops.core.reductions import value_range
from sartor.support.errors import UnsupportedError

_INT64 = np.dtype(np.int64)
# A folded constant is computed when it is read, and a file can make it any size.
_MOST_INTEGERS = 2**20


def resolve_axis(axis: int, rank: int) -> int:
    """Checks an axis that may count from the end, and returns it counted from the start."""
    require(-rank <= axis < rank, f"axis {axis} is outside rank {rank}")
    return int(axis % rank)


def resolve_axes(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    resolved = tuple(resolve_axis(axis, rank) for axis in axes)
    require(len(set(resolved)) == len(resolved), "an axis is given twice")
    return resolved


class NotConstantError(UnsupportedError):
    """A converter needs the contents of `value`, which is not a constant.

    `GraphImporter` catches this and cuts the graph, so that the contents are computed at run time.
    """

    def __init__(self, value: Value, what: str) -> None:
        super().__init__(f"{what} must be constant")
        self.value = value


def constant_contents(value: Value, what: str) -> Constant:
    """Returns an operand's contents, or raises `NotConstantError` if they are not yet known."""
    if value.constant is None:
        raise NotConstantError(value, what)
    require(value.type.size <= _MOST_INTEGERS, f"{what} cannot be {value.type}")
    return value.constant


def integers(value: Value, what: str) -> tuple[int, ...]:
    """Reads an integer operand that decides a shape. Open sizes among its elements stay open."""
    require(value.type.dtype.kind in "iu", f"{what} must be of integers, not {value.type.dtype}")
    constant_contents(value, what)
    return value.extents()


def integer(value: Value, what: str) -> int:
    require(value.type.size == 1, f"{what} must be one number, not {value.type}")
    return integers(value, what)[0]


def integer_pairs(value: Value, what: str) -> list[tuple[int, int]]:
    """Reads the rows of an integer operand with two columns, such as a padding."""
    require(value.shape[1:] == (2,), f"{what} must have two columns, not be {value.type}")
    flat = integers(value, what)
    return list(zip(flat[::2], flat[1::2], strict=True))


def numbers(value: Value, what: str) -> tuple[float, ...]:
    return tuple(constant_contents(value, what).array().ravel().tolist())


def number(value: Value, what: str) -> float:
    require(value.type.size == 1, f"{what} must be one number, not {value.type}")
    return numbers(value, what)[0]


def scalar(number: float, dtype: DType) -> Value:
    """Makes a constant of rank 0. An integer type must be able to hold the number exactly."""
    lowest, highest = value_range(dtype)
    if dtype.kind in "biu" and not (lowest <= number <= highest and number == int(number)):
        raise UnsupportedError(f"{number} cannot be applied to {dtype}")
    with np.errstate(over="ignore"):
        if dtype == np.float16:  # float16 arithmetic runs in float32, so do not round yet
            return apply(NarrowToFloat16(), constant(np.array(number, np.float32)))
        return constant(np.array(number, dtype))


def _progression(start: float, step: float, count: int, dtype: DType) -> Array:
    return np.asarray(start + step * np.arange(count), dtype)


def iota(shape: Shape, axis: int, dtype: DType = _INT64) -> Value:
    """Makes the constant 0, 1, 2... along one axis of `shape`. Its other axes have size 1."""
    line = tuple(size if each == axis else 1 for each, size in enumerate(shape))
    return Value(TensorType(line, dtype), constant=Constant.derived(_positions, line, dtype))


def _positions(shape: Shape, dtype: DType) -> Array:
    return np.arange(math.prod(shape), dtype=dtype).reshape(shape)


def arange(start: Value, limit: Value, step: Value) -> Value:
    """Makes the range from `start` up to but excluding `limit`, with the length that ONNX gives."""
    return arange_counted_in(np.dtype(np.float64), start, limit, step)


def arange_counted_in(precision: DType, start: Value, limit: Value, step: Value) -> Value:
    """Like `arange`, but the length of a float range is computed in at least this precision.

    The precision matters: from 0 to 0.3 in float32 tenths there are 4 steps in float64, but 3 in
    float32.
    """
    dtype = start.type.dtype
    require(dtype == limit.type.dtype == step.type.dtype, "the inputs differ in type")
    read = number if dtype.kind == "f" else integer
    first, stop, delta = read(start, "the start"), read(limit, "the limit"), read(step, "the step")
    require(delta != 0, "the step is 0")
    if dtype.kind == "f":
        real = np.promote_types(dtype, precision).type
        with np.errstate(all="ignore"):
            steps = np.ceil((real(stop) - real(first)) / real(delta))
        require(np.isfinite(steps), "the range is not finite")
        count = max(int(steps), 0)
    else:
        count = max(-((first - stop) // delta), 0)  # type: ignore[assignment]
    require_possible(TensorType((count,), dtype), "the range")
    contents = Constant.derived(_progression, first, delta, count, dtype)
    return Value(TensorType((count,), dtype), constant=contents)
