"""Schedules for `Window`, the primitive behind depthwise convolution and pooling."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from sartor.backends.opencl.codegen.grid import (
    GroupBuilder,
    Kernel,
    bind_axes,
    is_inside,
    lanes_for,
    tile_count,
    vector,
    within,
    work_item_index,
)
from sartor.backends.opencl.device.traits import Family, Traits
from sartor.backends.opencl.schedules.candidates import Candidates, KernelProblem
from sartor.ir import ceil_div
from sartor.kernels.builder import Builder
from sartor.kernels.expr import Expr, Size, broadcast, cast, fma, known, select
from sartor.kernels.primitives import Combine, Window, folded, tapped
from sartor.kernels.rewrite import guarded
from sartor.kernels.summation import summing_in_blocks

MOST_UNROLLED = 49  # taps
# The costs of starting a work-item, of a load and of each loaded lane, in the time of one
# multiply-add. They are fitted to timings on an NVIDIA H100.
_START, _LOAD, _LOADED_LANE = 2, 2, 4
_LEAST_ITEMS = 440  # with fewer work-items, a compute unit is hardly any quicker


@dataclass(frozen=True)
class OutputPatch:
    """The outputs that one work-item computes. Neighbouring ones share their windows' loads."""

    height: int
    width: int
    lanes: int
    is_unrolled: bool = True  # if not, it is one pixel, with a loop over the taps


def window_candidates(window: Window) -> Candidates:
    rows, columns = window.rows, window.columns
    are_fixed = None not in map(known, (rows.taps, columns.taps))
    may_unroll = are_fixed and 0 < rows.taps * columns.taps <= MOST_UNROLLED
    sizes = (*window.shape, rows.taps, columns.taps, rows.stride, columns.stride)
    facts: tuple[Any, ...] = (*sizes, window.source.element.size, may_unroll)
    problem = WindowProblem(*facts)
    baseline = [WindowSchedule(window, OutputPatch(1, 1, 1, is_unrolled=False))]
    return Candidates(problem, lambda patch: [WindowSchedule(window, patch)], lambda: baseline)


@dataclass(frozen=True)
class WindowProblem(KernelProblem):
    images: int
    height: int
    width: int
    channels: int
    row_taps: int
    column_taps: int
    row_stride: int
    column_stride: int
    element_bytes: int
    may_unroll: bool

    def choices(self, traits: Traits) -> Iterator[OutputPatch]:
        yield OutputPatch(1, 1, lanes_for(self.channels, 4), is_unrolled=False)
        if not self.may_unroll:
            return
        widths = {lanes_for(self.channels, n) for n in (2, 4, 8) if n * self.element_bytes <= 16}
        most = 64 if traits.family is Family.DESKTOP else 16
        for height, width, lanes in itertools.product((1, 2, 4), (1, 2, 4), sorted(widths)):
            fits = height <= self.height and width <= self.width and height * width * lanes <= most
            if fits and height * width * self.row_taps * self.column_taps <= 4 * MOST_UNROLLED:
                yield OutputPatch(height, width, lanes)

    def cost(self, choice: OutputPatch, traits: Traits) -> float:
        if not traits.is_gpu:
            return float(choice.is_unrolled)
        items = self.images * ceil_div(self.channels, choice.lanes)
        items *= ceil_div(self.height, choice.height) * ceil_div(self.width, choice.width)
        taps = self.row_taps * self.column_taps
        rows = (choice.height - 1) * min(self.row_stride, self.row_taps) + self.row_taps
        columns = (choice.width - 1) * min(self.column_stride, self.column_taps) + self.column_taps
        loads = (rows * columns + taps) * (1 if choice.is_unrolled else 2)
        products = choice.height * choice.width * choice.lanes * taps
        own = _START + loads * (_LOAD + _LOADED_LANE * choice.lanes) + products
        return own * (items / traits.units + _LEAST_ITEMS)


@dataclass(frozen=True)
class WindowSchedule:
    """Each work-item computes one vector of channels for a patch of pixels."""

    window: Window
    patch: OutputPatch

    def kernel(self) -> Kernel:
        b, window, patch = GroupBuilder(), self.window, self.patch
        images, height, width, channels = window.shape
        patches = tile_count(height, patch.height), tile_count(width, patch.width)
        (image, down, across, tile), items = work_item_index(
            b, (images, *patches, tile_count(channels, patch.lanes))
        )
        channel = vector(tile * patch.lanes, patch.lanes, channels)
        rows = [down * patch.height + each for each in range(patch.height)]
        columns = [across * patch.width + each for each in range(patch.width)]
        places = [(image, row, column, channel) for row in rows for column in columns]
        if patch.is_unrolled:
            covered = patches[0] * patch.height, patches[1] * patch.width
            totals = [unrolled_fold(b, window, at, covered) for at in places]
        else:
            totals = [_looped_fold(b, window, *places)]
        for at, total in zip(places, totals, strict=True):
            with b.when(within(at[1], height, patch.height) & within(at[2], width, patch.width)):
                b.store(window.store.rewritten(bind_axes(at, {folded(total.type): total})))
        shape_name = f"{patch.height}x{patch.width}" * patch.is_unrolled
        return Kernel(f"window_{window.combine.value}_{shape_name}x{patch.lanes}", b.body, items)


def unrolled_fold(
    b: Builder, window: Window, at: Sequence[Expr], covered: Sequence[Size] = ()
) -> Expr:
    """Adds the statements that fold the window of the output `at`, and returns the result.

    `covered` is the number of rows and columns that the patches cover, where that exceeds the
    output's. Equal loads are one expression, so folds in the same block share them.
    """
    (image, row, column, channel), source = at, window.source
    rows, columns, (height, width) = window.rows, window.columns, covered or window.shape[1:3]
    total = broadcast(bind_axes(at)(window.initial), channel.lanes)
    for tap in itertools.product(range(rows.taps), range(columns.taps)):
        y = rows.start(row) + tap[0] * rows.dilation
        x = columns.start(column) + tap[1] * columns.dilation
        inside = is_inside(rows, y, height, source.shape[1])
        inside &= is_inside(columns, x, width, source.shape[2])
        element = guarded(inside, source[image, y, x, channel])
        term = bind_axes(at, {tapped(element.type): element})(window.term)
        if window.combine is not Combine.SUM:
            total = select(inside, _accumulate(window, total, term, tap, channel), total)
        else:
            term = term if term is element else select(inside, term, 0)
            total = _accumulate(window, total, term, tap, channel)
        total = b.let(total)
    return broadcast(total, channel.lanes)


def _looped_fold(b: Builder, window: Window, at: Sequence[Expr]) -> Expr:
    """Folds the window of one output, in loops over the taps that lie inside the source."""
    (image, row, column, channel), source = at, window.source
    rows, columns = window.rows, window.columns
    total = b.variable(bind_axes(at)(window.initial), channel.lanes)
    with summing_in_blocks(b, [total], combine=window.combine):
        for row_tap in b.range(*rows.taps_within(row, source.shape[1]), most_trips=rows.taps):
            inside = columns.taps_within(column, source.shape[2])
            for column_tap in b.range(*inside, most_trips=columns.taps):
                y = rows.start(row) + row_tap * rows.dilation
                x = columns.start(column) + column_tap * columns.dilation
                element = source[image, y, x, channel]
                term = bind_axes(at, {tapped(element.type): element})(window.term)
                b.assign(total, _accumulate(window, total, term, (row_tap, column_tap), channel))
    return total


def _accumulate(
    window: Window, total: Expr, term: Expr, tap: Sequence[Size], channel: Expr
) -> Expr:
    if window.weights is None:
        return window.combine(total, term)
    weight = cast(window.weights[*tap, channel], term.type)
    if window.combine is Combine.SUM:
        return fma(term, weight, total)
    return window.combine(total, term * weight)
