"""The steps of one of a contraction's sums, and the loops over them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from sartor.backends.cpu.schedules.base import Span, blocks
from sartor.backends.cpu.schedules.contract.tile import Tile
from sartor.backends.cpu.targets.mac_instructions import MacInstruction
from sartor.ir import ceil_div
from sartor.kernels.builder import Builder
from sartor.kernels.expr import Expr, Size, known, weighted_sum
from sartor.kernels.primitives import Contract, Sizes
from sartor.kernels.tensor import Tensor

UNROLL = 4
MOST_UNROLLED_STEPS = 9


@dataclass(frozen=True)
class SumSteps:
    """Each takes a row of packed weights, and one word of the source for each pixel.

    A word of integers holds several. Where they run past the depth, the weights are 0.
    """

    contract: Contract
    product: MacInstruction
    # Whether a row of taps lies in one run, and so counts as one longer depth.
    merges_taps: bool

    @property
    def shape(self) -> Sizes:
        """Rows of taps, runs in a row, and words in a run."""
        taps, depth = self.contract.columns.taps, self.contract.source.shape[4]
        runs, run = (1, taps * depth) if self.merges_taps else (taps, depth)
        return self.contract.rows.taps, runs, ceil_div(run, self.product.depth)

    @property
    def count(self) -> Any:
        return math.prod(self.shape)

    def number(self, row: Expr, run: Size, word: Size) -> Any:
        """Of one step's row of weights."""
        _, runs, words = self.shape
        return (row * runs + run) * words + word

    def offset(self, source: Tensor, row: Size, run: Size, word: Size) -> Expr:
        """Of one step's word from a pixel's first, in a source by row, column and depth."""
        down, across, deeper = source.strides
        down, across = down * self.contract.rows.dilation, across * self.contract.columns.dilation
        return weighted_sum([(row, down), (run, across), (word, deeper * self.product.depth)])

    def loops(
        self, k: Builder, source: Tensor, tile: Tile, vector_bytes: int
    ) -> Iterator[list[tuple[Expr, Expr]]]:
        """Over taps and depth. Yields unrolled steps: each one's number and offset."""
        rows, runs, words = self.shape

        def step(*place: Any) -> tuple[Expr, Expr]:
            return self.number(*place), self.offset(source, *place)

        for row in k.range(0, rows):
            if known(runs * words) is not None and runs * words <= MOST_UNROLLED_STEPS:
                yield [step(row, run, word) for run in range(runs) for word in range(words)]
                continue
            unrolling = self._unrolling(tile, vector_bytes)
            for run in k.range(0, runs):
                for first, count in blocks(k, Span.whole(words), unrolling):
                    if isinstance(count, int):
                        yield [step(row, run, first + each) for each in range(count)]
                    else:
                        for word in k.range(first, words, most_trips=unrolling):
                            yield [step(row, run, word)]

    def _unrolling(self, tile: Tile, vector_bytes: int) -> int:
        """What one load serves, or else a few steps that leave no remainder."""
        if self.product.by_lane:
            return vector_bytes // self.product.word.size
        choices = (2, 3) if tile.pixels * tile.vectors >= 8 else (UNROLL, 3, 5, 2)
        return next((n for n in choices if known(self.shape[2] % n) == 0), choices[0])
