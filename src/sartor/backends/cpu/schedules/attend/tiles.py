"""The register tiles of the kernel for many queries."""

from __future__ import annotations

from sartor.backends.cpu.schedules.attend.common import ZERO, Floats
from sartor.backends.cpu.schedules.base import end_step
from sartor.backends.cpu.schedules.contract.tile import Tile
from sartor.backends.cpu.targets.isa import Isa
from sartor.kernels.expr import Expr, Size, broadcast, shuffle

STEPS = 4  # in one trip of a tile's loop
MOST_ROWS = 8


def tiles_for(isa: Isa) -> tuple[Tile, Tile]:
    """Returns the usual tile, and the one for a single vector of queries that is left over.

    A tile's `pixels` are keys in the first product, and features of the values in the second.
    """

    def fits(tile: Tile) -> bool:
        return tile.registers(isa.float32_fma) <= isa.registers

    usual = next(filter(fits, (Tile(MOST_ROWS, 3), Tile(4, 4), Tile(4, 3), Tile(4, 2))))
    return usual, Tile(MOST_ROWS, 1) if fits(Tile(MOST_ROWS, 1)) else Tile(4, 1)


def multiply(
    isa: Isa,
    tile: Tile,
    steps: Size,
    matrix: Floats,
    strides: tuple[int, int],
    panels: Floats,
    panel_stride: int,
) -> list[list[Expr]]:
    """Emits one tile of a product, and returns the vectors of sums for each of its rows.

    `strides` lead from an element of `matrix` to that of the next row and of the next step. Each
    of the `panels` holds one vector for each step. The steps are a multiple of `STEPS`.
    """
    k, mac, lanes = matrix.k, isa.float32_fma, isa.lanes
    row_stride, step_stride = strides
    totals = [[k.variable(ZERO, lanes) for _ in range(tile.vectors)] for _ in range(tile.pixels)]
    for first in k.range(0, steps, STEPS):
        own, loaded = matrix.after(first * step_stride), dict[int, Expr]()
        for step in range(STEPS):
            vectors = [
                panels[number * panel_stride + (first + step) * lanes]
                for number in range(tile.vectors)
            ]
            for row, sums in enumerate(totals):
                at = row * row_stride + step * step_stride
                if mac.by_lane:
                    if (start := at - at % lanes) not in loaded:
                        loaded[start] = own[start]
                    factor = shuffle([at % lanes] * lanes, loaded[start])
                else:
                    factor = k.let(broadcast(own.elements[at], lanes))
                for total, vector in zip(sums, vectors, strict=True):
                    k.assign(total, mac.accumulate(total, factor, vector))
            end_step(k, isa, [total for sums in totals for total in sums])
    return totals
