"""The methods of `Network` that reduce, accumulate or rank elements along axes."""

from __future__ import annotations

from typing import Literal

import numpy as np
import numpy.typing as npt

from sartor import ops
from sartor.frontends.importer.compose.operands import resolve_axes, resolve_axis
from sartor.frontends.importer.compose.shapes import squeeze
from sartor.frontends.network.arguments import (
    Sizes,
    as_dtype,
    as_enum,
    as_int,
    as_ints,
)
from sartor.frontends.network.operators import apply_operator
from sartor.frontends.network.recorder import Recorder, layer
from sartor.frontends.network.tensor import Operand, Tensor
from sartor.ir import Op, Quantization, Value, apply_all
from sartor.ops.base import require

ReductionName = Literal["sum", "mean", "product", "max", "min"]


class ReductionLayers(Recorder):
    @layer
    def reduce(
        self,
        function: ReductionName,
        x: Operand,
        axes: Sizes | None = None,
        *,
        keepdims: bool = False,
        quantization: Quantization | None = None,
        name: str | None = None,
    ) -> Tensor:
        """Reduces over the given axes, or over all of them by default."""
        rank = self._rank(x)
        over = resolve_axes(range(rank) if axes is None else as_ints(axes, "the axes"), rank)
        op = ops.Reduce(as_enum(ops.Reduction, function, "the function"), tuple(sorted(over)))
        return self._record_reduction(op, quantization, x, () if keepdims else over)

    @layer
    def argmax(
        self,
        x: Operand,
        axis: int = -1,
        *,
        keepdims: bool = False,
        last: bool = False,
        dtype: npt.DTypeLike = np.int64,
        name: str | None = None,
    ) -> Tensor:
        """Finds the index of the greatest element. A tie goes to the first, or to the `last`."""
        return self._arg_extreme(x, axis, keepdims, False, last, dtype)

    @layer
    def argmin(
        self,
        x: Operand,
        axis: int = -1,
        *,
        keepdims: bool = False,
        last: bool = False,
        dtype: npt.DTypeLike = np.int64,
        name: str | None = None,
    ) -> Tensor:
        """Finds the index of the least element. A tie goes to the first, or to the `last`."""
        return self._arg_extreme(x, axis, keepdims, True, last, dtype)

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
        """Computes running sums or products. An `exclusive` one omits the current element."""
        require(function in ("sum", "product"), "the function must be 'sum' or 'product'")
        along = self._axis(x, axis)
        op = ops.Cumulative(along, function == "product", bool(exclusive), bool(reverse))
        return self._record_operator(op, quantization, x)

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
        """Returns the `count` greatest, or `least`, elements in order, and their indices.

        Equal elements keep their original order.
        """
        element = as_dtype(dtype)
        require(element in (np.int32, np.int64), f"indices are int32 or int64, not {element}")
        op = ops.TopK(self._axis(x, axis), as_int(count, "the count"), bool(least), element)
        return self._record_all(lambda x: apply_all(op, x), self._operand_ids(x))

    def _arg_extreme(
        self, x: Operand, axis: int, keep: bool, least: bool, last: bool, dtype: npt.DTypeLike
    ) -> Tensor:
        axis, element = resolve_axis(as_int(axis, "the axis"), self._rank(x)), as_dtype(dtype)
        require(element in (np.int32, np.int64), f"indices are int32 or int64, not {element}")
        op = ops.ArgExtreme(axis, least, bool(last), element)
        return self._record_reduction(op, None, x, () if keep else (axis,))

    def _record_reduction(
        self, op: Op, quantization: Quantization | None, x: Operand, dropped: tuple[int, ...]
    ) -> Tensor:
        """Records `op`, which keeps its axes at size 1, and then removes the `dropped` axes."""

        def build(x: Value) -> Value:
            return squeeze(apply_operator(op, [x], quantization)[0], dropped)

        return self._record(build, x)
