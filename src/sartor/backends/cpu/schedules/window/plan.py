"""Chooses how a window fills its lanes, and its tile."""

from __future__ import annotations

import math

from sartor.backends.cpu.schedules.base import (
    Partition,
    SchedulePlan,
    argument,
    flow_of,
    operations,
)
from sartor.backends.cpu.schedules.window.planar import PlanarWindowSchedule
from sartor.backends.cpu.schedules.window.schedule import EDGE_VECTORS, WindowSchedule
from sartor.backends.cpu.targets.isa import Isa
from sartor.ir import ceil_div, is_one
from sartor.kernels.expr import known
from sartor.kernels.primitives import Window

MOST_UNROLLED_TAPS = 80  # of a tile, in one row of its window
PLANAR_ROWS = 8  # in a unit


def plan_window(window: Window, isa: Isa, threads: int) -> SchedulePlan:
    images, height, width, channels = window.shape
    lanes, taps = _choose_lanes(window, isa), window.columns.taps
    vectors = math.prod(window.shape) / isa.lanes_of(window.initial.type)
    cycles = vectors * (1 + window.rows.taps * taps + operations(window.store.value)) / 2

    _, _, across, deeper = window.source.strides
    if is_one(across) and (is_one(channels) or not is_one(deeper)):
        pixels = lanes if known(taps) and taps <= MOST_UNROLLED_TAPS else 0
        partition = Partition((images, channels, height), (1, 1, PLANAR_ROWS))
        planar = PlanarWindowSchedule(isa, partition, window, lanes, pixels)
        return SchedulePlan(planar, cycles, flow=flow_of(window, partition, None))

    chunk = channels
    if known(height) is not None and height < 4:  # too few rows to share, so channels are shared
        step = lanes * EDGE_VECTORS
        chunk = argument(ceil_div(channels, step * threads) * step, 0)
    partition = Partition((images, height, channels), (1, 1, chunk))
    pixels = _choose_pixels(window, isa, lanes) if known(taps) else 0
    if pixels and known(width):
        pixels = ceil_div(width, ceil_div(width, pixels))
    flow = flow_of(window, partition, 1, (1, width))
    return SchedulePlan(WindowSchedule(isa, partition, window, lanes, pixels), cycles, flow=flow)


def _choose_lanes(window: Window, isa: Isa) -> int:
    """A register of sums; or two on NEON, whose widening instructions take 8 bytes at a time."""
    widens = isa.pairs.by_lane and window.source.element.size == 1
    return max(isa.lanes_of(window.initial.type), 8 if widens else isa.lanes)


def _choose_pixels(window: Window, isa: Isa, lanes: int) -> int:
    registers, taps = isa.registers, int(window.columns.taps)
    if lanes > isa.lanes_of(window.initial.type):  # two each, and room for the widened factors
        registers = registers * 3 // 8
    weights = 0 if window.weights is None else min(taps, 5)
    most = 12 if known(window.shape[2]) else 8
    return min(registers - weights - 3, most, MOST_UNROLLED_TAPS // taps)
