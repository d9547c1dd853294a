"""Chooses whether a contraction goes by Winograd's transforms, by which, and how it is cut."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from sartor.backends.cpu.schedules.base import (
    CACHE_LINE,
    Partition,
    SchedulePlan,
    argument,
    flow_of,
    operations,
)
from sartor.backends.cpu.schedules.contract.packing import (
    source_shift,
    stored_layout,
    with_packed_weights,
)
from sartor.backends.cpu.schedules.contract.prefetch import Prefetch
from sartor.backends.cpu.schedules.contract.schedule import ContractSchedule
from sartor.backends.cpu.schedules.contract.staging import StagingBuffer
from sartor.backends.cpu.schedules.contract.sum_steps import SumSteps
from sartor.backends.cpu.schedules.contract.tile import Tile
from sartor.backends.cpu.schedules.contract.tile_choice import PIPES, choose_tile, tile_cycles
from sartor.backends.cpu.schedules.winograd import transforms
from sartor.backends.cpu.schedules.winograd.guard import Guard
from sartor.backends.cpu.schedules.winograd.schedule import INPUTS, SUMS, VERDICTS, WinogradSchedule
from sartor.backends.cpu.schedules.winograd.transforms import TAPS, Transform
from sartor.backends.cpu.targets.isa import Isa
from sartor.backends.cpu.targets.mac_instructions import MacInstruction
from sartor.ir import Constant, Layout, ceil_div, is_one
from sartor.kernels.expr import known, literal
from sartor.kernels.primitives import Contract, WindowAxis, axes, folded
from sartor.kernels.scalar import Scalar
from sartor.kernels.tensor import Tensor

LEAST_DEPTH = 8
MOST_FLOAT_DEPTH = 2048  # the transforms magnify the rounding error of each sum over the depth
LEAST_USES = 8  # of each weight in an image. With fewer, a small core only waits for memory
BAND_BYTES = 320 * 1024  # of a band's inputs, which every block of channels reads
LEAST_PATCHES, MOST_PATCHES = 24, 72  # in a band, which reads all the weights
OPEN_SIDE = 32  # stands for an open height or width
# How many bytes of weights reach a core in a cycle, from a cache and from memory.
NEAR_RATE, FAR_RATE, NEAR_BYTES = 16, 4.5, 2 * 2**20
WORTHWHILE = 0.9  # of the cycles of the direct form, since the weights grow


def plan_winograd(
    contract: Contract, isa: Isa, threads: int, direct: MacInstruction
) -> SchedulePlan | None:
    """None unless it beats plain sums of `direct` products."""
    if not _is_plain_three_by_three(contract):
        return None
    depth, channels = contract.weights.shape[4:]
    if direct == isa.floats:
        product, choices = isa.floats, [transforms.BY_2, transforms.BY_4]
        choices *= depth <= MOST_FLOAT_DEPTH
    elif contract.source.element.size == contract.weights.element.size == 1:
        product, choices = (
            isa.pairs,
            [transforms.WHOLE_BY_2] * (depth <= transforms.MOST_WHOLE_DEPTH),
        )
    else:
        return None
    sides = [known(each) or OPEN_SIDE for each in contract.shape[1:3]]
    choices = [each for each in choices if _patches(each, *sides) >= LEAST_USES]
    forms = [_Form.of(contract, isa, product, each) for each in choices]
    form = min(forms, key=lambda each: each.image_cycles(*sides), default=None)
    steps = TAPS**2 * ceil_div(depth, direct.depth)
    tile, _ = choose_tile(isa, direct, 1, None, channels, steps)
    tiles = math.prod(sides) / tile.pixels * ceil_div(channels, isa.lanes) / tile.vectors
    work = tiles * tile_cycles(isa, direct, tile, steps) * direct.cost
    limit = WORTHWHILE * _streaming(work, steps * channels * direct.weight_bytes)
    return form.plan(threads) if form and form.image_cycles(*sides) < limit else None


def _is_plain_three_by_three(contract: Contract) -> bool:
    weights, slides = contract.weights, (contract.rows, contract.columns)
    return (
        all(replace(slide, padding=0) == WindowAxis(TAPS) for slide in slides)
        and bool(weights.constant)
        and all(known(size) is not None for size in (*weights.shape, contract.source.shape[4]))
        and weights.shape[:2] == (1, 1)
        and is_one(contract.shape[3])
        and weights.shape[4] >= LEAST_DEPTH
    )


def _streaming(cycles: float, nbytes: float, whole: float = 0) -> float:
    """Of work that reads this many bytes of weights, of a whole that may be larger."""
    reading = nbytes / (NEAR_RATE if max(nbytes, whole) <= NEAR_BYTES else FAR_RATE)
    return max(cycles, reading) + min(cycles, reading) / 4


@dataclass(frozen=True)
class _Form:
    contract: Contract
    isa: Isa
    product: MacInstruction
    transform: Transform
    tile: Tile
    capacity: int  # of a band, in patches

    @staticmethod
    def of(contract: Contract, isa: Isa, product: MacInstruction, transform: Transform) -> _Form:
        depth, channels = contract.weights.shape[4:]
        patches = known(_patches(transform, *contract.shape[1:3]))
        room = BAND_BYTES // (transform.points * depth * product.source.size)
        most = min(max(room, LEAST_PATCHES), MOST_PATCHES)
        if patches and patches <= 2 * most:  # one band, since the weights would pass twice
            most = patches
        steps = ceil_div(depth, product.depth)
        tile, _ = choose_tile(isa, product, 1, patches, channels, steps, whole_blocks=True)
        capacity = ceil_div(most, tile.pixels) * tile.pixels
        return _Form(contract, isa, product, transform, tile, capacity)

    @property
    def width(self) -> int:
        return self.tile.vectors * self.isa.lanes

    @property
    def blocks(self) -> int:
        return ceil_div(self.contract.weights.shape[5], self.width)

    @property
    def block_bytes(self) -> int:
        depth: int = self.contract.weights.shape[4]
        return self.transform.points * depth * self.width * self.product.weight.size

    def unit_cycles(self, patches: int, blocks: int) -> float:
        points, depth, tile = self.transform.points, self.contract.weights.shape[4], self.tile
        steps = ceil_div(depth, self.product.depth)
        whole, rest = divmod(patches, tile.pixels)
        products = whole * tile_cycles(self.isa, self.product, tile, steps)
        products += rest and tile_cycles(self.isa, self.product, replace(tile, pixels=rest), steps)
        products *= points * blocks * self.product.cost
        inward = 4 * points * (ceil_div(depth, self.isa.lanes_of(self.product.source)) + 1)
        outward = 3 * points * tile.vectors * blocks
        nbytes, everything = self.block_bytes * blocks, self.block_bytes * self.blocks
        return patches * (inward + outward) + _streaming(products, nbytes, everything)

    def image_cycles(self, height: int, width: int) -> float:
        patches = _patches(self.transform, height, width)
        bands = ceil_div(patches, self.capacity)
        return bands * self.unit_cycles(ceil_div(patches, bands), self.blocks)

    def cut(self, patches: int, images: int, threads: int) -> tuple[int, int]:
        """The patches and blocks in a unit with which the last thread ends soonest."""
        tiles = ceil_div(max(patches, 1), self.tile.pixels)
        fewest = ceil_div(tiles * self.tile.pixels, self.capacity)

        def cycles(cut: tuple[int, int]) -> float:
            units = images * ceil_div(patches, cut[0]) * ceil_div(self.blocks, cut[1])
            return ceil_div(units, threads) * self.unit_cycles(min(cut[0], patches), cut[1])

        bands = {ceil_div(tiles, n) * self.tile.pixels for n in range(fewest, fewest + 2 * threads)}
        chunks = {ceil_div(self.blocks, n) for n in range(1, threads + 1)}
        return min(
            ((band, chunk) for band in sorted(bands) for chunk in sorted(chunks)), key=cycles
        )

    def plan(self, threads: int) -> SchedulePlan:
        contract, product, points = self.contract, self.product, self.transform.points
        images, height, width, _, channels = contract.shape
        depth, patches = contract.weights.shape[4], _patches(self.transform, height, width)
        band, chunk = self.cut(int(patches), int(images), threads)
        partition = Partition(
            (images, patches, channels), (1, argument(band, 0), argument(chunk * self.width, 1))
        )
        lanes = self.isa.lanes_of(product.source)
        pitch = ceil_div(depth, lanes) * lanes
        strides = (0, 0, pitch, _apart(self.capacity * pitch, product.source), 1)
        inputs = Tensor(INPUTS, product.source, (self.blocks, 1, patches, points, depth), strides)
        strides_of_sums = (_apart(self.capacity * self.width, product.total), self.width, 1)
        sums = Tensor(SUMS, product.total, (points, patches, self.width), strides_of_sums)
        first = _apart(points * depth + lanes, product.source) * product.source.size
        second = first + points * strides[3] * product.source.size
        third = second + points * sums.strides[0] * product.total.size
        scratch = third + _apart(self.capacity, VERDICTS.element) * VERDICTS.element.size

        shift = source_shift(contract, product)
        stage = StagingBuffer(self.transform.inputs, False, product.source, shift)
        guard = None
        if product.total.is_float:
            guard = Guard.of(contract.weights, self.transform.outputs, lanes)
        else:  # only floats are ever summed directly
            contract = replace(contract, weights=replace(contract.weights, pointer=SUMS))
        usual_band = self.cut(patches, known(images) or 1, threads)[0] if known(patches) else 0
        tiles = (each // self.tile.pixels for each in (band, usual_band))
        prefetch = Prefetch.of(self.width * product.weight_bytes, *tiles)
        products = self._products(partition, inputs, sums, prefetch)
        parts = (contract, self.transform, stage, products, sums, (first, second, third), guard)
        epilogues = height * width * ceil_div(channels, lanes) * operations(contract.store.value)
        cycles = images * (self.image_cycles(int(height), int(width)) + epilogues / PIPES)
        flow = flow_of(contract, partition, 1, (self.transform.outputs,) * 2)
        return SchedulePlan(WinogradSchedule(self.isa, partition, *parts), cycles, scratch, flow)

    def _products(
        self, partition: Partition, inputs: Tensor, sums: Tensor, prefetch: Prefetch
    ) -> ContractSchedule:
        product, weights = self.product, self.contract.weights
        blocks, _, patches, points, depth = inputs.shape
        recipe = (weights.constant, stored_layout(weights), self.transform, self.width)
        transformed = Tensor.at(
            Constant.derived(transforms.transformed_weights, *recipe),
            np.dtype(product.weight.value),
            Layout.dense((blocks, points, 1, 1, depth, self.width)),
        )
        _, _, patch, point, channel = axes(shape := (blocks, 1, patches, points, self.width))
        store = sums.store((point, patch, channel), folded(product.total))
        inner = Contract(
            shape, inputs, WindowAxis(), WindowAxis(), transformed, literal(0, sums.element), store
        )
        inner = with_packed_weights(SumSteps(inner, product, False), self.width, self.isa.lanes)
        return ContractSchedule(self.isa, partition, inner, product, self.tile, prefetch=prefetch)


def _patches(transform: Transform, height: int, width: int) -> int:
    return ceil_div(height, transform.outputs) * ceil_div(width, transform.outputs)


def _apart(elements: int, scalar: Scalar) -> int:
    """Room for them in an odd number of cache lines, so that the points use different sets."""
    return (ceil_div(elements * scalar.size, CACHE_LINE) | 1) * CACHE_LINE // scalar.size
