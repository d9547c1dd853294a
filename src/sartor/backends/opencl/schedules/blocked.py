"""The schedule for `BlockedContract`, which widens the packed weights as it reads them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from sartor.backends.opencl.codegen.grid import (
    GroupBuilder,
    Kernel,
    bind_axes,
    tile_count,
    work_item_index,
)
from sartor.backends.opencl.device.traits import Traits
from sartor.backends.opencl.schedules.candidates import Candidates, KernelProblem
from sartor.ir import ceil_div
from sartor.kernels.blocked.contract import CHANNEL, POSITION, BlockedContract
from sartor.kernels.blocked.encoding import PANEL, rounded_to_half
from sartor.kernels.expr import Expr, Size, cast, fma, literal, minimum, select
from sartor.kernels.primitives import folded
from sartor.kernels.rewrite import guarded, substitute
from sartor.kernels.scalar import Scalar

F32 = Scalar.FLOAT32
_WIDENING_COST = 4  # of one weight, in multiply-adds


def blocked_candidates(contract: BlockedContract) -> Candidates:
    """The choice is the number of rows that share each widened weight."""
    encoding = contract.encoding
    problem = BlockedProblem(math.prod(contract.rows), encoding.channels, encoding.depth)
    return Candidates(
        problem,
        lambda rows: [BlockedSchedule(contract, rows)],
        lambda: [BlockedSchedule(contract, 1)],
    )


@dataclass(frozen=True)
class BlockedProblem(KernelProblem):
    rows: Any
    channels: int
    depth: int

    def choices(self, traits: Traits) -> list[int]:
        return [1, 8]

    def cost(self, choice: int, traits: Traits) -> float:
        return ceil_div(self.rows, choice) * (_WIDENING_COST + choice)


@dataclass(frozen=True)
class BlockedSchedule:
    """Each work-item computes one channel of a few rows, so neighbours read neighbouring words."""

    contract: BlockedContract
    tile_rows: int

    def kernel(self) -> Kernel:
        b, contract, encoding = GroupBuilder(), self.contract, self.contract.encoding
        count, packed = math.prod(contract.rows), contract.weights
        (tile, channel), items = work_item_index(
            b, (tile_count(count, self.tile_rows), encoding.channels)
        )
        numbers = [tile * self.tile_rows + n for n in range(self.tile_rows)]
        rows = [b.unravel(b.let(minimum(each, count - 1)), contract.rows) for each in numbers]
        panel, member = b.let(channel // PANEL), b.let(channel % PANEL)
        totals = [b.variable(literal(0, F32)) for _ in rows]
        for block in b.range(0, encoding.blocks):
            record = panel * encoding.blocks + block
            zero_point = b.let(encoding.zero_point(packed, record, member))
            scale = b.let(encoding.scale(packed, record, member))
            sums = [b.variable(literal(0, F32)) for _ in rows]
            for line in b.range(0, encoding.block // encoding.word_weights):
                word = encoding.word(packed, record, line, member)
                for number in range(encoding.word_weights):
                    weight = encoding.unsigned_weight(word, number) - zero_point
                    if encoding.is_half:
                        weight = rounded_to_half(weight * scale)
                    position = block * encoding.block + line * encoding.word_weights + number
                    for row, each in zip(rows, sums, strict=True):
                        b.assign(each, fma(self._source(row, position), weight, each))
            for row, total, each in zip(rows, totals, sums, strict=True):
                own = 1 if contract.scale is None else _read(contract.scale, row, block)
                b.assign(total, fma(each, 1 if encoding.is_half else scale * own, total))
        for row, total, at in zip(rows, totals, numbers, strict=True):
            with b.when(at < count):
                values = {CHANNEL: channel, folded(F32): total}
                b.store(contract.store.rewritten(bind_axes(row, values)))
        return Kernel(f"blocked_{encoding.bits}bit_{self.tile_rows}x1", b.body, items)

    def _source(self, row: list[Expr], position: Expr) -> Expr:
        """Returns one element less its zero point, or 0 in the padding of the last block."""
        contract, encoding = self.contract, self.contract.encoding
        value = cast(_read(contract.source, row, position), F32)
        if contract.zero_point is not None:
            value -= _read(contract.zero_point, row, 0)
        if encoding.depth % encoding.block == 0:
            return value
        is_inside = position < encoding.depth
        return select(is_inside, guarded(is_inside, value), 0)


def _read(value: Expr, row: list[Expr], position: Size) -> Expr:
    return substitute(bind_axes(row)(value), {POSITION: position})
