"""Contract: a tile of pixels by vectors of channels stays in registers while its sums run."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from sartor.backends.cpu.llvm import intrinsics
from sartor.backends.cpu.runner.abi import BEGIN, END, SCRATCH
from sartor.backends.cpu.schedules.base import Region, Schedule, Span, blocks, vectors
from sartor.backends.cpu.schedules.contract.leftovers import leftover_steps
from sartor.backends.cpu.schedules.contract.packing import pack_in_kernel
from sartor.backends.cpu.schedules.contract.prefetch import Prefetch
from sartor.backends.cpu.schedules.contract.staging import StagingBuffer
from sartor.backends.cpu.schedules.contract.sum_steps import SumSteps
from sartor.backends.cpu.schedules.contract.tile import Sums, Tile, TileLoad
from sartor.backends.cpu.targets.mac_instructions import MacInstruction
from sartor.ir import ceil_div
from sartor.kernels.builder import Builder
from sartor.kernels.expr import (
    TRUE,
    Expr,
    Size,
    advance,
    equal,
    index,
    known,
    lane,
    load,
    minimum,
    shuffle,
    symbol,
)
from sartor.kernels.primitives import Contract, axis, folded
from sartor.kernels.rewrite import Rewriter, substitute
from sartor.kernels.scalar import Scalar
from sartor.kernels.tensor import Store, Tensor

PARKED = symbol("parked", Scalar.POINTER, mutable=True)

Pixel = tuple[Expr, Expr]  # row and column


@dataclass(frozen=True)
class _Band:
    """The pixels of one unit, and what they read."""

    image: Expr
    group: Expr
    span: Span
    source: Tensor  # by row, column and depth
    origin: Expr  # where in it the image's own first element is, or would be


@dataclass(frozen=True)
class _Pixels:
    """Those of one tile: `count` from `first` on along a line, and none past `last`."""

    at: Callable[[Expr], Pixel]
    first: Expr
    count: int
    last: Expr | None = None

    def __getitem__(self, number: Size) -> Pixel:
        along = self.first + number
        return self.at(along if self.last is None else minimum(along, self.last))


def _in_row(y: Expr) -> Callable[[Expr], Pixel]:
    return lambda x: (y, x)


@dataclass(frozen=True)
class _Block:
    """A tile's width of channels, and their weights."""

    first: Expr
    count: Size
    channels: list[Expr]  # a vector index for each vector
    pointer: Expr
    start: Expr  # in bytes


@dataclass(frozen=True)
class ContractSchedule(Schedule):
    """The partition is of images, groups, lines and channels.

    If `flat`, an image is one line of pixels, which tiles and bands cut anywhere. Otherwise bands
    are whole rows, and a tile stays within one, so that its pixels lie a constant apart. A tile's
    source stays in the first-level cache while a unit's weights pass by from the second.
    """

    contract: Contract
    product: MacInstruction
    tile: Tile
    merges_taps: bool = False  # see `SumSteps`
    flat: bool = True
    stage: StagingBuffer | None = None
    # Where in scratch the weights are packed, if they were not packed at load time.
    panel_offset: Any = None
    prefetch: Prefetch | None = None
    # Whether a tile's sums are parked on the stack, and the epilogue is a loop over them. Unrolled,
    # a long one would be slow to compile, and make LLVM spill sums in the loop before it.
    loops_epilogue: bool = False
    # Whether a line's last tile repeats some pixels of the one before, and so needs no other code.
    overlaps: bool = False
    leftovers: Expr | None = None  # points to their records

    @property
    def name(self) -> str:
        return f"contract_{self.product.name}_{self.tile.pixels}x{self._width}"

    @property
    def _lanes(self) -> int:
        return self.isa.lanes_of(self.product.total)

    @property
    def _width(self) -> int:
        return self.tile.vectors * self._lanes

    @property
    def _steps(self) -> SumSteps:
        return SumSteps(self.contract, self.product, self.merges_taps)

    @property
    def _channel_bytes(self) -> Any:
        """Of one channel's packed weights."""
        return self._steps.count * self.product.weight_bytes

    def emit(self, k: Builder) -> None:
        if self.loops_epilogue:
            k.declare(PARKED, intrinsics.stack_words(self.tile.pixels * self._width // 2))
        for unit in k.range(BEGIN, END):
            region = self.partition.region(k, unit)
            self.emit_region(k, region, equal(unit, BEGIN) | equal(region[3].start, 0))

    def emit_region(self, k: Builder, region: Region, is_new_band: Expr = TRUE) -> None:
        images, groups, lines, channels = region
        band = self._band(k, images.start, groups.start, lines, is_new_band)
        if self.panel_offset is not None:
            for block in self._blocks(k, band, channels):
                panel, matrix = advance(block.pointer, block.start), (band.image, band.group)
                pack_in_kernel(k, self._steps, matrix, block.channels, panel)
        ahead = None
        if self.prefetch is not None:
            _, start = self._weights(band, channels)
            ahead = k.variable(start + channels.stop * self._channel_bytes)
        for pixels in self._tiles(k, band):
            for block in self._blocks(k, band, channels):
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

    def _tiles(self, k: Builder, band: _Band) -> Iterator[_Pixels]:
        if self.flat:
            yield from self._along_line(k, band.span, self._pixel)
            return
        for y in k.range(band.span.start, band.span.stop):
            yield from self._along_line(k, Span.whole(self.contract.shape[2]), _in_row(y))

    def _along_line(self, k: Builder, span: Span, at: Callable[[Expr], Pixel]) -> Iterator[_Pixels]:
        if self.overlaps:
            for start in k.range(span.start, span.stop, self.tile.pixels):
                last = span.stop - self.tile.pixels
                yield _Pixels(at, k.let(minimum(start, last)), self.tile.pixels)
            return
        for start, length in blocks(k, span, self.tile.pixels):
            if isinstance(length, int):
                yield _Pixels(at, start, length)
                continue
            # An open remainder goes in small tiles, the last of which repeats its last pixel.
            # Integer sums have no latency to hide, so their pixels can go one by one.
            is_float = self.product.total.is_float
            small = min(ceil_div(self.tile.pixels, 2), 4) if is_float else self.product.pixels
            for first in k.range(start, span.stop, small):
                yield _Pixels(at, first, small, span.stop - 1)

    def _weights(self, band: _Band, span: Span) -> tuple[Expr, Expr]:
        """A pointer, and the byte at which channel 0 is, or would be."""
        weights = self.contract.weights
        if self.panel_offset is not None:
            return advance(SCRATCH, self.panel_offset), -span.start * self._channel_bytes
        start = weights.offset((band.image, band.group, 0, 0, 0, 0))
        return weights.pointer, start * weights.element.size

    def _blocks(self, k: Builder, band: _Band, span: Span) -> Iterator[_Block]:
        pointer, start = self._weights(band, span)
        for first, count in blocks(k, span, self._width):
            channels = vectors(first, count, self._lanes, self.tile.vectors)
            yield _Block(first, count, channels, pointer, start + first * self._channel_bytes)

    def _tile(
        self, k: Builder, band: _Band, pixels: _Pixels, block: _Block, ahead: Expr | None
    ) -> None:
        contract, source, size = self.contract, band.source, band.source.element.size
        corners = [
            source.offset((contract.rows.start(y), contract.columns.start(x), 0))
            for y, x in map(pixels.__getitem__, range(pixels.count))
        ]
        first = (band.origin + corners[0]) * size
        distances = [(corner - corners[0]) * size for corner in corners]
        if any(known(each) is None for each in distances):  # each pixel has its own address
            first, distances = index(0), [k.let(first + each) for each in distances]
        fixed = {axis(0): band.image, axis(3): band.group}
        initials = [substitute(contract.initial, fixed | {axis(4): c}) for c in block.channels]
        row_bytes = len(initials) * self._lanes * self.product.weight_bytes

        sums = Sums(k, self.isa, self.product, initials, distances)
        with sums.in_blocks():
            for unrolled in self._steps.loops(k, source, self.tile, self.isa.vector_bytes):
                if ahead is not None and self.prefetch is not None:
                    self.prefetch.emit(k, block.pointer, ahead, len(unrolled))
                steps = [
                    TileLoad(block.start + n * row_bytes, first + at * size) for n, at in unrolled
                ]
                sums.add(block.pointer, source.pointer, steps, has_slack=self.stage is not None)
        if self.leftovers is not None:
            which = band.image, band.group, block.first
            for row, place in leftover_steps(k, self.leftovers, self._steps, which, self._width):
                steps = [TileLoad(row, first + self._steps.offset(source, *place) * size)]
                sums.add(self.leftovers, source.pointer, steps, has_slack=False)
        self._finish(k, contract.store.rewritten(Rewriter(fixed)), pixels, block, sums.results())

    def _finish(
        self, k: Builder, store: Store, pixels: _Pixels, block: _Block, totals: list[list[Expr]]
    ) -> None:
        """The epilogue. Narrow outputs go two vectors at a time, which packs them more cheaply."""
        together = 2 if store.element.size < self.product.total.size and not self.isa.masks else 1
        scalar = totals[0][0].type
        if self.loops_epilogue:
            for pixel, row in enumerate(totals):
                for number, total in enumerate(row):
                    at = lane(self._lanes) + pixel * self._width + number * self._lanes
                    k.store(Store(PARKED, scalar, at, total))

        def finish(column: Store, pixel: Size, total: Expr) -> None:
            y, x = pixels[pixel]
            k.store(column.rewritten(Rewriter({axis(1): y, axis(2): x, folded(scalar): total})))

        for number in range(0, len(block.channels), together):
            done = number * self._lanes
            lanes = min(together, len(block.channels) - number) * self._lanes
            channel = vectors(block.first + done, block.count - done, lanes)[0]
            column = store.rewritten(Rewriter({axis(4): channel}))
            if self.loops_epilogue:
                k.hoist(column.value, axis(1), axis(2), folded(scalar))
                for each in k.range(0, pixels.count):
                    finish(
                        column, each, load(PARKED, scalar, lane(lanes) + each * self._width + done)
                    )
                continue
            for pixel, row in enumerate(totals):
                parts = row[number : number + together]
                finish(column, pixel, shuffle(range(lanes), *parts) if parts[1:] else parts[0])
