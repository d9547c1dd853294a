"""Chooses a blocked product's tile, bands and chunks from its sizes."""

from __future__ import annotations

import math
from dataclasses import replace

from sartor.backends.cpu.schedules.base import Partition, SchedulePlan
from sartor.backends.cpu.schedules.blocked.many_rows import ManyRowsSchedule
from sartor.backends.cpu.schedules.blocked.one_row import OneRowSchedule
from sartor.backends.cpu.schedules.blocked.products import choose_mac
from sartor.backends.cpu.schedules.blocked.schedule import BlockedSchedule
from sartor.backends.cpu.targets.isa import Isa
from sartor.backends.cpu.targets.mac_instructions import MacInstruction
from sartor.ir import SymDim, ceil_div
from sartor.ir.symbolic import one_if_less, size_max
from sartor.kernels.blocked.contract import POSITION, BlockedContract
from sartor.kernels.blocked.encoding import PANEL
from sartor.kernels.expr import known
from sartor.kernels.rewrite import stride_along

BAND_BYTES = 160 * 1024  # a band's source stays in the second-level cache
LEAST_BAND_TILES = 8  # a smaller band does not repay unpacking the weights
MOST_TILE_ROWS = 8
UNITS_A_THREAD = 8
STREAMS = 4  # the places from which a single row reads weights at once
STREAMED_UNIT_BYTES = 2**20  # a single row's units are this large, so that its streams are long
STREAMED_BYTES_A_CYCLE = 8


def plan_blocked(contract: BlockedContract, isa: Isa, threads: int) -> list[SchedulePlan]:
    """Plans a single row, or several. If their number is open, each run picks one of the two."""
    rows = math.prod(contract.rows)
    if not isinstance(rows, SymDim):
        return [_plan(contract, isa, threads, rows)]
    several, first_row = one_if_less(1, rows), replace(contract, rows=(1,) * len(contract.rows))
    return [
        replace(_plan(first_row, isa, threads, 1), is_selected=one_if_less(0, rows) - several),
        replace(_plan(contract, isa, threads, rows), is_selected=several),
    ]


def _plan(contract: BlockedContract, isa: Isa, threads: int, rows: int) -> SchedulePlan:
    encoding, is_one_row = contract.encoding, known(rows) == 1
    mac, nbytes = choose_mac(contract, isa, is_one_row), math.prod(encoding.shape)
    schedule: BlockedSchedule
    if is_one_row:
        units = threads * ceil_div(nbytes, threads * STREAMED_UNIT_BYTES)
        band, chunk = 1, ceil_div(encoding.channels, PANEL * units) * PANEL
        partition = Partition((1, encoding.channels), (band, chunk))
        schedule, scratch = OneRowSchedule(isa, partition, contract, mac, 1, STREAMS * PANEL), 0
    else:
        width = max(PANEL, 2 * isa.lanes)
        height = _tile_rows(isa, mac, width // isa.lanes)
        most = max(BAND_BYTES // (encoding.depth * mac.source.size * height), LEAST_BAND_TILES)
        tiles = size_max(ceil_div(rows, height), 1)
        band = ceil_div(tiles, ceil_div(tiles, most)) * height
        chunks = 1 if threads == 1 else threads * UNITS_A_THREAD
        chunk = ceil_div(encoding.channels, width * chunks) * width
        partition = Partition((rows, encoding.channels), (band, chunk))
        schedule = ManyRowsSchedule(isa, partition, contract, mac, height, width)
        scratch = schedule.unpacked_bytes
    if _needs_staging(contract, mac):
        schedule = replace(schedule, staged_at=scratch)
        scratch += band * schedule.staged_length * mac.source.size
    steps = ceil_div(encoding.channels, isa.lanes) * ceil_div(encoding.depth, mac.depth)
    return SchedulePlan(schedule, rows * steps + nbytes // STREAMED_BYTES_A_CYCLE, scratch)


def _tile_rows(isa: Isa, mac: MacInstruction, vectors: int) -> int:
    """Returns how many rows' sums fit in the registers, beside one step's operands."""
    free = isa.registers - vectors * mac.pixels - 1 - mac.temporaries
    rows = min(free // (vectors + mac.by_lane), MOST_TILE_ROWS)
    return rows - rows % mac.pixels


def _needs_staging(contract: BlockedContract, mac: MacInstruction) -> bool:
    """Returns whether the source needs padding, another type, or copying into whole words."""
    encoding, stride = contract.encoding, stride_along(contract.source.args[1], POSITION)
    is_dense = stride is not None and known(stride) == 1
    is_whole = encoding.depth % encoding.block == 0
    return not (is_dense and is_whole and contract.source.payload is mac.source)
