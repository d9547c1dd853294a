"""The overlap of boxes, and the list of boxes that non-max suppression has kept so far."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from sartor.kernels.expr import Expr, Size, cast, equal, index, lane, maximum, minimum, select
from sartor.kernels.routines.base import LANES, ScratchArray, Space, across_lanes
from sartor.kernels.scalar import Scalar


class Box(NamedTuple):
    """The edges of one box, or of one in each lane."""

    top: Expr
    left: Expr
    bottom: Expr
    right: Expr

    @property
    def area(self) -> Expr:
        return (self.bottom - self.top) * (self.right - self.left)

    def overlap(self, other: Box) -> Expr:
        """Returns the intersection over union, which is 0 if the intersection is empty."""
        height = minimum(self.bottom, other.bottom) - maximum(self.top, other.top)
        width = minimum(self.right, other.right) - maximum(self.left, other.left)
        shared = maximum(height, 0.0) * maximum(width, 0.0)
        return select(shared > 0.0, shared / (self.area + other.area - shared), 0.0)


class KeptBoxes:
    """A list of up to `most` boxes, with an array for each edge so that it is searched in vectors.

    If it has a fifth array, each box has a class, and suppresses only boxes of that class.
    """

    @staticmethod
    def spaces(most: Any, has_classes: bool = False) -> list[Space]:
        edges = [Space(Scalar.FLOAT32, most + LANES)] * 4
        return [*edges, Space(Scalar.INT32, most + LANES)] if has_classes else edges

    def __init__(self, arrays: Sequence[ScratchArray]) -> None:
        self._k, self._arrays = arrays[0].k, arrays
        self.count = self._k.variable(0)

    def append(self, box: Box, kind: Size = 0) -> None:
        """Adds a box. Copies of it fill the next vector, so that a search needs no mask."""
        for array, value in zip(self._arrays, (*box, _int32(kind)), strict=False):
            array[self.count + lane(LANES)] = value
        self._k.assign(self.count, self.count + 1)

    def suppresses(self, box: Box, is_too_much: Callable[[Expr], Expr], kind: Size = 0) -> Expr:
        """Returns whether the overlap of `box` with any kept box `is_too_much`."""
        k = self._k
        first, hits = k.variable(0), k.variable(_int32(0))
        with k.repeat_while((first < self.count) & equal(hits, 0)):
            columns = [array[first + lane(LANES)] for array in self._arrays]
            is_hit = is_too_much(Box(*columns[:4]).overlap(box))
            for classes in columns[4:]:
                is_hit &= equal(classes, _int32(kind))
            k.assign(hits, across_lanes(maximum, cast(is_hit, Scalar.INT32)))
            k.assign(first, first + LANES)
        return k.let(hits > 0)


def _int32(number: Size) -> Expr:
    return cast(index(number), Scalar.INT32)
