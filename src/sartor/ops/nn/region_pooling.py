"""RoiAlign and RoiPool, which pool over the regions of interest that a detector proposes."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import Enum

import numpy as np

from sartor.ir import Array, Op, Shape, TensorType
from sartor.ir.types import require_possible
from sartor.ops.base import require, require_kind, widened
from sartor.support.errors import InputError

_MOST_SAMPLES = 2**12  # along one side of a bin


class RegionPooling(Enum):
    AVERAGE = "average"  # of bilinear samples
    WEIGHTED_MAX = "weighted_max"  # of the four weighted terms of each such sample, as in ONNX
    MAX = "max"  # of whole pixels, after the box is rounded to whole pixels


@dataclass(frozen=True)
class RegionPool(Op):
    """Pools each box into a grid of `size` bins. Channels come last.

    A box is its left, top, right and bottom, which `scale` turns into pixels. `images` says which
    of the batch each lies in.
    """

    pooling: RegionPooling
    size: Shape
    scale: float = 1.0
    samples: int = 0  # along each side of a bin. With 0, one for each pixel
    # Whether coordinates are shifted by half a pixel, to the pixels' centres. Without that, a box
    # is made at least one pixel wide and high.
    half_pixel: bool = True

    def infer(self, x: TensorType, boxes: TensorType, images: TensorType) -> TensorType:
        require_kind("f", x, boxes)
        require_kind("iu", images)
        require(x.rank == 4 and min(x.shape[1:3]) > 0, "the input is no batch of images")
        require(boxes.shape == (images.size, 4), "there must be four edges and an image to a box")
        require(len(self.size) == 2 and min(self.size) > 0, "the size must be two positive numbers")
        require(0 <= self.samples <= _MOST_SAMPLES, f"it cannot take {self.samples} samples")
        return x.with_shape((images.size, *self.size, x.shape[3]))

    def reference(self, x: Array, boxes: Array, images: Array) -> Array:
        if (outside := images[(images < 0) | (images >= len(x))]).size:
            raise InputError(f"index {outside[0]} is out of range for a batch of {len(x)}")
        boxes = boxes.astype(np.promote_types(boxes.dtype, np.float32)) * self.scale
        if not (np.abs(boxes) < _MOST_SAMPLES * min(self.size) + max(x.shape[1:3])).all():
            raise InputError("a box is not finite, or reaches far beyond its image")
        pool = self._pixels if self.pooling is RegionPooling.MAX else self._sampled
        result = np.zeros((len(boxes), *self.size, x.shape[3]))
        for number, (box, image) in enumerate(zip(boxes, images.ravel(), strict=True)):
            result[number] = pool(x[image], box[1::2], box[::2])
        return result

    def _pixels(self, image: Array, *edges: Array) -> Array:
        """Pools one box by the maximum of the whole pixels in each bin."""

        def bins(ends: Array, count: int) -> list[slice]:
            first, last = (int(math.copysign(math.floor(abs(e) + 0.5), e)) for e in ends.tolist())
            step = np.float32(max(last - first + 1, 1)) / np.float32(count)
            cuts = [(math.floor(n * step), math.ceil((n + 1) * step)) for n in range(count)]
            return [slice(max(first + a, 0), max(first + b, 0)) for a, b in cuts]

        rows, columns = map(bins, edges, self.size)
        result = np.zeros((*self.size, image.shape[2]))
        for row, column in np.ndindex(*self.size):
            if (part := image[rows[row], columns[column]]).size:
                result[row, column] = part.max((0, 1))
        return result

    def _sampled(self, image: Array, *edges: Array) -> Array:
        """Pools one box from bilinear samples."""
        (rows, down), (columns, across) = map(self._taps, edges, self.size, image.shape)
        if not down.size or not across.size:
            return np.zeros(())
        shape = (*rows.shape, *columns.shape, image.shape[2])
        require_possible(TensorType(shape, image.dtype), "the tensor of a box's samples")
        terms = widened(image[rows][:, :, columns]) * np.multiply.outer(down, across)[..., None]
        if self.pooling is RegionPooling.WEIGHTED_MAX:
            return np.asarray(terms.max((1, 3)))
        return np.asarray(terms.mean((1, 3)) * 4)

    def _taps(self, ends: Array, count: int, size: int) -> tuple[Array, Array]:
        """Returns the two pixels around each sample, and their weights, by bin along one axis."""
        first, last = ends - 0.5 if self.half_pixel else ends
        step = (last - first if self.half_pixel else np.maximum(last - first, 1)) / count
        samples = self.samples or max(math.ceil(step), 0)
        require_possible(TensorType((count, samples), ends.dtype), "a side of a box's samples")
        # This stays in the box's precision, which decides whether a sample on the edge counts.
        bins, places = (np.arange(n, dtype=ends.dtype) for n in (count, samples))
        at = first + step * bins[:, None] + (places + 0.5) * step / samples
        near = (at >= -1) & (at <= size)
        fraction, low = np.modf(np.clip(at, 0, size - 1))
        pixels = np.hstack([low, np.minimum(low + 1, size - 1)]).astype(np.intp)
        return pixels, np.hstack([(1 - fraction) * near, fraction * near])
