"""What a schedule makes, and how it spreads a primitive over work-items."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from sartor.kernels.builder import Builder, Loop, Statement, unravel
from sartor.kernels.expr import TRUE, Expr, Size, index, known, lane, symbol
from sartor.kernels.primitives import WindowAxis, axis
from sartor.kernels.rewrite import Rewriter
from sartor.kernels.scalar import Scalar

ITEM = symbol("item")  # the number of this work-item
SCRATCH = symbol("scratch", Scalar.POINTER)
# Only for kernels that have a `group`:
GROUP = symbol("group")  # the number of this work-group
MEMBER = symbol("member")  # the number of this work-item within it
LOCAL = symbol("shared", Scalar.POINTER, mutable=True)
BARRIER = symbol("barrier")


@dataclass(frozen=True)
class Kernel:
    """`body` runs once for each `ITEM` below `items`, in any order.

    Without a `group` it runs in work-groups of any size. With one, `items` is a multiple of that.
    """

    name: str  # says what the schedule is, for a profile
    body: Sequence[Statement]
    items: Size
    scratch_bytes: Size = 0  # at `SCRATCH`, where the kernels of a layer leave partial results
    group: int | None = None
    local_bytes: int = 0  # at `LOCAL`


class Schedule(Protocol):
    """A frozen dataclass of a primitive and of every choice made for it.

    It is right for every value of an open size, so that the kernel serves all sizes.
    `kernel` is called after `generalise`, once for all schedules that are then equal.
    """

    def kernel(self) -> Kernel: ...


class GroupedSchedule(Schedule, Protocol):
    """One whose kernel may have a `group`."""

    def halved(self) -> Schedule:
        """With half of the work-items in a group, for a driver that cannot run so many."""


class Unrolled(Loop):
    """A loop that the driver's compiler is to write out."""


class GroupBuilder(Builder):
    def barrier(self) -> None:
        """Every member of the group must reach it. All then see what all have written locally."""
        self.evaluate(BARRIER)

    def unrolled(self, count: int) -> Iterator[Expr]:
        if count == 1:
            yield index(0)
            return
        counter = self._name(Scalar.INDEX, depth=len(self._blocks))
        loop = Unrolled(counter, index(0), index(count), index(1), most_trips=count)
        with self.inside(loop, loop.body):
            yield counter

    def unravel(self, flat: Expr, shape: Sequence[Size]) -> list[Expr]:
        """Of a number that is inside `shape`."""
        unit_axes = sum(1 for _ in itertools.takewhile(lambda size: known(size) == 1, shape))
        at = [index(0)] * unit_axes + unravel(flat, shape[unit_axes:])
        for each in at:
            self.evaluate(each)
        return at


def spread(b: GroupBuilder, shape: Sequence[Size]) -> tuple[list[Expr], Size]:
    """This work-item's index in `shape`, and how many there are. Neighbours differ in the last."""
    return b.unravel(ITEM, shape), count(shape)


def shares(b: GroupBuilder, group: int, shape: Sequence[int]) -> tuple[list[list[Expr]], Expr]:
    """Deals out the indices of `shape` among a group. Neighbours differ in the last axis.

    Gives those of this member, and whether they are its own: spare members repeat others'.
    """
    spans: list[int] = []
    for size in reversed(shape):
        spans.insert(0, math.gcd(size, group // math.prod(spans)))
    spare, *own = b.unravel(MEMBER, (group // math.prod(spans), *spans))
    starts = itertools.product(*(range(0, n, span) for n, span in zip(shape, spans, strict=True)))
    return [[at + first for at, first in zip(own, each, strict=True)] for each in starts], spare < 1


def count(shape: Sequence[Size]) -> Expr:
    return index(math.prod(shape))


def tiles(size: Size, width: int) -> Expr:
    return (index(size) + (width - 1)) // width


def divides(width: int, size: Size) -> bool:
    """Whether tiles of this width fill the axis exactly, in every run."""
    fixed = known(size)
    return width == 1 or (fixed is not None and fixed % width == 0)


def within(at: Expr, size: Size, width: int) -> Expr:
    """Whether an index in some tile of this width is on the axis."""
    return TRUE if divides(width, size) else at < size


def lanes_for(size: Size, most: int) -> int:
    """The narrowest vector that holds an axis of this size, up to `most` lanes."""
    fixed = known(size)
    return most if fixed is None else min(most, 1 << max(fixed - 1, 0).bit_length())


def vector(first: Expr, lanes: int, size: Size) -> Expr:
    """The indices from `first`, a multiple of `lanes`. Those past the end touch no memory."""
    return first + lane(lanes, None if divides(lanes, size) else size - first)


def is_inside(slide: WindowAxis, at: Expr, outputs: Size, size: Size) -> Expr:
    """Whether a tap of one of so many outputs, which falls on `at`, is inside the source."""
    inside = TRUE if known(slide.padding) == 0 else at >= 0
    if not known(index(slide.start(outputs - 1) + slide.span) <= size):
        inside &= at < size
    return inside


def placed(at: Iterable[Size], values: dict[Expr, Expr] | None = None) -> Rewriter:
    """Puts `at` in place of a primitive's axes, and `values` in place of other symbols."""
    return Rewriter({axis(number): each for number, each in enumerate(at)} | (values or {}))
