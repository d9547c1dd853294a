"""Works out which pixels the units of a convolution or pool read and write.

`runner/chains.py` needs this to run a layer in pieces, as soon as the rows for each are ready.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from sartor.ir import ceil_div
from sartor.kernels.primitives import WindowAxis


class Piece(NamedTuple):
    """A range of units that can run by itself.

    Pixels are numbered row by row, through all the images of the batch.
    """

    first_unit: int
    stop_unit: int
    reads: range  # the source pixels that it needs
    finished: int  # after this piece, all output pixels before this one are complete
    touched: int  # after this piece, no output pixel from this one on has been written


@dataclass(frozen=True)
class RowFlow:
    """Describes the order in which a layer's units cover its output.

    Each image is divided into *cells*, which are counted row by row. A piece computes `cells` of
    them, and consists of `units` units.
    """

    images: int
    output: tuple[int, int]  # This and the next two are each a height and a width.
    source: tuple[int, int]
    cell: tuple[int, int]  # one pixel, whole rows, or a square
    cells: int
    units: int
    # The window along the height. It is None for a pointwise layer on a single row, where each
    # output pixel reads only the source pixel at the same place.
    rows: WindowAxis | None

    def pieces(self) -> Iterator[Piece]:
        """Yields the pieces in the order of their units."""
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
        """Returns the source pixels that the output rows from `top` up to `bottom` read."""
        height, width = self.source
        ends = rows.start(top), rows.start(bottom - 1) + rows.span
        return range(*((image * height + min(max(y, 0), height)) * width for y in ends))
