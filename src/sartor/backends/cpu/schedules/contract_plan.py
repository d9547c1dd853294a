"""Chooses a contraction's tile, bands and loop order from its sizes."""

from __future__ import annotations

import functools
import math
from dataclasses import replace

from sartor.backends.cpu.isa import Isa
from sartor.backends.cpu.products import Product
from sartor.backends.cpu.schedules.base import Partition, Plan, argument, operations
from sartor.backends.cpu.schedules.contract import ContractSchedule, reduction_shape
from sartor.backends.cpu.schedules.packing import source_shift, with_packed_weights
from sartor.backends.cpu.schedules.staging import Stage, is_contiguous
from sartor.backends.cpu.schedules.tile import Tile
from sartor.backends.handles import ALIGNMENT
from sartor.ir import ceil_div, is_one
from sartor.kernels.expr import known
from sartor.kernels.primitives import Contract, Slide
from sartor.kernels.tensor import Tensor

# A core is taken to start two multiply-adds and two loads a cycle, and to finish them this late.
PIPES, LATENCY = 2, 4.5
MOST_POINTERS = 7  # pixels of a tile that can each have an address in a register
SMALL_WEIGHTS_BYTES = 24 * 1024  # these stay in the first-level cache
CACHED_WEIGHTS_BYTES = 192 * 1024  # and these in the second, beside a band
BAND_BYTES = 160 * 1024
SMALL_BAND_BYTES = 48 * 1024
UNITS_A_THREAD = 8
OPEN_LINE = math.lcm(*range(1, 13))  # stands for an open size, and favours no tile
MOST_UNROLLED_OPERATIONS = 24  # of an epilogue


def plan_contract(contract: Contract, isa: Isa, threads: int) -> Plan:
    if contract.shape[:3] == (1, 1, 1) and contract.rows == contract.columns == Slide():
        # A lone row uses each weight once. That calls for a kernel of its own, open size or not.
        contract = replace(contract, shape=(1, 1, 1, *contract.shape[3:]))
    images, height, width, groups, channels = contract.shape
    weights = contract.weights
    is_constant = bool(weights.constant) and all(known(n) is not None for n in weights.shape)
    product = _choose_product(contract, isa, is_constant)
    is_staged = _needs_stage(contract, product)
    merges = is_constant and _merges_taps(contract, product, is_staged)
    steps = math.prod(reduction_shape(contract, product, merges))
    tile, flat = _choose_tile(isa, product, *map(known, (height, width, channels, steps)))
    lanes = isa.lanes_of(product.total)
    block = tile.vectors * lanes
    weights_bytes = steps * channels * product.weight_bytes

    sharing = ceil_div(threads, images * groups)
    lines, chunk = _cut(contract, product, tile, flat, block, int(weights_bytes), sharing)
    partition = Partition(
        (images, groups, height * width if flat else height, channels),
        (1, 1, argument(lines, 0), argument(chunk, 1)),
    )
    stage, scratch = _stage(contract, product, flat, lines) if is_staged else (None, 0)
    panel_offset = None
    if is_constant:
        contract = with_packed_weights(contract, product, merges, block, lanes)
    else:
        panel_offset = argument(scratch, 2)
        scratch += steps * chunk * product.weight_bytes

    is_small = known(weights_bytes) is not None and weights_bytes <= SMALL_WEIGHTS_BYTES
    prefetches = is_constant and weights_bytes > CACHED_WEIGHTS_BYTES
    is_long = operations(contract.store.value) > MOST_UNROLLED_OPERATIONS
    choices = (product, merges, tile, flat, stage, panel_offset, is_small, prefetches, is_long)
    vectors = math.prod(contract.shape[:4]) * ceil_div(channels, lanes)
    cycles = vectors * (1 + steps + operations(contract.store.value)) / PIPES + weights_bytes / 16
    return Plan(ContractSchedule(isa, partition, contract, *choices), cycles, scratch)


def _choose_product(contract: Contract, isa: Isa, is_constant: bool) -> Product:
    if contract.initial.type.is_float:
        return isa.halves if isa.halves and is_constant else isa.floats
    narrow = contract.source.element.size == contract.weights.element.size == 1
    if isa.octets and narrow and is_constant:
        return isa.octets
    if is_constant and all(map(is_one, contract.shape[:3])):  # only the weights' bytes count
        return replace(isa.pairs, weight=contract.weights.element)
    return isa.pairs


def _needs_stage(contract: Contract, product: Product) -> bool:
    source = contract.source
    slides = zip(
        (contract.rows, contract.columns), contract.shape[1:], source.shape[1:], strict=False
    )
    if any(s.padding > 0 or s.start(count - 1) + s.span > size for s, count, size in slides):
        return True
    in_words = is_one(source.strides[4]) and known(source.shape[4] % product.depth) == 0
    return source.element is not product.source or not (in_words or product.depth == 1)


def _is_planar(source: Tensor, product: Product) -> bool:
    """Whether to stage it by planes: so it lies, and single elements are read."""
    return product.depth == 1 and is_one(source.strides[2]) and not is_one(source.strides[4])


def _merges_taps(contract: Contract, product: Product, is_staged: bool) -> bool:
    source = contract.source
    dense = not _is_planar(source, product) if is_staged else is_contiguous(source)
    return dense and contract.columns.dilation == 1


@functools.lru_cache(maxsize=4096)
def _choose_tile(
    isa: Isa,
    product: Product,
    height: int | None,
    width: int | None,
    channels: int | None,
    steps: int | None,
) -> tuple[Tile, bool]:
    """The tile that takes the fewest cycles, and whether it runs across rows. None is open."""
    columns = ceil_div(channels or 4096, isa.lanes_of(product.total))

    def tile_cycles(pixels: int, vectors: int) -> float:
        pixels = ceil_div(pixels, product.pixels) * product.pixels
        words = pixels / isa.lanes_of(product.word) if product.by_lane else pixels
        weights = vectors * product.pixels
        step = max(pixels * vectors / PIPES, (words + weights) / PIPES, LATENCY)
        if product.by_lane:  # on small Arm cores a load takes a multiply-add's turn
            traffic = (words + weights) / PIPES
        else:
            traffic = 0.04 * words + 0.02 * isa.lanes * weights  # these come from further away
        return (steps or 64) * (step + traffic) + pixels * vectors + 4

    def cycles(tile: Tile, flat: bool) -> float:
        line = (height or 1) * (width or 0) if flat else width
        pieces = [_pieces(line or OPEN_LINE, tile.pixels), _pieces(columns, tile.vectors)]
        total = sum(a * b * tile_cycles(p, v) for p, a in pieces[0] for v, b in pieces[1])
        return total / (line or OPEN_LINE) * (1.03 if flat and height != 1 else 1)

    candidates = [
        (Tile(pixels, vectors), flat)
        for flat in ([True] if height == 1 else [False, True] if height and width else [False])
        for vectors in range(1, min(columns, 8) + 1)
        for pixels in range(1, (MOST_POINTERS if flat and height != 1 else 12) + 1)
        if Tile(pixels, vectors).registers(product) <= isa.registers
    ]
    return min(candidates, key=lambda each: cycles(*each))


def _pieces(size: int, piece: int) -> list[tuple[int, int]]:
    """The length of the whole pieces and of the remainder, each with how many there are."""
    return [(piece, size // piece), (size % piece, int(size % piece > 0))]


def _cut(
    contract: Contract,
    product: Product,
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
    pixel_bytes = max(rows.stride * columns.stride * depth, 1) * product.source.size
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


def _stage(contract: Contract, product: Product, flat: bool, lines: int) -> tuple[Stage, int]:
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
    return Stage(pitch, planar, product.source, shift, contract.zero_point + shift), nbytes
