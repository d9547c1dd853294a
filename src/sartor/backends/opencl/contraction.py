"""Kernels for Contract: a matrix product whose left side is gathered from the source as it goes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.lib.stride_tricks import as_strided

from sartor.backends.opencl.dot_products import DotProduct
from sartor.backends.opencl.grid import Kernel, count, lanes_for, placed, spread, tiles, vector
from sartor.backends.opencl.printer import Native
from sartor.ir import Array, Constant, Layout, Open, Shape, TensorType, ceil_div, is_one
from sartor.ir.extents import always_equal
from sartor.kernels.builder import Builder, unravel
from sartor.kernels.expr import (
    TRUE,
    Expr,
    Kind,
    Size,
    bitcast,
    cast,
    equal,
    fma,
    index,
    known,
    lane,
    minimum,
    node,
    select,
    shuffle,
)
from sartor.kernels.primitives import Contract, Slide, axes, folded
from sartor.kernels.rewrite import guarded
from sartor.kernels.scalar import Scalar
from sartor.kernels.tensor import Origin, Tensor

Place = tuple[Expr, Expr, Expr]  # an image, a row and a column
WORD = 4  # the bytes that one dot product takes from each side
_SIGN_BIT = 0x80
_INT32 = np.dtype(np.int32)
_MISALIGNMENT = Native("misaligned", "int misaligned(__global uchar *p) { return (size_t)p & 3; }")


@dataclass(frozen=True)
class Tile:
    """What one work-item keeps in registers."""

    pixels: int
    channels: int  # the lanes of each pixel's accumulator
    depth: int  # how many source elements one load brings; it divides the depth


def schedule_contract(contract: Contract, dot_product: DotProduct | None) -> TileSchedule:
    channels, depth = contract.shape[4], contract.source.shape[4]
    pixels = known(count(_pixel_shape(contract)))
    in_fours = known(depth) is not None and depth % 4 == 0 and is_one(contract.source.strides[4])
    tile = Tile(
        pixels=min(pixels or 4, 4),
        channels=lanes_for(channels, 8 if (known(channels) or 0) >= 32 else 4),
        depth=4 if in_fours else 1,
    )
    if dot_product is not None and _has_fixed_bytes(contract):
        return _with_dot_product(contract, replace(tile, depth=WORD), dot_product)
    return TileSchedule(replace(contract, weights=_packed(contract.weights, tile.channels)), tile)


def _has_fixed_bytes(contract: Contract) -> bool:
    """Whether bytes meet one set of constant bytes, enough of them deep to fill most of a word."""
    weights = contract.weights
    is_fixed = weights.constant is not None and not any(
        isinstance(each, Open) for each in (*weights.shape, *weights.strides)
    )
    are_bytes = weights.element is Scalar.INT8 and contract.source.element.size == 1
    return is_fixed and are_bytes and is_one(weights.shape[0]) and weights.shape[4] >= WORD - 1


def _with_dot_product(contract: Contract, tile: Tile, dot_product: DotProduct) -> DotSchedule:
    source, weights = contract.source, contract.weights
    *outer, depth, channels = weights.shape
    layout = Layout(weights.shape, weights.strides, weights.pointer.payload.offset)
    words, padded = ceil_div(depth, WORD), ceil_div(channels, tile.channels) * tile.channels
    contents = Constant.derived(_pack_words, weights.constant, layout, (*outer, words, padded))
    packed = Tensor.table(contents, TensorType((*outer, words, padded), _INT32))

    initial = contract.initial
    if zero_point := contract.zero_point - _SIGN_BIT * (source.element is Scalar.UINT8):
        sums = Constant.derived(_sums_times, weights.constant, layout, -zero_point)
        table = Tensor.table(sums, TensorType((weights.shape[1], channels), _INT32))
        initial += table[axes(contract.shape)[3:]]

    in_words = None
    sizes, strides = source.shape[:4], source.strides[:4]
    rests = tuple(s % WORD for size, s in zip(sizes, strides, strict=True) if not is_one(size))
    if depth >= WORD and is_one(source.strides[4]) and always_equal(rests, (0,) * len(rests)):
        steps = (*(stride // WORD for stride in strides), 1)
        in_words = Tensor(source.pointer, Scalar.INT32, (*sizes, depth // WORD), steps)
    contract = replace(contract, weights=packed, initial=initial)
    return DotSchedule(contract, tile, dot_product, in_words)


def _pack_words(array: Array, layout: Layout, shape: Shape) -> Array:
    *outer, words, channels = shape
    padded = _pack(array, layout, (*outer, words * WORD, channels))
    by_channel = padded.reshape(*outer, words, WORD, channels).swapaxes(-1, -2)
    return np.ascontiguousarray(by_channel).view(_INT32)


def _sums_times(array: Array, layout: Layout, factor: int) -> Array:
    """For each group and channel."""
    sums = _pack(array, layout, layout.shape).sum(axis=(0, 2, 3, 4), dtype=np.int64)
    return np.asarray(sums * factor).astype(_INT32)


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
    packed[tuple(map(slice, layout.shape))] = as_strided(flat, layout.shape, strides)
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
        name = f"{self._name}_{tile.pixels}x{tile.channels}x{tile.depth}"
        return Kernel(name, b.body, items)

    @property
    def _name(self) -> str:
        return "contract"

    def _taps(
        self, b: Builder, places: list[Place], group: Expr
    ) -> Iterator[tuple[tuple[Expr, ...], list[tuple[tuple[Expr, ...], Expr]]]]:
        """Loops over the taps. Each comes with where it falls for each pixel, and if inside."""
        contract, source = self.contract, self.contract.source
        rows, columns = contract.rows, contract.columns
        for row_tap, column_tap in b.grid((rows.taps, columns.taps)):
            taps: list[tuple[tuple[Expr, ...], Expr]] = []
            for image, row, column in places:
                y, y_inside = _tapped(rows, row, row_tap, contract.shape[1], source.shape[1])
                x, x_inside = _tapped(
                    columns, column, column_tap, contract.shape[2], source.shape[2]
                )
                taps.append(((image, y, x, group), b.let(y_inside & x_inside)))
            yield (row_tap, column_tap), taps

    def _centred(self, element: Expr, inside: Expr) -> Expr:
        """An element of the source less its zero point, or 0 in the padding."""
        value = cast(guarded(inside, element), self.contract.initial.type)
        zero_point = self.contract.zero_point
        return select(inside, value - zero_point, 0) if zero_point else value

    def _accumulate(
        self,
        b: Builder,
        totals: list[Expr],
        places: list[Place],
        matrix: Expr,
        group: Expr,
        channel_tile: Expr,
    ) -> None:
        contract, tile, scalar = self.contract, self.tile, self.contract.initial.type
        source, weights = contract.source, contract.weights
        channel = vector(channel_tile, tile.channels, weights.shape[5])
        for tap, taps in self._taps(b, places, group):
            for start in b.range(0, source.shape[4], tile.depth):
                depths = start + lane(tile.depth)
                seen = [b.let(self._centred(source[*at, depths], inside)) for at, inside in taps]
                for step in range(tile.depth):
                    weight = weights[matrix, group, *tap, start + step, channel]
                    weight = b.let(cast(weight, scalar))
                    for total, values in zip(totals, seen, strict=True):
                        value = shuffle([step], values) if values.lanes > 1 else values
                        b.assign(total, fma(value, weight, total))


@dataclass(frozen=True)
class DotSchedule(TileSchedule):
    """The same tile from dot products of signed bytes. Each weight is a word of four depths.

    Unsigned bytes have their top bit flipped. Padding reads as the zero point, whose products are
    taken off `initial` beforehand.
    """

    dot_product: DotProduct
    in_words: Tensor | None  # the source, if its pixels are whole words apart

    @property
    def _name(self) -> str:
        return f"contract_{self.dot_product.name}"

    def _accumulate(
        self,
        b: Builder,
        totals: list[Expr],
        places: list[Place],
        matrix: Expr,
        group: Expr,
        channel_tile: Expr,
    ) -> None:
        source, weights = self.contract.source, self.contract.weights
        channel = vector(channel_tile, self.tile.channels, weights.shape[5])
        whole, rest = divmod(source.shape[4], WORD)

        def sum_all(in_words: Tensor | None) -> None:
            for tap, taps in self._taps(b, places, group):
                for first, stop, length in ((0, whole, WORD), (whole, weights.shape[4], rest)):
                    for word in b.range(first, stop):
                        weight = b.let(weights[matrix, group, *tap, word, channel])
                        for total, (at, inside) in zip(totals, taps, strict=True):
                            if in_words is not None and length == WORD:
                                seen = in_words[*at, word]
                            else:
                                seen = source[*at, word * WORD + lane(WORD, length)]
                            seen = b.let(self._signed(b.let(guarded(inside, seen)), inside))
                            b.assign(total, self.dot_product(seen, weight, total))

        if self.in_words is None:
            sum_all(None)
            return
        # Where a view starts is known only to the launch.
        with b.when(equal(node(Kind.NATIVE, Scalar.INT32, (source.pointer,), _MISALIGNMENT), 0)):
            sum_all(self.in_words)
        with b.otherwise():
            sum_all(None)

    def _signed(self, seen: Expr, inside: Expr) -> Expr:
        """Four elements of the source, which are 0 in the padding, as a word of signed bytes."""
        word, each_byte = bitcast(seen, Scalar.INT32), 0x01010101
        if zero_point := self.contract.zero_point:
            word = select(inside, word, (zero_point & 0xFF) * each_byte)
        is_unsigned = self.contract.source.element is Scalar.UINT8
        return word ^ (_SIGN_BIT * each_byte) if is_unsigned else word
