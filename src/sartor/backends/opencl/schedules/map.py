"""Schedules for `Map`, the element-wise primitive."""

from __future__ import annotations

import math
from dataclasses import dataclass

from sartor.backends.opencl.codegen.alignment import MAX_LOAD_BYTES
from sartor.backends.opencl.codegen.grid import (
    GroupBuilder,
    Kernel,
    bind_axes,
    lanes_for,
    tile_count,
    vector,
    work_item_index,
)
from sartor.backends.opencl.device.traits import Traits
from sartor.backends.opencl.schedules.candidates import Candidates, KernelProblem
from sartor.kernels.expr import Kind, known
from sartor.kernels.primitives import Map, axis
from sartor.kernels.rewrite import stride_along, walk

_ENOUGH_ITEMS = 512  # to keep one compute unit busy


def map_candidates(map: Map) -> Candidates:
    """The choice is each work-item's vector width, which is 1 unless accesses are contiguous."""
    *outer, inner = map.shape or (1,)
    loads = [each for each in walk(map.store.value) if each.kind is Kind.LOAD]
    addresses = (map.store.at, *(each.args[1] for each in loads))
    strides = (stride_along(at, axis(len(outer))) for at in addresses)
    is_contiguous = all(stride is not None and known(stride) in (0, 1) for stride in strides)
    widest = max([map.store.element.size, *(each.payload.size for each in loads)])
    most = min(max(MAX_LOAD_BYTES // widest, 4), 8) if is_contiguous else 1
    problem = MapProblem(math.prod(map.shape), len(loads), lanes_for(inner, most))
    return Candidates(
        problem, lambda lanes: [MapSchedule(map, lanes)], lambda: [MapSchedule(map, 1)]
    )


@dataclass(frozen=True)
class MapProblem(KernelProblem):
    elements: int
    loads: int
    most_lanes: int

    def choices(self, traits: Traits) -> list[int]:
        return [lanes for lanes in (1, 2, 4, 8) if lanes <= self.most_lanes]

    def cost(self, choice: int, traits: Traits) -> float:
        """Wide vectors save instructions, but only once every unit has work."""
        if not traits.is_gpu:
            return abs(choice - 4)
        return (1 + choice / 4) * (1 + self.elements / (choice * traits.units * _ENOUGH_ITEMS))


@dataclass(frozen=True)
class MapSchedule:
    """Each work-item computes and stores one vector along the last axis."""

    map: Map
    lanes: int

    def kernel(self) -> Kernel:
        b, lanes = GroupBuilder(), self.lanes
        *outer, inner = self.map.shape or (1,)
        (*at, tile), items = work_item_index(b, (*outer, tile_count(inner, lanes)))
        b.store(self.map.store.rewritten(bind_axes((*at, vector(tile * lanes, lanes, inner)))))
        return Kernel(f"map_x{lanes}", b.body, items)
