"""Launches in order, with their arguments bound once for each context."""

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
from sartor.backends.opencl.compiler import Compiler, Function, Launch, naming
from sartor.backends.opencl.device.discovery import left_to_parent, new_kernel, pyopencl, reporting
from sartor.backends.opencl.device.eventless import (
    SilentLaunch,
    launch_silently,
    silent_enqueue,
    silent_launch,
)
from sartor.backends.opencl.device.memory import Buffer, DeviceMemory, ErrorWord
from sartor.kernels.expr import Expr, known
from sartor.kernels.generalise import size_parameter
from sartor.kernels.rewrite import substitute
from sartor.support.errors import BackendError

_SCRATCH = Slot(-1)  # the context's scratch, which like an arena is replaced when it must grow
# PyOpenCL is slow to make a kernel object, so more launches than this share one.
_MOST_ALIKE = 64


@dataclass(frozen=True)
class _Step:
    workload: int  # its number in the program
    launch: Launch
    function: Function
    items: int
    scratch_bytes: int

    @property
    def kind(self) -> Hashable:
        """The same for steps that differ only in their offsets."""
        buffers = (each if isinstance(each, Slot) else id(each) for each, _ in self.launch.pointers)
        return self.workload, id(self.function), self.launch.sizes, *buffers


def _evaluated(count: Expr, launch: Launch) -> int:
    sizes = {size_parameter(number): size for number, size in enumerate(launch.sizes)}
    return int(known(substitute(count, sizes)))


def _aligned_slots(launch: Launch) -> list[int]:
    pairs = zip(launch.pointers, launch.aligned, strict=False)
    return [buffer.number for (buffer, _), flag in pairs if flag and isinstance(buffer, Slot)]


def _without_aligning(launch: Launch, slots: frozenset[int]) -> Launch:
    pairs = zip(launch.pointers, launch.aligned, strict=False)
    flags = (flag and not (isinstance(to, Slot) and to.number in slots) for (to, _), flag in pairs)
    return replace(launch, aligned=tuple(flags))


class OpenClProgram(Program):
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
            _Step(n, launch, f, _evaluated(f.items, launch), _evaluated(f.scratch_bytes, launch))
            for (n, launch), f in zip(launches, functions, strict=True)
        )
        self._steps = [step for step in steps if step.items]
        self.scratch_bytes = max((step.scratch_bytes for step in self._steps), default=0)

    def run(self, context: Context) -> None:
        self._binding(context).run(context)

    def timed(self, context: Context) -> list[Timing]:
        binding = self._binding(context)
        with self._memory.stream(context).profiling(context):
            end = time.monotonic_ns()
            events = binding.run(context, is_timed=True)
        spans: list[list[tuple[int, int]]] = [[] for _ in self.workloads]
        with reporting("read its timers"):
            lag = end - events[0].profile.queued if events else 0  # between the two clocks
            for step, event in zip(self._steps, events, strict=True):
                spans[step.workload].append((event.profile.start + lag, event.profile.end + lag))
        timings = []
        for own in spans:
            start, end = (own[0][0], own[-1][1]) if own else (end, end)
            timings.append(Timing(start, end - start, sum(stop - first for first, stop in own)))
        return timings

    def device_times(self, context: Context, runs: int, after: OpenClProgram) -> list[int]:
        """Of several runs that follow one of `after`: the nanoseconds from start to end of each."""
        before, binding = after._binding(context), self._binding(context)
        with self._memory.stream(context).profiling(context):
            before.run(context)
            launched = [binding.run(context, is_timed=True) for _ in range(runs)]
        with reporting("read its timers"):
            return [
                each[-1].profile.end - each[0].profile.start if each else 0 for each in launched
            ]

    def _binding(self, context: Context) -> _Binding:
        """A caller's array that is not aligned needs other kernels, built when it comes."""
        buffers = context.buffers
        if slots := frozenset([n for n in self._aligned_slots if not buffers[n].is_aligned]):
            if slots not in self._unaligned:
                parts = [[_without_aligning(each, slots) for each in part] for part in self._parts]
                self._unaligned[slots] = OpenClProgram(self.workloads, self._compiler, parts)
            return self._unaligned[slots]._binding(context)
        # A context outlives the programs of dropped specialisations, and must not keep them.
        bindings: weakref.WeakKeyDictionary[Program, _Binding]
        bindings = context.local(_Binding, weakref.WeakKeyDictionary)
        binding = bindings.get(self)
        if binding is None:
            is_hasty = self._compiler.traits.is_gpu
            binding = _Binding(self._memory, self._steps, self.scratch_bytes, is_hasty)
            bindings[self] = left_to_parent(binding)
        return binding


def _set_bytes(kernel: Any, number: int, value: bytes) -> None:
    """PyOpenCL's `set_arg` first tries bytes as every kind of object, which is slow."""
    getattr(kernel, "_set_arg_buf", kernel.set_arg)(number, value)


@dataclass(frozen=True)
class _Use:
    """An argument that is a slot's buffer. Unless it is scratch, the next one is an offset."""

    kernel: Any
    number: int
    offset: int = 0
    offset_format: str = ""


@dataclass
class _SharedKernel:
    """A kernel object that serves many steps of a recurrence. It keeps one step's offsets."""

    native: Any
    numbers: range  # of the arguments that are offsets
    offsets: dict[int, bytes] = field(default_factory=dict)

    def set_arg(self, number: int, value: Any) -> None:
        if number in self.numbers:
            self.offsets[number] = value
        else:
            self.native.set_arg(number, value)

    def ready(self) -> Any:
        for number, offset in self.offsets.items():
            _set_bytes(self.native, number, offset)
        return self.native


class _Binding:
    """One context's kernel objects for one program: one for each step, with its arguments set."""

    def __init__(
        self, memory: DeviceMemory, steps: Sequence[_Step], scratch_bytes: int, is_hasty: bool
    ) -> None:
        """A hasty one makes only the event that tells whether all went well, unless it is timed."""
        self._memory = memory
        self._cl = pyopencl()
        self._scratch_bytes = scratch_bytes
        self._layers = [step.launch.layer for step in steps]
        self._error: ErrorWord | None = None
        if any(step.function.checks for step in steps):
            self._error = ErrorWord(memory.allocate(4), self._layers)
        self._uses: dict[Slot, list[_Use]] = {}
        self._bound: dict[Slot, weakref.ref[Buffer]] = {}  # weakly, to let an outgrown arena go
        counts = Counter(step.kind for step in steps)
        self._shared: dict[Hashable, Any] = {k: None for k, n in counts.items() if n > _MOST_ALIKE}
        self._launches = [
            (self._kernel(step, code), *step.function.grid(step.items))
            for code, step in enumerate(steps, 1)
        ]
        self._silent: list[SilentLaunch] = []
        if is_hasty and not self._shared and silent_enqueue() is not None:
            self._silent = [silent_launch(*each) for each in self._launches[:-1]]

    def _kernel(self, step: _Step, code: int) -> Any:
        function, error = step.function, self._error.buffer if self._error else None
        arguments = function.arguments(step.launch, step.items, _SCRATCH, error, code)
        with naming(step.launch.layer), reporting("set up a kernel"):
            kernel = self._shared.get(step.kind) or new_kernel(function.program, function.name)
            if step.kind in self._shared:
                self._shared[step.kind] = kernel
                kernel = _SharedKernel(kernel, range(2, 2 * len(step.launch.pointers) + 1, 2))
            for number, each in enumerate(arguments):
                if each is _SCRATCH:
                    self._uses.setdefault(each, []).append(_Use(kernel, number))
                elif isinstance(each, Slot):
                    (offset,) = struct.unpack(function.offset_format, arguments[number + 1])
                    use = _Use(kernel, number, offset, function.offset_format)
                    self._uses.setdefault(each, []).append(use)
                elif isinstance(each, Buffer):
                    kernel.set_arg(number, each.native)
                else:
                    _set_bytes(kernel, number, each)
        return kernel

    def run(self, context: Context, is_timed: bool = False) -> list[Any]:
        """If it is timed, it gives the event of each launch."""
        stream = self._memory.stream(context)
        for slot in self._uses:
            if slot is _SCRATCH:
                self._bind(slot, context.scratch(self._scratch_bytes, self._memory))
            else:
                self._bind(slot, context.buffers[slot.number])
        if self._error is not None:
            stream.watch(context, self._error)
        enqueue, queue, first = self._cl.enqueue_nd_range_kernel, stream.queue, 0
        if self._silent and not is_timed:
            first = launch_silently(queue, self._silent)  # one that fails is tried again below
        layers = self._layers[first:]
        events = stream.launching(
            [f"{layers[0]} or a layer before it", *layers[1:]] if first else layers
        )
        try:
            for kernel, global_size, local_size in self._launches[first:]:
                ready = kernel.ready() if type(kernel) is _SharedKernel else kernel
                events.append(enqueue(queue, ready, global_size, local_size))
        except self._cl.Error as error:
            layer = layers[len(events)]
            raise BackendError(f"{layer}: OpenCL failed to launch a kernel: {error}") from None
        with reporting("start its work"):
            queue.flush()
        return events

    def _bind(self, slot: Slot, buffer: Buffer) -> None:
        if slot in self._bound and self._bound[slot]() is buffer:
            return
        self._bound.pop(slot, None)
        with reporting("bind a buffer"):
            for use in self._uses[slot]:
                use.kernel.set_arg(use.number, buffer.native)
                if use.offset_format:
                    offset = struct.pack(use.offset_format, buffer.offset + use.offset)
                    _set_bytes(use.kernel, use.number + 1, offset)
        self._bound[slot] = weakref.ref(buffer)
