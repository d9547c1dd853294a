"""The methods of `Network` that read or write elements by index."""

from __future__ import annotations

import builtins
from collections.abc import Sequence
from typing import Literal

import numpy as np

from sartor import ops
from sartor.frontends.importer.compose import indexing, shapes
from sartor.frontends.importer.compose.operands import resolve_axis
from sartor.frontends.network.arguments import (
    as_enum,
    as_int,
)
from sartor.frontends.network.layers.movement import require_one_scale
from sartor.frontends.network.recorder import Recorder, layer, operator_builder
from sartor.frontends.network.tensor import Operand, Tensor
from sartor.ir import Op, Value
from sartor.ops.base import require
from sartor.support.errors import ModelError

CombineName = Literal["sum", "mean", "product", "max", "min"]


class IndexingLayers(Recorder):
    @layer
    def slice(self, x: Operand, index: object, *, name: str | None = None) -> Tensor:
        """Computes `x[index]`, where the index has NumPy's integers, slices, None and `...`."""
        parts = _index_parts(index, self._rank(x))
        return self._record(lambda x: _apply_index(x, parts), require_one_scale(x))

    @layer
    def gather(
        self, x: Operand, indices: Operand, axis: int = 0, *, name: str | None = None
    ) -> Tensor:
        """Picks slices along an axis, like `numpy.take`.

        Negative indices count from the end. An index that is out of range fails the run.
        """
        op = ops.Gather(resolve_axis(as_int(axis, "the axis"), self._rank(x)))
        return self._record_gather(op, x, indices)

    @layer
    def gather_nd(self, x: Operand, indices: Operand, *, name: str | None = None) -> Tensor:
        """Picks one slice for each row of `indices`, which indexes the first axes of `x`."""
        return self._record_gather(ops.GatherND(), x, indices)

    @layer
    def gather_elements(
        self, x: Operand, indices: Operand, axis: int = 0, *, name: str | None = None
    ) -> Tensor:
        """Works like `numpy.take_along_axis`. The result has the shape of `indices`."""
        op = ops.GatherElements(self._axis(x, axis))
        return self._record_all(
            operator_builder(op, None), self._operand_ids(x) + self._operand_ids(indices)
        )[0]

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
        """Returns a copy of `x` with `updates` written at `indices`.

        The places are those that `gather_nd` would read or, given an `axis`, `gather_elements`. An
        update replaces the old element, unless `combine` says how to merge the two.
        """
        how = None if combine is None else as_enum(ops.Reduction, combine, "the combination")
        along = None if axis is None else self._axis(x, axis)

        def build(x: Value, updates: Value, indices: Value) -> list[Value]:
            if along is None:
                return [indexing.scatter_nd(x, indices, updates, how)]
            return [indexing.scatter_elements(x, indices, updates, along, how)]

        return self._record_all(build, self._operand_ids(x, updates) + self._operand_ids(indices))[
            0
        ]

    def _record_gather(self, op: Op, x: Operand, indices: Operand) -> Tensor:
        operands = self._operand_ids(require_one_scale(x)) + self._operand_ids(indices)
        return self._record_all(operator_builder(op, None), operands)[0]


def _index_parts(index: object, rank: int) -> list[int | builtins.slice | None]:
    """Expands a NumPy index to an entry for each axis, and a None for each new axis."""
    given = list(index) if isinstance(index, tuple) else [index]
    dots = [position for position, part in enumerate(given) if part is ...]
    used = sum(part is not None for part in given) - len(dots)
    require(len(dots) <= 1, "an index can have only one `...`")
    require(used <= rank, f"{used} indices are too many for rank {rank}")
    at = dots[0] if dots else len(given)
    given[at : at + 1] = [slice(None)] * (rank - used)

    def checked(part: object) -> int | builtins.slice | None:
        if isinstance(part, slice):
            bounds = (part.start, part.stop, part.step)
            return slice(*(None if each is None else as_int(each, "a bound") for each in bounds))
        if isinstance(part, bool) or not isinstance(part, int | np.integer | None):
            raise ModelError(f"{part!r} is no integer, slice, None or `...`; see `gather`")
        return None if part is None else int(part)

    return [checked(part) for part in given]


def _apply_index(x: Value, parts: Sequence[int | slice | None]) -> Value:
    """Slices `x`, then drops the axes that an integer picks and adds one for each None."""
    slices = {}
    for axis, part in enumerate(part for part in parts if part is not None):
        if isinstance(part, int):
            size = x.shape[axis]
            require(-size <= part < size, f"index {part} is outside an axis of {size}")
            start = part + size if part < 0 else part
            part = slice(start, start + 1)
        slices[axis] = part
    picked = shapes.sliced(x, slices)
    sizes = iter(picked.shape)
    every = [1 if part is None else next(sizes) for part in parts]
    shape = [n for n, part in zip(every, parts, strict=True) if not isinstance(part, int)]
    return picked if all(isinstance(p, slice) for p in parts) else shapes.reshape(picked, shape)
