"""Kernels for Contract: a matrix product whose left side is gathered from the source as it goes."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from numpy.lib.stride_tricks import as_strided

from sartor.backends.opencl.grid import Kernel, count, lanes_for, placed, spread, tiles, vector
from sartor.ir import Array, Constant, Layout, Open, Shape, ceil_div, is_one
from sartor.kernels.builder import Builder, unravel
from sartor.kernels.expr import (
    TRUE,
    Expr,
    Size,
    cast,
    fma,
    index,
    known,
    lane,
    minimum,
    select,
    shuffle,
)
from sartor.kernels.primitives import Contract, Slide, folded
from sartor.kernels.rewrite import guarded
from sartor.kernels.tensor import Origin, Tensor


@dataclass(frozen=True)
class Tile:
    """What one work-item keeps in registers."""

    pixels: int
    channels: int  # the lanes of each pixel's accumulator
    depth: int  # how many source elements one load brings; it divides the depth


def schedule_contract(contract: Contract) -> TileSchedule:
    channels, depth = contract.shape[4], contract.source.shape[4]
    pixels = known(count(_pixel_shape(contract)))
    in_fours = known(depth) is not None and depth % 4 == 0 and is_one(contract.source.strides[4])
    tile = Tile(
        pixels=min(pixels or 4, 4),
        channels=lanes_for(channels, 8 if (known(channels) or 0) >= 32 else 4),
        depth=4 if in_fours else 1,
    )
    return TileSchedule(replace(contract, weights=_packed(contract.weights, tile.channels)), tile)


def _pixel_shape(contract: Contract) -> tuple[Size, Size, Size]:
    """The images, rows and columns that share their weights, so that a tile may span them."""
    batch, height, width, *_ = contract.shape
    return (batch if is_one(contract.weights.shape[0]) else 1), height, width


def _packed(weights: Tensor, lanes: int) -> Tensor:
    """Constant weights, dense and padded to whole vectors of channels. Others stay as they are."""
    repeats = [known(stride) == 0 for stride in weights.strides[:-1]] + [False]
    shape = tuple(1 if flag else size for size, flag in zip(weights.shape, repeats, strict=True))
    if weights.constant is None or any(isinstance(n, Open) for n in (*shape, *weights.strides)):
        return weights
    first = weights.pointer.payload.offset // weights.element.size
    padded = (*shape[:-1], ceil_div(shape[-1], lanes) * lanes)
    contents = Constant.derived(
        _pack, weights.constant, Layout(shape, weights.strides, first), padded
    )
    seen = (*weights.shape[:-1], padded[-1])
    strides = Layout.dense(padded).broadcast(seen).strides
    return Tensor(Origin(contents).pointer, weights.element, seen, strides)


def _pack(array: Array, layout: Layout, padded: Shape) -> Array:
    flat = np.ascontiguousarray(array).reshape(-1)[layout.offset :]
    packed = np.zeros(padded, array.dtype)
    strides = [stride * array.itemsize for stride in layout.strides]
    packed[..., : layout.shape[-1]] = as_strided(flat, layout.shape, strides)
    return packed


def _tapped(slide: Slide, output: Expr, tap: Expr, outputs: Size, size: Size) -> tuple[Expr, Expr]:
    """Where on one axis a tap falls, and whether that is inside the source."""
    at = slide.start(output) + tap * slide.dilation
    inside = TRUE if known(slide.padding) == 0 else at >= 0
    if not known(index(slide.start(outputs - 1) + slide.span) <= size):
        inside &= at < size
    return at, inside


@dataclass(frozen=True)
class TileSchedule:
    """A work-item sums one tile. Neighbours take the next channels of the same pixels.

    Both factors are cast to the type of `initial`, which may so be wider than either.
    """

    contract: Contract
    tile: Tile

    def kernel(self) -> Kernel:
        b, contract, tile = Builder(), self.contract, self.tile
        batch, _, _, groups, channels = contract.shape
        pixel_shape = _pixel_shape(contract)
        pixels = count(pixel_shape)
        matrices = 1 if is_one(contract.weights.shape[0]) else batch
        grid = (matrices, tiles(pixels, tile.pixels), groups, tiles(channels, tile.channels))
        (matrix, pixel_tile, group, channel_tile), items = spread(b, grid)
        channel = vector(channel_tile, tile.channels, channels)

        # A tile that overhangs the last pixel repeats that one, and leaves the repeats unstored.
        numbers = [pixel_tile * tile.pixels + each for each in range(tile.pixels)]
        places = []
        for number in numbers:
            image, row, column = map(b.let, unravel(minimum(number, pixels - 1), pixel_shape))
            places.append((image + matrix, row, column))
        initial = placed((0, 0, 0, group, channel))(contract.initial)
        totals = [b.variable(initial, tile.channels) for _ in places]

        self._accumulate(b, totals, places, matrix, group, channel_tile)

        for number, place, total in zip(numbers, places, totals, strict=True):
            with b.when(number < pixels):
                at = (*place, group, channel)
                b.store(contract.store.rewritten(placed(at, {folded(total.type): total})))
        return Kernel(f"contract_{tile.pixels}x{tile.channels}x{tile.depth}", b.body, items)

    def _centred(self, element: Expr, inside: Expr) -> Expr:
        """An element of the source less its zero point, or 0 in the padding."""
        value = cast(guarded(inside, element), self.contract.initial.type)
        zero_point = self.contract.zero_point
        return select(inside, value - zero_point, 0) if zero_point else value

    def _accumulate(
        self,
        b: Builder,
        totals: list[Expr],
        places: list[tuple[Expr, Expr, Expr]],
        matrix: Expr,
        group: Expr,
        channel_tile: Expr,
    ) -> None:
        contract, tile, scalar = self.contract, self.tile, self.contract.initial.type
        source, weights = contract.source, contract.weights
        rows, columns = contract.rows, contract.columns
        channel = vector(channel_tile, tile.channels, weights.shape[5])
        for row_tap, column_tap in b.grid((rows.taps, columns.taps)):
            taps = []
            for image, row, column in places:
                y, y_inside = _tapped(rows, row, row_tap, contract.shape[1], source.shape[1])
                x, x_inside = _tapped(
                    columns, column, column_tap, contract.shape[2], source.shape[2]
                )
                taps.append(((image, y, x, group), b.let(y_inside & x_inside)))
            for start in b.range(0, source.shape[4], tile.depth):
                depths = start + lane(tile.depth)
                seen = [b.let(self._centred(source[*at, depths], inside)) for at, inside in taps]
                for step in range(tile.depth):
                    weight = weights[matrix, group, row_tap, column_tap, start + step, channel]
                    weight = b.let(cast(weight, scalar))
                    for total, values in zip(totals, seen, strict=True):
                        value = shuffle([step], values) if values.lanes > 1 else values
                        b.assign(total, fma(value, weight, total))
