"""Chooses a contraction's tile, bands and loop order from its sizes."""

from __future__ import annotations

import math
from dataclasses import replace

from sartor.backends.cpu.schedules.base import (
    Partition,
    SchedulePlan,
    argument,
    flow_of,
    operations,
)
from sartor.backends.cpu.schedules.contract.packing import (
    leftovers_of,
    source_shift,
    with_packed_weights,
)
from sartor.backends.cpu.schedules.contract.prefetch import Prefetch
from sartor.backends.cpu.schedules.contract.schedule import ContractSchedule
from sartor.backends.cpu.schedules.contract.staging import StagingBuffer, is_contiguous
from sartor.backends.cpu.schedules.contract.sum_steps import SumSteps
from sartor.backends.cpu.schedules.contract.tile import Tile
from sartor.backends.cpu.schedules.contract.tile_choice import PIPES, choose_tile
from sartor.backends.cpu.schedules.winograd.plan import plan_winograd
from sartor.backends.cpu.targets.isa import Isa
from sartor.backends.cpu.targets.mac_instructions import MacInstruction
from sartor.backends.handles import ALIGNMENT
from sartor.ir import ceil_div, is_one
from sartor.kernels.expr import known
from sartor.kernels.primitives import Contract, WindowAxis
from sartor.kernels.tensor import Tensor

SMALL_WEIGHTS_BYTES = 24 * 1024  # these stay in the first-level cache
CACHED_WEIGHTS_BYTES = 128 * 1024  # and these in the second, beside a band and the next ones
LEAST_BAND_PIXELS = 128  # for which it is worth fetching weights from further away
BAND_BYTES = 160 * 1024
SMALL_BAND_BYTES = 48 * 1024
MOST_REPEATED = 1 / 45  # of a line's pixels, to spare the code for a shorter tile
UNITS_A_THREAD = 8
MOST_UNROLLED_OPERATIONS = 24  # of an epilogue


def plan_contract(contract: Contract, isa: Isa, threads: int, direct: bool) -> SchedulePlan:
    if contract.shape[:3] == (1, 1, 1) and contract.rows == contract.columns == WindowAxis():
        # A lone row uses each weight once. That calls for a kernel of its own, open size or not.
        contract = replace(contract, shape=(1, 1, 1, *contract.shape[3:]))
    images, height, width, groups, channels = contract.shape
    weights = contract.weights
    is_constant = bool(weights.constant) and all(known(n) is not None for n in weights.shape)
    product = _choose_product(contract, isa, is_constant)
    if not direct and (fewer := plan_winograd(contract, isa, threads, product)) is not None:
        return fewer
    is_staged = _needs_stage(contract, product)
    merges = is_constant and _merges_taps(contract, product, is_staged)
    sum_steps = SumSteps(contract, product, merges)
    steps = sum_steps.count
    tile, flat = choose_tile(isa, product, *map(known, (height, width, channels, steps)))
    lanes = isa.lanes_of(product.total)
    block = tile.vectors * lanes
    weights_bytes = steps * channels * product.weight_bytes

    line = known(height * width if flat else width)
    overlaps = bool(line) and 0 < -line % tile.pixels <= MOST_REPEATED * line

    def cut(images: int) -> tuple[int, int, int]:
        """The lines in a band, its tiles, and the channels in a chunk."""
        sharing = ceil_div(threads, images * groups)
        lines, chunk = _cut(contract, product, tile, flat, block, int(weights_bytes), sharing)
        while overlaps and flat and line % lines < tile.pixels:  # the last band needs a whole tile
            lines += tile.pixels
        tiles = ceil_div(lines, tile.pixels) if flat else lines * ceil_div(width, tile.pixels)
        return lines, max(int(tiles), 1), chunk

    lines, tiles, chunk = cut(images)
    partition = Partition(
        (images, groups, height * width if flat else height, channels),
        (1, 1, argument(lines, 0), argument(chunk, 1)),
    )
    stage, scratch = _stage(contract, product, flat, lines) if is_staged else (None, 0)
    panel_offset = leftovers = None
    if is_constant:
        leftovers = leftovers_of(sum_steps, block, lanes)
        packed = with_packed_weights(sum_steps, block, lanes)
    else:
        packed, panel_offset = contract, argument(scratch, 2)
        scratch += steps * chunk * product.weight_bytes

    prefetch = None
    if is_constant and known(height * width) != 1 and weights_bytes > CACHED_WEIGHTS_BYTES:
        usual_tiles = cut(known(images) or 1)[1] if known(height * width) else 0
        prefetch = Prefetch.of(block * product.weight_bytes, tiles, usual_tiles)
    is_long = operations(contract.store.value) > MOST_UNROLLED_OPERATIONS
    choices = (product, tile, merges, flat, stage, panel_offset, prefetch, is_long)
    vectors = math.prod(contract.shape[:4]) * ceil_div(channels, lanes)
    cycles = vectors * (1 + steps + operations(contract.store.value)) / PIPES + weights_bytes / 16
    schedule = ContractSchedule(isa, partition, packed, *choices, overlaps, leftovers)
    flow = flow_of(contract, partition, 2, (1, 1 if flat else width))
    return SchedulePlan(schedule, cycles, scratch, flow)


def _choose_product(contract: Contract, isa: Isa, is_constant: bool) -> MacInstruction:
    if contract.initial.type.is_float:
        return isa.halves if isa.halves and is_constant else isa.floats
    narrow = contract.source.element.size == contract.weights.element.size == 1
    if isa.int8_dot and narrow and is_constant and 0 not in contract.weights.shape:
        return isa.int8_dot
    if is_constant and all(map(is_one, contract.shape[:3])):  # only the weights' bytes count
        return replace(isa.pairs, weight=contract.weights.element)
    return isa.pairs


def _needs_stage(contract: Contract, product: MacInstruction) -> bool:
    source = contract.source
    slides = zip(
        (contract.rows, contract.columns), contract.shape[1:], source.shape[1:], strict=False
    )
    if any(s.padding > 0 or s.start(count - 1) + s.span > size for s, count, size in slides):
        return True
    in_words = is_one(source.strides[4]) and known(source.shape[4] % product.depth) == 0
    return source.element is not product.source or not (in_words or product.depth == 1)


def _is_planar(source: Tensor, product: MacInstruction) -> bool:
    """Whether to stage it by planes: so it lies, and single elements are read."""
    return product.depth == 1 and is_one(source.strides[2]) and not is_one(source.strides[4])


def _merges_taps(contract: Contract, product: MacInstruction, is_staged: bool) -> bool:
    source = contract.source
    dense = not _is_planar(source, product) if is_staged else is_contiguous(source)
    return dense and contract.columns.dilation == 1


def _cut(
    contract: Contract,
    product: MacInstruction,
    tile: Tile,
    flat: bool,
    block: int,
    weights_bytes: int,
    threads: int,
) -> tuple[int, int]:
    """The lines in a band and the channels in a chunk, for this many threads on each image.

    A band's source stays in cache while the weights pass by. Threads share out the pixels where
    the weights are the smaller part, and otherwise the channels.
    """
    _, height, width, _, channels = map(int, contract.shape)
    rows, columns, depth = contract.rows, contract.columns, int(contract.source.shape[4])
    size = contract.store.element.size
    read = math.prod(int(min(each.stride, each.span)) for each in (rows, columns))
    pixel_bytes = max(read * depth, 1) * product.source.size
    step, count = (tile.pixels, ceil_div(height * width, tile.pixels)) if flat else (1, height)
    step_pixels = tile.pixels if flat else width

    pixels = SMALL_BAND_BYTES // max(pixel_bytes, channels * size)
    if weights_bytes > CACHED_WEIGHTS_BYTES:
        pixels = max(BAND_BYTES // pixel_bytes, LEAST_BAND_PIXELS)
    bands = ceil_div(count, max(pixels // step_pixels, rows.span // rows.stride, 1))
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
    chunks = max(chunks, ceil_div(weights_bytes, CACHED_WEIGHTS_BYTES))
    blocks = ceil_div(channels, block)
    chunk = max(ceil_div(blocks, chunks), 1)
    while bands < count and _is_uneven(bands * ceil_div(blocks, chunk), threads):
        bands += 1
    return ceil_div(count, bands) * step, chunk * block


def _is_uneven(units: int, threads: int) -> bool:
    """Whether threads would idle for over an eighth of the time."""
    return -units % threads > units / 8


def _stage(
    contract: Contract, product: MacInstruction, flat: bool, lines: int
) -> tuple[StagingBuffer, int]:
    """The source's form in scratch, and the bytes that a band takes there."""
    _, height, width, _, _ = contract.shape
    rows, columns, source = contract.rows, contract.columns, contract.source
    if is_one(height):
        band_rows, pitch = 1, argument((min(lines, width) - 1) * columns.stride + columns.span, 3)
    else:
        band_rows = min(ceil_div(lines - 1, width) + 1 if flat else lines, height)
        pitch = (width - 1) * columns.stride + columns.span
    elements = ((band_rows - 1) * rows.stride + rows.span) * pitch * source.shape[4]
    nbytes = (ceil_div(elements * product.source.size, ALIGNMENT) + 1) * ALIGNMENT
    shift = source_shift(contract, product)
    planar = _is_planar(source, product)
    padding = contract.zero_point + shift
    if source.element.size == 1:  # so that layers share a kernel, whatever their zero points
        is_widened = product.source.size > 1
        shift, padding = (argument(shift, 5), 0) if is_widened else (shift, argument(padding, 5))
    return StagingBuffer(pitch, planar, product.source, shift, padding), nbytes
