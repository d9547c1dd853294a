"""Pooling over a sliding window. Pooling over a whole image is a `Reduce`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum

import numpy as np

from sartor.ir import Array, Shape, TensorType
from sartor.kernels import maths
from sartor.kernels.expr import Expr, Size, cast, index, maximum, select
from sartor.kernels.primitives import Combine, Primitive, Slide, Window, axes, folded, tapped
from sartor.kernels.tensor import Operand, Target
from sartor.ops.base import Lowerable, in_memory, require, require_kind, widened
from sartor.ops.reductions import value_range
from sartor.ops.sliding import Sliding, planar_shape, planar_tensor, unplanar_index


class Pooling(Enum):
    MAX = "MaxPool"  # passes over NaN
    AVERAGE = "AveragePool"
    L2 = "L2Pool"  # the root of the mean square


@dataclass(frozen=True)
class Pool(Lowerable):
    """Channels come last. Padding supplies no values, and a window of nothing else gives 0."""

    pooling: Pooling
    window: Shape
    sliding: Sliding = field(default_factory=Sliding)
    # Whether a mean divides by padded cells too. The overhang of `Sliding.ceiling` never counts.
    count_padding: bool = False

    @property
    def name(self) -> str:
        return self.pooling.value

    def infer(self, x: TensorType) -> TensorType:
        require_kind("fiu" if self.pooling is Pooling.MAX else "f", x)
        require(x.rank >= 3, "the input needs a rank of 3 or more")
        sizes = self.sliding.output_sizes(x.shape[1:-1], self.window)
        return x.with_shape((x.shape[0], *sizes, x.shape[-1]))

    def reference(self, x: Array) -> Array:
        def taps(array: Array, fill: float, sliding: Sliding = self.sliding) -> list[Array]:
            return [seen for _, seen in sliding.taps_of(array, self.window, fill)]

        x = widened(x)
        ones = np.ones((1, *x.shape[1:-1], 1))
        count = np.asarray(sum(taps(ones, 0)))
        if self.pooling is Pooling.MAX:
            lowest, _ = value_range(x.dtype)
            return np.where(count > 0, np.fmax.reduce(taps(x, lowest), initial=lowest), 0)
        if self.count_padding:
            padded = np.pad(ones, [(0, 0), *self.sliding.padding, (0, 0)], constant_values=1)
            bare = replace(self.sliding, padding=((0, 0),) * len(self.window))
            count = np.asarray(sum(taps(padded, 0, bare)))[tuple(map(slice, count.shape))]
        if self.pooling is Pooling.AVERAGE:
            return np.asarray(sum(taps(x, 0)) / np.maximum(count, 1))
        return np.asarray(np.sqrt(sum(taps(x * x, 0)) / np.maximum(count, 1)))

    def lower(self, outputs: Sequence[Target], inputs: Sequence[Operand]) -> list[Primitive]:
        (output,), (x,) = outputs, inputs
        source = planar_tensor(in_memory(x))
        rows, columns = self.sliding.planar(self.window)
        shape = planar_shape(output.shape)
        at = axes(shape)
        scalar = source.element.computed
        term, result = tapped(scalar), folded(scalar)
        paddings = [(0, 0), *self.sliding.padding][-2:]
        spatial = list(zip((rows, columns), paddings, source.shape[1:3], at[1:3], strict=True))

        if self.pooling is Pooling.MAX:
            combine = Combine.MAX
            for slide, padding, size, position in spatial:
                if max(padding) >= slide.span or slide.dilation > size:
                    result = select(_taps_inside(slide, size, position) > 0, result, 0)
        else:
            combine = Combine.SUM
            count = math.prod((self._divisor(*each) for each in spatial), start=index(1))
            result /= cast(maximum(count, 1), scalar)
            if self.pooling is Pooling.L2:
                term, result = term * term, maths.sqrt(result)
        store = output.store(unplanar_index(output.shape, *at), result)
        initial = combine.identity(scalar)
        return [Window(shape, source, rows, columns, combine, term, None, initial, store)]

    def _divisor(self, slide: Slide, padding: tuple[int, int], size: int, position: Expr) -> Size:
        if not self.sliding.ceiling and (self.count_padding or padding == (0, 0)):
            return int(slide.taps)
        if self.count_padding:
            return _taps_inside(replace(slide, padding=0), size + sum(padding), position)
        return _taps_inside(slide, size, position)


def _taps_inside(slide: Slide, size: int, position: Expr) -> Expr:
    first, stop = slide.taps_within(position, size)
    return maximum(stop - first, 0)
