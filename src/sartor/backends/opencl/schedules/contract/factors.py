"""A contraction as a product of two matrices, whose left one is gathered as it is needed."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from sartor.backends.opencl.codegen.grid import (
    GroupBuilder,
    count,
    divides,
    is_inside,
    placed,
    tiles,
    vector,
    within,
)
from sartor.backends.opencl.codegen.syntax import WORD
from sartor.backends.opencl.schedules.contract.packing import SIGN_BIT
from sartor.backends.opencl.schedules.contract.steps import MacStep
from sartor.backends.opencl.schedules.window import unrolled_fold
from sartor.ir import is_one
from sartor.kernels.expr import (
    TRUE,
    Expr,
    Size,
    bitcast,
    broadcast,
    cast,
    known,
    lane,
    load,
    minimum,
    select,
    shuffle,
)
from sartor.kernels.primitives import Contract, Window, folded
from sartor.kernels.rewrite import guarded
from sartor.kernels.scalar import Scalar

_EACH_BYTE = 0x01010101


def pixel_shape(contract: Contract) -> tuple[Size, Size, Size]:
    """The images, rows and columns that share their weights, so that a tile may span them."""
    batch, height, width, *_ = contract.shape
    return (batch if is_one(contract.weights.shape[0]) else 1), height, width


@dataclass(frozen=True)
class Spot:
    """Where in the sum one chunk lies."""

    number: Expr  # counting through all taps
    row_tap: Expr
    column_tap: Expr
    chunk: Expr  # within the tap
    exists: Expr  # the last step may reach beyond the sum


@dataclass(frozen=True)
class Factors:
    """Of one matrix and group. Pixels and channels past the last may be read, but not stored."""

    b: GroupBuilder
    contract: Contract
    step: MacStep
    is_packed: bool
    producer: Window | None  # computes the source, which then is not in memory
    matrix: Expr
    group: Expr

    @property
    def pixels(self) -> Expr:
        return count(pixel_shape(self.contract))

    @property
    def chunks_in_tap(self) -> Expr:
        return tiles(self.contract.source.shape[4], self.step.elements)

    @property
    def taps(self) -> Expr:
        return count((self.contract.rows.taps, self.contract.columns.taps))

    @property
    def words_used(self) -> int:
        """Of a chunk."""
        depth = known(self.contract.source.shape[4])
        return self.step.words if self.step.packed or not depth else min(depth, self.step.words)

    def spot(self, start: Expr, offset: Expr, span: int) -> Spot:
        """Of the chunk at an offset below `span` from a multiple of that."""
        b, in_tap = self.b, self.chunks_in_tap
        if divides(span, in_tap):
            tap, first = b.unravel(start, (self.taps, in_tap))
            return replace(self.spot_in(tap, first + offset), number=start + offset)
        number = b.let(start + offset)
        exists = b.let(within(number, self.taps * in_tap, span))
        tap, chunk = b.unravel(number, (self.taps, in_tap))
        return replace(self.spot_in(tap, chunk), number=number, exists=exists)

    def spot_in(self, tap: Expr, chunk: Expr) -> Spot:
        row, column = self.b.unravel(tap, (self.contract.rows.taps, self.contract.columns.taps))
        return Spot(tap * self.chunks_in_tap + chunk, row, column, chunk, TRUE)

    def place(self, pixel: Expr, span: int) -> list[Expr]:
        """The image, row and column of a pixel in a tile of `span`, for `chunk`."""
        pixel = pixel if divides(span, self.pixels) else self.b.let(minimum(pixel, self.pixels - 1))
        shape = self.producer.shape[:3] if self.producer else pixel_shape(self.contract)
        return self.b.unravel(pixel, shape)

    def chunk(self, place: list[Expr], spot: Spot) -> Expr:
        """It is made of the longest pieces that the end of the depth does not cut."""
        step, depth = self.step, self.contract.source.shape[4]
        length = math.gcd(known(depth) or 1, step.elements)
        at, inside = self._tapped(place, spot)
        pieces = []
        for first in range(0, step.elements, length):
            start = spot.chunk * step.elements + first
            is_sure = known((self.chunks_in_tap - 1) * step.elements + first < depth)
            present = inside if is_sure else inside & (start < depth)
            pieces.append(self._piece(at, start, length, present))
        chunk = pieces[0]
        if len(pieces) > 1:
            chunk = shuffle(range(len(pieces) * chunk.lanes), *pieces)
        return self.b.let(self._centred(chunk, inside))

    def _tapped(self, place: list[Expr], spot: Spot) -> tuple[tuple[Expr, ...], Expr]:
        contract, (image, row, column) = self.contract, place
        if self.producer:
            return (image, row, column), spot.exists
        rows, columns = contract.rows, contract.columns
        y = rows.start(row) + spot.row_tap * rows.dilation
        x = columns.start(column) + spot.column_tap * columns.dilation
        inside = is_inside(rows, y, contract.shape[1], contract.source.shape[1])
        inside &= is_inside(columns, x, contract.shape[2], contract.source.shape[2])
        return (image + self.matrix, y, x, self.group), self.b.let(inside & spot.exists)

    def _piece(self, at: tuple[Expr, ...], start: Expr, length: int, present: Expr) -> Expr:
        """Zeros unless it is present. It is words if it fills some, or else parts of words."""
        source, packed = self.contract.source, self.step.packed
        if self.producer:
            last = source.shape[4] - length
            channel = (start if known(present) else self.b.let(minimum(start, last))) + lane(length)
            total = unrolled_fold(self.b, self.producer, (*at, channel))
            value = placed((*at, channel), {folded(total.type): total})(self.producer.store.value)
            value = select(present, value, 0)
        else:
            element = (
                Scalar.UINT16 if source.element is packed is Scalar.FLOAT16 else source.element
            )
            value = load(
                source.pointer, element, source.offset((*at, start + lane(length))), present
            )
        if not packed:
            return broadcast(cast(value, self.step.scalar), length)
        value = broadcast(cast(value, packed) if value.type.is_float else value, length)
        return bitcast(value, Scalar.INT32) if length * packed.size >= WORD else value

    def _centred(self, chunk: Expr, inside: Expr) -> Expr:
        zero_point = self.contract.zero_point
        if not self.step.packed:
            return select(inside, chunk - zero_point, 0) if zero_point else chunk
        chunk = bitcast(chunk, Scalar.INT32)
        if zero_point:
            chunk = select(inside, chunk, (zero_point & 0xFF) * _EACH_BYTE)
        is_unsigned = self.contract.source.element is Scalar.UINT8
        return chunk ^ (SIGN_BIT * _EACH_BYTE) if is_unsigned else chunk

    def channel(self, first: Expr, span: int) -> Expr:
        """The vector of channels from `first`, in a tile of `span`, for `weights`."""
        lanes, channels = self.step.lanes, self.contract.weights.shape[5]
        if not divides(span, channels):
            first = self.b.let(minimum(first, (tiles(channels, lanes) - 1) * lanes))
        return vector(first, lanes, channels)

    def weights(self, spot: Spot, word: Size, channel: Expr) -> Expr:
        weights, step, outer = self.contract.weights, self.step, (self.matrix, self.group)
        if self.is_packed:
            at = weights.offset((*outer, 0, 0, 0, channel))
            at += (spot.number * step.words + word) * weights.shape[5]
            value = load(weights.pointer, weights.element, at, spot.exists)
        else:
            depth = spot.chunk * step.words + word
            exists = spot.exists & within(depth, weights.shape[4], step.words)
            value = guarded(exists, weights[*outer, spot.row_tap, spot.column_tap, depth, channel])
        return self.b.let(broadcast(cast(value, step.word), step.lanes))

    def store(self, pixel: Expr, first: Expr, total: Expr, spans: tuple[int, int]) -> None:
        """The sums of a pixel from channel `first` on, in a tile of `spans` pixels and channels."""
        b, contract, channels = self.b, self.contract, self.contract.shape[4]
        with b.when(within(pixel, self.pixels, spans[0]) & within(first, channels, spans[1])):
            image, row, column = b.unravel(pixel, pixel_shape(contract))
            at = (
                image + self.matrix,
                row,
                column,
                self.group,
                vector(first, total.lanes, channels),
            )
            total = b.let(total + placed(at)(contract.initial))
            b.store(contract.store.rewritten(placed(at, {folded(total.type): total})))
