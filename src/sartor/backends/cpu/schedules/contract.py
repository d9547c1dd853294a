"""Contract: a tile of pixels by vectors of channels stays in registers while its sums run.

Each step loads a row of packed weights, and broadcasts one source element for each pixel.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from sartor.backends.cpu import natives
from sartor.backends.cpu.abi import BEGIN, END, SCRATCH
from sartor.backends.cpu.schedules.base import Region, Schedule, Span, blocks, vectors
from sartor.backends.cpu.schedules.staging import Stage
from sartor.ir import ceil_div
from sartor.kernels.builder import Builder
from sartor.kernels.expr import (
    TRUE,
    Expr,
    Size,
    advance,
    broadcast,
    equal,
    fma,
    index,
    known,
    lane,
    load,
    minimum,
    weighted_sum,
)
from sartor.kernels.primitives import Contract, axis, folded
from sartor.kernels.rewrite import Rewriter, substitute
from sartor.kernels.tensor import Store, Tensor

UNROLL = 4
MOST_UNROLLED_STEPS = 9
CACHE_LINE = 64

Pixel = tuple[Expr, Expr]  # row and column


@dataclass(frozen=True)
class Tile:
    pixels: int
    vectors: int


@dataclass(frozen=True)
class _Band:
    """The pixels of one unit, and what they read."""

    image: Expr
    group: Expr
    span: Span
    source: Tensor  # by row, column and depth
    origin: Expr  # where in it the image's own first element is, or would be


@dataclass(frozen=True)
class _Block:
    """A tile's width of channels, and their weights."""

    channels: list[Expr]  # a vector index for each vector
    pointer: Expr
    start: Expr


@dataclass(frozen=True)
class ContractSchedule(Schedule):
    """The partition is of images, groups, lines and channels.

    If `flat`, an image is one line of pixels, which tiles and bands cut anywhere. Otherwise bands
    are whole rows, and a tile stays within one, so that its pixels lie a constant apart.
    """

    contract: Contract
    tile: Tile
    flat: bool
    stage: Stage | None
    # Where in scratch the weights are packed, if they were not packed at load time.
    panel_offset: Any
    # Whether a tile meets every block of channels in turn, and not a block every tile.
    pixels_outermost: bool
    prefetches: bool

    @property
    def name(self) -> str:
        return f"contract_{self.contract.source.element.value}_{self.tile.pixels}x{self._width}"

    @property
    def _width(self) -> int:
        return self.tile.vectors * self.isa.lanes

    @property
    def _steps(self) -> Any:
        """How many products make one sum."""
        return self.contract.rows.taps * self.contract.columns.taps * self.contract.source.shape[4]

    def emit(self, k: Builder) -> None:
        for unit in k.range(BEGIN, END):
            region = self.partition.region(k, unit)
            self.emit_region(k, region, equal(unit, BEGIN) | equal(region[3].start, 0))

    def emit_region(self, k: Builder, region: Region, is_new_band: Expr = TRUE) -> None:
        images, groups, lines, channels = region
        band = self._band(k, images.start, groups.start, lines, is_new_band)
        if self.panel_offset is not None:
            self._pack_weights(k, band, channels)
        if self.pixels_outermost:
            for pixels in self._tiles(k, band):
                for block in self._blocks(k, band, channels):
                    self._tile(k, band, pixels, block)
            return
        for block in self._blocks(k, band, channels):
            following = (block.start + self._steps * self._width) * self.contract.initial.type.size
            ahead = k.variable(following) if self.prefetches else None
            for pixels in self._tiles(k, band):
                self._tile(k, band, pixels, block, ahead)

    def _band(self, k: Builder, image: Expr, group: Expr, span: Span, is_new: Expr) -> _Band:
        contract, source = self.contract, self.contract.source
        if self.stage is None:
            _, row, column, _, depth = source.strides
            plain = replace(source, shape=(None,) * 3, strides=(row, column, depth))
            return _Band(image, group, span, plain, source.offset((image, 0, 0, group, 0)))
        (top, left), (bottom, _) = self._corners(span)
        top, left = k.let(contract.rows.start(top)), k.let(contract.columns.start(left))
        rows = Span(top, contract.rows.start(bottom) + contract.rows.span, source.shape[1])
        with k.when(is_new):
            self.stage.fill(k, self.isa, contract, (image, group), rows, left)
        staged = self.stage.tensor(contract)
        return _Band(image, group, span, staged, -staged.offset((top, left, 0)))

    def _corners(self, span: Span) -> tuple[Pixel, Pixel]:
        """Of a rectangle around the band. Only a single row is cut into columns."""
        if not self.flat:
            return (span.start, index(0)), (span.stop - 1, index(0))
        first, last = self._pixel(span.start), self._pixel(span.stop - 1)
        return (first if known(self.contract.shape[1]) == 1 else (first[0], index(0))), last

    def _pixel(self, number: Expr) -> Pixel:
        _, height, width, _, _ = self.contract.shape
        return (index(0), number) if known(height) == 1 else (number // width, number % width)

    def _tiles(self, k: Builder, band: _Band) -> Iterator[list[Pixel]]:
        if self.flat:
            for numbers in self._along_line(k, band.span):
                yield [self._pixel(each) for each in numbers]
            return
        for y in k.range(band.span.start, band.span.stop):
            for numbers in self._along_line(k, Span.whole(self.contract.shape[2])):
                yield [(y, x) for x in numbers]

    def _along_line(self, k: Builder, span: Span) -> Iterator[list[Expr]]:
        for start, length in blocks(k, span, self.tile.pixels):
            if isinstance(length, int):
                yield [start + each for each in range(length)]
                continue
            # An open remainder goes in small tiles, the last of which repeats its last pixel.
            small = min(ceil_div(self.tile.pixels, 2), 4)
            for first in k.range(start, span.stop, small):
                yield [k.let(minimum(first + each, span.stop - 1)) for each in range(small)]

    def _blocks(self, k: Builder, band: _Band, span: Span) -> Iterator[_Block]:
        weights = self.contract.weights
        if self.panel_offset is None:
            pointer, start = weights.pointer, weights.offset((band.image, band.group, 0, 0, 0, 0))
        else:
            pointer, start = advance(SCRATCH, self.panel_offset), -span.start * self._steps
        for first, count in blocks(k, span, self._width):
            channels = vectors(first, count, self.isa.lanes, self.tile.vectors)
            yield _Block(channels, pointer, start + first * self._steps)

    def _pack_weights(self, k: Builder, band: _Band, span: Span) -> None:
        weights, lanes = self.contract.weights, self.isa.lanes
        _, _, rows, columns, depth, _ = weights.shape
        for block in self._blocks(k, band, span):
            for row, column, level in k.grid((rows, columns, depth)):
                step = (row * columns + column) * depth + level
                for number, channel in enumerate(block.channels):
                    weight = weights[band.image, band.group, row, column, level, channel]
                    at = block.start + (step * len(block.channels) + number) * lanes + lane(lanes)
                    k.store(Store(block.pointer, weight.type, at, weight))

    def _tile(
        self, k: Builder, band: _Band, pixels: list[Pixel], block: _Block, ahead: Expr | None = None
    ) -> None:
        contract, lanes, source = self.contract, self.isa.lanes, band.source
        scalar = contract.initial.type
        initials = [
            substitute(contract.initial, {axis(3): band.group, axis(4): channel})
            for channel in block.channels
        ]
        totals = [[k.variable(initial, lanes) for initial in initials] for _ in pixels]
        corners = [
            band.origin + source.offset((contract.rows.start(y), contract.columns.start(x), 0))
            for y, x in pixels
        ]
        for steps in self._reduction(k, source):
            if ahead is not None:
                k.evaluate(natives.prefetch(advance(block.pointer, ahead)))
                k.assign(ahead, ahead + CACHE_LINE)
            for step, offset in steps:
                row = block.start + step * (len(initials) * lanes) + lane(lanes)
                weights = [
                    k.let(load(block.pointer, scalar, row + number * lanes))
                    for number in range(len(initials))
                ]
                for corner, sums in zip(corners, totals, strict=True):
                    element = load(source.pointer, source.element, corner + offset)
                    element = k.let(broadcast(element, lanes))
                    for weight, total in zip(weights, sums, strict=True):
                        k.assign(total, fma(element, weight, total))
        for (y, x), sums in zip(pixels, totals, strict=True):
            for channel, total in zip(block.channels, sums, strict=True):
                at = (band.image, y, x, band.group, channel)
                bound = {axis(number): each for number, each in enumerate(at)}
                k.store(contract.store.rewritten(Rewriter(bound | {folded(scalar): total})))

    def _reduction(self, k: Builder, source: Tensor) -> Iterator[list[tuple[Expr, Expr]]]:
        """The loops over taps and depth. Yields unrolled steps: each one's number and offset."""
        rows, columns, depth = (
            self.contract.rows,
            self.contract.columns,
            self.contract.source.shape[4],
        )
        down, across, deeper = source.strides
        across, taps = across * columns.dilation, columns.taps
        if known(index(across) - depth * deeper) == 0:  # a row of taps is one longer depth
            depth, taps = depth * taps, 1

        def step(row: Expr, tap: Size, level: Size) -> tuple[Expr, Expr]:
            offset = weighted_sum([(row, down * rows.dilation), (tap, across), (level, deeper)])
            return (row * taps + tap) * depth + level, offset

        for row in k.range(0, rows.taps):
            if known(taps * depth) is not None and taps * depth <= MOST_UNROLLED_STEPS:
                yield [step(row, tap, level) for tap in range(taps) for level in range(depth)]
                continue
            for tap in k.range(0, taps):
                for first, count in blocks(k, Span.whole(depth), _unrolling(depth)):
                    if isinstance(count, int):
                        yield [step(row, tap, first + each) for each in range(count)]
                    else:
                        for level in k.range(first, depth):
                            yield [step(row, tap, level)]


def _unrolling(depth: Size) -> int:
    """One that leaves no remainder, if there is one."""
    return next((n for n in (UNROLL, 3, 5, 2) if known(depth) and known(depth) % n == 0), UNROLL)
