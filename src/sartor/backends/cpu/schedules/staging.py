"""Copies a band of a contraction's source into scratch, with its padding written out."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from sartor.backends.cpu.abi import SCRATCH
from sartor.backends.cpu.isa import Isa
from sartor.backends.cpu.schedules.base import Span, vector_blocks
from sartor.ir import is_one
from sartor.kernels.builder import Builder
from sartor.kernels.expr import Expr, Size, clamp, index, lane, literal
from sartor.kernels.primitives import Contract
from sartor.kernels.tensor import Store, Tensor


@dataclass(frozen=True)
class Stage:
    """Rows of `columns` pixels. In a planar one, each channel of a row lies by itself."""

    columns: Any
    planar: bool

    def tensor(self, contract: Contract) -> Tensor:
        """By row, column and depth."""
        depth = contract.source.shape[4]
        strides = (self.columns * depth, *((1, self.columns) if self.planar else (depth, 1)))
        return Tensor(SCRATCH, contract.initial.type, (None,) * 3, strides)

    def fill(
        self,
        k: Builder,
        isa: Isa,
        contract: Contract,
        at: tuple[Expr, Expr],
        rows: Span,
        left: Expr,
    ) -> None:
        """Copies these `rows` of one image and group, from column `left` on.

        Zeros are written in whole vectors, and what runs over is overwritten next.
        """
        image, group = at
        source, stage = contract.source, self.tensor(contract)
        _, height, width, _, depth = source.shape
        first = k.let(clamp(-left, 0, self.columns))
        stop = k.let(clamp(width - left, first, self.columns))
        pixel = stage.strides[1]

        def zero(start: Expr, count: Size) -> None:
            for done in k.range(0, count, isa.lanes):
                nothing = literal(0, stage.element)
                k.store(Store(SCRATCH, stage.element, start + done + lane(isa.lanes), nothing))

        def copy(row: Expr, y: Expr, column: Expr, channel: Size) -> None:
            k.store(
                stage.store((row, column, channel), source[image, y, left + column, group, channel])
            )

        def along(count: Size) -> Any:
            return (each for (each,) in vector_blocks(k, Span.whole(count), isa.lanes))

        for y in k.range(rows.start, rows.stop):
            row = y - rows.start
            with k.when((y < 0) | (y >= height)):
                zero(stage.offset((row, 0, 0)), stage.strides[0])
            with k.otherwise():
                for plane in k.range(0, depth if self.planar else 1):
                    zero(stage.offset((row, 0, plane)), first * pixel)
                    if self.planar:
                        for column in along(stop - first):
                            copy(row, y, first + column, plane)
                    elif _is_contiguous(source):
                        for element in along((stop - first) * depth):
                            copy(row, y, first, element)
                    else:
                        for column in k.range(first, stop):
                            for channel in along(depth):
                                copy(row, y, column, channel)
                    zero(stage.offset((row, stop, plane)), (self.columns - stop) * pixel)


def _is_contiguous(source: Tensor) -> bool:
    """Whether a row is one run of elements, which the depth's index alone can walk."""
    *_, pixel, _, channel = source.strides
    depth = source.shape[4]
    return is_one(channel) and not is_one(depth) and index(pixel) is index(depth)
