"""The geometry that convolution and pooling share. Tensors are batch, spatial axes, channels."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from sartor.ir import Array, Shape, TensorType, ceil_div
from sartor.ir.extents import always_equal
from sartor.ir.types import require_possible
from sartor.kernels.expr import Size
from sartor.kernels.primitives import WindowAxis
from sartor.kernels.tensor import Epilogue, Target, Tensor
from sartor.ops.base import require
from sartor.support import limits
from sartor.support.errors import UnsupportedError

# The most for a stride, a dilation or a padding. A tile of such steps still fits a 32-bit index.
FARTHEST = 2**24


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

    def slides(self, taps: Shape) -> list[WindowAxis]:
        parts = zip(taps, self.strides, self.dilations, self.padding, strict=True)
        return [
            WindowAxis(count, stride, dilation, pads[0]) for count, stride, dilation, pads in parts
        ]

    def _check(self, sizes: Shape, taps: Shape) -> None:
        ranks = {len(each) for each in (sizes, taps, self.strides, self.dilations, self.padding)}
        require(len(ranks) == 1, "the input, window, strides, dilations and padding differ in rank")
        positive = min((*taps, *self.strides, *self.dilations), default=0) > 0
        require(positive, "window sizes, strides and dilations must be positive")
        steps = (*self.strides, *self.dilations, *(abs(n) for pair in self.padding for n in pair))
        require(max(steps) <= FARTHEST, f"a stride, dilation or padding is above {FARTHEST}")

    def check_reach(self, x: TensorType, taps: Shape) -> None:
        """Back ends pad as far as the windows reach, so that must be a possible tensor."""
        sizes = x.shape[1:-1]
        parts = zip(sizes, self.output_sizes(sizes, taps), self.slides(taps), strict=True)
        reach = [s.padding + max(size, s.start(count - 1) + s.span) for size, count, s in parts]
        require_possible(x.with_shape((x.shape[0], *reach, x.shape[-1])), "the padded input")

    def covered_sizes(self, counts: Shape, taps: Shape) -> Shape:
        """What this many windows reach over, less the padding."""
        self._check(counts, taps)
        require(not self.ceiling, "a transposed window cannot overhang")
        parts = zip(counts, self.slides(taps), self.padding, strict=True)
        sizes = tuple(slide.start(n - 1) + slide.span - after for n, slide, (_, after) in parts)
        require(min(*counts, *sizes) > 0, f"it leaves an output of sizes {list(sizes)}")
        return sizes

    def covering(self, counts: Shape, taps: Shape, sizes: Shape) -> Sliding:
        """With the padding at each axis's end changed, so that `covered_sizes` are `sizes`."""
        self._check(counts, taps)
        require(len(sizes) == len(counts), f"the output must have {len(counts)} spatial sizes")
        parts = zip(counts, self.slides(taps), sizes, strict=True)
        padding = tuple((s.padding, s.start(n - 1) + s.span - size) for n, s, size in parts)
        return replace(self, padding=padding)

    def output_sizes(self, sizes: Shape, taps: Shape) -> Shape:
        self._check(sizes, taps)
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

    def folded(self, x: Array, taps: Shape, combine: np.ufunc, initial: float) -> Array:
        """Each window's elements combined, axis by axis. Taps on padding cost nothing."""
        counts = self.output_sizes(x.shape[1:-1], taps)
        for axis, (slide, count) in enumerate(zip(self.slides(taps), counts, strict=True), 1):
            rows = np.moveaxis(x, axis, 0)
            result = np.full((count, *rows.shape[1:]), initial, x.dtype)
            starts = slide.start(np.arange(count))
            firsts, stops = taps_inside(slide, starts, len(rows))
            for number in range((stops - firsts).max()):
                (outputs,) = np.nonzero(firsts + number < stops)
                seen = rows[starts[outputs] + (firsts[outputs] + number) * slide.dilation]
                result[outputs] = combine(result[outputs], seen)
            x = np.moveaxis(result, 0, axis)
        return x

    def planar(self, taps: Shape) -> tuple[WindowAxis, WindowAxis]:
        """Rows and columns. One spatial axis is a single row."""
        if len(taps) > 2:
            raise UnsupportedError("there is no kernel for more than two spatial axes")
        rows, columns = [WindowAxis(), *self.slides(taps)][-2:]
        return rows, columns


def taps_inside(slide: WindowAxis, starts: Array, size: int) -> tuple[Array, Array]:
    """For windows that start there, the range of the taps inside an axis of `size`."""
    first, stop = (np.clip(-((starts - end) // slide.dilation), 0, slide.taps) for end in (0, size))
    return first, stop


@dataclass(frozen=True)
class Phase:
    """The outputs of a transposed window that lie a stride apart, as a plain window's."""

    first: int
    stride: int
    count: int
    slide: WindowAxis  # over the input from `skipped` on. It may have no taps
    skipped: int = 0
    tap: int = 0  # the transposed window's tap that is the first of `slide`
    tap_step: int = 1

    def output(self, number: Size) -> Size:
        return number * self.stride + self.first


def phases(slide: WindowAxis, inputs: int, outputs: int) -> list[Phase]:
    """For a window that moves over the output, one place for each input."""
    stride, found = int(slide.stride), []
    limits.check("layers", min(stride, outputs), "a transposed convolution has {} phases")
    common = math.gcd(stride, slide.dilation)
    reaches = [int(slide.padding) - tap * slide.dilation for tap in range(slide.taps)]
    by_phase = defaultdict(list)
    for tap, reach in enumerate(reaches):
        by_phase[-reach % stride].append(tap)
    for first in range(min(stride, outputs)):
        count, taps = ceil_div(outputs - first, stride), by_phase[first]
        if not taps or (start := (first + reaches[taps[-1]]) // stride) >= inputs:
            found.append(Phase(first, stride, count, WindowAxis(taps=0)))
            continue
        plain = WindowAxis(len(taps), 1, slide.dilation // common, max(-start, 0))
        found.append(Phase(first, stride, count, plain, max(start, 0), taps[-1], -stride // common))
    return found


def alike_runs(all_phases: Sequence[Phase]) -> list[tuple[Phase, int]]:
    """Neighbours that differ only by starting one tap later: the first, and how many they are."""
    runs: list[tuple[Phase, int]] = []
    for phase in all_phases:
        head, length = runs[-1] if runs else (phase, 1)
        expected = replace(head, first=head.first + length, tap=head.tap + length)
        if phase == expected and always_equal((phase.count,), (head.count,)):
            runs[-1] = (head, length + 1)
        else:
            runs.append((phase, 1))
    return runs


def _planar_shape(shape: Shape) -> Shape:
    return shape if len(shape) == 4 else (shape[0], 1, *shape[1:])


def planar_tensor(x: Tensor) -> Tensor:
    return x.reshaped(_planar_shape(x.shape))


def planar_target(output: Target) -> Target:
    if len(output.shape) == 4:
        return output
    return Epilogue(
        _planar_shape(output.shape),
        output.element,
        lambda at, value: output.store((at[0], *at[2:]), value),
    )
