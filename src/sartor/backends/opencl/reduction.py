"""Kernels for Reduce."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from sartor.backends.opencl.grid import SCRATCH, Kernel, Schedule, count, placed, spread
from sartor.ir.extents import probe
from sartor.kernels.builder import Builder, unravel
from sartor.kernels.expr import Expr, Size, advance
from sartor.kernels.primitives import Reduce, axis, folded
from sartor.kernels.rewrite import depends
from sartor.kernels.scalar import Scalar
from sartor.kernels.tensor import Tensor

ENOUGH_ITEMS = 16384  # to keep a device busy
LEAST_PARTS = 16  # fewer do not pay for the further launches
MOST_PARTS = 256


def schedule_reduce(reduce: Reduce) -> Sequence[Schedule]:
    """A row is all that folds into one result. Few, long rows are cut into parts."""
    rows, length = (math.prod(map(probe, sizes)) for sizes in _kept_and_reduced(reduce))
    parts = min(math.isqrt(length), ENOUGH_ITEMS // max(rows, 1), MOST_PARTS)
    if parts < LEAST_PARTS:
        return [RowSchedule(reduce)]
    parts = 1 << (parts.bit_length() - 1)
    return [PartSchedule(reduce, parts, stage) for stage in range(len(reduce.folds) + 1)]


def _kept_and_reduced(reduce: Reduce) -> tuple[list[int], list[int]]:
    axes = list(zip(reduce.shape, reduce.reduced, strict=True))
    return [size for size, flag in axes if not flag], [size for size, flag in axes if flag]


def _merged(reduce: Reduce, kept: Sequence[Size], reduced: Sequence[Size]) -> list[Size]:
    """One index of the primitive, from one of its kept axes and one of its reduced axes."""
    sources = iter(kept), iter(reduced)
    return [next(sources[flag]) for flag in reduce.reduced]


def _stores_every_element(reduce: Reduce) -> bool:
    return depends(reduce.store.at, *(axis(n) for n, flag in enumerate(reduce.reduced) if flag))


@dataclass(frozen=True)
class RowSchedule:
    """A work-item makes every fold of one row, and stores."""

    reduce: Reduce

    def kernel(self) -> Kernel:
        b, reduce = Builder(), self.reduce
        kept, reduced = _kept_and_reduced(reduce)
        row, items = spread(b, kept)
        totals: dict[Expr, Expr] = {}
        for number, fold in enumerate(reduce.folds):
            total = b.variable(fold.combine.identity(fold.term.type))
            for inner in b.grid(reduced):
                term = placed(_merged(reduce, row, inner), totals)(fold.term)
                b.assign(total, fold.combine(total, term))
            totals[folded(total.type, number)] = total
        for inner in b.grid(reduced if _stores_every_element(reduce) else [1] * len(reduced)):
            b.store(reduce.store.rewritten(placed(_merged(reduce, row, inner), totals)))
        return Kernel("reduce_rows", b.body, items)


@dataclass(frozen=True)
class PartSchedule:
    """One of the launches in which work-items share a row, each taking every `parts`-th element.

    Stage `n` leaves the parts of fold `n` in scratch, and the last stage stores. Each work-item
    joins the parts of the earlier folds for itself, so there is no barrier and no local memory.
    """

    reduce: Reduce
    parts: int
    stage: int

    def kernel(self) -> Kernel:
        b, reduce = Builder(), self.reduce
        kept, reduced = _kept_and_reduced(reduce)
        rows, is_last = count(kept), self.stage == len(reduce.folds)
        whole_row = not is_last or _stores_every_element(reduce)
        parts, length = (self.parts, count(reduced)) if whole_row else (1, 1)
        if reduce.reduced[-1]:
            (row, part), items = spread(b, (rows, parts))
        else:
            (part, row), items = spread(b, (parts, rows))
        outer = unravel(row, kept)

        totals: dict[Expr, Expr] = {}
        for number, fold in enumerate(reduce.folds[: self.stage]):
            total = b.variable(fold.combine.identity(fold.term.type))
            for other in b.range(0, self.parts):
                b.assign(total, fold.combine(total, self._partials(number, rows)[other, row]))
            totals[folded(total.type, number)] = total

        if is_last:
            for flat in b.range(part, length, parts):
                at = _merged(reduce, outer, unravel(flat, reduced))
                b.store(reduce.store.rewritten(placed(at, totals)))
        else:
            fold = reduce.folds[self.stage]
            total = b.variable(fold.combine.identity(fold.term.type))
            for flat in b.range(part, length, parts):
                at = _merged(reduce, outer, unravel(flat, reduced))
                b.assign(total, fold.combine(total, placed(at, totals)(fold.term)))
            b.store(self._partials(self.stage, rows).store((part, row), total))
        name = f"reduce_{self.parts}_parts_stage{self.stage}"
        return Kernel(name, b.body, items, self._bytes(len(reduce.folds), rows))

    def _partials(self, number: int, rows: Expr) -> Tensor:
        pointer = advance(SCRATCH, self._bytes(number, rows))
        return Tensor(pointer, self.reduce.folds[number].term.type, (self.parts, rows), (rows, 1))

    def _bytes(self, folds: int, rows: Expr) -> Expr:
        return rows * (folds * self.parts * Scalar.INT64.size)
