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
    """The buffers that a run needs. Kernels refer to each by its position, which is its slot.

    The slots are the arenas, then the device copies, then the inputs, then the outputs. A device
    copy is the copy on a device of one of the graph's inputs or outputs. It has room in an arena,
    but also a slot of its own, so that a caller's device array can take its place.
    """

    arenas: Mapping[Memory, Arena]
    device_copies: Sequence[tuple[Memory, int]]  # the offset of each in its arena


def plan_memory(
    graph: Graph,
    places: Mapping[Value, Place],
    memory_of: Mapping[Value, Memory],
    memories: Sequence[Memory],
    device_copies: Sequence[Value],
    banded: Collection[Value] = (),
) -> tuple[MemoryPlan, dict[Value, TensorHandle]]:
    """Packs the tensors into one arena for each kind of memory, and gives each a handle.

    The plan has no scratch sizes yet, since those are known only once the kernels are chosen. The
    `banded` tensors take no room. The layers that they join run interleaved, so they count as one
    step in the tensors' lifetimes.
    """
    lifetimes: dict[Value, tuple[int, int]] = {}
    step = -1
    for layer in graph.layers():
        step += not any(value in banded for value in layer.inputs)
        for value in (*layer.inputs, *layer.outputs):
            if value.constant is None and value not in banded:
                owner = places[value].owner
                lifetimes[owner] = (lifetimes.get(owner, (step,))[0], step)

    io_tensors = dict.fromkeys((*graph.inputs, *graph.outputs.values()))
    arenas = {}
    starts: dict[Value, tuple[Slot | Band, int]] = {each: (Band(), 0) for each in banded}
    for number, memory in enumerate(memories):
        owners = [
            each for each in lifetimes if each not in io_tensors and memory_of[each] is memory
        ]
        blocks = [Block(int(each.type.nbytes), *lifetimes[each]) for each in owners]
        arenas[memory], offsets = pack(memory.name, blocks)
        starts |= {o: (Slot(number), at) for o, at in zip(owners, offsets, strict=True)}
    plan = MemoryPlan(arenas, [(memory_of[each], starts[each][1]) for each in device_copies])
    starts |= {
        v: (Slot(number), 0)
        for number, v in enumerate((*device_copies, *io_tensors), len(memories))
    }

    handles: dict[Value, TensorHandle] = {}
    for value, place in places.items():  # a parent comes before its children
        slot, start = starts[place.owner]
        dtype = value.type.dtype
        layout = replace(place.layout, offset=place.layout.offset + start // dtype.itemsize)
        parent = None if place.parent is None else handles[place.parent]
        handles[value] = TensorHandle(slot, dtype, layout, parent)
    return plan, handles


class WorkingMemory:
    """The arenas, scratch and queues for one inference at a time. It grows to fit each plan."""

    def __init__(self) -> None:
        self.context = Context()
        self.lock = forks.lock()  # callers may share it among standalone workloads
        self._arenas: dict[Memory, tuple[int, Any]] = {}  # sizes and buffers
        self._fitted_plan: MemoryPlan | None = None
        self._buffers: list[Any] = []
        self.bound: Program | None = None  # the program that `call` runs

    @property
    def nbytes(self) -> int:
        return sum(size for size, _ in (*self._arenas.values(), *self.context.scratches.values()))

    def bind(self, plan: MemoryPlan, program: Program) -> None:
        """Makes `call` run `program` in this memory, given only the input and output buffers."""
        self.call: Any = program.bound(self.context, self.buffers(plan))
        self.bound = program

    def buffers(self, plan: MemoryPlan) -> list[Any]:
        """Returns the buffers for the plan's arenas and device copies, allocating as needed."""
        if plan is not self._fitted_plan:
            self._fitted_plan, self._buffers = None, []
            self.bound = self.call = None
            for memory, arena in plan.arenas.items():
                if memory not in self._arenas or self._arenas[memory][0] < arena.nbytes:
                    self._arenas[memory] = arena.nbytes, memory.allocate(arena.nbytes)
                if arena.scratch_nbytes:
                    self.context.scratch(arena.scratch_nbytes, memory)
            self._buffers = [self._arenas[memory][1] for memory in plan.arenas]
            self._buffers += [m.at_offset(self._arenas[m][1], at) for m, at in plan.device_copies]
            self._fitted_plan = plan
        return self._buffers
