"""Operators whose results have sizes that depend on the data.

Each pads its results with zeros to the greatest size that they can have. Its last output is the
true count, by which the importer then slices them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sartor.ir import Array, Op, TensorType
from sartor.kernels.expr import cast, literal
from sartor.kernels.primitives import Combine, Fold, Map, Primitive, Scan, axes, folded
from sartor.kernels.scalar import Scalar
from sartor.kernels.tensor import Operand, Target
from sartor.ops.base import Lowerable, require, require_axis, require_kind

_INDEX = np.dtype(np.int64)
_COUNT = TensorType((), _INDEX)


def _padded(array: Array, size: int, axis: int = 0) -> Array:
    result = np.zeros((*array.shape[:axis], size, *array.shape[axis + 1 :]), array.dtype)
    np.moveaxis(result, axis, 0)[: array.shape[axis]] = np.moveaxis(array, axis, 0)
    return result


@dataclass(frozen=True)
class NonZero(Lowerable):
    """Gives the index of each element that is not zero, as one row each."""

    def infer(self, x: TensorType) -> tuple[TensorType, ...]:
        return TensorType((x.size, x.rank), _INDEX), _COUNT

    def reference(self, x: Array) -> tuple[Array, ...]:
        found = np.argwhere(x)
        return _padded(found, x.size), np.array(len(found))

    def lower(self, outputs: Sequence[Target], inputs: Sequence[Operand]) -> list[Primitive]:
        (rows, count), (x,) = outputs, inputs
        zeros = Map(rows.shape, rows.store(axes(rows.shape), literal(0, Scalar.INT64)))
        at, found = axes(x.shape), folded(Scalar.INT32)
        row = cast(found, Scalar.INDEX)
        stores = tuple(rows.store((row, n), cast(each, Scalar.INT64)) for n, each in enumerate(at))
        counting = Fold(Combine.SUM, literal(1, Scalar.INT32))
        last = count.store((), cast(found, Scalar.INT64))
        is_set = cast(x[at], Scalar.BOOL)
        return [zeros, Scan(x.shape, (True,) * len(at), stores, is_set, counting, last)]


@dataclass(frozen=True)
class Unique(Op):
    """Finds the distinct slices along an axis, sorted or in order of first appearance.

    The further outputs are those of `numpy.unique`: the index of each one's first appearance, the
    inverse indices, and how often each appears.
    """

    axis: int
    sorts: bool

    def infer(self, x: TensorType) -> tuple[TensorType, ...]:
        require_axis(self.axis, x.rank)
        return x, *[TensorType((x.shape[self.axis],), _INDEX)] * 3, _COUNT

    def reference(self, x: Array) -> tuple[Array, ...]:
        _, firsts, inverse, counts = np.unique(x, True, True, True, self.axis)
        if not self.sorts:
            order = np.argsort(firsts)
            firsts, inverse, counts = firsts[order], np.argsort(order)[inverse], counts[order]
        size = x.shape[self.axis]
        values = _padded(x.take(firsts, self.axis), size, self.axis)
        lists = _padded(firsts, size), inverse.ravel(), _padded(counts, size)
        return values, *lists, np.array(len(firsts))


@dataclass(frozen=True)
class NonMaxSuppression(Op):
    """Keeps, for each image and class, the best boxes that overlap no better one too much.

    It gives a row of image, class and box for each, and their scores. A box is two opposite
    corners. A `softness` above 0 makes it Soft-NMS, in which an overlap below the threshold lowers
    a box's score.
    """

    most: int  # boxes to keep for each image and class
    drops_equal: bool  # whether an overlap of exactly the threshold is too much

    def infer(
        self,
        boxes: TensorType,
        scores: TensorType,
        most_overlap: TensorType,
        score_to_beat: TensorType,
        softness: TensorType,
    ) -> tuple[TensorType, ...]:
        require_kind("f", boxes, scores, most_overlap, score_to_beat, softness)
        fits = scores.rank == 3 and boxes.shape == (scores.shape[0], scores.shape[2], 4)
        require(fits, "each box needs four numbers, and a score for each class")
        require(most_overlap.size == score_to_beat.size == softness.size == 1, "a limit is a list")
        require(self.most >= 0, "the number of boxes is negative")
        rows = scores.shape[0] * scores.shape[1] * self.most
        return TensorType((rows, 3), _INDEX), TensorType((rows,), scores.dtype), _COUNT

    def reference(self, boxes: Array, scores: Array, *limits: Array) -> tuple[Array, ...]:
        rows = []
        kept_scores: list[float] = []
        for image, kind in np.ndindex(scores.shape[:2]):
            chosen = self._chosen(boxes[image], scores[image, kind], *(x.flat[0] for x in limits))
            rows += [(image, kind, box) for box in chosen]
            kept_scores += chosen.values()
        size = scores.shape[0] * scores.shape[1] * self.most
        found = np.array(rows, _INDEX).reshape(-1, 3)
        return _padded(found, size), _padded(np.array(kept_scores), size), np.array(len(rows))

    def _chosen(
        self, boxes: Array, scores: Array, most_overlap: float, to_beat: float, softness: float
    ) -> dict[int, float]:
        """Returns the score of each kept box by its index, for one image and one class."""
        remaining = np.flatnonzero(scores > to_beat)
        scores, corners = scores[remaining], boxes[remaining].T
        low, high = np.minimum(corners[:2], corners[2:]), np.maximum(corners[:2], corners[2:])
        chosen: dict[int, float] = {}
        while len(chosen) < self.most and len(remaining):
            best = int(np.argmax(scores))
            chosen[int(remaining[best])] = scores[best]
            sides = np.minimum(high, high[:, best, None]) - np.maximum(low, low[:, best, None])
            shared, areas = np.maximum(sides, 0).prod(0), (high - low).prod(0)
            overlaps = np.where(shared > 0, shared / (areas[best] + areas - shared), 0)
            if softness > 0:
                scores = scores * np.exp(-0.5 / softness * overlaps * overlaps)
            stays = overlaps < most_overlap if self.drops_equal else overlaps <= most_overlap
            stays &= scores > to_beat
            stays[best] = False
            remaining, scores, low, high = (
                remaining[stays],
                scores[stays],
                low[:, stays],
                high[:, stays],
            )
        return chosen
