"""Emits a blocked product's loops: over a unit's panels, over its rows, and over the runs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from sartor.backends.cpu.abi import BEGIN, END, SCRATCH
from sartor.backends.cpu.schedules.base import (
    CACHE_LINE,
    Region,
    Schedule,
    Span,
    blocks,
    vectors,
)
from sartor.backends.cpu.schedules.blocked.products import finished, run_sums
from sartor.backends.cpu.schedules.blocked.weights import RunWeights
from sartor.backends.cpu.targets import intrinsics
from sartor.backends.cpu.targets.mac_instructions import MacInstruction
from sartor.ir import ceil_div
from sartor.kernels.blocked import CHANNEL, PANEL, POSITION, BlockedContract
from sartor.kernels.builder import Builder, unravel
from sartor.kernels.expr import (
    TRUE,
    Expr,
    Size,
    advance,
    cast,
    equal,
    fma,
    index,
    lane,
    literal,
    load,
    minimum,
    select,
    shuffle,
    symbol,
)
from sartor.kernels.primitives import axis, folded
from sartor.kernels.rewrite import Rewriter, substitute
from sartor.kernels.scalar import Scalar
from sartor.kernels.tensor import Store

F32 = Scalar.FLOAT32
TILE_SUMS = symbol("tile_sums", Scalar.POINTER, mutable=True)  # on the stack
PREFETCH_BYTES = 2048  # how far ahead of a single row's loads the weights are requested
LAST_TILE_ROWS = 2  # what is left of a band after its whole tiles is done in tiles of this many


@dataclass(frozen=True)
class _Row:
    number: Expr
    axes: dict[Expr, Expr]  # its index along each axis of the primitive's rows

    def read(self, value: Expr, position: Size) -> Expr:
        return substitute(value, {**self.axes, POSITION: position})


@dataclass(frozen=True)
class BlockedSchedule(Schedule):
    """The partition's axes are rows and channels.

    A single row unpacks the weights in registers as they stream past. Otherwise a tile's panels are
    unpacked into the start of scratch, where they stay in cache for all the rows of a band. The
    integer sums then fill the registers, so the float sums lie on the stack.
    """

    contract: BlockedContract
    mac: MacInstruction
    tile_rows: int
    tile_channels: int
    # Where in scratch a band's source is copied, to pad it or to change its type. If None, the
    # instruction reads it where it lies.
    staged_at: Any = None

    @property
    def name(self) -> str:
        bits = self.contract.encoding.bits
        return f"blocked_{bits}bit_{self.mac.name}_{self.tile_rows}x{self.tile_channels}"

    @property
    def unpacked_bytes(self) -> int:
        """The scratch that a tile's unpacked panels take."""
        if self.tile_rows == 1:
            return 0
        run = self._weights(index(0), self.tile_channels, index(0), index(0))
        return run.nbytes * self.contract.encoding.runs

    @property
    def staged_length(self) -> int:
        """The elements in a staged row, which are whole blocks and whole vectors."""
        encoding = self.contract.encoding
        return ceil_div(encoding.blocks * encoding.block, self.isa.lanes) * self.isa.lanes

    def emit(self, k: Builder) -> None:
        k.declare(TILE_SUMS, intrinsics.stack_words(self.tile_rows * self.tile_channels // 2))
        for unit in k.range(BEGIN, END):
            region = self.partition.region(k, unit)
            self.emit_region(k, region, equal(unit, BEGIN) | equal(region[1].start, 0))

    def emit_region(self, k: Builder, region: Region, is_new_band: Expr = TRUE) -> None:
        """Emits one unit. Consecutive units of one band stage it once, where `is_new_band`."""
        band, chunk = region
        if self.staged_at is not None:
            with k.when(is_new_band):
                self._stage(k, band)
        for first, count in blocks(k, chunk, self.tile_channels):
            assert isinstance(count, int)
            panel = k.let(first // PANEL)
            if self.tile_rows > 1:
                for block, run, number in self._runs(k):
                    weights = self._weights(panel, count, block, run)
                    weights.store(k, advance(SCRATCH, number * weights.nbytes))
            for rows, stored in self._tiles(k, band):
                self._tile(k, band, rows, panel, count)
                self._epilogue(k, rows[0].number, stored, first, count)

    def _row(self, k: Builder, number: Expr) -> _Row:
        at = unravel(number, self.contract.rows)
        at = [k.let(each) for each in at] if len(at) > 1 else at
        return _Row(number, {axis(n): each for n, each in enumerate(at)})

    def _staged(self, band: Span, row: _Row, position: Size) -> Expr:
        at = (row.number - band.start) * self.staged_length + position
        return advance(SCRATCH, self.staged_at + at * self.mac.source.size)

    def _stage(self, k: Builder, band: Span) -> None:
        """Copies the band's rows, in the order in which `RunWeights` hands out their weights."""
        contract, scalar, lanes = self.contract, self.mac.source, self.isa.lanes
        depth = contract.encoding.depth
        for number in k.range(band.start, band.stop):
            row = self._row(k, number)
            for start, length in blocks(k, Span.whole(depth), lanes):
                values = cast(row.read(contract.source, *vectors(start, length, lanes)), scalar)
                if contract.zero_point is not None and scalar is not Scalar.INT8:
                    values -= cast(row.read(contract.zero_point, 0), scalar)
                if length != lanes:
                    values = select(lane(lanes) < length, values, 0)
                if self.mac.depth == 2:
                    values = shuffle(
                        (n & ~3 | n >> 1 & 1 | n << 1 & 2 for n in range(lanes)), values
                    )
                k.store(Store(self._staged(band, row, start), scalar, lane(lanes), values))
            for start in k.range(ceil_div(depth, lanes) * lanes, self.staged_length, lanes):
                zero = literal(0, scalar)
                k.store(Store(self._staged(band, row, start), scalar, lane(lanes), zero))

    def _tiles(self, k: Builder, band: Span) -> Iterator[tuple[list[_Row], Size]]:
        """Emits the loops over a band's tiles. Yields each kind's rows, and how many are stored.

        The last tile may repeat its last row.
        """
        for start, length in blocks(k, band, self.tile_rows):
            if length is self.tile_rows:
                yield [self._row(k, start + n) for n in range(length)], length
                continue
            for first in k.range(start, band.stop, LAST_TILE_ROWS):
                numbers = (k.let(minimum(first + n, band.stop - 1)) for n in range(LAST_TILE_ROWS))
                yield [self._row(k, x) for x in numbers], minimum(band.stop - first, LAST_TILE_ROWS)

    def _runs(self, k: Builder) -> Iterator[tuple[Expr, Expr, Expr]]:
        """Loops over the runs, and yields the block and the run's number in it and overall."""
        encoding = self.contract.encoding
        count = encoding.block // encoding.run
        for block, run in k.grid((encoding.blocks, count)):
            yield block, run, block * count + run

    def _weights(self, panel: Expr, channels: int, block: Expr, run: Expr) -> RunWeights:
        panels = range(ceil_div(channels, PANEL))
        records = [(panel + n) * self.contract.encoding.blocks + block for n in panels]
        is_reused = self.tile_rows > 1
        return RunWeights.unpacked(self.contract, self.mac, self.isa.lanes, records, run, is_reused)

    def _tile(self, k: Builder, band: Span, rows: list[_Row], panel: Expr, channels: int) -> None:
        """Emits the sums of these rows over the whole depth, and leaves them in `TILE_SUMS`."""
        contract, encoding, lanes = self.contract, self.contract.encoding, self.isa.lanes
        columns = range(0, ceil_div(channels, PANEL) * PANEL, lanes)
        places = [
            lane(lanes) + n * self.tile_channels + x for n in range(len(rows)) for x in columns
        ]
        zero, streams = literal(0, F32), self.tile_rows == 1
        variables = [k.variable(zero, lanes) for _ in places] if streams else []
        for at in () if streams else places:
            k.store(Store(TILE_SUMS, F32, at, zero))
        for row in rows:  # the rows of an output may lie far apart, where no prefetcher follows
            store = contract.store
            at = substitute(store.at, {**row.axes, CHANNEL: panel * PANEL})
            k.evaluate(intrinsics.prefetch(advance(store.pointer, at * store.element.size)))

        for block, run, number in self._runs(k):
            weights = self._weights(panel, channels, block, run)
            if streams:
                self._prefetch(k, panel * encoding.blocks + block, run)
            else:
                weights = weights.loaded(advance(SCRATCH, number * weights.nbytes))
            sources = [self._source(band, row, number * encoding.run) for row in rows]
            sums = run_sums(k, self.isa, self.mac, sources, weights.steps)
            terms = (
                each
                for row, own in zip(rows, sums, strict=True)
                for each in self._terms(k, row, own, weights, block, number)
            )
            for n, (total, scale) in enumerate(terms):
                if streams:
                    k.assign(variables[n], fma(total, scale, variables[n]))
                else:
                    added = fma(total, scale, load(TILE_SUMS, F32, places[n]))
                    k.store(Store(TILE_SUMS, F32, places[n], added))
        for at, total in zip(places, variables, strict=False):
            k.store(Store(TILE_SUMS, F32, at, total))

    def _prefetch(self, k: Builder, record: Expr, run: Expr) -> None:
        encoding = self.contract.encoding
        nbytes = ceil_div(encoding.record_bytes, encoding.block // encoding.run)
        start = record * encoding.record_bytes + run * nbytes + PREFETCH_BYTES
        for line in range(0, nbytes, CACHE_LINE):
            k.evaluate(intrinsics.prefetch(advance(self.contract.weights, start + line)))

    def _source(self, band: Span, row: _Row, position: Expr) -> Expr:
        """Returns a pointer to one position of a row, in the instruction's type."""
        if self.staged_at is not None:
            return self._staged(band, row, position)
        pointer, at, _ = row.read(self.contract.source, position).args
        return advance(pointer, at * self.mac.source.size)

    def _terms(
        self, k: Builder, row: _Row, sums: list[Expr], weights: RunWeights, block: Expr, run: Expr
    ) -> Iterator[tuple[Expr, Expr]]:
        """Yields each of a row's sums for a run, with its zero points taken out, and its scale."""
        contract = self.contract
        corrections = [
            (k.let(row.read(factor, run)), vectors)
            for factor, vectors in (
                (contract.total, weights.zero_points),
                (contract.zero_point, weights.sums),
            )
            if factor is not None and vectors
        ]
        own = None if contract.scale is None else k.let(row.read(contract.scale, block))
        for number, (total, scale) in enumerate(zip(sums, weights.scales, strict=True)):
            total = finished(self.mac, total)
            for factor, each in corrections:
                total = fma(factor, each[number], total)
            yield total, scale if own is None else scale * own

    def _epilogue(self, k: Builder, first_row: Expr, rows: Size, first: Expr, count: int) -> None:
        """Emits the fused arithmetic and the stores, in a loop over a tile's rows."""
        lanes = self.isa.lanes
        for number in k.range(0, rows):
            row = self._row(k, first_row + number)
            for column, channel in enumerate(vectors(first, count, lanes)):
                at = lane(lanes) + number * self.tile_channels + column * lanes
                values = {**row.axes, CHANNEL: channel, folded(F32): load(TILE_SUMS, F32, at)}
                k.store(self.contract.store.rewritten(Rewriter(values)))
