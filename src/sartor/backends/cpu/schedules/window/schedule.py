"""Schedules `Window` with channels in the lanes. A tile of neighbouring pixels shares its loads.

The source is never padded. A loop runs over those rows of the window that lie inside the source.
The window's columns are unrolled, and the tiles at a row's ends leave out the taps that fall
outside.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sartor.backends.cpu.schedules.base import (
    CACHE_LINE,
    Region,
    Schedule,
    Span,
    end_step,
    vector_blocks,
)
from sartor.backends.cpu.targets import intrinsics
from sartor.backends.cpu.targets.arithmetic import multiply_add_16
from sartor.ir import ceil_div
from sartor.kernels.builder import Builder
from sartor.kernels.expr import Expr, Size, advance, cast, clamp, fma, index, known, minimum, select
from sartor.kernels.primitives import Window, axis, folded, tapped
from sartor.kernels.rewrite import Rewriter, split_lanes, substitute
from sartor.kernels.summation import summing_in_blocks
from sartor.kernels.tensor import Store, Tensor

MOST_EDGE_TILES = 5  # each has code of its own, so a row with more uses `_open_row`
EDGE_VECTORS = 4  # a single pixel takes several vectors of channels, to have independent sums


@dataclass(frozen=True)
class Row:
    """One row of the output."""

    image: Expr
    y: Expr
    taps: tuple[Expr, Expr]  # the range of window rows that lie inside the source
    channels: Span


@dataclass(frozen=True)
class WindowSchedule(Schedule):
    """A depthwise convolution or pool. The partition's axes are images, rows and channels."""

    window: Window
    lanes: int
    pixels: int  # the pixels in a tile, or 0 where the window is too wide to unroll
    prefetches: bool = False  # whether a tile fetches the next one's source and output

    @property
    def name(self) -> str:
        combine, element = self.window.combine.value, self.window.source.element.value
        return f"window_{combine}_{element}_{self.pixels}x{self.lanes}"

    def emit_region(self, k: Builder, region: Region) -> None:
        images, rows, channels = region
        for image in k.range(images.start, images.stop):
            for y in k.range(rows.start, rows.stop):
                row = self._row(k, image, y, channels)
                if (tiles := self._fixed_tiles()) is None:
                    self._open_row(k, row)
                else:
                    self._fixed_row(k, row, tiles)

    def _row(self, k: Builder, image: Expr, y: Expr, channels: Span) -> Row:
        first, stop = self.window.rows.taps_within(y, self.window.source.shape[1])
        return Row(image, y, (k.let(first), k.let(stop)), channels)

    def _fixed_tiles(self) -> list[tuple[int, int, bool]] | None:
        """Returns the start and length of each tile of a row, and whether it is an inner tile.

        An inner tile is whole and has all its taps inside the source. The result is None if a size
        is open, the window is too wide to unroll, or too many tiles are at the edges.
        """
        columns, width, size = (
            self.window.columns,
            self.window.shape[2],
            self.window.source.shape[2],
        )
        if not self.pixels or any(known(each) is None for each in (width, size, columns.padding)):
            return None
        tiles = []
        for x in range(0, width, self.pixels):
            length = min(self.pixels, width - x)
            clear = columns.start(x) >= 0 and columns.start(x + length - 1) + columns.span <= size
            tiles.append((x, length, clear and length == self.pixels))
        return tiles if sum(not clear for *_, clear in tiles) <= MOST_EDGE_TILES else None

    def _fixed_row(self, k: Builder, row: Row, tiles: list[tuple[int, int, bool]]) -> None:
        """Emits a row of known width: a loop over the inner tiles, and each edge tile by itself."""
        for clear, group in itertools.groupby(tiles, key=lambda tile: tile[2]):
            run = list(group)
            if clear:
                for x in k.range(run[0][0], run[-1][0] + self.pixels, self.pixels):
                    self._tile(k, row, x, self.pixels)
            else:
                for start, length, _ in run:
                    self._tile(k, row, index(start), length)

    def _open_row(self, k: Builder, row: Row) -> None:
        """Emits a row of any width: whole tiles in the middle, and single pixels at the edges.

        The last tile overlaps the one before it.
        """
        columns, width, size = (
            self.window.columns,
            self.window.shape[2],
            self.window.source.shape[2],
        )
        first = stop = index(0)
        if self.pixels:
            first = k.let(minimum(ceil_div(columns.padding, columns.stride), width))
            room = size + columns.padding - columns.span + columns.stride
            stop = clamp(index(room) // columns.stride, first, width)
            stop = k.let(select(stop - first >= self.pixels, stop, first))
            for x in k.range(first, stop, self.pixels):
                self._tile(k, row, k.let(minimum(x, stop - self.pixels)), self.pixels)
        for number in k.range(0, width - (stop - first)):
            self._edge_pixel(k, row, k.let(select(number < first, number, number + stop - first)))

    def _tile(self, k: Builder, row: Row, x: Expr, length: int) -> None:
        """Emits `length` pixels from column `x` on, and loads each source column only once."""
        window, columns = self.window, self.window.columns
        readers = defaultdict(list)  # for each column of the source, the pixels and their taps
        for pixel, tap in itertools.product(range(length), range(columns.taps)):
            readers[pixel * columns.stride + tap * columns.dilation].append((pixel, tap))
        left = index(columns.start(x))
        inside = [
            at for at in sorted(readers) if not _is_outside(left + at, window.source.shape[2])
        ]

        for (channel,) in vector_blocks(k, row.channels, self.lanes):
            totals = [self._start(k, channel, self.lanes) for _ in range(length)]
            if self.prefetches:
                place = row.image, row.y, x + length, index(0)
                at = substitute(window.store.at, {axis(n): each for n, each in enumerate(place)})
                self._prefetch(k, window.store, at, self.pixels, channel)
            with summing_in_blocks(k, totals, combine=window.combine):
                for tap_row in self._tap_rows(k, row):
                    if self.prefetches:
                        y = window.rows.start(row.y) + tap_row * window.rows.dilation
                        at = window.source.offset((row.image, y, left + max(readers) + 1, 0))
                        self._prefetch(k, window.source, at, self.pixels * columns.stride, channel)
                    weights = [self._weight(tap_row, tap, channel) for tap in range(columns.taps)]
                    for at in inside:
                        term = self._term(row, tap_row, left + at, channel)
                        for pixel, tap in readers[at]:
                            self._accumulate(k, totals[pixel], term, weights[tap])
                        end_step(k, self.isa, [totals[pixel] for pixel, _ in readers[at]])
            for pixel, total in enumerate(totals):
                self._epilogue(k, (row.image, row.y, x + pixel, channel), total)

    def _prefetch(
        self, k: Builder, tensor: Tensor | Store, at: Expr, pixels: int, channel: Expr
    ) -> None:
        """Prefetches a share of the `pixels` from element `at` on. Each vector of channels has one.

        A tile goes back and forth among its pixels, which defeats the processor's own prefetcher.
        """
        split, size = split_lanes(channel), tensor.element.size
        assert split is not None
        start = advance(tensor.pointer, (at + split[0] * pixels) * size)
        for offset in range(0, pixels * self.lanes * size, CACHE_LINE):
            k.evaluate(intrinsics.prefetch(advance(start, offset), level=1))

    def _edge_pixel(self, k: Builder, row: Row, x: Expr) -> None:
        for channels in vector_blocks(k, row.channels, self.lanes, EDGE_VECTORS):
            self._clipped(k, row, x, channels, self.lanes)

    def _clipped(self, k: Builder, row: Row, x: Expr, channels: list[Expr], lanes: int) -> None:
        """Emits one pixel, with loops over the taps that lie inside the source."""
        columns = self.window.columns
        first, stop = map(k.let, columns.taps_within(x, self.window.source.shape[2]))
        totals = [self._start(k, channel, lanes) for channel in channels]
        with summing_in_blocks(k, totals, combine=self.window.combine):
            for tap_row in self._tap_rows(k, row):
                for tap in k.range(first, stop, most_trips=columns.taps):
                    column = columns.start(x) + tap * columns.dilation
                    for channel, total in zip(channels, totals, strict=True):
                        term = self._term(row, tap_row, column, channel)
                        self._accumulate(k, total, term, self._weight(tap_row, tap, channel))
        for channel, total in zip(channels, totals, strict=True):
            self._epilogue(k, (row.image, row.y, x, channel), total)

    def _tap_rows(self, k: Builder, row: Row) -> Iterator[Expr]:
        return k.range(*row.taps, most_trips=self.window.rows.taps)

    def _start(self, k: Builder, channel: Expr, lanes: int) -> Expr:
        return k.variable(substitute(self.window.initial, {axis(3): channel}), lanes)

    def _term(self, row: Row, tap_row: Expr, column: Expr, channel: Expr) -> Expr:
        window = self.window
        y = window.rows.start(row.y) + tap_row * window.rows.dilation
        element = window.source[row.image, y, column, channel]
        return substitute(window.term, {tapped(element.type): element})

    def _weight(self, tap_row: Expr, tap: Size, channel: Expr) -> Expr | None:
        return None if self.window.weights is None else self.window.weights[tap_row, tap, channel]

    def _accumulate(self, k: Builder, total: Expr, term: Expr, weight: Expr | None) -> None:
        if weight is None:
            k.assign(total, self.window.combine(total, term))
        elif total.type.is_float:
            k.assign(total, fma(term, weight, total))
        elif total.lanes != self.lanes:
            k.assign(total, total + term * cast(weight, total.type))
        else:
            k.assign(total, multiply_add_16(self.isa, total, term, weight))

    def _epilogue(self, k: Builder, at: Sequence[Expr], total: Expr) -> None:
        bound = {axis(number): each for number, each in enumerate(at)}
        k.store(self.window.store.rewritten(Rewriter(bound | {folded(total.type): total})))


def _is_outside(column: Expr, size: Size) -> bool:
    """Returns whether the column is known at compile time to lie outside the source."""
    return known(column) is not None and bool(known(column < 0) or known(column >= size))
