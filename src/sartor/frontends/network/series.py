"""A network's layers that scatter, order and transform, and that pool regions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy as np
import numpy.typing as npt

from sartor import ops
from sartor.frontends.importer.compose import indexing, signals
from sartor.frontends.importer.compose.operands import resolve_axis
from sartor.frontends.network.arguments import element_type, member, real, whole, wholes
from sartor.frontends.network.recorder import Recorder, layer, wired
from sartor.frontends.network.tensor import Operand, Tensor
from sartor.ir import Quantization, Value, apply, apply_all
from sartor.ops.base import require

CombineName = Literal["sum", "mean", "product", "max", "min"]


class Series(Recorder):
    @layer
    def gather_elements(
        self, x: Operand, indices: Operand, axis: int = 0, *, name: str | None = None
    ) -> Tensor:
        """As NumPy's `take_along_axis`. The result has the shape of `indices`."""
        op = ops.GatherElements(self._axis(x, axis))
        return self._record_all(wired(op, None), self._operands(x) + self._operands(indices))[0]

    @layer
    def scatter(
        self,
        x: Operand,
        indices: Operand,
        updates: Operand,
        axis: int | None = None,
        *,
        combine: CombineName | None = None,
        name: str | None = None,
    ) -> Tensor:
        """`x`, with `updates` where `gather_nd` would read, or `gather_elements` along `axis`.

        They replace what is there, unless told how to `combine` with it.
        """
        how = None if combine is None else member(ops.Reduction, combine, "the combination")
        along = None if axis is None else self._axis(x, axis)

        def action(x: Value, updates: Value, indices: Value) -> list[Value]:
            if along is None:
                return [apply(ops.ScatterND(how), x, indices, updates)]
            return [indexing.scatter_elements(x, indices, updates, along, how)]

        return self._record_all(action, self._operands(x, updates) + self._operands(indices))[0]

    @layer
    def cumulative(
        self,
        function: Literal["sum", "product"],
        x: Operand,
        axis: int = -1,
        *,
        exclusive: bool = False,
        reverse: bool = False,
        quantization: Quantization | None = None,
        name: str | None = None,
    ) -> Tensor:
        """Running totals. An `exclusive` one leaves out the element at its own place."""
        require(function in ("sum", "product"), "the function must be 'sum' or 'product'")
        along = self._axis(x, axis)
        op = ops.Cumulative(along, function == "product", bool(exclusive), bool(reverse))
        return self._wire(op, quantization, x)

    @layer
    def top_k(
        self,
        x: Operand,
        count: int,
        axis: int = -1,
        *,
        least: bool = False,
        dtype: npt.DTypeLike = np.int64,
        name: str | None = None,
    ) -> list[Tensor]:
        """The greatest elements in order, and their indices. Among equals the first comes first."""
        element = element_type(dtype)
        require(element in (np.int32, np.int64), f"indices are int32 or int64, not {element}")
        op = ops.TopK(self._axis(x, axis), whole(count, "the count"), bool(least), element)
        return self._record_all(lambda x: apply_all(op, x), self._operands(x))

    @layer
    def fourier(
        self,
        x: Operand,
        axis: int = -2,
        *,
        inverse: bool = False,
        onesided: bool = False,
        name: str | None = None,
    ) -> Tensor:
        """The last axis holds the real part and, if it has size 2, the imaginary."""
        along, back, half = self._axis(x, axis), bool(inverse), bool(onesided)
        return self._record(lambda x: signals.fourier(x, along, inverse=back, onesided=half), x)

    @layer
    def determinant(self, x: Operand, *, name: str | None = None) -> Tensor:
        """Of the matrices in the last two axes."""
        return self._wire(ops.Determinant(), None, x)

    @layer
    def roi_align(
        self,
        x: Operand,
        boxes: Operand,
        images: Operand,
        size: Sequence[int],
        *,
        scale: float = 1.0,
        samples: int = 0,
        name: str | None = None,
    ) -> Tensor:
        """Means over a grid of `size` bins in each box: its left, top, right and bottom.

        Channels come last. `images` says which of the batch each box lies in.
        """
        grid, count = wholes(size, "the size"), whole(samples, "the samples")
        op = ops.RegionPool(ops.RegionPooling.AVERAGE, grid, real(scale, "the scale"), count)
        operands = self._operands(x, boxes) + self._operands(images)
        return self._record_all(lambda *inputs: apply_all(op, *inputs), operands)[0]

    def _axis(self, x: Operand, axis: int) -> int:
        return resolve_axis(whole(axis, "the axis"), self._rank(x))
