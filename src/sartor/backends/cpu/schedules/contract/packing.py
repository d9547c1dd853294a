"""Lays out a contraction's weights in the order in which its tiles read them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sartor.backends.cpu.schedules.contract import leftovers
from sartor.backends.cpu.schedules.contract.sum_steps import SumSteps
from sartor.backends.cpu.targets.mac_instructions import MacInstruction
from sartor.ir import Array, Constant, Layout, ceil_div
from sartor.kernels.builder import Builder
from sartor.kernels.expr import Expr, bitcast, broadcast, cast, lane, shuffle
from sartor.kernels.primitives import Contract, axes
from sartor.kernels.rewrite import guarded
from sartor.kernels.tensor import Origin, Store, Tensor


def source_shift(contract: Contract, product: MacInstruction) -> int:
    """What is added to the source on its way into the product's type.

    Sixteen bits have room to lose the zero point. Bytes can only change their signedness.
    """
    if product.source.size > 1:
        return -contract.zero_point
    return int(product.source.lowest - contract.source.element.lowest)


def with_packed_weights(steps: SumSteps, block: int, lanes: int) -> Contract:
    """Only the batch and group of the new weights can be indexed; within those, blocks follow on.

    What is left of the zero point goes into the sums' start.
    """
    contract, product, weights = steps.contract, steps.product, steps.contract.weights
    images, groups, *_, channels = weights.shape
    packed = _packed(steps, block, lanes)
    if product.has_leftovers:
        packed = Constant.derived(leftovers.without_leftovers, packed)
    shape = images, groups, steps.count * ceil_div(channels, lanes) * lanes * product.depth
    table = Tensor.at(packed, np.dtype(product.weight.value), Layout.dense(shape))
    table = replace(table, shape=weights.shape, strides=(*table.strides[:2], 0, 0, 0, 0))

    initial = contract.initial
    if zero_point := contract.zero_point + source_shift(contract, product):
        sums = Constant.derived(_scaled_sums, weights.constant, stored_layout(weights), zero_point)
        image, _, _, group, channel = axes(contract.shape)
        excess = Tensor.at(sums, np.dtype(np.int32), Layout.dense((images, groups, channels)))
        initial -= excess[image, group, channel]
    return replace(contract, weights=table, initial=initial, zero_point=0)


def leftovers_of(steps: SumSteps, block: int, lanes: int) -> Expr | None:
    """A pointer to the `leftover_records` of its unpacked weights, if the product needs them."""
    if not steps.product.has_leftovers:
        return None
    packed = _packed(steps, block, lanes)
    return Origin(Constant.derived(leftovers.leftover_records, packed, steps.shape, block)).pointer


def _packed(steps: SumSteps, block: int, lanes: int) -> Constant:
    weights, how = steps.contract.weights, (steps.product, steps.shape, block, lanes)
    return Constant.derived(pack, weights.constant, stored_layout(weights), *how)


def stored_layout(weights: Tensor) -> Layout:
    """Within the constant that they are a view of."""
    offset = weights.pointer.payload.offset // weights.element.size
    return Layout(weights.shape, weights.strides, offset)


def viewed(array: Array, layout: Layout) -> Array:
    flat = np.ravel(array)
    strides = [stride * flat.itemsize for stride in layout.strides]
    return np.lib.stride_tricks.as_strided(flat[layout.offset :], layout.shape, strides)


def _scaled_sums(array: Array, layout: Layout, factor: int) -> Array:
    return np.asarray(viewed(array, layout).sum((2, 3, 4), np.int32) * factor)


def pack(
    array: Array,
    layout: Layout,
    product: MacInstruction,
    reduction: tuple[int, int, int],
    block: int,
    lanes: int,
) -> Array:
    """For each block of channels and each step, a word for each channel, in whole vectors."""
    images, groups, *_, depth, channels = layout.shape
    rows, runs, words = reduction
    run = layout.shape[3] * depth // runs
    steps, padded = math.prod(reduction), ceil_div(channels, lanes) * lanes
    weights = viewed(array, layout)
    packed = np.empty((images, groups, steps * padded, product.depth), product.weight.value)
    for first in range(0, channels, block):
        width = min(block, padded - first)
        part = weights[..., first : first + block]
        panel = np.zeros((images, groups, rows, runs, words * product.depth, width), packed.dtype)
        panel[..., :run, : part.shape[-1]] = part.reshape(*panel.shape[:4], run, part.shape[-1])
        side_by_side = lanes if product.planar else 1
        in_words = panel.reshape(
            images * groups * steps, product.depth, width // side_by_side, side_by_side
        ).swapaxes(1, 2)
        place = packed[:, :, first * steps : (first + width) * steps]
        place[...] = in_words.reshape(place.shape)
    return packed


def pack_in_kernel(
    k: Builder, steps: SumSteps, matrix: tuple[Expr, Expr], channels: Sequence[Expr], panel: Expr
) -> None:
    """As `pack` does for one block of one image and group, in single floats or pairs of integers.

    There is an index in `channels` for each of the block's vectors.
    """
    weights, product, lanes = steps.contract.weights, steps.product, channels[0].lanes

    def vector(row: Expr, column: Expr, level: Expr, channel: Expr) -> Expr:
        first, second = (
            cast(weights[*matrix, row, column, each, channel], product.weight)
            for each in (level, level + 1)
        )
        if product.depth == 1:
            return first
        second = guarded(level + 1 < weights.shape[4], second)
        picks = [n if product.planar else n // 2 + n % 2 * lanes for n in range(2 * lanes)]
        pairs = shuffle(picks, broadcast(first, lanes), broadcast(second, lanes))
        return bitcast(pairs, product.total)

    for row, column, word in k.grid(steps.shape):
        step = steps.number(row, column, word)
        for number, channel in enumerate(channels):
            at = (step * len(channels) + number) * lanes + lane(lanes)
            packed = vector(row, column, word * product.depth, channel)
            k.store(Store(panel, product.total, at, packed))
