"""Chooses a contraction's tile, bands and loop order from its sizes, and packs its weights."""

from __future__ import annotations

import functools
import math
from dataclasses import replace

import numpy as np

from sartor.backends.cpu.isa import Isa
from sartor.backends.cpu.schedules.base import Partition, Plan, argument, operations
from sartor.backends.cpu.schedules.contract import ContractSchedule, Tile
from sartor.backends.cpu.schedules.staging import Stage
from sartor.backends.handles import ALIGNMENT
from sartor.ir import Array, Constant, Layout, ceil_div, is_one
from sartor.kernels.expr import known
from sartor.kernels.primitives import Contract
from sartor.kernels.tensor import Tensor

# What a core is taken to do: two multiply-adds and two loads a cycle, and four cycles of latency.
PIPES, LATENCY = 2, 4
MOST_POINTERS = 7  # pixels of a tile that can each have an address in a register
SMALL_WEIGHTS_BYTES = 24 * 1024  # these stay in the first-level cache
CACHED_WEIGHTS_BYTES = 192 * 1024  # and these in the second, beside a band
BAND_BYTES = 160 * 1024
SMALL_BAND_BYTES = 48 * 1024
UNITS_A_THREAD = 8


def plan_contract(contract: Contract, isa: Isa, threads: int) -> Plan:
    images, height, width, groups, channels = contract.shape
    steps = contract.rows.taps * contract.columns.taps * contract.source.shape[4]
    size = contract.initial.type.size
    tile, flat = _choose_tile(isa, known(height), known(width), known(channels), known(steps))
    block = tile.vectors * isa.lanes
    weights_bytes = steps * channels * size

    lines, chunk = _cut(contract, tile, flat, block, ceil_div(threads, images * groups))
    partition = Partition(
        (images, groups, height * width if flat else height, channels),
        (1, 1, argument(lines, 0), argument(chunk, 1)),
    )
    stage, scratch = _stage(contract, flat, lines)
    panel_offset = None
    if contract.weights.constant and all(known(n) is not None for n in contract.weights.shape):
        contract = replace(contract, weights=_packed(contract.weights, block, isa.lanes))
    else:
        panel_offset = argument(scratch, 2)
        scratch += steps * chunk * size

    is_small = known(weights_bytes) is not None and weights_bytes <= SMALL_WEIGHTS_BYTES
    prefetches = panel_offset is None and weights_bytes > CACHED_WEIGHTS_BYTES
    schedule = ContractSchedule(
        isa, partition, contract, tile, flat, stage, panel_offset, is_small, prefetches
    )
    vectors = math.prod(contract.shape[:4]) * ceil_div(channels, isa.lanes)
    cycles = vectors * (1 + steps + operations(contract.store.value)) / PIPES + weights_bytes / 16
    return Plan(schedule, cycles, scratch)


@functools.lru_cache(maxsize=4096)
def _choose_tile(
    isa: Isa, height: int | None, width: int | None, channels: int | None, steps: int | None
) -> tuple[Tile, bool]:
    """The tile that takes the fewest cycles, and whether it runs across rows. None is open."""
    columns = ceil_div(channels or 4096, isa.lanes)
    spare = 1 if isa.fused_multiply_add else 2

    def tile_cycles(pixels: int, vectors: int) -> float:
        loads = pixels + vectors
        step = max(pixels * vectors / PIPES, loads / PIPES, LATENCY) + 0.05 * loads
        return (steps or 64) * step + pixels * vectors + 4

    def cycles(tile: Tile, flat: bool) -> float:
        line = (height or 1) * (width or 0) if flat else width
        pieces = [_pieces(line or 61, tile.pixels), _pieces(columns, tile.vectors)]
        total = sum(a * b * tile_cycles(p, v) for p, a in pieces[0] for v, b in pieces[1])
        return total / (line or 61) * (1.03 if flat and height != 1 else 1)

    candidates = [
        (Tile(pixels, vectors), flat)
        for flat in ([True] if height == 1 else [False, True] if height and width else [False])
        for vectors in range(1, min(columns, 8) + 1)
        for pixels in range(1, (MOST_POINTERS if flat and height != 1 else 14) + 1)
        if (pixels + 1) * vectors + spare <= isa.registers
    ]
    return min(candidates, key=lambda each: cycles(*each))


def _pieces(size: int, piece: int) -> list[tuple[int, int]]:
    """The length of the whole pieces and of the remainder, each with how many there are."""
    return [(piece, size // piece), (size % piece, int(size % piece > 0))]


def _cut(contract: Contract, tile: Tile, flat: bool, block: int, threads: int) -> tuple[int, int]:
    """The lines in a band and the channels in a chunk, for this many threads on each image.

    A band's source stays in cache while the weights pass by. Threads share out the pixels where
    the weights are the smaller part, and otherwise the channels.
    """
    _, height, width, _, channels = map(int, contract.shape)
    rows, columns, depth = contract.rows, contract.columns, int(contract.source.shape[4])
    size = contract.initial.type.size
    pixel_bytes = (
        max(min(rows.stride, rows.span) * min(columns.stride, columns.span) * depth, 1) * size
    )
    weights_bytes = rows.taps * columns.taps * depth * channels * size
    step, count = (tile.pixels, ceil_div(height * width, tile.pixels)) if flat else (1, height)
    step_pixels = tile.pixels if flat else width

    budget = SMALL_BAND_BYTES if weights_bytes <= CACHED_WEIGHTS_BYTES else BAND_BYTES
    bands = ceil_div(count, max(budget // (pixel_bytes * step_pixels), rows.span // rows.stride, 1))
    chunks = 1
    if threads > 1:
        wanted = threads * UNITS_A_THREAD
        if weights_bytes <= max(
            SMALL_WEIGHTS_BYTES, height * width * (pixel_bytes + channels * size)
        ):
            spread = threads * 2 if rows.span > 1 else wanted  # each band stages its halo anew
            bands = ceil_div(max(bands, spread), threads) * threads
        bands = min(bands, count)
        chunks = ceil_div(wanted, bands) if weights_bytes > SMALL_WEIGHTS_BYTES else 1
    if contract.weights.constant is None:
        chunks = max(chunks, ceil_div(weights_bytes, CACHED_WEIGHTS_BYTES))
    return ceil_div(count, bands) * step, ceil_div(ceil_div(channels, block), chunks) * block


def _stage(contract: Contract, flat: bool, lines: int) -> tuple[Stage | None, int]:
    """Whether the source goes through scratch, and the bytes that a band takes there."""
    _, height, width, _, _ = contract.shape
    rows, columns, source = contract.rows, contract.columns, contract.source
    overhangs = any(
        slide.padding > 0 or slide.start(count - 1) + slide.span > size
        for slide, count, size in (
            (rows, height, source.shape[1]),
            (columns, width, source.shape[2]),
        )
    )
    if not overhangs and source.element is contract.initial.type:
        return None, 0
    if is_one(height):
        band_rows, pitch = 1, argument((min(lines, width) - 1) * columns.stride + columns.span, 3)
    else:
        band_rows = min(ceil_div(lines - 1, width) + 1 if flat else lines, height)
        pitch = (width - 1) * columns.stride + columns.span
    depth = source.shape[4]
    planar = is_one(depth) or (source.strides[2] == 1 and source.strides[4] != 1)
    elements = ((band_rows - 1) * rows.stride + rows.span) * pitch * depth
    nbytes = (ceil_div(elements * contract.initial.type.size, ALIGNMENT) + 1) * ALIGNMENT
    return Stage(pitch, planar), nbytes


def _packed(weights: Tensor, block: int, lanes: int) -> Tensor:
    """Only its batch and group can be indexed. Within a group, blocks follow one another."""
    origin = weights.pointer.payload
    layout = Layout(weights.shape, weights.strides, origin.offset // weights.element.size)
    packed = Constant.derived(pack_weights, origin.source, layout, block, lanes)
    *outer, rows, columns, depth, channels = weights.shape
    shape = (*outer, rows * columns * depth * ceil_div(channels, lanes) * lanes)
    table = Tensor.at(packed, np.dtype(weights.element.computed.value), Layout.dense(shape))
    return replace(table, shape=weights.shape, strides=(*table.strides[:2], 0, 0, 0, 0))


def pack_weights(array: Array, layout: Layout, block: int, lanes: int) -> Array:
    """For each block of channels, a row of weights for each step, padded to whole vectors."""
    flat = np.ravel(array)
    strides = [stride * flat.itemsize for stride in layout.strides]
    weights = np.lib.stride_tricks.as_strided(flat[layout.offset :], layout.shape, strides)
    images, groups, rows, columns, depth, channels = layout.shape
    steps, padded = rows * columns * depth, ceil_div(channels, lanes) * lanes
    packed = np.zeros((images, groups, steps * padded), np.float32)
    for first in range(0, channels, block):
        width = min(block, padded - first)
        panel = packed[..., first * steps : (first + width) * steps]
        part = weights[..., first : first + block]
        panel.reshape(*part.shape[:-1], width)[..., : part.shape[-1]] = part
    return packed
