"""Copies a block of keys or values to scratch, for the kernel for many queries."""

from __future__ import annotations

from collections.abc import Iterator

from sartor.backends.cpu.schedules.attend.common import (
    ZERO,
    Floats,
    has_dense_columns,
    load_vector,
    swapped,
    transposed,
)
from sartor.backends.cpu.schedules.base import CACHE_LINE, Span, blocks, vector_blocks
from sartor.backends.cpu.targets.intrinsics import prefetch
from sartor.kernels.builder import Builder
from sartor.kernels.expr import Expr, advance, broadcast, fma, known, lane
from sartor.kernels.rewrite import split_lanes
from sartor.kernels.tensor import Tensor

_UNROLL = 8


def stage(source: Tensor, copy: Floats, stride: int, *, is_checked: bool, is_key: bool) -> Expr:
    """Copies a matrix to rows of whole vectors, and returns its share of `Block.squares`."""
    k = copy.k
    squares = k.variable(ZERO, copy.lanes)
    for vectors in (_by_squares if has_dense_columns(source) else _by_rows)(source, copy, stride):
        if is_checked:
            own = ZERO
            for each in vectors:
                own = fma(each, each if is_key else 0.0, own)
            k.assign(squares, squares + own)
    return squares


def _by_rows(source: Tensor, copy: Floats, stride: int) -> Iterator[list[Expr]]:
    """Emits the loops of the copy, and yields the vectors that each trip has loaded."""
    k, (count, features) = copy.k, source.shape
    for row in k.range(0, count):
        for places in vector_blocks(k, Span.whole(features), copy.lanes, _UNROLL):
            vectors = []
            for at in places:
                first, _ = split_lanes(at) or (at, 1)
                copy[row * stride + first] = loaded = k.let(load_vector(source, [row], at))
                vectors.append(loaded)
            yield vectors


def _by_squares(source: Tensor, copy: Floats, stride: int) -> Iterator[list[Expr]]:
    """Does the same for a transposed matrix. It fills the last square's spare rows with zeros."""
    k, lanes, (count, features) = copy.k, copy.lanes, source.shape
    for feature, width in blocks(k, Span.whole(features), lanes):
        for row, height in blocks(k, Span.whole(count), lanes):
            at = row + lane(lanes, height)
            columns = [load_vector(swapped(source), [feature + n], at) for n in range(known(width))]
            zeros = [broadcast(ZERO, lanes)] * (lanes - len(columns))
            for number, vector in enumerate(transposed([*columns, *zeros])):
                copy[(row + number) * stride + feature] = vector
            yield columns


class Prefetcher:
    """Prefetches the first `rows` of a matrix, one in each step."""

    def __init__(self, k: Builder, matrix: Tensor, rows: Expr) -> None:
        self._k, self._matrix = k, matrix
        self._row, self._rows = k.variable(0), k.let(rows)

    def step(self) -> None:
        k, matrix, size = self._k, self._matrix, self._matrix.element.size
        if known(matrix.strides[1]) == 1:
            with k.when(self._row < self._rows):
                start = k.let(advance(matrix.pointer, self._row * matrix.strides[0] * size))
                for offset in range(0, matrix.shape[1] * size, CACHE_LINE):
                    k.evaluate(prefetch(advance(start, offset)))
                k.assign(self._row, self._row + 1)
