"""Lays out a contraction's constant weights in the order in which its tiles read them."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from sartor.backends.cpu.products import Product
from sartor.backends.cpu.schedules import leftovers
from sartor.backends.cpu.schedules.contract import reduction_shape
from sartor.ir import Array, Constant, Layout, ceil_div
from sartor.kernels.expr import Expr
from sartor.kernels.primitives import Contract, axes
from sartor.kernels.tensor import Origin, Tensor


def source_shift(contract: Contract, product: Product) -> int:
    """What is added to the source on its way into the product's type.

    Sixteen bits have room to lose the zero point. Bytes can only change their signedness.
    """
    if product.source.size > 1:
        return -contract.zero_point
    return int(product.source.lowest - contract.source.element.lowest)


def with_packed_weights(
    contract: Contract, product: Product, merges_taps: bool, block: int, lanes: int
) -> Contract:
    """Only the batch and group of the new weights can be indexed; within those, blocks follow on.

    What is left of the zero point goes into the sums' start.
    """
    weights = contract.weights
    origin = weights.pointer.payload
    layout = stored_layout(weights)
    images, groups, *_, channels = weights.shape
    reduction = reduction_shape(contract, product, merges_taps)
    packed = _packed(weights, product, reduction, block, lanes)
    if product.has_leftovers:
        packed = Constant.derived(leftovers.without_leftovers, packed)
    shape = (
        images,
        groups,
        math.prod(reduction) * ceil_div(channels, lanes) * lanes * product.depth,
    )
    table = Tensor.at(packed, np.dtype(product.weight.value), Layout.dense(shape))
    table = replace(table, shape=weights.shape, strides=(*table.strides[:2], 0, 0, 0, 0))

    initial = contract.initial
    if zero_point := contract.zero_point + source_shift(contract, product):
        sums = Constant.derived(_scaled_sums, origin.source, layout, zero_point)
        image, _, _, group, channel = axes(contract.shape)
        excess = Tensor.at(sums, np.dtype(np.int32), Layout.dense((images, groups, channels)))
        initial -= excess[image, group, channel]
    return replace(contract, weights=table, initial=initial, zero_point=0)


def leftovers_of(
    contract: Contract, product: Product, merges_taps: bool, block: int, lanes: int
) -> Expr | None:
    """A pointer to the `leftover_records` of its unpacked weights, if the product needs them."""
    if not product.has_leftovers:
        return None
    reduction = reduction_shape(contract, product, merges_taps)
    packed = _packed(contract.weights, product, reduction, block, lanes)
    return Origin(Constant.derived(leftovers.leftover_records, packed, reduction, block)).pointer


def _packed(weights: Tensor, *how: Hashable) -> Constant:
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
    product: Product,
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
