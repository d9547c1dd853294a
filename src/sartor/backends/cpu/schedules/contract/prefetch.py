"""While a unit of a contraction runs, the next one's weights come steadily into the cache."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from sartor.backends.cpu.llvm import intrinsics
from sartor.backends.cpu.schedules.base import CACHE_LINE, argument
from sartor.backends.cpu.schedules.contract.sum_steps import UNROLL
from sartor.ir import ceil_div
from sartor.kernels.builder import Builder
from sartor.kernels.expr import Expr, advance


@dataclass(frozen=True)
class Prefetch:
    nbytes: Any  # for each step
    lines: int  # in each round of the unrolled loop

    @staticmethod
    def of(row_bytes: int, tiles: int, usual_tiles: int) -> Prefetch:
        """For a band of this many tiles, each of which reads a row of weights in a step.

        The code is written for `usual_tiles`, which no open size may change, or 0 if unknown.
        """
        lines = ceil_div(UNROLL * row_bytes, usual_tiles * CACHE_LINE) if usual_tiles else 1
        lines = min(lines, UNROLL)
        nbytes = min(ceil_div(row_bytes, tiles), lines * CACHE_LINE // UNROLL)
        return Prefetch(argument(nbytes, 4), lines)

    def emit(self, k: Builder, weights: Expr, ahead: Expr, steps: int) -> None:
        """For one round of this many steps. The variable `ahead` counts bytes from `weights`."""
        for line in range(self.lines):
            k.evaluate(intrinsics.prefetch(advance(weights, ahead + line * CACHE_LINE)))
        k.assign(ahead, ahead + self.nbytes * steps)
