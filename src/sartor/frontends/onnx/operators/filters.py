"""Resizing along one axis by a table of weights: cubic, antialiased or cropped."""

from dataclasses import dataclass

import numpy as np

from sartor.frontends.importer.compose.arithmetic import reduce
from sartor.frontends.importer.compose.shapes import gather, reshape
from sartor.frontends.onnx.operators.formulas import I32, multiply, tabulated, where
from sartor.ir import Array, Value
from sartor.ops import Interpolation, Reduction
from sartor.ops.base import require_kind
from sartor.ops.nn.resize import F32, ONNX_TIE_MARGIN, Sampling, nearest


@dataclass(frozen=True)
class Filter:
    sampling: Sampling
    cubic: float | None = None  # the coefficient, if it is cubic
    antialias: bool = False
    exclude_outside: bool = False
    crop: tuple[float, float] | None = None  # as fractions of the axis

    def _positions(self) -> Array:
        if self.crop is None:
            return self.sampling.positions().astype(np.float64)
        (start, end), count = self.crop, self.sampling.count
        fractions = (
            np.linspace(start, end, count) if count > 1 else np.full(count, sum(self.crop) / 2)
        )
        return np.asarray(fractions * (self.sampling.size - 1), np.float32).astype(np.float64)

    def inside(self) -> Array:
        return (self._positions() >= 0) & (self._positions() <= self.sampling.size - 1)

    def nearest(self) -> Array:
        """The element that each output of a crop takes, by ONNX Runtime's float32 arithmetic."""
        positions, size, count = self._positions(), self.sampling.size, self.sampling.count
        if self.crop is not None and count > 1:
            (start, end), last = map(F32, self.crop), F32(size - 1)
            moved = np.arange(count, dtype=F32) * (end - start) * last / F32(count - 1)
            positions = start * last + moved
        return nearest(positions, size, self.sampling.interpolation, ONNX_TIE_MARGIN)

    @property
    def _sharpness(self) -> float:
        """Antialiasing widens the filter as much as the axis shrinks."""
        return min(self.sampling.scale or 1, 1) if self.antialias else 1

    @property
    def reach(self) -> int:
        return int(np.ceil((1 if self.cubic is None else 2) / self._sharpness))

    def _pixels(self) -> Array:
        return np.asarray(
            np.floor(self._positions())[:, None] + np.arange(-self.reach, self.reach) + 1
        )

    def indices(self) -> Array:
        return np.clip(self._pixels(), 0, self.sampling.size - 1)

    def weights(self) -> Array:
        distance = np.abs(self._pixels() - self._positions()[:, None]) * self._sharpness
        if self.cubic is None:
            weights = np.maximum(1 - distance, 0)
        else:
            near = ((self.cubic + 2) * distance - 1) * distance - 1
            far = self.cubic * np.minimum(distance - 2, 0) ** 2
            weights = (distance - 1) * np.where(distance < 1, near, far)
        if self.exclude_outside:
            weights = np.where(self._pixels() == self.indices(), weights, 0)
        return np.asarray(weights / weights.sum(1, keepdims=True))


def filtered(x: Value, filters: list[Filter], outside: float) -> Value:
    """`outside` is the value of what a crop takes from beyond the input."""

    def along(table: Value, axis: int) -> Value:
        return reshape(table, (*table.shape, *[1] * (x.type.rank - 1 - axis)))

    for each in filters:
        axis, count = each.sampling.axis, each.sampling.count
        if each.sampling.interpolation is not Interpolation.LINEAR:
            x = gather(x, tabulated((count,), I32, Filter.nearest, each), axis)
            continue
        require_kind("f", x.type)
        shape = (count, 2 * each.reach)
        taps = gather(x, tabulated(shape, I32, Filter.indices, each), axis)
        weights = along(tabulated(shape, x.type.dtype, Filter.weights, each), axis)
        x = reduce(Reduction.SUM, multiply(taps, weights), [axis + 1], keep=False)
    for each in filters:
        if each.crop is not None:
            inside = tabulated((each.sampling.count,), np.dtype(bool), Filter.inside, each)
            x = where(along(inside, each.sampling.axis), x, outside)
    return x
