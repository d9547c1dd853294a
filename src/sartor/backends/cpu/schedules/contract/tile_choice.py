"""Chooses a contraction's register tile, from a model of a core's pipes and registers."""

from __future__ import annotations

import functools

from sartor.backends.cpu.schedules.contract.tile import Tile
from sartor.backends.cpu.targets.isa import Isa
from sartor.backends.cpu.targets.mac_instructions import MacInstruction
from sartor.ir import ceil_div

# A core is taken to start two multiply-adds and two loads a cycle, and to finish them this late.
PIPES, LATENCY = 2, 4.5
MOST_POINTERS = 7  # pixels of a tile that can each have an address in a register
OPEN_LINE = 27720  # stands for an open size. All tiles divide it, so it favours none


def tile_cycles(isa: Isa, product: MacInstruction, tile: Tile, steps: int) -> float:
    pixels = ceil_div(tile.pixels, product.pixels) * product.pixels
    words = pixels / isa.lanes_of(product.word) if product.by_lane else pixels
    weights = tile.vectors * product.pixels
    step = max(pixels * tile.vectors / PIPES, (words + weights) / PIPES, LATENCY)
    if product.by_lane:  # on small Arm cores a load takes a multiply-add's turn
        traffic = (words + weights) / PIPES
    else:
        traffic = 0.04 * words + 0.02 * isa.lanes * weights  # these come from further away
    return steps * (step + traffic) + pixels * tile.vectors + 4


@functools.lru_cache(maxsize=4096)
def choose_tile(
    isa: Isa,
    product: MacInstruction,
    height: int | None,
    width: int | None,
    channels: int | None,
    steps: int | None,
    whole_blocks: bool = False,
) -> tuple[Tile, bool]:
    """The tile that takes the fewest cycles, and whether it runs across rows. None is open.

    With `whole_blocks`, the channels are padded to a multiple of the tile's.
    """
    columns = ceil_div(channels or 4096, isa.lanes_of(product.total))

    def cycles(tile: Tile, flat: bool) -> float:
        line = ((height or 1) * (width or 0) if flat else width) or OPEN_LINE
        padded = ceil_div(columns, tile.vectors) * tile.vectors if whole_blocks else columns
        total = sum(
            times * again * tile_cycles(isa, product, Tile(pixels, vectors), steps or 64)
            for pixels, times in _pieces(line, tile.pixels)
            for vectors, again in _pieces(padded, tile.vectors)
        )
        return total / line * (1.03 if flat and height != 1 else 1)

    candidates = [
        (Tile(pixels, vectors), flat)
        for flat in ([True] if height == 1 else [False, True] if height and width else [False])
        for vectors in range(1, min(columns, 8) + 1)
        for pixels in range(1, (MOST_POINTERS if flat and height != 1 else 12) + 1)
        if Tile(pixels, vectors).registers(product) <= isa.registers
    ]
    return min(candidates, key=lambda each: cycles(*each))


def _pieces(size: int, piece: int) -> list[tuple[int, int]]:
    """The length of the whole pieces and of the remainder, each with how many there are."""
    return [(piece, size // piece), (size % piece, int(size % piece > 0))]
