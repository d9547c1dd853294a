"""The geometry that convolution and pooling share. Tensors are batch, spatial axes, channels."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from sartor.ir import Array, Shape, ceil_div
from sartor.kernels.expr import Size
from sartor.kernels.primitives import Slide
from sartor.kernels.tensor import Index, Tensor
from sartor.ops.base import require
from sartor.support.errors import UnsupportedError


@dataclass(frozen=True)
class Sliding:
    """How a window moves. Each field has an entry for each spatial axis."""

    strides: tuple[int, ...] = (1, 1)
    dilations: tuple[int, ...] = (1, 1)
    padding: tuple[tuple[int, int], ...] = ((0, 0), (0, 0))  # before and after
    # Also take a last window that overhangs the padding, if it starts before the input's end.
    ceiling: bool = False

    @staticmethod
    def same(
        sizes: Shape, taps: Shape, strides: Shape, dilations: Shape, more_before: bool = False
    ) -> Sliding:
        """Padded so that each output size is the input's over the stride, rounded up."""
        require(min(strides, default=1) > 0, "strides must be positive")
        padding = []
        for size, count, stride, dilation in zip(sizes, taps, strides, dilations, strict=True):
            reach = (ceil_div(size, stride) - 1) * stride + (count - 1) * dilation + 1
            total = max(reach - size, 0)
            before = total - total // 2 if more_before else total // 2
            padding.append((before, total - before))
        return Sliding(strides, dilations, tuple(padding))

    def slides(self, taps: Shape) -> list[Slide]:
        parts = zip(taps, self.strides, self.dilations, self.padding, strict=True)
        return [Slide(count, stride, dilation, pads[0]) for count, stride, dilation, pads in parts]

    def output_sizes(self, sizes: Shape, taps: Shape) -> Shape:
        ranks = {len(each) for each in (sizes, taps, self.strides, self.dilations, self.padding)}
        require(len(ranks) == 1, "the input, window, strides, dilations and padding differ in rank")
        positive = min((*taps, *self.strides, *self.dilations), default=0) > 0
        require(positive, "window sizes, strides and dilations must be positive")
        outputs = []
        for size, slide, (before, after) in zip(
            sizes, self.slides(taps), self.padding, strict=True
        ):
            require(before >= 0 and after >= 0, "padding must not be negative")
            room = size + before + after - slide.span
            count = (ceil_div(room, slide.stride) if self.ceiling else room // slide.stride) + 1
            if self.ceiling and slide.start(count - 1) >= size:
                count -= 1
            require(count > 0, f"a window of {slide.span} does not fit an axis of {size}")
            outputs.append(count)
        return tuple(outputs)

    def taps_of(self, x: Array, taps: Shape, fill: float) -> Iterator[tuple[Shape, Array]]:
        """Each tap, and what it sees at every output position: `fill` outside the input."""
        slides = self.slides(taps)
        counts = self.output_sizes(x.shape[1:-1], taps)
        margins = [
            (slide.padding, max(0, slide.start(count - 1) + slide.span - size))
            for slide, count, size in zip(slides, counts, x.shape[1:-1], strict=True)
        ]
        padded = np.pad(x, [(0, 0), *margins, (0, 0)], constant_values=fill)
        for tap in np.ndindex(*taps):
            picks = [
                slice(t * s.dilation, t * s.dilation + count * s.stride, s.stride)
                for t, s, count in zip(tap, slides, counts, strict=True)
            ]
            yield tap, padded[:, *picks]

    def planar(self, taps: Shape) -> tuple[Slide, Slide]:
        """Rows and columns. One spatial axis is a single row."""
        if len(taps) > 2:
            raise UnsupportedError("there is no kernel for more than two spatial axes")
        rows, columns = [Slide(), *self.slides(taps)][-2:]
        return rows, columns


def planar_shape(shape: Shape) -> Shape:
    return shape if len(shape) == 4 else (shape[0], 1, *shape[1:])


def planar_tensor(x: Tensor) -> Tensor:
    return x.reshaped(planar_shape(x.shape))


def unplanar_index(shape: Shape, image: Size, row: Size, column: Size, channel: Size) -> Index:
    return (image, row, column, channel) if len(shape) == 4 else (image, column, channel)
