"""From what callers pass to values that are checked, and that they cannot change afterwards."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Sequence
from enum import Enum
from typing import Any, Literal, TypeVar

import numpy as np

from sartor.frontends.importer.compose.shapes import channels_first, channels_last
from sartor.ir import Array, DType, Value
from sartor.ir.conversion import checked_cast
from sartor.ops.base import require
from sartor.support.errors import ModelError, UnsupportedError

E = TypeVar("E", bound=Enum)

DataLayout = Literal["NHWC", "NCHW"]
Sizes = int | Sequence[int]
Margins = int | Sequence[int | tuple[int, int]]


def whole(number: object, what: str) -> int:
    if not isinstance(number, int | np.integer):
        raise ModelError(f"{what} must be a whole number, not {number!r}")
    return int(number)


def real(number: object, what: str, *, finite: bool = True) -> float:
    """An int stays one, since a float cannot hold every int64."""
    if not isinstance(number, numbers.Real) or math.isnan(number):
        raise ModelError(f"{what} must be a number, not {number!r}")
    require(not finite or math.isfinite(number), f"{what} must be finite, not {number}")
    return int(number) if isinstance(number, numbers.Integral) else float(number)


def listed(items: object, what: str) -> list[Any]:
    if not isinstance(items, Iterable) or isinstance(items, str):
        raise ModelError(f"{what} must be a sequence, not {items!r}")
    return list(items)


def wholes(items: object, what: str, count: int | None = None) -> tuple[int, ...]:
    """One number stands for `count` of them."""
    if not isinstance(items, Iterable):
        return (whole(items, what),) * (1 if count is None else count)
    result = tuple(whole(each, f"each of {what}") for each in items)
    require(count in (None, len(result)), f"{what} must have {count} entries, not {len(result)}")
    return result


def margins(padding: object, count: int) -> tuple[tuple[int, int], ...]:
    """Before and after, for each of `count` axes. One number stands for both, or for all axes."""
    by_axis = listed(padding, "the padding") if isinstance(padding, Iterable) else [padding] * count
    require(len(by_axis) == count, f"the padding must be for {count} axes, not {len(by_axis)}")
    pairs = [wholes(each, "an axis's padding", 2) for each in by_axis]
    return tuple((before, after) for before, after in pairs)


def member(kind: type[E], name: object, what: str) -> E:
    """The member whose name this is, in lower case."""
    members = {each.name.lower(): each for each in kind}
    if not isinstance(name, str) or name not in members:
        raise ModelError(f"{what} must be one of {', '.join(members)}; not {name!r}")
    return members[name]


def element_type(dtype: Any) -> DType:
    try:
        known: DType = np.dtype(dtype).newbyteorder("=")
    except TypeError:
        raise ModelError(f"{dtype!r} is not a type") from None
    if known.kind not in "bfiu" or known.itemsize > 8:
        raise UnsupportedError(f"a tensor cannot be of {known}")
    return known


def copied(values: Any, dtype: DType | None, may_overflow: bool = False) -> Array:
    """Numbers without a type of their own become `dtype`, or else float32, int64 or bool.

    Values that the type cannot hold are refused. With `may_overflow`, floats become infinite.
    """
    try:
        array = np.array(values, order="C", copy=None if cannot_change(values) else True)
    except ValueError as error:
        raise ModelError(f"a constant is no array: {error}") from None
    own = element_type(array.dtype)
    if dtype is None:
        narrows = own.kind == "f" and is_untyped(values)
        dtype = np.dtype(np.float32) if narrows else own
    if may_overflow and dtype.kind == "f":
        with np.errstate(over="ignore"):
            return array.astype(dtype, copy=False)
    try:
        return checked_cast(values if is_untyped(values) else array, dtype)
    except OverflowError as error:
        raise ModelError(f"a constant holds values that {dtype} cannot: {error}") from None


def cannot_change(array: object) -> bool:
    """Whether it is a dense array in a `bytes` object, which a network need not copy."""
    if type(array) is not np.ndarray or not array.flags.c_contiguous:
        return False
    owner: object = array
    # An array that was unpickled lies in `bytes` too, yet can be written to.
    while isinstance(owner, np.ndarray) and not owner.flags.writeable:
        owner = owner.base
    return isinstance(owner, bytes)


def is_untyped(values: object) -> bool:
    return isinstance(values, int | float | list | tuple) and not isinstance(values, np.generic)


def is_channels_first(layout: object) -> bool:
    require(layout in ("NHWC", "NCHW"), f"the layout must be 'NHWC' or 'NCHW', not {layout!r}")
    return layout == "NCHW"


def from_layout(x: Value, layout: DataLayout) -> Value:
    """With its channels last, as the graph's operators take it."""
    return channels_last(x) if is_channels_first(layout) else x


def to_layout(x: Value, layout: DataLayout) -> Value:
    return channels_first(x) if is_channels_first(layout) else x
