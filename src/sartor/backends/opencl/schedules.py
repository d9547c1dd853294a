"""Picks the kernels for a primitive, and writes those for Map and Window."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from sartor.backends.opencl.contraction import schedule_contract
from sartor.backends.opencl.dot_products import DotProduct
from sartor.backends.opencl.grid import Kernel, Schedule, lanes_for, placed, spread, tiles, vector
from sartor.backends.opencl.reduction import schedule_reduce
from sartor.kernels.builder import Builder
from sartor.kernels.expr import Kind, cast, fma, known
from sartor.kernels.primitives import (
    Combine,
    Contract,
    Map,
    Primitive,
    Reduce,
    Window,
    axis,
    folded,
    tapped,
)
from sartor.kernels.rewrite import stride_along, walk

LANES = 4  # 128 bits of float32, which every GPU loads at once


def schedule(primitive: Primitive, dot_product: DotProduct | None = None) -> Sequence[Schedule]:
    """One for each launch, in order."""
    match primitive:
        case Map():
            return [MapSchedule(primitive)]
        case Reduce():
            return schedule_reduce(primitive)
        case Window():
            return [WindowSchedule(primitive)]
        case Contract():
            return [schedule_contract(primitive, dot_product)]


@dataclass(frozen=True)
class MapSchedule:
    """A work-item stores a vector if all that it touches is contiguous, else one element."""

    map: Map

    def kernel(self) -> Kernel:
        b = Builder()
        *outer, inner = self.map.shape or (1,)
        lanes = lanes_for(inner, LANES) if self._is_contiguous(len(outer)) else 1
        (*at, tile), items = spread(b, (*outer, tiles(inner, lanes)))
        b.store(self.map.store.rewritten(placed((*at, vector(tile, lanes, inner)))))
        return Kernel(f"map_x{lanes}", b.body, items)

    def _is_contiguous(self, number: int) -> bool:
        store = self.map.store
        loaded = (each.args[1] for each in walk(store.value) if each.kind is Kind.LOAD)
        strides = (stride_along(at, axis(number)) for at in (store.at, *loaded))
        return all(stride is not None and known(stride) in (0, 1) for stride in strides)


@dataclass(frozen=True)
class WindowSchedule:
    """A work-item folds a vector of channels over the taps of one pixel."""

    window: Window

    def kernel(self) -> Kernel:
        b, window = Builder(), self.window
        source, rows, columns = window.source, window.rows, window.columns
        *pixels, channels = window.shape
        lanes = lanes_for(channels, LANES)
        (image, row, column, tile), items = spread(b, (*pixels, tiles(channels, lanes)))
        channel = vector(tile, lanes, channels)
        at = (image, row, column, channel)

        total = b.variable(placed(at)(window.initial), lanes)
        for row_tap in b.range(*rows.taps_within(row, source.shape[1])):
            for column_tap in b.range(*columns.taps_within(column, source.shape[2])):
                y = rows.start(row) + row_tap * rows.dilation
                x = columns.start(column) + column_tap * columns.dilation
                seen = source[image, y, x, channel]
                term = placed(at, {tapped(seen.type): seen})(window.term)
                if window.weights is None:
                    b.assign(total, window.combine(total, term))
                    continue
                weight = cast(window.weights[row_tap, column_tap, channel], term.type)
                if window.combine is Combine.SUM:
                    b.assign(total, fma(term, weight, total))
                else:
                    b.assign(total, window.combine(total, term * weight))
        b.store(window.store.rewritten(placed(at, {folded(total.type): total})))
        return Kernel(f"window_{window.combine.value}_x{lanes}", b.body, items)
