"""The loops of a contraction."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from sartor.backends.opencl.codegen.grid import (
    GROUP,
    ITEM,
    LOCAL,
    MEMBER,
    GroupBuilder,
    Kernel,
    count,
    divides,
    shares,
    tiles,
)
from sartor.backends.opencl.codegen.syntax import WORD
from sartor.backends.opencl.schedules.contract.factors import Factors, Spot, pixel_shape
from sartor.backends.opencl.schedules.contract.steps import Grid, MacStep
from sartor.backends.opencl.schedules.contract.tiling import Block, Tiling
from sartor.ir import Layout, is_one
from sartor.kernels.builder import unravel
from sartor.kernels.expr import Expr, advance, index, known, lane
from sartor.kernels.primitives import Contract, Window
from sartor.kernels.summation import Blocking, summing_in_blocks
from sartor.kernels.tensor import Tensor
from sartor.support.errors import BackendError

# Summing in blocks doubles a tile's registers. Doing so from 1,024 terms on, and not from 3 by 3
# taps of 256 channels, cost ResNet-50 5% on an NVIDIA H200.
_SUMS = Blocking(512, 2304)


@dataclass(frozen=True)
class _Seat:
    """One work-item's part of a block. Its pixels and its vectors lie between its neighbours'."""

    block: Block
    first_pixel: Expr  # of the block
    first_channel: Expr
    slice: Expr
    down: Expr
    across: Expr
    row: Expr  # within its team
    depth: Expr

    def pixel(self, number: Expr | int) -> Expr:
        """Within the block, as the next two are."""
        return (self.down + number * self.block.tiling.down) * self.block.step.rows + self.row

    def weights(self, number: int) -> Expr:
        return self._vector(number) + self.row * self.block.step.lanes

    def results(self, number: Expr | int) -> Expr:
        return self._vector(number) + self.depth * self.block.step.result_lanes

    def chunk(self, round: Expr) -> Expr:
        """Within the stretch of the sum that the block takes at a time."""
        return (round * self.block.tiling.slices + self.slice) * self.block.step.depths + self.depth

    def _vector(self, number: Expr | int) -> Expr:
        step = self.block.step
        return (self.across + number * self.block.tiling.across) * (step.rows * step.lanes)


@dataclass(frozen=True)
class ContractSchedule:
    contract: Contract
    step: MacStep
    tiling: Tiling
    is_packed: bool
    producer: Window | None = None

    def kernel(self) -> Kernel:
        b, contract, step, tiling = GroupBuilder(), self.contract, self.step, self.tiling
        block = Block(step, tiling)
        batch, _, _, groups, channels = contract.shape
        matrices = 1 if is_one(contract.weights.shape[0]) else batch
        pixels = count(pixel_shape(contract))
        grid = (matrices, tiles(pixels, block.pixels), groups, tiles(channels, block.channels))
        number, member = (GROUP, MEMBER) if block.is_group else unravel(ITEM, (0, block.items))
        matrix, down, group, across = b.unravel(number, grid)
        team = b.unravel(
            member, (tiling.slices, tiling.down, tiling.across, step.rows, step.depths)
        )
        seat = _Seat(block, down * block.pixels, across * block.channels, *team)
        factors = Factors(b, contract, step, self.is_packed, self.producer, matrix, group)

        totals = step.totals(b, tiling.pixels, tiling.vectors)
        with summing_in_blocks(b, [each for row in totals for each in row], _SUMS):
            (_sum_staged if tiling.is_staged else _sum_direct)(b, factors, seat, totals)
        (_store_joined if tiling.slices > 1 else _store)(b, factors, seat, step.results(totals))

        name = f"{'separable' if self.producer else 'contract'}_{step.name}_{block}"
        size = block.items if block.is_group else None
        return Kernel(name, b.body, count(grid) * block.items, 0, size, block.local_bytes)

    def halved(self) -> ContractSchedule:
        """It no longer stages, which would take each work-item more registers than before."""
        teams: Any = {name: getattr(self.tiling, name) for name in ("down", "across", "slices")}
        teams[max(teams, key=teams.get)] //= 2
        if not all(teams.values()):
            raise BackendError("the OpenCL driver cannot run its kernel on a whole warp")
        return replace(self, tiling=replace(self.tiling, **teams, is_staged=False))


def _sum_direct(b: GroupBuilder, factors: Factors, seat: _Seat, totals: Grid) -> None:
    """Each work-item loads its own factors, and the caches serve its neighbours."""
    block, step, tiling = seat.block, seat.block.step, seat.block.tiling
    pixels = [seat.first_pixel + seat.pixel(each) for each in range(tiling.pixels)]
    places = [factors.place(each, block.pixels) for each in pixels]
    firsts = [seat.first_channel + seat.weights(each) for each in range(tiling.vectors)]
    channels = [factors.channel(each, block.channels) for each in firsts]

    def multiply(sums: Grid, spot: Spot) -> None:
        chunks = [factors.chunk(place, spot) for place in places]
        words = range(factors.words_used)
        weights = [[factors.weights(spot, word, each) for each in channels] for word in words]
        step.multiply(b, sums, chunks, weights)

    if divides(block.chunks, factors.chunks_in_tap):  # the padding is then found once for a tap
        for tap in b.range(0, factors.taps):
            for first in b.range(0, factors.chunks_in_tap, block.chunks):
                with step.run(b, totals) as sums:
                    for round in b.unrolled(tiling.rounds):
                        multiply(sums, factors.spot_in(tap, first + seat.chunk(round)))
        return
    for start in b.range(0, factors.taps * factors.chunks_in_tap, block.chunks):
        with step.run(b, totals) as sums:
            for round in b.unrolled(tiling.rounds):
                multiply(sums, factors.spot(start, seat.chunk(round), block.chunks))


def _sum_staged(b: GroupBuilder, factors: Factors, seat: _Seat, totals: Grid) -> None:
    """The group loads each factor once, into local memory.

    While it multiplies one stretch of the sum, the next is on its way into registers.
    """
    block, step, tiling = seat.block, seat.block.step, seat.block.tiling
    left_layout, right_layout = block.stages
    lefts = _local(step, left_layout, 0)
    rights = _local(step, right_layout, block.chunks * left_layout.strides[0])
    length, in_chunk = factors.taps * factors.chunks_in_tap, lane(step.words)

    run = min(block.chunks, 4)  # neighbours load this many chunks of a pixel: two memory sectors
    dealt, has_lefts = shares(b, block.items, (block.chunks // run, block.pixels, run))
    own_lefts = [(outer * run + inner, pixel) for outer, pixel, inner in dealt]
    dealt, has_rights = shares(b, block.items, (block.chunks, step.words, block.vectors))
    own_rights = [(chunk, word, each * step.lanes) for chunk, word, each in dealt]
    places = {at: factors.place(seat.first_pixel + at, block.pixels) for _, at in own_lefts}
    channels = {
        at: factors.channel(seat.first_channel + at, block.channels) for *_, at in own_rights
    }

    def fetch(start: Expr) -> list[Expr]:
        offsets = dict.fromkeys(each[0] for each in (*own_lefts, *own_rights))
        spots = {offset: factors.spot(start, offset, block.chunks) for offset in offsets}
        chunks = [factors.chunk(places[pixel], spots[chunk]) for chunk, pixel in own_lefts]
        return chunks + [
            factors.weights(spots[n], word, channels[at]) for n, word, at in own_rights
        ]

    held = [b.variable(each) for each in fetch(index(0))]
    for start in b.range(0, length, block.chunks):
        if known(start) is None:
            b.barrier()
        with b.when(has_lefts):
            for (chunk, pixel), value in zip(own_lefts, held, strict=False):
                b.store(lefts.store((chunk, pixel, in_chunk), value))
        with b.when(has_rights):
            for (chunk, word, at), value in zip(own_rights, held[len(own_lefts) :], strict=True):
                b.store(rights.store((chunk, word, at + lane(step.lanes)), value))
        b.barrier()
        with b.when(start + block.chunks < length):
            for variable, value in zip(held, fetch(start + block.chunks), strict=True):
                b.assign(variable, value)
        with step.run(b, totals) as sums:
            for round in b.unrolled(tiling.rounds):
                at = b.let(seat.chunk(round))
                chunks = [b.let(lefts[at, seat.pixel(n), in_chunk]) for n in range(tiling.pixels)]
                own = [seat.weights(n) + lane(step.lanes) for n in range(tiling.vectors)]
                weights = [
                    [b.let(rights[at, w, n]) for n in own] for w in range(factors.words_used)
                ]
                step.multiply(b, sums, chunks, weights)


def _local(step: MacStep, layout: Layout, first: int) -> Tensor:
    return Tensor(advance(LOCAL, first * WORD), step.word, layout.shape, layout.strides)


def _store(b: GroupBuilder, factors: Factors, seat: _Seat, results: Grid) -> None:
    for pixel, row in enumerate(results):
        for vector, total in enumerate(row):
            _store_one(factors, seat, pixel, vector, total)


def _store_joined(b: GroupBuilder, factors: Factors, seat: _Seat, results: Grid) -> None:
    """The slices meet in local memory. Each then sums and stores some of the tile."""
    block, tiling = seat.block, seat.block.tiling
    parts = Tensor(LOCAL, block.step.scalar, block.parts.shape, block.parts.strides)
    own = (MEMBER % (block.items // tiling.slices), lane(block.step.result_lanes))
    if tiling.is_staged:
        b.barrier()
    for number, total in enumerate(each for row in results for each in row):
        b.store(parts.store((number, seat.slice, *own), total))
    b.barrier()
    for which in b.range(seat.slice, tiling.pixels * tiling.vectors, tiling.slices):
        total = b.variable(parts[which, 0, *own])
        for other in b.unrolled(tiling.slices - 1):
            b.assign(total, total + parts[which, other + 1, *own])
        pixel, vector = b.unravel(which, (tiling.pixels, tiling.vectors))
        _store_one(factors, seat, pixel, vector, total)


def _store_one(
    factors: Factors, seat: _Seat, pixel: Expr | int, vector: Expr | int, total: Expr
) -> None:
    at = seat.first_pixel + seat.pixel(pixel), seat.first_channel + seat.results(vector)
    factors.store(*at, total, (seat.block.pixels, seat.block.channels))
