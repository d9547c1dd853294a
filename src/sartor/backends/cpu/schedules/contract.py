"""Contract: a tile of pixels by vectors of channels stays in registers while its sums run.

Each step loads a row of packed weights, and broadcasts one 32-bit word of the source for each
pixel. A word of integers holds several. Where they run past the depth, the weights are 0.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from sartor.backends.cpu import natives
from sartor.backends.cpu.abi import BEGIN, END, SCRATCH
from sartor.backends.cpu.products import Product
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
    cast,
    equal,
    index,
    known,
    lane,
    load,
    minimum,
    shuffle,
    weighted_sum,
)
from sartor.kernels.primitives import Contract, Sizes, axis, folded
from sartor.kernels.rewrite import Rewriter, guarded, substitute
from sartor.kernels.scalar import Scalar
from sartor.kernels.tensor import Store, Tensor

UNROLL = 4
MOST_UNROLLED_STEPS = 9
CACHE_LINE = 64
WORD_BYTES = 4

Pixel = tuple[Expr, Expr]  # row and column


@dataclass(frozen=True)
class Tile:
    pixels: int
    vectors: int


def reduction_shape(contract: Contract, product: Product, merges_taps: bool) -> Sizes:
    """The steps of one sum: rows of taps, runs in a row, and words in a run."""
    taps, depth = contract.columns.taps, contract.source.shape[4]
    runs, run = (1, taps * depth) if merges_taps else (taps, depth)
    return contract.rows.taps, runs, ceil_div(run, product.depth)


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

    first: Expr
    count: Size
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
    product: Product
    # Whether a row of taps lies in one run, and so counts as one longer depth.
    merges_taps: bool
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
        return f"contract_{self.product.name}_{self.tile.pixels}x{self._width}"

    @property
    def _width(self) -> int:
        return self.tile.vectors * self.isa.lanes

    @property
    def _steps(self) -> Any:
        return math.prod(reduction_shape(self.contract, self.product, self.merges_taps))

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
            following = (block.start + self._steps * self._width) * WORD_BYTES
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
            self.stage.fill(k, self.isa, source, (image, group), rows, left)
        staged = self.stage.tensor(source.shape[4])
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
            yield _Block(first, count, channels, pointer, start + first * self._steps)

    def _pack_weights(self, k: Builder, band: _Band, span: Span) -> None:
        weights, product, lanes = self.contract.weights, self.product, self.isa.lanes
        _, runs, words = shape = reduction_shape(self.contract, product, self.merges_taps)

        def word(row: Expr, column: Expr, first: Expr, channel: Expr) -> Expr:
            def weight(level: Expr) -> Expr:
                return weights[band.image, band.group, row, column, level, channel]

            if product.depth == 1:
                return weight(first)
            second = guarded(first + 1 < weights.shape[4], weight(first + 1))
            return (cast(weight(first), Scalar.INT32) & 0xFFFF) | (cast(second, Scalar.INT32) << 16)

        for block in self._blocks(k, band, span):
            for row, column, number in k.grid(shape):
                step = (row * runs + column) * words + number
                for vector, channel in enumerate(block.channels):
                    at = block.start + (step * len(block.channels) + vector) * lanes + lane(lanes)
                    packed = word(row, column, number * product.depth, channel)
                    k.store(Store(block.pointer, product.word, at, packed))

    def _tile(
        self, k: Builder, band: _Band, pixels: list[Pixel], block: _Block, ahead: Expr | None = None
    ) -> None:
        contract, product, lanes, source = self.contract, self.product, self.isa.lanes, band.source
        initials = [
            substitute(
                contract.initial, {axis(0): band.image, axis(3): band.group, axis(4): channel}
            )
            for channel in block.channels
        ]
        totals = [[k.variable(initial, lanes) for initial in initials] for _ in pixels]
        corners = [
            source.offset((contract.rows.start(y), contract.columns.start(x), 0)) for y, x in pixels
        ]
        first = (band.origin + corners[0]) * source.element.size
        distances = [(corner - corners[0]) * source.element.size for corner in corners]
        if any(known(each) is None for each in distances):  # each pixel has its own address
            first, distances = index(0), [k.let(first + each) for each in distances]

        for steps in self._reduction(k, source):
            if ahead is not None:
                k.evaluate(natives.prefetch(advance(block.pointer, ahead)))
                k.assign(ahead, ahead + CACHE_LINE)
            offsets = [offset * source.element.size for _, offset in steps]
            overlaps = len({a + b for a in offsets for b in distances}) < len(offsets) * len(pixels)
            for (step, _), offset in zip(steps, offsets, strict=True):
                row = block.start + step * (len(initials) * lanes) + lane(lanes)
                weights = [
                    k.let(load(block.pointer, product.word, row + number * lanes))
                    for number in range(len(initials))
                ]
                pointer = advance(source.pointer, first + offset)
                if overlaps:  # LLVM would keep what two steps both read, and spill it
                    pointer = k.variable(natives.opaque(pointer))
                for distance, sums in zip(distances, totals, strict=True):
                    word = k.let(
                        broadcast(load(advance(pointer, distance), product.word, 0), lanes)
                    )
                    for weight, total in zip(weights, sums, strict=True):
                        k.assign(total, product.accumulate(total, word, weight))
        self._finish(k, band, pixels, block, totals)

    def _finish(
        self, k: Builder, band: _Band, pixels: list[Pixel], block: _Block, totals: list[list[Expr]]
    ) -> None:
        """The epilogue. Narrow outputs go two vectors at a time, which packs them more cheaply."""
        store = self.contract.store
        together = 2 if store.element.size < WORD_BYTES and not self.isa.masks else 1
        for number in range(0, len(block.channels), together):
            parts = min(together, len(block.channels) - number)
            done, lanes = number * self.isa.lanes, parts * self.isa.lanes
            channel = vectors(block.first + done, block.count - done, lanes)[0]
            column = store.rewritten(
                Rewriter({axis(0): band.image, axis(3): band.group, axis(4): channel})
            )
            for (y, x), sums in zip(pixels, totals, strict=True):
                total = (
                    shuffle(range(lanes), *sums[number : number + 2]) if parts > 1 else sums[number]
                )
                k.store(
                    column.rewritten(Rewriter({axis(1): y, axis(2): x, folded(total.type): total}))
                )

    def _reduction(self, k: Builder, source: Tensor) -> Iterator[list[tuple[Expr, Expr]]]:
        """The loops over taps and depth. Yields unrolled steps: each one's number and offset."""
        rows, runs, words = reduction_shape(self.contract, self.product, self.merges_taps)
        down, across, deeper = source.strides
        down, across = down * self.contract.rows.dilation, across * self.contract.columns.dilation

        def step(row: Expr, run: Size, word: Size) -> tuple[Expr, Expr]:
            offset = weighted_sum([(row, down), (run, across), (word, deeper * self.product.depth)])
            return (row * runs + run) * words + word, offset

        for row in k.range(0, rows):
            if known(runs * words) is not None and runs * words <= MOST_UNROLLED_STEPS:
                yield [step(row, run, word) for run in range(runs) for word in range(words)]
                continue
            for run in k.range(0, runs):
                for first, count in blocks(k, Span.whole(words), _unrolling(words)):
                    if isinstance(count, int):
                        yield [step(row, run, first + each) for each in range(count)]
                    else:
                        for word in k.range(first, words):
                            yield [step(row, run, word)]


def _unrolling(depth: Size) -> int:
    """One that leaves no remainder, if there is one."""
    return next((n for n in (UNROLL, 3, 5, 2) if known(depth) and known(depth) % n == 0), UNROLL)
