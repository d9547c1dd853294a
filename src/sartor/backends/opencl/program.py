"""Launches in order, with their arguments bound once for each context."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sartor.backends.contract import Program, Workload
from sartor.backends.handles import Context, Slot
from sartor.backends.opencl.compiler import Function, Launch, naming
from sartor.backends.opencl.devices import pyopencl, reporting
from sartor.backends.opencl.memory import Buffer, DeviceMemory, ErrorWord
from sartor.kernels.expr import Expr, known
from sartor.kernels.generalise import size_parameter
from sartor.kernels.rewrite import substitute
from sartor.support.errors import BackendError

_SCRATCH = Slot(-1)  # the stream's scratch, which like an arena is replaced when it must grow


@dataclass(frozen=True)
class _Step:
    launch: Launch
    function: Function
    items: int
    scratch_bytes: int


def _evaluated(count: Expr, launch: Launch) -> int:
    sizes = {size_parameter(number): size for number, size in enumerate(launch.sizes)}
    return int(known(substitute(count, sizes)))


class OpenClProgram(Program):
    def __init__(
        self,
        workloads: Sequence[Workload],
        memory: DeviceMemory,
        launches: Sequence[Launch],
        functions: Sequence[Function],
    ) -> None:
        super().__init__(workloads)
        self._memory = memory
        steps = (
            _Step(launch, f, _evaluated(f.items, launch), _evaluated(f.scratch_bytes, launch))
            for launch, f in zip(launches, functions, strict=True)
        )
        self._steps = [step for step in steps if step.items]

    def run(self, context: Context) -> None:
        # A context outlives the programs of dropped specialisations, and must not keep them.
        bindings: weakref.WeakKeyDictionary[Program, _Binding]
        bindings = context.local(_Binding, weakref.WeakKeyDictionary)
        binding = bindings.get(self)
        if binding is None:
            binding = bindings[self] = _Binding(self._memory, self._steps)
        binding.run(context)


class _Binding:
    """One context's kernel objects for one program: one for each step, with its arguments set."""

    def __init__(self, memory: DeviceMemory, steps: Sequence[_Step]) -> None:
        self._memory = memory
        self._cl = pyopencl()
        self._scratch_bytes = max((step.scratch_bytes for step in steps), default=0)
        self._error: ErrorWord | None = None
        if any(step.function.checks for step in steps):
            self._error = ErrorWord(memory.allocate(4), [step.launch.layer for step in steps])
        self._uses: dict[Slot, list[tuple[Any, int]]] = {}  # kernels, and which of their arguments
        self._bound: dict[Slot, weakref.ref[Buffer]] = {}  # weakly, to let an outgrown arena go
        self._launches = [
            (step.launch.layer, self._kernel(step, code), *step.function.grid(step.items))
            for code, step in enumerate(steps, 1)
        ]

    def _kernel(self, step: _Step, code: int) -> Any:
        function, error = step.function, self._error.buffer if self._error else None
        arguments = function.arguments(step.launch, step.items, _SCRATCH, error, code)
        with naming(step.launch.layer), reporting("set up a kernel"):
            kernel = self._cl.Kernel(function.program, function.name)
            for number, each in enumerate(arguments):
                if isinstance(each, Slot):
                    self._uses.setdefault(each, []).append((kernel, number))
                else:
                    kernel.set_arg(number, each.native if isinstance(each, Buffer) else each)
        return kernel

    def run(self, context: Context) -> None:
        stream = self._memory.stream(context)
        for slot in self._uses:
            if slot is _SCRATCH:
                self._bind(slot, stream.scratch(self._scratch_bytes))
            else:
                self._bind(slot, context.buffers[slot.number])
        if self._error is not None:
            stream.watch(context, self._error)
        stream.busy = True
        enqueue, queue = self._cl.enqueue_nd_range_kernel, stream.queue
        for layer, kernel, global_size, local_size in self._launches:
            try:
                enqueue(queue, kernel, global_size, local_size)
            except self._cl.Error as error:
                raise BackendError(f"{layer}: OpenCL failed to launch a kernel: {error}") from None
        with reporting("start its work"):
            queue.flush()

    def _bind(self, slot: Slot, buffer: Buffer) -> None:
        if slot in self._bound and self._bound[slot]() is buffer:
            return
        self._bound.pop(slot, None)
        with reporting("bind a buffer"):
            for kernel, number in self._uses[slot]:
                kernel.set_arg(number, buffer.native)
        self._bound[slot] = weakref.ref(buffer)
