"""Reads constant operands as Python numbers, and makes constants from Python numbers.

A parameter called `what` names the operand in errors, as in "the axes".
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from sartor.frontends.importer.scope import run_time_elements
from sartor.ir import Array, Constant, DType, Shape, SymDim, TensorType, Value, apply, constant
from sartor.ir.symbolic import example, size_max
from sartor.ir.types import require_possible
from sartor.ops.base import require
from sartor.ops.core.elementwise import Cast
from sartor.ops.core.narrowing import NarrowToFloat16
from sartor.ops.core.reductions import value_range
from sartor.ops.core.sizes import Range, sizes_tensor
from sartor.ops.core.views import Reshape
from sartor.support.errors import UnsupportedError

_INT64, _FLOAT32 = np.dtype(np.int64), np.dtype(np.float32)
# A folded constant is computed when it is read, and a file can make it any size.
_MOST_INTEGERS = 2**20


def resolve_axis(axis: int, rank: int) -> int:
    """Checks an axis that may count from the end, and returns it counted from the start."""
    require(-rank <= axis < rank, f"axis {axis} is outside rank {rank}")
    return int(axis) % rank


def resolve_axes(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    resolved = tuple(resolve_axis(axis, rank) for axis in axes)
    require(len(set(resolved)) == len(resolved), "an axis is given twice")
    return resolved


def _elements(value: Value, what: str) -> tuple[int, ...]:
    """Returns a computed operand's elements as sizes. For floats, those are their bits."""
    require(example(value.type.size) <= _MOST_INTEGERS, f"{what} cannot be {value.type}")
    if (found := run_time_elements(value)) is None:
        raise UnsupportedError(f"{what} must be constant")
    return found


def constant_contents(value: Value, what: str) -> Constant:
    """Returns an operand's contents. If a run computes them, they are pinned by guards."""
    if value.constant is not None:
        require(value.type.size <= _MOST_INTEGERS, f"{what} cannot be {value.type}")
        return value.constant
    dtype, bits = value.type.dtype, np.array([*map(int, _elements(value, what))], np.int64)
    array = bits.astype(f"u{dtype.itemsize}").view(dtype)
    return Constant.of(array.reshape([*map(int, value.shape)]))


def integers(value: Value, what: str) -> tuple[int, ...]:
    """Reads an integer operand that decides a shape. What a run computes is symbolic."""
    require(value.type.dtype.kind in "iu", f"{what} must be of integers, not {value.type.dtype}")
    if value.constant is None:
        return _elements(value, what)
    return tuple(constant_contents(value, what).array().ravel().tolist())


def flag(value: Value, what: str) -> int:
    """Reads a condition as a size, which is 1 where it holds and 0 elsewhere."""
    require(value.type.size == 1, f"{what} must be one value, not {value.type}")
    if value.constant is not None:
        return int(bool(value.constant.array().item()))
    return _elements(apply(Cast(np.dtype(bool)), value), what)[0]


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
    """Makes a tensor of rank 0 from a number or a size, which an integer type must hold exactly."""
    lowest, highest = value_range(dtype)
    if dtype.kind in "biu" and not (lowest <= number <= highest and number % 1 == 0):
        raise UnsupportedError(f"{number} cannot be applied to {dtype}")
    if isinstance(number, SymDim):
        wide = sizes_tensor([number], (), _FLOAT32 if dtype == np.float16 else dtype)
        return apply(NarrowToFloat16(), wide) if dtype == np.float16 else wide
    with np.errstate(over="ignore"):
        if dtype == np.float16:  # float16 arithmetic runs in float32, so do not round yet
            return apply(NarrowToFloat16(), constant(np.array(number, np.float32)))
        return constant(np.array(number, dtype))


def _progression(start: float, step: float, count: int, dtype: DType) -> Array:
    return np.asarray(start + step * np.arange(count), dtype)


def iota(shape: Shape, axis: int, dtype: DType = _INT64) -> Value:
    """Makes the constant 0, 1, 2... along one axis of `shape`. Its other axes have size 1."""
    line = tuple(size if each == axis else 1 for each, size in enumerate(shape))
    return apply(Reshape(line), apply(Range(0, 1, shape[axis], dtype)))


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
    if dtype.kind != "f":
        ends = integer(start, "the start"), integer(limit, "the limit")
        return _integer_range(*ends, integer(step, "the step"), dtype)
    if (converted := _range_of_cast_sizes(start, limit, step)) is not None:
        return converted
    first, stop = number(start, "the start"), number(limit, "the limit")
    delta = number(step, "the step")
    require(delta != 0, "the step is 0")
    real = np.promote_types(dtype, precision).type
    with np.errstate(all="ignore"):
        steps = np.ceil((real(stop) - real(first)) / real(delta))
    require(np.isfinite(steps), "the range is not finite")
    count = max(int(steps), 0)
    require_possible(TensorType((count,), dtype), "the range")
    contents = Constant.derived(_progression, first, delta, count, dtype)
    return Value(TensorType((count,), dtype), constant=contents)


def _integer_range(first: int, stop: int, delta: int, dtype: DType) -> Value:
    require(delta != 0, "the step is 0")
    count = size_max(-((first - stop) // delta), 0)
    require_possible(TensorType((count,), dtype), "the range")
    return apply(Range(first, delta, count, dtype))


def _range_of_cast_sizes(*operands: Value) -> Value | None:
    """Makes a range of floats whose operands are whole numbers, some of them computed by a run.

    The kernel counts in integers, so nothing is pinned. Returns None for any other range.
    """
    dtype = operands[0].type.dtype
    if all(each.constant is not None for each in operands):
        return None
    sizes = []
    for value in operands:
        if value.constant is not None and number(value, "a bound") % 1 == 0:
            sizes.append(int(number(value, "a bound")))
        elif value.producer and isinstance(value.producer.op, Cast):
            (source,) = value.producer.inputs
            if source.type.dtype.kind not in "iu":
                return None
            sizes.append(integer(source, "a bound"))
        else:
            return None
    most = 2 ** (np.finfo(dtype).nmant - 1)  # up to here, floats hold these and their differences
    if not all(-most <= each <= most for each in sizes):
        return None
    first, stop, delta = sizes
    return _integer_range(first, stop, delta, dtype)
