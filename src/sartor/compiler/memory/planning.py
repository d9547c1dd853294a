"""The memory plan: a slot and a layout for each tensor, and the buffers that fill the slots."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sartor.backends.handles import Band, Context, Memory, Slot, TensorHandle
from sartor.backends.interface import Program
from sartor.compiler.memory.aliasing import Place
from sartor.compiler.memory.arena import Arena, Block, pack
from sartor.ir import Graph, Value
from sartor.support import forks


@dataclass(frozen=True, eq=False)
class MemoryPlan:
    """A run's slots are the arenas, then the twins, then the inputs, then the outputs.

    A twin is the copy on a device of an input or output. It has room in an arena, but also a slot
    of its own, so that a caller's device array can stand in for it.
    """

    arenas: Mapping[Memory, Arena]
    twins: Sequence[tuple[Memory, int]]  # the offset of each in its arena


def plan_memory(
    graph: Graph,
    places: Mapping[Value, Place],
    homes: Mapping[Value, Memory],
    memories: Sequence[Memory],
    twins: Sequence[Value],
    banded: Collection[Value] = (),
) -> tuple[MemoryPlan, dict[Value, TensorHandle]]:
    """The plan lacks scratch, which is known only when the kernels are.

    The `banded` tensors take no room, and the layers that they join count as one step.
    """
    lives: dict[Value, tuple[int, int]] = {}
    step = -1
    for layer in graph.layers():
        step += not any(value in banded for value in layer.inputs)
        for value in (*layer.inputs, *layer.outputs):
            if value.constant is None and value not in banded:
                owner = places[value].owner
                lives[owner] = (lives.get(owner, (step,))[0], step)

    callers = dict.fromkeys((*graph.inputs, *graph.outputs.values()))
    arenas = {}
    starts: dict[Value, tuple[Slot | Band, int]] = {each: (Band(), 0) for each in banded}
    for number, memory in enumerate(memories):
        owners = [each for each in lives if each not in callers and homes[each] is memory]
        blocks = [Block(int(each.type.nbytes), *lives[each]) for each in owners]
        arenas[memory], offsets = pack(memory.name, blocks)
        starts |= {o: (Slot(number), at) for o, at in zip(owners, offsets, strict=True)}
    plan = MemoryPlan(arenas, [(homes[each], starts[each][1]) for each in twins])
    starts |= {v: (Slot(number), 0) for number, v in enumerate((*twins, *callers), len(memories))}

    handles: dict[Value, TensorHandle] = {}
    for value, place in places.items():  # a parent comes before its children
        slot, start = starts[place.owner]
        dtype = value.type.dtype
        layout = replace(place.layout, offset=place.layout.offset + start // dtype.itemsize)
        parent = None if place.parent is None else handles[place.parent]
        handles[value] = TensorHandle(slot, dtype, layout, parent)
    return plan, handles


class WorkingMemory:
    """The arenas, scratch and queues of one inference at a time. It grows to fit what uses it."""

    def __init__(self) -> None:
        self.context = Context()
        self.lock = forks.lock()  # for workloads, which callers may give the same one
        self._arenas: dict[Memory, tuple[int, Any]] = {}  # sizes and buffers
        self._fitted: MemoryPlan | None = None
        self._buffers: list[Any] = []
        self.bound: Program | None = None  # which `call` runs here, on the callers' buffers

    @property
    def nbytes(self) -> int:
        return sum(size for size, _ in (*self._arenas.values(), *self.context.scratches.values()))

    def bind(self, plan: MemoryPlan, program: Program) -> None:
        self.call: Any = program.bound(self.context, self.buffers(plan))
        self.bound = program

    def buffers(self, plan: MemoryPlan) -> list[Any]:
        """For the plan's slots, up to the inputs."""
        if plan is not self._fitted:
            self._fitted, self._buffers = None, []
            self.bound = self.call = None
            for memory, arena in plan.arenas.items():
                if memory not in self._arenas or self._arenas[memory][0] < arena.nbytes:
                    self._arenas[memory] = arena.nbytes, memory.allocate(arena.nbytes)
                if arena.scratch_nbytes:
                    self.context.scratch(arena.scratch_nbytes, memory)
            self._buffers = [self._arenas[memory][1] for memory in plan.arenas]
            self._buffers += [m.at_offset(self._arenas[m][1], at) for m, at in plan.twins]
            self._fitted = plan
        return self._buffers
