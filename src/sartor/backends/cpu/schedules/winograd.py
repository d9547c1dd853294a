"""Contract over 3 by 3 taps, with fewer multiplications. See `winograd_transforms`.

A *patch* is a square of output pixels. A band of patches is turned inward into scratch. Then, for
a block of channels, each point is a plain matrix product, and the sums are turned outward.
"""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass
from typing import Any

from sartor.backends.cpu import natives
from sartor.backends.cpu.abi import BEGIN, END, SCRATCH
from sartor.backends.cpu.schedules.base import Region, Schedule, Span, blocks, vectors
from sartor.backends.cpu.schedules.contract import PARKED, ContractSchedule
from sartor.backends.cpu.schedules.staging import Stage
from sartor.backends.cpu.schedules.winograd_transforms import Transform, both_ways
from sartor.ir import ceil_div
from sartor.kernels.builder import Builder
from sartor.kernels.expr import (
    TRUE,
    Expr,
    advance,
    cast,
    equal,
    fma,
    lane,
    literal,
    minimum,
    symbol,
    unequal,
)
from sartor.kernels.primitives import Contract, axis, folded
from sartor.kernels.rewrite import Rewriter, guarded, substitute
from sartor.kernels.scalar import Scalar
from sartor.kernels.tensor import Tensor

# Where the band's inputs and sums would begin, if its first patch were the image's first.
INPUTS = symbol("inputs", Scalar.POINTER, mutable=True)
SUMS = symbol("sums", Scalar.POINTER, mutable=True)


@dataclass(frozen=True)
class WinogradSchedule(Schedule):
    """The partition is of images, patches and channels."""

    contract: Contract
    transform: Transform
    stage: Stage  # for the inputs of one patch
    # Its images are the blocks of channels, its pixels the patches, and its groups the points.
    products: ContractSchedule
    sums: Tensor  # what it stores: by point, patch and channel of the block
    offsets: tuple[int, int]  # of the inputs and the sums in scratch

    @property
    def name(self) -> str:
        return f"winograd{self.transform.outputs}_{self.products.name}"

    @property
    def _lanes(self) -> int:
        return self.isa.lanes_of(self.sums.element)

    @property
    def _results(self) -> Tensor:
        """Of one patch and one vector of channels."""
        side = self.transform.outputs
        return Tensor(PARKED, self.sums.element, (None,) * 3, (side * self._lanes, self._lanes, 1))

    def emit(self, k: Builder) -> None:
        k.declare(PARKED, natives.stack_words(self.transform.outputs**2 * self._lanes))
        for unit in k.range(BEGIN, END):
            region = self.partition.region(k, unit)
            self.emit_region(k, region, equal(unit, BEGIN) | equal(region[2].start, 0))

    def emit_region(self, k: Builder, region: Region, is_new_band: Expr = TRUE) -> None:
        images, patches, channels = region
        inputs, width = self.products.contract.source, self.sums.shape[2]
        pitches = inputs.strides[2] * inputs.element.size, width * self.sums.element.size
        for name, offset, pitch in zip((INPUTS, SUMS), self.offsets, pitches, strict=True):
            k.declare(name, advance(SCRATCH, offset - patches.start * pitch))
        with k.when(is_new_band):
            for patch in k.range(patches.start, patches.stop):
                self._inward(k, images.start, patch)
        for first in k.range(channels.start, channels.stop, width):
            block = k.let(first // width)
            for point in k.range(0, self.transform.points):
                one = Span(block, block + 1, 1), Span(point, point + 1, 1)
                self.products.emit_region(k, (*one, patches, Span.whole(width)))
            span = Span(first, minimum(first + width, channels.stop), channels.size)
            for patch in k.range(patches.start, patches.stop):
                self._outward(k, images.start, patch, span)

    def _corner(self, k: Builder, patch: Expr) -> tuple[Expr, Expr]:
        side = self.transform.outputs
        across = (self.contract.shape[2] + side - 1) // side
        return k.let(patch // across * side), k.let(patch % across * side)

    def _inward(self, k: Builder, image: Expr, patch: Expr) -> None:
        """It works in whole vectors, for which the stage and the inputs have room."""
        source, side = self.contract.source, self.transform.inputs
        y, x = self._corner(k, patch)
        top, left = self.contract.rows.start(y), self.contract.columns.start(x)
        rows = Span(top, top + side, source.shape[1])
        self.stage.fill(k, self.isa, source, (image, literal(0, Scalar.INDEX)), rows, left)
        staged, inputs = self.stage.tensor(source.shape[4]), self.products.contract.source
        lanes = self.isa.lanes_of(staged.element)
        for first in k.range(0, ceil_div(source.shape[4], lanes) * lanes, lanes):
            level = first + lane(lanes)
            square = [[k.let(staged[i, j, level]) for j in range(side)] for i in range(side)]
            for i, row in enumerate(both_ways(_named(k, self.transform.inward), square)):
                for j, value in enumerate(row):
                    k.store(inputs.store((0, 0, patch, i * side + j, level), value))

    def _outward(self, k: Builder, image: Expr, patch: Expr, span: Span) -> None:
        transform, side, lanes = self.transform, self.transform.inputs, lane(self._lanes)
        top, left = self._corner(k, patch)
        for first, count in blocks(k, span, self._lanes):
            (channel,), place = vectors(first, count, self._lanes), first - span.start + lanes
            square = [
                [self.sums[i * side + j, patch, place] for j in range(side)] for i in range(side)
            ]
            results = both_ways(_named(k, transform.outward), square)
            for i, row in enumerate(results):
                for j, value in enumerate(row):
                    value = value >> transform.shift if transform.shift else value
                    k.store(self._results.store((i, j, lanes), value))
            if self.sums.element.is_float:  # every sum goes into one of the corners
                corners = (results[i][j] for i in (0, -1) for j in (0, -1))
                with k.when(
                    natives.any_lane(unequal(functools.reduce(operator.add, corners) * 0, 0))
                ):
                    self._directly(k, image, top, left, channel)
            self._finish(k, image, top, left, channel)

    def _directly(self, k: Builder, image: Expr, top: Expr, left: Expr, channel: Expr) -> None:
        """The transforms would spread an infinity or a NaN over the patch, beyond its window."""
        contract, scalar = self.contract, self.sums.element
        _, height, width, _, depth = contract.source.shape
        for i, j in k.grid((self.transform.outputs,) * 2):
            total = k.variable(literal(0, scalar), self._lanes)
            for row, column, level in k.grid((contract.rows.taps, contract.columns.taps, depth)):
                y, x = contract.rows.start(top + i) + row, contract.columns.start(left + j) + column
                inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
                value = guarded(inside, contract.source[image, y, x, 0, level])
                weight = contract.weights[0, 0, row, column, level, channel]
                k.assign(total, fma(cast(value, scalar), cast(weight, scalar), total))
            k.store(self._results.store((i, j, lane(self._lanes)), total))

    def _finish(self, k: Builder, image: Expr, top: Expr, left: Expr, channel: Expr) -> None:
        contract, total = self.contract, folded(self.sums.element)
        fixed: dict[Expr, Any] = {axis(0): image, axis(3): 0, axis(4): channel}
        initial = k.let(substitute(contract.initial, fixed))
        store = contract.store.rewritten(Rewriter(fixed))
        k.hoist(store.value, axis(1), axis(2), total)
        side = self.transform.outputs
        for i in k.range(0, _inside(side, top, contract.shape[1])):
            for j in k.range(0, _inside(side, left, contract.shape[2])):
                value = self._results[i, j, lane(self._lanes)] + initial
                k.store(
                    store.rewritten(Rewriter({axis(1): top + i, axis(2): left + j, total: value}))
                )


def _inside(side: int, start: Expr, size: Any) -> Any:
    return side if type(size) is int and size % side == 0 else minimum(size - start, side)


def _named(k: Builder, along: Any) -> Any:
    """The same function, with its results computed at once."""

    def named(*values: Expr) -> list[Expr]:
        return [k.let(each) for each in along(*map(k.let, values))]

    return named
