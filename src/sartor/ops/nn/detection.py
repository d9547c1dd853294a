"""The post-processing of SSD detectors, which turns their raw outputs into the best boxes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from sartor.ir import Array, Op, TensorType
from sartor.ops.base import require, require_kind

F32 = np.dtype(np.float32)


def _suppress(
    boxes: Array, scores: Array, least_score: float, most_overlap: float, count: int
) -> Array:
    """Non-maximum suppression: returns the indices of up to `count` boxes, best first.

    Of equal scores the lowest index is best. `boxes` has a row for each of top, left, bottom and
    right.
    """
    remaining = np.where(scores >= F32.type(least_score), scores, np.nan)
    areas = (boxes[2] - boxes[0]) * (boxes[3] - boxes[1])
    kept: list[int] = []
    while len(kept) < count and not np.isnan(top := np.fmax.reduce(remaining, initial=np.nan)):
        kept.append(best := int(np.argmax(remaining == top)))
        remaining[best] = np.nan
        if areas[best] > 0:
            box = boxes[:, best, None]
            sides = np.maximum(np.minimum(boxes[2:], box[2:]) - np.maximum(boxes[:2], box[:2]), 0)
            shared = sides[0] * sides[1]
            remaining[shared / (areas[best] + areas - shared) > F32.type(most_overlap)] = np.nan
    return np.array(kept, np.intp)


@dataclass(frozen=True)
class DetectionPostProcess(Op):
    """Decodes boxes against anchors, and drops those that overlap a better one.

    It gives boxes as top, left, bottom and right, their classes, their scores and their count.
    The unused entries hold zeros. Scores may start with a class for the background.
    """

    classes: int
    most_detections: int
    least_score: float
    most_overlap: float  # intersection over union
    scales: tuple[float, float, float, float]  # the divisors of an encoded y, x, height and width
    classes_per_box: int = 1
    # If set, suppression runs separately for each class, and keeps up to this many boxes of it.
    # Otherwise it runs once, on the score of each box's best class.
    most_per_class: int | None = None

    def infer(
        self, encodings: TensorType, scores: TensorType, anchors: TensorType
    ) -> tuple[TensorType, ...]:
        require_kind("f", encodings, scores, anchors)
        require(anchors.shape[1:] == (4,), "the anchors must have four columns")
        for each in (encodings, scores):
            fits = each.shape[:-1] == (1, anchors.shape[0])
            require(fits, f"{each} must be one image, with a row for each anchor")
        require(encodings.shape[2] >= 4, "a box needs four numbers")
        fits = self.classes > 0 and scores.shape[2] - self.classes in (0, 1)
        require(fits, f"{scores.shape[2]} scores do not fit {self.classes} classes")
        require(0 < self.most_overlap <= 1, "the overlap threshold must be above 0 and at most 1")
        counts = (self.most_detections, self.classes_per_box - 1, (self.most_per_class or 0))
        require(min(counts) >= 0, "the numbers of detections must be positive")
        require(all(0 < each < np.inf for each in self.scales), "the box scales must be positive")
        places = self.most_detections * self.classes_per_box
        shapes = ((1, places, 4), (1, places), (1, places), (1,))
        return tuple(TensorType(shape, F32) for shape in shapes)

    def reference(self, encodings: Array, scores: Array, anchors: Array) -> tuple[Array, ...]:
        boxes, scores = self._decoded(encodings[0], anchors), scores[0, :, -self.classes :]
        if self.most_per_class is None:
            found, classes = self._by_best_class(boxes, scores)
        else:
            found, classes = self._by_each_class(boxes, scores, self.most_per_class)
        # A box has `classes_per_box` entries, unless each class was suppressed separately.
        stride = self.classes_per_box if self.most_per_class is None else 1
        at = np.arange(len(found))[:, None] * stride + np.arange(classes.shape[1])
        results = np.zeros((1, self.most_detections * self.classes_per_box, 6), F32)
        results[0, at, :4] = boxes.T[found, None]
        results[0, at, 4], results[0, at, 5] = classes, scores[found[:, None], classes]
        return results[..., :4], results[..., 4], results[..., 5], np.array([len(found)])

    def _decoded(self, encodings: Array, anchors: Array) -> Array:
        scales = np.array(self.scales, F32).astype(np.float64)[:, None]
        steps, anchors = np.ascontiguousarray(encodings[:, :4].T) / scales, anchors.T
        centres = (steps[:2] * anchors[2:] + anchors[:2]).astype(F32)
        halves = (0.5 * np.exp(steps[2:]) * anchors[2:]).astype(F32)
        return np.concatenate([centres - halves, centres + halves])

    def _by_best_class(self, boxes: Array, scores: Array) -> tuple[Array, Array]:
        best = scores.max(1)
        found = _suppress(boxes, best, self.least_score, self.most_overlap, self.most_detections)
        return found, np.argsort(-scores[found], kind="stable")[:, : self.classes_per_box]

    def _by_each_class(self, boxes: Array, scores: Array, count: int) -> tuple[Array, Array]:
        count = min(count, self.most_detections)
        kept = [
            _suppress(boxes, each, self.least_score, self.most_overlap, count) for each in scores.T
        ]
        found, classes = np.concatenate(kept), np.repeat(range(len(kept)), list(map(len, kept)))
        order = np.argsort(-scores[found, classes], kind="stable")[: self.most_detections]
        return found[order], classes[order, None]
