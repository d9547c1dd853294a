"""What a schedule makes, and how it spreads a primitive over work-items."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from sartor.kernels.builder import Builder, Statement, unravel
from sartor.kernels.expr import Expr, Size, index, known, lane, symbol
from sartor.kernels.primitives import axis
from sartor.kernels.rewrite import Rewriter
from sartor.kernels.scalar import Scalar

ITEM = symbol("item")  # the number of this work-item
SCRATCH = symbol("scratch", Scalar.POINTER)


@dataclass(frozen=True)
class Kernel:
    """`body` runs once for each `ITEM` below `items`, in any order and in groups of any size."""

    name: str  # says what the schedule is, for a profile
    body: Sequence[Statement]
    items: Size
    scratch_bytes: Size = 0  # at `SCRATCH`, where the kernels of a layer leave partial results


class Schedule(Protocol):
    """A frozen dataclass of a primitive and of every choice made for it.

    The choices never follow the value of an open size, so that the kernel serves all sizes.
    `kernel` is called after `generalise`, once for all schedules that are then equal.
    """

    def kernel(self) -> Kernel: ...


def spread(b: Builder, shape: Sequence[Size]) -> tuple[list[Expr], Size]:
    """This work-item's index in `shape`, and how many there are. Neighbours differ in the last."""
    return [b.let(each) for each in unravel(ITEM, shape)], count(shape)


def count(shape: Sequence[Size]) -> Expr:
    return index(math.prod(shape))


def tiles(size: Size, width: int) -> Expr:
    return (index(size) + (width - 1)) // width


def lanes_for(size: Size, most: int) -> int:
    """The narrowest vector that holds an axis of this size, up to `most` lanes."""
    fixed = known(size)
    return most if fixed is None else min(most, 1 << max(fixed - 1, 0).bit_length())


def vector(tile: Expr, lanes: int, size: Size) -> Expr:
    """The indices of the `tile`-th vector on an axis. Those past its end touch no memory."""
    first, fixed = tile * lanes, known(size)
    whole = fixed is not None and fixed % lanes == 0
    return first + lane(lanes, None if whole else size - first)


def placed(at: Iterable[Size], values: dict[Expr, Expr] | None = None) -> Rewriter:
    """Puts `at` in place of a primitive's axes, and `values` in place of other symbols."""
    return Rewriter({axis(number): each for number, each in enumerate(at)} | (values or {}))
