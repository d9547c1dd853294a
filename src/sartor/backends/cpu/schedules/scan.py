"""Schedules `Scan`. Threads and vector lanes share out the axes that are not ordered."""

from __future__ import annotations

import math
from dataclasses import dataclass

from sartor.backends.cpu.schedules.base import (
    Region,
    Schedule,
    SchedulePlan,
    count_operations,
    partition_evenly,
    vector_blocks,
)
from sartor.backends.cpu.schedules.map import UNIT_ELEMENTS
from sartor.backends.cpu.targets.isa import Isa
from sartor.backends.scanning import write_scan
from sartor.ir.symbolic import ceil_div, hint
from sartor.kernels.builder import Builder
from sartor.kernels.expr import Expr, known
from sartor.kernels.primitives import Scan, axis
from sartor.kernels.rewrite import depends, stride_along


@dataclass(frozen=True)
class ScanSchedule(Schedule):
    """A loop for each unordered axis, the last with vectors of `lanes`, around the steps."""

    scan: Scan
    lanes: int

    @property
    def name(self) -> str:
        return f"scan_x{self.lanes}"

    def emit_region(self, k: Builder, region: Region) -> None:
        self._loops(k, region, [])

    def _loops(self, k: Builder, region: Region, at: list[Expr]) -> None:
        span, *inner = region
        if inner:
            for position in k.range(span.start, span.stop):
                self._loops(k, inner, [*at, position])
            return
        for (vector,) in vector_blocks(k, span, self.lanes):
            write_scan(k, self.scan, [*at, vector])


def plan_scan(scan: Scan, isa: Isa) -> SchedulePlan:
    shape, steps = scan.sizes_that(False) or (1,), math.prod(scan.sizes_that(True))
    lanes = isa.lanes if _takes_vectors(scan) else 1
    partition = partition_evenly(shape, UNIT_ELEMENTS // max(hint(steps), 1) or 1, lanes)
    vectors = math.prod(shape[:-1]) * ceil_div(shape[-1], lanes)
    cycles = vectors * steps * (4 + count_operations(*scan.expressions) // 2)
    return SchedulePlan(ScanSchedule(isa, partition, scan, lanes), cycles)


def _takes_vectors(scan: Scan) -> bool:
    """Whether neighbours on the last unordered axis take the same steps, and store side by side."""
    if not (unordered := scan.axes_that(False)) or depends(scan.condition, axis(unordered[-1])):
        return False
    strides = (stride_along(each.at, axis(unordered[-1])) for each in scan.stores)
    return all(stride is not None and known(stride) == 1 for stride in strides)
