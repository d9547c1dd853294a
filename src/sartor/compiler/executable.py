"""The compiler's driver, which turns a typed graph into an `Executable`."""

from __future__ import annotations

import itertools
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from sartor.backends.handles import HOST, Context, Memory, TensorHandle
from sartor.backends.interface import Backend, BackendWorkload, Program, Timing
from sartor.compiler.assignment import (
    BackendChoice,
    Transfer,
    TransferProgram,
    TransferWorkload,
    assign,
    insert_transfers,
)
from sartor.compiler.chaining import banded_tensors
from sartor.compiler.memory.aliasing import place_tensors
from sartor.compiler.memory.arena import Arena
from sartor.compiler.memory.planning import plan_memory
from sartor.compiler.observation import (
    DebugCallback,
    DebugProgram,
    PlanObserver,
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
    """The kind of memory and the layouts in which callers pass a graph's inputs and outputs."""

    memory: Memory = HOST
    # The key is a position among the inputs followed by the outputs. Unlisted tensors are dense.
    layouts: Mapping[int, Layout] = field(default_factory=dict)


class Executable:
    """A graph compiled for one set of input shapes: its programs and its memory plan.

    It owns no working memory, so several threads can run it at once. It shares kernels and weights
    with the model's other executables.
    """

    def __init__(
        self,
        graph: Graph,
        backends: Sequence[Backend],
        boundary: Boundary,
        debug: DebugCallback | None = None,
        profiler: Profiler | None = None,
        outputs_are_read: bool = False,
    ) -> None:
        """Compiles `graph`, which it rewrites in place.

        With `debug`, no layer is optimised away or fused, so that the callback sees them all.
        `outputs_are_read` says that a later part of the model reads the graph's outputs.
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

        memory_of = insert_transfers(graph, choices, boundary.memory)
        ends = [*graph.inputs, *graph.outputs.values()]
        device_copies = {
            n: copy for n, end in enumerate(ends) if (copy := _device_copy(end)) is not None
        }
        pinned = {ends[number]: layout for number, layout in boundary.layouts.items()}
        pinned |= {copy: Layout.dense(copy.shape) for copy in device_copies.values()}
        memories = list(dict.fromkeys([boundary.memory, *(each.memory for each in backends)]))
        places = place_tensors(graph, choices, pinned)
        banded = banded_tensors(graph, choices, places) if debug is None else set()
        plan, handles = plan_memory(
            graph, places, memory_of, memories, list(device_copies.values()), banded
        )
        _check_memory(graph, plan.arenas)
        # Maps the position of an input or output to the slot and the memory of its device copy.
        self.device_copies = {
            n: (handles[copy].buffer.number, memory_of[copy]) for n, copy in device_copies.items()
        }

        self.programs: list[Program] = []
        self.infos: dict[BackendWorkload, WorkloadInfo] = {}
        scratch = dict.fromkeys(memories, 0)
        for backend, layers in itertools.groupby(graph.layers(), lambda x: _backend_of(x, choices)):
            workloads = [self._make_workload(each, backend, handles, profiler) for each in layers]
            if backend is None:
                self.programs.append(TransferProgram(workloads))
                continue
            program = self._link(backend, workloads, profiler)
            scratch[backend.memory] = max(scratch[backend.memory], program.scratch_bytes)
            if debug is None:
                self.programs.append(program)
            else:
                for each in workloads:
                    debugging = DebugProgram(backend, each, self.infos[each], debug)
                    self.programs += [backend.program([each]), debugging]
        arenas = {m: replace(arena, scratch_nbytes=scratch[m]) for m, arena in plan.arenas.items()}
        _check_arenas(arenas)
        self.plan = replace(plan, arenas=arenas)
        self.output_types = {name: value.type for name, value in graph.outputs.items()}
        self.outputs = [(tuple(map(int, t.shape)), t.dtype) for t in self.output_types.values()]

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Rebuilds the workload records, since unpickled workloads get new GUIDs."""
        vars(self).update(state)
        self.infos = {each: replace(info, guid=each.guid) for each, info in self.infos.items()}

    def _make_workload(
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
        """Runs the programs in order. `context.buffers` must hold a buffer for each slot."""
        for program in self.programs:
            program.run(context)

    def timed(self, context: Context) -> list[tuple[WorkloadInfo, Timing]]:
        """Runs like `run`, and returns each workload's timing."""
        return [
            (self.infos[workload], timing)
            for program in self.programs
            for workload, timing in zip(program.workloads, program.timed(context), strict=True)
        ]


def _check_memory(graph: Graph, arenas: Mapping[Memory, Arena]) -> None:
    """Checks the memory limits before any weight is computed.

    A small file can describe constants that fold to a vast size, so it would be too late
    afterwards.
    """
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


def _backend_of(layer: Layer, choices: Mapping[Layer, BackendChoice]) -> Backend | None:
    return choices[layer].backend if layer in choices else None


def _give_outputs_their_own_layers(graph: Graph) -> None:
    """Adds a copying layer for each output that is an input, a constant or another output."""
    seen = set()
    for name, value in graph.outputs.items():
        if value.producer is None or value in seen:
            graph.set_output(name, Layer(Reshape(value.shape), [value], name).output)
        seen.add(value)


def _device_copy(end: Value) -> Value | None:
    """Returns the device's copy of a graph input or output, if no layer on the host uses it."""
    if end.producer is None:
        only = end.uses[0] if len(end.uses) == 1 else None
        return only.output if only and isinstance(only.op, Transfer) else None
    is_copy = isinstance(end.producer.op, Transfer) and not end.uses
    return end.producer.inputs[0] if is_copy else None
