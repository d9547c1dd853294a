"""The inner step of a contraction: how chunks of the source meet vectors of weights.

All that is multiplied is words of 32 bits, each with one number, two halves or four bytes. A
*chunk* is a vector of words along the depth of one pixel. Its weights are a vector along the
channels for each of those words.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar

from sartor.backends.opencl.codegen.instructions import Instruction
from sartor.backends.opencl.codegen.syntax import WORD
from sartor.kernels.builder import Builder
from sartor.kernels.expr import Expr, bitcast, cast, fma, literal, shuffle
from sartor.kernels.scalar import Scalar

Grid = list[list[Expr]]  # by the pixels and then the vectors of a work-item's tile


@dataclass(frozen=True)
class MacStep:
    """Plain multiply-adds, of factors that have the type of the sums.

    A *team* of `rows` by `depths` work-items makes one step together. Each brings one of `rows`
    pixels and vectors, at one of `depths` chunks, and is left with one of `depths` results.
    """

    scalar: Scalar  # of the sums
    lanes: int  # in a vector of weights
    words: int  # in a chunk

    rows: ClassVar[int] = 1
    depths: ClassVar[int] = 1
    least_pixels: ClassVar[int] = 1  # of a work-item

    @property
    def name(self) -> str:
        return "fma"

    @property
    def packed(self) -> Scalar | None:
        """What a word holds several of."""
        return None

    @property
    def word(self) -> Scalar:
        return Scalar.INT32 if self.packed else self.scalar

    @property
    def elements(self) -> int:
        """In a chunk."""
        return self.words * (WORD // self.packed.size if self.packed else 1)

    @property
    def result_lanes(self) -> int:
        return self.lanes * self.rows // self.depths

    def totals(self, b: Builder, pixels: int, vectors: int) -> Grid:
        zero = literal(0, self.scalar)
        return [[b.variable(zero, self.lanes) for _ in range(vectors)] for _ in range(pixels)]

    @contextmanager
    def run(self, b: Builder, totals: Grid) -> Iterator[Grid]:
        """Surrounds a few steps, and gives them what to add to."""
        yield totals

    def multiply(self, b: Builder, totals: Grid, chunks: Sequence[Expr], weights: Grid) -> None:
        """`weights` are by word, and then by vector. Words that hold only padding are left out."""
        for number, vectors in enumerate(weights):
            for chunk, row in zip(chunks, totals, strict=True):
                word = _pick(chunk, number)
                for total, weight in zip(row, vectors, strict=True):
                    b.assign(total, self._add_product(word, weight, total))

    def results(self, totals: Grid) -> Grid:
        return totals

    def _add_product(self, word: Expr, weight: Expr, total: Expr) -> Expr:
        return fma(word, weight, total)


@dataclass(frozen=True)
class DotStep(MacStep):
    """One instruction multiplies all that a word holds."""

    instruction: Instruction

    @property
    def name(self) -> str:
        return self.instruction.name

    @property
    def packed(self) -> Scalar:
        return self.instruction.form.element

    def _add_product(self, word: Expr, weight: Expr, total: Expr) -> Expr:
        return self.instruction(word, weight, total)


@dataclass(frozen=True)
class PairStep(DotStep):
    """Sums in float16 for one run only, since the error of such sums grows with their length."""

    @contextmanager
    def run(self, b: Builder, totals: Grid) -> Iterator[Grid]:
        zero = literal(0, Scalar.INT32)
        pairs = [[b.variable(zero, self.lanes) for _ in row] for row in totals]
        yield pairs
        for total, pair in zip(_flat(totals), _flat(pairs), strict=True):
            both = b.let(cast(bitcast(pair, Scalar.FLOAT16), self.scalar))
            even, odd = (shuffle(range(first, both.lanes, 2), both) for first in (0, 1))
            b.assign(total, total + (even + odd))


@dataclass(frozen=True)
class MatrixStep(DotStep):
    """A warp multiplies 16 pixels by 32 channels over four chunks, in eight instructions.

    The order of a sum's terms is free, and so is which channel a column stands for. Instruction `n`
    takes lane `n` of each member's weights, which leaves a member eight neighbouring channels.
    """

    rows: ClassVar[int] = 8
    depths: ClassVar[int] = 4
    least_pixels: ClassVar[int] = 2

    def totals(self, b: Builder, pixels: int, vectors: int) -> Grid:
        """One for each instruction: by pairs of pixels, and then by the lanes of each vector."""
        return super().totals(b, pixels // 2, vectors * self.lanes)

    def multiply(self, b: Builder, totals: Grid, chunks: Sequence[Expr], weights: Grid) -> None:
        for word in (0, 2):
            columns = [
                b.let(shuffle([lane, lane + self.lanes], *both))
                for both in zip(weights[word], weights[word + 1], strict=True)
                for lane in range(self.lanes)
            ]
            for upper, lower, row in zip(chunks[::2], chunks[1::2], totals, strict=True):
                rows = b.let(shuffle([word, word + 4, word + 1, word + 5], upper, lower))
                for total, column in zip(row, columns, strict=True):
                    b.assign(total, self.instruction(rows, column, total))

    def results(self, totals: Grid) -> Grid:
        return [
            [
                shuffle([4 * n + pixel + k for k in (0, 1) for n in range(4)], *row[at : at + 4])
                for at in range(0, len(row), 4)
            ]
            for row in totals
            for pixel in (0, 2)
        ]


def _pick(vector: Expr, number: int) -> Expr:
    return shuffle([number], vector) if vector.lanes > 1 else vector


def _flat(grid: Grid) -> list[Expr]:
    return [each for row in grid for each in row]
