"""A model made ready for one set of input shapes."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from sartor.backends.contract import Backend, Program, Workload
from sartor.backends.handles import Context, Memory, Slot, TensorHandle
from sartor.ir import Array, Graph, Layer, Value
from sartor.ops import Reshape
from sartor.passes import optimise
from sartor.passes.fusion import fuse
from sartor.runtime.aliasing import Place, place_tensors
from sartor.runtime.arena import Arena, Block, pack
from sartor.runtime.assignment import Choice, TransferWorkload, assign, insert_transfers


@dataclass(frozen=True)
class Placement:
    """Where one layer of the optimised graph runs."""

    name: str
    op: str
    backend: str
    reason: str | None = None  # why it fell back


class Specialisation:
    """Programs and a memory plan. It owns no working memory, and shares its kernels and weights.

    A run's slots are the arenas of `memories`, then the inputs, then the outputs.
    """

    def __init__(
        self, graph: Graph, backends: Sequence[Backend], memories: Sequence[Memory]
    ) -> None:
        optimise(graph)
        _give_outputs_their_own_layers(graph)
        choices = assign(graph, backends)
        fusing = {layer: each.backend for layer, each in choices.items() if each.backend.fuses}
        for fused, members in fuse(graph, fusing).items():
            choices[fused] = choices[members[0]]
        self.placement = tuple(
            Placement(layer.name, layer.op.name, choices[layer].backend.name, choices[layer].reason)
            for layer in graph.layers()
        )
        homes = insert_transfers(graph, choices)
        handles, self.arenas = _plan_memory(graph, place_tensors(graph, choices), homes, memories)
        self.programs = _link(graph, choices, handles)
        self.output_types = {name: value.type for name, value in graph.outputs.items()}
        self._outputs = [(tuple(map(int, t.shape)), t.dtype) for t in self.output_types.values()]

    def run(self, context: Context, arenas: list[object], inputs: list[Array]) -> list[Array]:
        """`inputs` are C-contiguous and aligned, and `arenas` at least as large as planned."""
        outputs = [np.empty(shape, dtype) for shape, dtype in self._outputs]
        context.buffers = [*arenas, *inputs, *outputs]
        try:
            for program in self.programs:
                program.run(context)
        finally:
            context.buffers = []
        return outputs


def _give_outputs_their_own_layers(graph: Graph) -> None:
    """An output that is an input, a constant or another output needs a copy."""
    seen = set()
    for name, value in graph.outputs.items():
        if value.producer is None or value in seen:
            graph.set_output(name, Layer(Reshape(value.shape), [value], name).output)
        seen.add(value)


def _plan_memory(
    graph: Graph,
    places: Mapping[Value, Place],
    homes: Mapping[Value, Memory],
    memories: Sequence[Memory],
) -> tuple[dict[Value, TensorHandle], tuple[Arena, ...]]:
    lives: dict[Value, tuple[int, int]] = {}
    for step, layer in enumerate(graph.layers()):
        for value in (*layer.inputs, *layer.outputs):
            if value.constant is None:
                owner = places[value].owner
                lives[owner] = (lives.get(owner, (step,))[0], step)

    callers = (*graph.inputs, *graph.outputs.values())
    starts = {value: (Slot(len(memories) + number), 0) for number, value in enumerate(callers)}
    arenas = []
    for number, memory in enumerate(memories):
        owners = [each for each in lives if each not in starts and homes[each] is memory]
        blocks = [Block(int(each.type.nbytes), *lives[each]) for each in owners]
        arena, offsets = pack(memory.name, blocks)
        arenas.append(arena)
        starts.update((o, (Slot(number), at)) for o, at in zip(owners, offsets, strict=True))

    handles: dict[Value, TensorHandle] = {}
    for value, place in places.items():  # a parent comes before its children
        slot, start = starts[place.owner]
        dtype = value.type.dtype
        layout = replace(place.layout, offset=place.layout.offset + start // dtype.itemsize)
        parent = None if place.parent is None else handles[place.parent]
        handles[value] = TensorHandle(slot, dtype, layout, parent)
    return handles, tuple(arenas)


def _link(
    graph: Graph, choices: Mapping[Layer, Choice], handles: Mapping[Value, TensorHandle]
) -> list[Program]:
    def backend_of(layer: Layer) -> Backend | None:
        return choices[layer].backend if layer in choices else None

    programs = []
    for backend, layers in itertools.groupby(graph.layers(), backend_of):
        make = TransferWorkload if backend is None else backend.workload
        workloads: list[Workload] = [
            make(layer, [handles.get(v) for v in layer.inputs], [handles[v] for v in layer.outputs])
            for layer in layers
        ]
        programs.append(Program(workloads) if backend is None else backend.link(workloads))
    return programs
