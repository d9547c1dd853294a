"""Runs a list of kernel launches, whose arguments are set once for each context."""

from __future__ import annotations

import struct
import time
import weakref
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from sartor.backends.handles import Context, Slot
from sartor.backends.interface import BackendWorkload, Program, Timing
from sartor.backends.opencl.compiler import CompiledKernel, Compiler, Launch, labelling_errors
from sartor.backends.opencl.device.discovery import (
    leak_in_forked_child,
    new_kernel,
    pyopencl,
    translating_errors,
)
from sartor.backends.opencl.device.eventless import (
    EventlessLaunch,
    enqueue_eventless,
    eventless_enqueue,
    eventless_launch,
)
from sartor.backends.opencl.device.memory import Buffer, DeviceMemory, ErrorWord
from sartor.kernels.expr import Expr, known
from sartor.kernels.generalise import size_parameter
from sartor.kernels.rewrite import substitute
from sartor.support.errors import BackendError

# Stands for the context's scratch buffer, which like an arena is replaced when it must grow.
_SCRATCH = Slot(-1)
# PyOpenCL is slow to make a kernel object. So if more launches than this differ only in their
# offsets, as the time steps of a recurrence do, they share one.
_MOST_UNSHARED_LAUNCHES = 64


@dataclass(frozen=True)
class _PlannedLaunch:
    """A launch with its compiled kernel, and with its counts evaluated for its sizes."""

    workload: int  # its number in the program
    launch: Launch
    function: CompiledKernel
    items: int
    scratch_bytes: int

    @property
    def sharing_key(self) -> Hashable:
        """It is equal for launches that differ only in their offsets."""
        buffers = (each if isinstance(each, Slot) else id(each) for each, _ in self.launch.pointers)
        return self.workload, id(self.function), self.launch.sizes, *buffers


def _evaluated(count: Expr, launch: Launch) -> int:
    sizes = {size_parameter(number): size for number, size in enumerate(launch.sizes)}
    return int(known(substitute(count, sizes)))


def _aligned_slots(launch: Launch) -> list[int]:
    pairs = zip(launch.pointers, launch.aligned, strict=False)
    return [buffer.number for (buffer, _), flag in pairs if flag and isinstance(buffer, Slot)]


def _without_alignment(launch: Launch, slots: frozenset[int]) -> Launch:
    pairs = zip(launch.pointers, launch.aligned, strict=False)
    flags = (flag and not (isinstance(to, Slot) and to.number in slots) for (to, _), flag in pairs)
    return replace(launch, aligned=tuple(flags))


class OpenClProgram(Program):
    """The kernel launches of consecutive workloads. `run` queues them and does not wait."""

    def __init__(
        self,
        workloads: Sequence[BackendWorkload],
        compiler: Compiler,
        parts: Sequence[Sequence[Launch]],
    ) -> None:
        """`parts` are the launches of each workload."""
        super().__init__(workloads)
        self._compiler, self._memory, self._parts = compiler, compiler.memory, parts
        launches = [(number, launch) for number, part in enumerate(parts) for launch in part]
        functions = compiler.functions([launch for _, launch in launches])
        self._aligned_slots = {slot for _, launch in launches for slot in _aligned_slots(launch)}
        self._unaligned: dict[frozenset[int], OpenClProgram] = {}
        steps = (
            _PlannedLaunch(
                n, launch, f, _evaluated(f.items, launch), _evaluated(f.scratch_bytes, launch)
            )
            for (n, launch), f in zip(launches, functions, strict=True)
        )
        self._steps = [step for step in steps if step.items]
        self.scratch_bytes = max((step.scratch_bytes for step in self._steps), default=0)

    def run(self, context: Context) -> None:
        self._bound_to(context).run(context)

    def timed(self, context: Context) -> list[Timing]:
        bound = self._bound_to(context)
        with self._memory.queue_for(context).profiling(context):
            end = time.monotonic_ns()
            events = bound.run(context, is_timed=True)
        spans: list[list[tuple[int, int]]] = [[] for _ in self.workloads]
        with translating_errors("read its timers"):
            clock_offset = end - events[0].profile.queued if events else 0  # between the two clocks
            for step, event in zip(self._steps, events, strict=True):
                spans[step.workload].append(
                    (event.profile.start + clock_offset, event.profile.end + clock_offset)
                )
        timings = []
        for own in spans:
            start, end = (own[0][0], own[-1][1]) if own else (end, end)
            timings.append(Timing(start, end - start, sum(stop - first for first, stop in own)))
        return timings

    def device_times(self, context: Context, runs: int, after: OpenClProgram) -> list[int]:
        """Returns the nanoseconds that each of `runs` runs takes on the device.

        They are queued behind one run of `after`, which keeps the device busy meanwhile.
        """
        before, bound = after._bound_to(context), self._bound_to(context)
        with self._memory.queue_for(context).profiling(context):
            before.run(context)
            launched = [bound.run(context, is_timed=True) for _ in range(runs)]
        with translating_errors("read its timers"):
            return [
                each[-1].profile.end - each[0].profile.start if each else 0 for each in launched
            ]

    def _bound_to(self, context: Context) -> _BoundProgram:
        """Returns the context's kernel objects for this program, which it makes on first use.

        If a caller's array is not aligned, they are those of a variant of the program that does not
        assume so. That variant is built when first needed.
        """
        buffers = context.buffers
        if slots := frozenset([n for n in self._aligned_slots if not buffers[n].is_aligned]):
            if slots not in self._unaligned:
                parts = [[_without_alignment(each, slots) for each in part] for part in self._parts]
                self._unaligned[slots] = OpenClProgram(self.workloads, self._compiler, parts)
            return self._unaligned[slots]._bound_to(context)
        # A context outlives the programs of dropped executables, and must not keep them.
        by_program: weakref.WeakKeyDictionary[Program, _BoundProgram]
        by_program = context.local(_BoundProgram, weakref.WeakKeyDictionary)
        bound = by_program.get(self)
        if bound is None:
            last_event_only = self._compiler.traits.is_gpu
            bound = _BoundProgram(self._memory, self._steps, self.scratch_bytes, last_event_only)
            by_program[self] = leak_in_forked_child(bound)
        return bound


def _set_bytes(kernel: Any, number: int, value: bytes) -> None:
    """Sets a scalar argument. PyOpenCL's `set_arg` is slow, as it tries other types first."""
    getattr(kernel, "_set_arg_buf", kernel.set_arg)(number, value)


@dataclass(frozen=True)
class _SlotArgument:
    """A kernel argument that takes a slot's buffer. Except for scratch, an offset follows it."""

    kernel: Any
    number: int
    offset: int = 0
    offset_format: str = ""


@dataclass
class _SharedKernel:
    """One time step's view of a kernel object that the steps of a recurrence share.

    It keeps that step's offsets, and `ready` sets them just before the launch.
    """

    native: Any
    offset_arguments: range
    offsets: dict[int, bytes] = field(default_factory=dict)

    def set_arg(self, number: int, value: Any) -> None:
        if number in self.offset_arguments:
            self.offsets[number] = value
        else:
            self.native.set_arg(number, value)

    def ready(self) -> Any:
        for number, offset in self.offsets.items():
            _set_bytes(self.native, number, offset)
        return self.native


class _BoundProgram:
    """A program's kernel objects in one context: one for each launch, with its arguments set."""

    def __init__(
        self,
        memory: DeviceMemory,
        steps: Sequence[_PlannedLaunch],
        scratch_bytes: int,
        last_event_only: bool,
    ) -> None:
        """With `last_event_only`, only a run's last launch gets an event, which saves host time.

        That event shows whether the run succeeded. A timed run still gets an event for every
        launch.
        """
        self._memory = memory
        self._cl = pyopencl()
        self._scratch_bytes = scratch_bytes
        self._layers = [step.launch.layer for step in steps]
        self._error: ErrorWord | None = None
        if any(step.function.checks for step in steps):
            self._error = ErrorWord(memory.allocate(4), self._layers)
        self._uses: dict[Slot, list[_SlotArgument]] = {}
        self._bound: dict[Slot, weakref.ref[Buffer]] = {}  # weakly, to let an outgrown arena go
        counts = Counter(step.sharing_key for step in steps)
        self._shared: dict[Hashable, Any] = {
            k: None for k, n in counts.items() if n > _MOST_UNSHARED_LAUNCHES
        }
        self._launches = [
            (self._kernel(step, code), *step.function.grid(step.items))
            for code, step in enumerate(steps, 1)
        ]
        self._eventless: list[EventlessLaunch] = []
        if last_event_only and not self._shared and eventless_enqueue() is not None:
            self._eventless = [eventless_launch(*each) for each in self._launches[:-1]]

    def _kernel(self, step: _PlannedLaunch, code: int) -> Any:
        function, error = step.function, self._error.buffer if self._error else None
        arguments = function.arguments(step.launch, step.items, _SCRATCH, error, code)
        with labelling_errors(step.launch.layer), translating_errors("set up a kernel"):
            kernel = self._shared.get(step.sharing_key) or new_kernel(
                function.program, function.name
            )
            if step.sharing_key in self._shared:
                self._shared[step.sharing_key] = kernel
                kernel = _SharedKernel(kernel, range(2, 2 * len(step.launch.pointers) + 1, 2))
            for number, each in enumerate(arguments):
                if each is _SCRATCH:
                    self._uses.setdefault(each, []).append(_SlotArgument(kernel, number))
                elif isinstance(each, Slot):
                    (offset,) = struct.unpack(function.offset_format, arguments[number + 1])
                    use = _SlotArgument(kernel, number, offset, function.offset_format)
                    self._uses.setdefault(each, []).append(use)
                elif isinstance(each, Buffer):
                    kernel.set_arg(number, each.native)
                else:
                    _set_bytes(kernel, number, each)
        return kernel

    def run(self, context: Context, is_timed: bool = False) -> list[Any]:
        """Queues the launches, and returns their events. With `is_timed` there is one for each."""
        commands = self._memory.queue_for(context)
        for slot in self._uses:
            if slot is _SCRATCH:
                self._bind(slot, context.scratch(self._scratch_bytes, self._memory))
            else:
                self._bind(slot, context.buffers[slot.number])
        if self._error is not None:
            commands.watch(context, self._error)
        enqueue, queue, first = self._cl.enqueue_nd_range_kernel, commands.queue, 0
        if self._eventless and not is_timed:
            first = enqueue_eventless(queue, self._eventless)  # one that fails is tried again below
        layers = self._layers[first:]
        events = commands.launching(
            [f"{layers[0]} or a layer before it", *layers[1:]] if first else layers
        )
        try:
            for kernel, global_size, local_size in self._launches[first:]:
                ready = kernel.ready() if type(kernel) is _SharedKernel else kernel
                events.append(enqueue(queue, ready, global_size, local_size))
        except self._cl.Error as error:
            layer = layers[len(events)]
            raise BackendError(f"{layer}: OpenCL failed to launch a kernel: {error}") from None
        with translating_errors("start its work"):
            queue.flush()
        return events

    def _bind(self, slot: Slot, buffer: Buffer) -> None:
        """Points the kernels' arguments for a slot at `buffer`, unless they already are."""
        if slot in self._bound and self._bound[slot]() is buffer:
            return
        self._bound.pop(slot, None)
        with translating_errors("bind a buffer"):
            for use in self._uses[slot]:
                use.kernel.set_arg(use.number, buffer.native)
                if use.offset_format:
                    offset = struct.pack(use.offset_format, buffer.offset + use.offset)
                    _set_bytes(use.kernel, use.number + 1, offset)
        self._bound[slot] = weakref.ref(buffer)
