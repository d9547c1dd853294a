"""Which pixels the units of a sliding layer read and write, so that they can be run in pieces."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from sartor.ir import ceil_div
from sartor.kernels.primitives import WindowAxis


class Piece(NamedTuple):
    """Some units. Pixels count through the rows of all images."""

    first_unit: int
    stop_unit: int
    reads: range
    finished: int  # after this piece, every pixel of the output before this one is whole
    touched: int  # and none from this one on has been written


@dataclass(frozen=True)
class Flow:
    """An image is cut into cells, row by row. A piece has `cells` of them, in `units` units."""

    images: int
    output: tuple[int, int]  # height and width, as are the next two
    source: tuple[int, int]
    cell: tuple[int, int]  # one pixel, whole rows, or a square
    cells: int
    units: int
    rows: WindowAxis | None  # None for a single row, of which each pixel reads only its counterpart

    def pieces(self) -> Iterator[Piece]:
        (height, width), (tall, wide) = self.output, self.cell
        across, unit = ceil_div(width, wide), 0
        count = ceil_div(height, tall) * across
        for image in range(self.images):
            before = image * height * width
            for first in range(0, count, self.cells):
                stop = min(first + self.cells, count)
                top, bottom = first // across * tall, ceil_div(stop, across) * tall
                finished, touched = (
                    min(y, height) * width for y in (stop // across * tall, bottom)
                )
                if self.cell == (1, 1):
                    finished = touched = stop
                if self.rows is None:
                    reads = range(before + first, before + touched)
                else:
                    reads = self._rows_read(self.rows, image, top, bottom)
                yield Piece(unit, unit + self.units, reads, before + finished, before + touched)
                unit += self.units

    def _rows_read(self, rows: WindowAxis, image: int, top: int, bottom: int) -> range:
        height, width = self.source
        ends = rows.start(top), rows.start(bottom - 1) + rows.span
        return range(*((image * height + min(max(y, 0), height)) * width for y in ends))
