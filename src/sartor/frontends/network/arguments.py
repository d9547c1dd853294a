"""Checks and converts the arguments of `Network`'s methods.

A parameter called `what` says how an error message should refer to the argument.
"""

from __future__ import annotations

import copy
import math
import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set, ValuesView
from enum import Enum
from typing import Any, Literal, TypeVar

import numpy as np

from sartor.frontends.importer.compose.shapes import channels_first, channels_last
from sartor.ir import Array, DType, Op, Quantization, Value
from sartor.ir.conversion import checked_cast
from sartor.ops.base import require
from sartor.support.errors import ModelError, UnsupportedError

E = TypeVar("E", bound=Enum)

DataLayout = Literal["NHWC", "NCHW"]
Sizes = int | Sequence[int]
PaddingSizes = int | Sequence[int | tuple[int, int]]

# fmt: off
UnaryName = Literal[
    "abs", "neg", "sign", "square", "not", "floor", "ceil", "round", "sqrt", "rsqrt", "reciprocal",
    "exp", "log", "erf", "tanh", "sigmoid", "softplus", "hard_swish", "gelu", "gelu_tanh",
    "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh",
    "expm1", "log1p", "is_nan", "is_inf",
]
BinaryName = Literal[
    "add", "sub", "mul", "div", "floor_div", "floor_mod", "pow", "min", "max", "squared_difference",
    "and", "or", "xor", "equal", "not_equal", "less", "less_equal", "greater", "greater_equal",
    "remainder", "atan2", "shift_left", "shift_right",
]
# fmt: on


def as_int(number: object, what: str) -> int:
    if not isinstance(number, int | np.integer):
        raise ModelError(f"{what} must be a whole number, not {number!r}")
    return int(number)


def as_real(number: object, what: str, *, finite: bool = True) -> float:
    """Accepts any number but NaN. An int stays an int, since a float cannot hold every int64."""
    if not isinstance(number, numbers.Real) or math.isnan(number):
        raise ModelError(f"{what} must be a number, not {number!r}")
    require(not finite or math.isfinite(number), f"{what} must be finite, not {number}")
    return int(number) if isinstance(number, numbers.Integral) else float(number)


def as_list(items: object, what: str) -> list[Any]:
    if not isinstance(items, Iterable) or isinstance(items, str):
        raise ModelError(f"{what} must be a sequence, not {items!r}")
    return list(items)


def as_ints(items: object, what: str, count: int | None = None) -> tuple[int, ...]:
    """Accepts a sequence of `count` integers, or one integer that stands for all of them."""
    if not isinstance(items, Iterable):
        return (as_int(items, what),) * (1 if count is None else count)
    result = tuple(as_int(each, f"each of {what}") for each in items)
    require(count in (None, len(result)), f"{what} must have {count} entries, not {len(result)}")
    return result


def as_padding(padding: object, count: int) -> tuple[tuple[int, int], ...]:
    """Returns the padding before and after each of `count` axes.

    One number may stand for both sides of an axis, or for all axes.
    """
    by_axis = (
        as_list(padding, "the padding") if isinstance(padding, Iterable) else [padding] * count
    )
    require(len(by_axis) == count, f"the padding must be for {count} axes, not {len(by_axis)}")
    pairs = [as_ints(each, "an axis's padding", 2) for each in by_axis]
    return tuple((before, after) for before, after in pairs)


def as_enum(kind: type[E], name: object, what: str) -> E:
    """Returns the member of the enumeration whose name, in lower case, is `name`."""
    members = {each.name.lower(): each for each in kind}
    if not isinstance(name, str) or name not in members:
        raise ModelError(f"{what} must be one of {', '.join(members)}; not {name!r}")
    return members[name]


def as_dtype(dtype: Any) -> DType:
    """Returns the type in native byte order, if a tensor can have elements of that type."""
    try:
        known: DType = np.dtype(dtype).newbyteorder("=")
    except TypeError:
        raise ModelError(f"{dtype!r} is not a type") from None
    if known.kind not in "bfiu" or known.itemsize > 8:
        raise UnsupportedError(f"a tensor cannot be of {known}")
    return known


def as_constant_array(values: Any, dtype: DType | None, may_overflow: bool = False) -> Array:
    """Converts `values` to an array of `dtype` that the caller can no longer change.

    Without a `dtype`, an array keeps its type, and Python numbers become float32, int64 or bool.
    Values that the type cannot hold are refused, except that `may_overflow` lets floats become
    infinite.
    """
    try:
        array = np.array(values, order="C", copy=None if is_immutable(values) else True)
    except ValueError as error:
        raise ModelError(f"a constant is no array: {error}") from None
    own = as_dtype(array.dtype)
    if dtype is None:
        narrows = own.kind == "f" and is_python_data(values)
        dtype = np.dtype(np.float32) if narrows else own
    if may_overflow and dtype.kind == "f":
        with np.errstate(over="ignore"):
            return array.astype(dtype, copy=False)
    try:
        return checked_cast(values if is_python_data(values) else array, dtype)
    except OverflowError as error:
        raise ModelError(f"a constant holds values that {dtype} cannot: {error}") from None


def immutable_copy(value: Any) -> Any:
    """Returns an equivalent argument that the caller can no longer change or exhaust.

    Iterators become lists, and numeric arrays are copied into `bytes`, so that `as_constant_array`
    need not copy them again. An unknown object is left for the method's own checks to refuse.
    """
    if isinstance(value, int | float | str | bytes | type | np.generic | None):
        return value
    if isinstance(value, tuple):
        return tuple(map(immutable_copy, value))
    if isinstance(value, list | Iterator | Set | Mapping | ValuesView):
        return list(map(immutable_copy, value))
    if isinstance(value, Op | Quantization):
        return copy.deepcopy(value)
    if not (isinstance(value, Sequence) or hasattr(value, "__array__")):
        return value
    try:
        array = np.asarray(value)
    except ValueError:  # rows of different lengths
        return list(map(immutable_copy, value))
    if array.dtype.kind not in "biuf":
        return array.copy() if array is value else immutable_copy(array.tolist())
    return array if is_immutable(array) else np.ndarray(array.shape, array.dtype, array.tobytes())


def is_immutable(array: object) -> bool:
    """Tells whether this is a dense array backed by `bytes`, which a network need not copy."""
    if type(array) is not np.ndarray or not array.flags.c_contiguous:
        return False
    owner: object = array
    # An unpickled array is backed by `bytes` too, yet is writeable, so each view is checked.
    while isinstance(owner, np.ndarray) and not owner.flags.writeable:
        owner = owner.base
    return isinstance(owner, bytes)


def is_python_data(values: object) -> bool:
    """Tells whether these are Python numbers or lists, which have no element type of their own."""
    return isinstance(values, int | float | list | tuple) and not isinstance(values, np.generic)


def is_channels_first(layout: object) -> bool:
    require(layout in ("NHWC", "NCHW"), f"the layout must be 'NHWC' or 'NCHW', not {layout!r}")
    return layout == "NCHW"


def to_channels_last(x: Value, layout: DataLayout) -> Value:
    """Transposes `x` from the caller's layout to channels-last, which the operators take."""
    return channels_last(x) if is_channels_first(layout) else x


def from_channels_last(x: Value, layout: DataLayout) -> Value:
    """Transposes a channels-last result back to the caller's layout."""
    return channels_first(x) if is_channels_first(layout) else x
