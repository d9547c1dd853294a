"""A model made ready for one set of input shapes."""

from __future__ import annotations

import itertools
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from sartor.backends.handles import HOST, Context, Memory, TensorHandle
from sartor.backends.interface import Backend, BackendWorkload, Program, Timing
from sartor.compiler.assignment import (
    Choice,
    Transfer,
    TransferProgram,
    TransferWorkload,
    assign,
    insert_transfers,
)
from sartor.compiler.chaining import passed_in_bands
from sartor.compiler.memory.aliasing import place_tensors
from sartor.compiler.memory.arena import Arena
from sartor.compiler.memory.planning import plan_memory
from sartor.compiler.observation import (
    DebugCallback,
    PlanObserver,
    Tap,
    describe,
    record,
    recording,
)
from sartor.compiler.passes import optimise
from sartor.compiler.passes.float16 import widen_float16
from sartor.compiler.passes.fusion import fuse
from sartor.compiler.passes.sensitivity import mark_sensitive_layers
from sartor.ir import Graph, Layer, Layout, Value
from sartor.ops import Reshape
from sartor.support import limits
from sartor.support.errors import BackendError
from sartor.support.profiler import Phase, Profiler, WorkloadInfo


@dataclass(frozen=True)
class Placement:
    """Where one layer of the optimised graph runs."""

    name: str
    op: str
    backend: str
    reason: str | None = None  # why it fell back


@dataclass(frozen=True)
class Boundary:
    """Where a graph's inputs and outputs lie."""

    memory: Memory = HOST
    # By their number, counting through the inputs and then the outputs. The others are dense.
    layouts: Mapping[int, Layout] = field(default_factory=dict)


class Specialisation:
    """Programs and a memory plan. It owns no working memory, and shares its kernels and weights."""

    def __init__(
        self,
        graph: Graph,
        backends: Sequence[Backend],
        boundary: Boundary,
        debug: DebugCallback | None = None,
        profiler: Profiler | None = None,
        outputs_are_read: bool = False,
    ) -> None:
        """With `debug`, the graph's layers run as they are: none is folded away or fused.

        `outputs_are_read` says that another part of the model takes the graph's outputs.
        """
        widen_float16(graph)
        if debug is None:
            optimise(graph)
        mark_sensitive_layers(graph, outputs_are_read)
        _give_outputs_their_own_layers(graph)
        choices = assign(graph, backends)
        if debug is None:
            fusing = {layer: each.backend for layer, each in choices.items() if each.backend.fuses}
            for fused, members in fuse(graph, fusing).items():
                choices[fused] = choices[members[0]]
                fused.is_sensitive = any(each.is_sensitive for each in members)
            for owner in backends:
                own = {layer for layer in graph.layers() if choices[layer].backend is owner}
                choices |= {new: choices[old] for new, old in owner.adapt(graph, own).items()}
        self.placement = tuple(
            Placement(layer.name, layer.op.name, choices[layer].backend.name, choices[layer].reason)
            for layer in graph.layers()
        )

        homes = insert_transfers(graph, choices, boundary.memory)
        ends = [*graph.inputs, *graph.outputs.values()]
        twins = {n: twin for n, end in enumerate(ends) if (twin := _twin(end)) is not None}
        pinned = {ends[number]: layout for number, layout in boundary.layouts.items()}
        pinned |= {twin: Layout.dense(twin.shape) for twin in twins.values()}
        memories = list(dict.fromkeys([boundary.memory, *(each.memory for each in backends)]))
        places = place_tensors(graph, choices, pinned)
        banded = passed_in_bands(graph, choices, places) if debug is None else set()
        plan, handles = plan_memory(graph, places, homes, memories, list(twins.values()), banded)
        _check_memory(graph, plan.arenas)
        # By the number of the input or output: its twin's slot and memory.
        self.twins = {n: (handles[twin].buffer.number, homes[twin]) for n, twin in twins.items()}

        self.programs: list[Program] = []
        self.infos: dict[BackendWorkload, WorkloadInfo] = {}
        scratch = dict.fromkeys(memories, 0)
        for backend, layers in itertools.groupby(graph.layers(), lambda x: _backend(x, choices)):
            workloads = [self._load(each, backend, handles, profiler) for each in layers]
            if backend is None:
                self.programs.append(TransferProgram(workloads))
                continue
            program = self._link(backend, workloads, profiler)
            scratch[backend.memory] = max(scratch[backend.memory], program.scratch_bytes)
            if debug is None:
                self.programs.append(program)
            else:
                for each in workloads:
                    tap = Tap(backend, each, self.infos[each], debug)
                    self.programs += [backend.program([each]), tap]
        arenas = {m: replace(arena, scratch_nbytes=scratch[m]) for m, arena in plan.arenas.items()}
        _check_arenas(arenas)
        self.plan = replace(plan, arenas=arenas)
        self.output_types = {name: value.type for name, value in graph.outputs.items()}
        self.outputs = [(tuple(map(int, t.shape)), t.dtype) for t in self.output_types.values()]

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Its workloads have new GUIDs."""
        vars(self).update(state)
        self.infos = {each: replace(info, guid=each.guid) for each, info in self.infos.items()}

    def _load(
        self,
        layer: Layer,
        backend: Backend | None,
        handles: Mapping[Value, TensorHandle],
        profiler: Profiler | None,
    ) -> BackendWorkload:
        start = time.monotonic_ns()
        make = TransferWorkload if backend is None else backend.workload
        inputs, outputs = (
            [handles.get(v) for v in layer.inputs],
            [handles[v] for v in layer.outputs],
        )
        workload = make(layer, inputs, outputs)
        self.infos[workload] = describe(workload.guid, layer, backend)
        record(profiler, Phase.LOAD, self.infos[workload], start)
        if backend is not None and isinstance(profiler, PlanObserver):
            profiler.layer_planned(layer, workload, backend)
        return workload

    def _link(
        self, backend: Backend, workloads: Sequence[BackendWorkload], profiler: Profiler | None
    ) -> Program:
        with recording(profiler, Phase.CONFIGURE, None):
            return backend.link(
                workloads, lambda each: recording(profiler, Phase.CONFIGURE, self.infos[each])
            )

    def run(self, context: Context) -> None:
        """The context's buffers fill the slots of the plan."""
        for program in self.programs:
            program.run(context)

    def timed(self, context: Context) -> list[tuple[WorkloadInfo, Timing]]:
        """Runs, and gives each workload's timing."""
        return [
            (self.infos[workload], timing)
            for program in self.programs
            for workload, timing in zip(program.workloads, program.timed(context), strict=True)
        ]


def _check_memory(graph: Graph, arenas: Mapping[Memory, Arena]) -> None:
    """For before any weight is worked out, since a small file can fold to vast constants."""
    inputs = (value for layer in graph.layers() for value in layer.inputs)
    weights = {value.constant: value.type.nbytes for value in inputs if value.constant}
    limits.check("arena_bytes", sum(weights.values()), "the weights come to {} bytes")
    outputs = sum(value.type.nbytes for value in graph.outputs.values())
    limits.check("arena_bytes", outputs, "the outputs come to {} bytes")
    _check_arenas(arenas)


def _check_arenas(arenas: Mapping[Memory, Arena]) -> None:
    for memory, each in arenas.items():
        limits.check("arena_bytes", each.nbytes + each.scratch_nbytes, "an arena needs {} bytes")
        if each.nbytes > memory.largest_buffer:
            raise BackendError(
                f"the tensors on {memory.name} need a buffer of {each.nbytes} bytes, and the "
                f"device allows {memory.largest_buffer}; use smaller inputs or another back end"
            )


def _backend(layer: Layer, choices: Mapping[Layer, Choice]) -> Backend | None:
    return choices[layer].backend if layer in choices else None


def _give_outputs_their_own_layers(graph: Graph) -> None:
    """An output that is an input, a constant or another output needs a copy."""
    seen = set()
    for name, value in graph.outputs.items():
        if value.producer is None or value in seen:
            graph.set_output(name, Layer(Reshape(value.shape), [value], name).output)
        seen.add(value)


def _twin(end: Value) -> Value | None:
    """The copy on a device of an input or output that nothing on the host works on."""
    if end.producer is None:
        only = end.uses[0] if len(end.uses) == 1 else None
        return only.output if only and isinstance(only.op, Transfer) else None
    is_copy = isinstance(end.producer.op, Transfer) and not end.uses
    return end.producer.inputs[0] if is_copy else None
