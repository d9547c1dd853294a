"""The sums of a few pixels by a few vectors of channels, held in registers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from sartor.backends.cpu.llvm import intrinsics
from sartor.backends.cpu.targets.isa import Isa
from sartor.backends.cpu.targets.mac_instructions import MacInstruction
from sartor.ir import ceil_div
from sartor.kernels.builder import Builder
from sartor.kernels.expr import Expr, advance, bitcast, broadcast, cast, known, lane, load, shuffle
from sartor.kernels.scalar import Scalar
from sartor.kernels.summation import Blocking, summing_in_blocks

# A tile fills the registers, so ending a block moves all of its sums through the stack.
_FLOAT32_SUMS = Blocking(512, 1024)
_FLOAT16_SUMS = Blocking(128, 256)


@dataclass(frozen=True)
class Tile:
    pixels: int
    vectors: int

    def registers(self, product: MacInstruction) -> int:
        """Its sums, one step's weights, and its words of the source."""
        pixels = ceil_div(self.pixels, product.pixels) * product.pixels
        words = pixels + product.pixels + 1 if product.by_lane else 1  # and room to load ahead
        return (pixels + product.pixels) * self.vectors + words + product.temporaries


@dataclass(frozen=True)
class TileLoad:
    """Where its row of weights is, and its word of the first pixel: both in bytes."""

    weights: Expr
    source: Expr


class Sums:
    """Start it, `add` steps in loops that are written `in_blocks`, and take the `results`."""

    def __init__(
        self,
        k: Builder,
        isa: Isa,
        product: MacInstruction,
        initials: Sequence[Expr],
        distances: Sequence[Expr],
    ) -> None:
        """There is an initial value for each vector, and a distance in bytes for each pixel."""
        self._k, self._product, self._pixels = k, product, len(distances)
        self._vector_bytes, self._lanes = isa.vector_bytes, isa.lanes_of(product.total)
        self._distances = [*distances, *[distances[-1]] * (-len(distances) % product.pixels)]
        row = [broadcast(cast(each, product.total), self._lanes) for each in initials]
        rows = self._transposed([row] * len(self._distances))
        self._totals = [[k.variable(each) for each in row] for row in rows]

    def in_blocks(self) -> AbstractContextManager[None]:
        blocking = _FLOAT16_SUMS if self._product.total is Scalar.FLOAT16 else _FLOAT32_SUMS
        return summing_in_blocks(self._k, [each for row in self._totals for each in row], blocking)

    def add(self, weights: Expr, source: Expr, steps: Sequence[TileLoad], has_slack: bool) -> None:
        """The steps count from these pointers. With slack, a load may run past its last word."""
        k, product = self._k, self._product
        loads = list(self._by_load(steps))
        places = {first.source + distance for first, *_ in loads for distance in self._distances}
        overlaps = len(places) < len(loads) * len(set(self._distances))
        for served in loads:
            pointer = advance(source, served[0].source)
            if overlaps:  # LLVM would keep what two steps both read, and spill it
                pointer = k.variable(intrinsics.opaque(pointer))
            pointers = [advance(pointer, distance) for distance in self._distances]
            if product.by_lane:
                at = lane(
                    self._vector_bytes // product.word.size, None if has_slack else len(served)
                )
                words = [k.let(_load(each, product.word, at)) for each in pointers]
            for number, step in enumerate(served):
                row = self._row(advance(weights, step.weights))
                for pixel, totals in enumerate(self._totals):
                    pair, side = divmod(pixel, product.pixels)
                    if not product.by_lane:
                        word = k.let(
                            broadcast(_load(pointers[pixel], product.word, 0), self._lanes)
                        )
                    elif product.pixels == 1:
                        word = shuffle([number] * self._lanes, words[pixel])
                    else:
                        word = shuffle([number, 2 + number], *words[2 * pair : 2 * pair + 2])
                    for total, weight in zip(totals, row[side :: product.pixels], strict=True):
                        k.assign(total, product.accumulate(total, word, weight))

    def results(self) -> list[list[Expr]]:
        """For each pixel, its vectors."""
        rows = self._transposed(self._totals)[: self._pixels]
        return [[cast(each, each.type.computed) for each in row] for row in rows]

    def _row(self, pointer: Expr) -> list[Expr]:
        product = self._product
        lanes = self._vector_bytes // product.source.size
        places = (lane(lanes) + n * lanes for n in range(len(self._totals[0]) * product.pixels))
        row = (cast(_load(pointer, product.weight, at), product.source) for at in places)
        return [self._k.let(bitcast(each, product.total)) for each in row]

    def _by_load(self, steps: Sequence[TileLoad]) -> Iterator[list[TileLoad]]:
        """Gathers the steps whose words lie side by side, as many as one load can serve."""
        size = self._product.word.size
        most = self._vector_bytes // size if self._product.by_lane else 1
        waiting = list(steps)
        while waiting:
            served = [waiting.pop(0)]
            for step in list(waiting):
                if len(served) < most and known(step.source - served[-1].source) == size:
                    served.append(waiting.pop(waiting.index(step)))
            yield served

    def _transposed(self, rows: list[list[Expr]]) -> list[list[Expr]]:
        """Between a vector for each of two pixels, and a 2 by 2 for each half of the channels."""
        if self._product.pixels == 1:
            return rows
        return [
            [shuffle(picks, a, b) for a, b in zip(first, second, strict=True)]
            for first, second in zip(rows[::2], rows[1::2], strict=True)
            for picks in ((0, 1, 4, 5), (2, 3, 6, 7))
        ]


def _load(pointer: Expr, scalar: Scalar, at: Expr | int) -> Expr:
    """As it is stored: a float16 stays one."""
    if scalar is Scalar.FLOAT16:
        return bitcast(load(pointer, Scalar.UINT16, at), scalar)
    return load(pointer, scalar, at)
