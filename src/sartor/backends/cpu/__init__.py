"""The back end that generates vectorised, threaded machine code.

A layer passes through these parts, in this order:

- `planner.py` lowers it to primitives, for an instruction set from `targets/`.
- `schedules/` chooses tiles and loops for each primitive, and splits its work into *units*.
  A unit is the smallest piece of a kernel's output that one thread computes.
- `kernels.py` makes a function of each distinct schedule, and `llvm/` compiles it.
- `runner/` calls those functions from a table of steps, on a pool of threads.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from sartor.backends.cpu.kernels import kernel_for
from sartor.backends.cpu.llvm import jit
from sartor.backends.cpu.planner import PlanningBackend
from sartor.backends.cpu.runner.chains import COPY_BYTES, LEAST_TURNS, ChainLink, turn_bytes
from sartor.backends.cpu.runner.program import CpuProgram
from sartor.backends.cpu.runner.steps import Step
from sartor.backends.cpu.runner.thread_pool import shared_pool
from sartor.backends.cpu.targets import features
from sartor.backends.generated import GeneratedWorkload
from sartor.backends.handles import Band, TensorHandle
from sartor.backends.interface import BackendWorkload, Options, Program
from sartor.ir import Layer, Open, ceil_div
from sartor.kernels.generalise import KernelCall
from sartor.support.errors import BackendError

if TYPE_CHECKING:
    from sartor.backends.cpu.schedules.base import Cost, Schedule

# A step gets one thread for each this many cycles of work. Handing work to a thread and waiting for
# it costs about a third of this.
CYCLES_WORTH_A_THREAD = 3000
# A kernel call is split into steps of about this many cycles per thread, so that Ctrl-C is noticed.
CYCLES_A_STEP = 250_000_000


class CpuBackend(PlanningBackend):
    """Runs layers as generated kernels on this machine's processor."""

    def __init__(self, options: Options) -> None:
        if os.name != "posix":
            raise BackendError('the cpu back end needs Linux or macOS; use backends=["reference"]')
        super().__init__(options, features.host())
        self.least_banded_bytes = LEAST_TURNS * turn_bytes(self.threads)

    @property
    def description(self) -> str:
        found = [each for each in features.NOTABLE if each in features.host().features]
        listed = f" (found {', '.join(found)})" if found else ""
        return f"{self.isa.architecture} {self.isa.name}{listed}, {self.threads} thread(s)"

    @property
    def identity(self) -> object:
        processor = sorted(features.host().features)
        options = self.options
        return self.isa, processor, jit.toolchain(), self.threads, options.cores, options.spin

    def workload(
        self, layer: Layer, inputs: Sequence[TensorHandle | None], outputs: Sequence[TensorHandle]
    ) -> BackendWorkload:
        return CpuWorkload(self, layer, inputs, outputs)

    def program(self, workloads: Sequence[BackendWorkload]) -> Program:
        return CpuProgram(workloads, shared_pool(self.options.cores, self.options.spin))


class CpuWorkload(GeneratedWorkload):
    """One layer's kernel calls. `configure` turns them into steps, or into a link of a chain."""

    def __init__(
        self,
        backend: CpuBackend,
        layer: Layer,
        inputs: Sequence[TensorHandle | None],
        outputs: Sequence[TensorHandle],
    ) -> None:
        super().__init__(backend, layer, inputs, outputs)
        self._threads, self._isa = backend.threads, backend.isa
        self._calls = backend.planned(self, layer)

    def configure(self) -> None:
        """Packs the weights, and drops the calls, since those keep the unpacked weights alive."""
        self.link: ChainLink | None = None
        self.steps: list[Step] = []  # empty for a link, which runs only as part of its chain
        # The program also compiles these kernels, which none of this layer's steps may use yet.
        self.spares = [self._compaction_step().kernel] if self._may_write_band() else []
        if any(each and isinstance(each.buffer, Band) for each in (*self.inputs, *self.outputs)):
            ((call, cost),) = self._calls
            self.link = self._link(replace(self._step(call, cost), flow=cost.flow))
        else:
            cut = [
                (step, x.pointers)
                for x, cost in self._calls
                for step in self._split_into_steps(x, cost)
            ]
            self.steps = self.unroll_time_steps(cut)
        del self._calls

    def _may_write_band(self) -> bool:
        """Returns whether the output is a band, or could be one at other input shapes.

        The compaction kernel is then compiled now, so that a new shape compiles nothing.
        """
        return any(cost.flow for _, cost in self._calls) and any(
            isinstance(each.buffer, Band)
            or (len(each.shape) == 4 and any(isinstance(size, Open) for size in each.shape))
            for each in self.outputs
        )

    def _compaction_step(self) -> Step:
        """Returns a step that copies within a band. The chain fills in its pointers and units."""
        from sartor.backends.cpu.schedules.map import copy_kernel

        return Step(repr(self), kernel_for(copy_kernel(self._isa, COPY_BYTES)), (), (), 0, 1, 0)

    def _link(self, step: Step) -> ChainLink:
        (output,) = self.outputs
        if not isinstance(output.buffer, Band):
            return ChainLink(step)
        pixel_bytes = int(output.shape[-1]) * output.dtype.itemsize
        return ChainLink(step, output.buffer, pixel_bytes, self._compaction_step())

    def _step(self, call: KernelCall[Schedule], cost: Cost) -> Step:
        threads = max(min(self._threads, cost.units, cost.cycles // CYCLES_WORTH_A_THREAD), 1)
        pointers, kernel = tuple(map(self.locate, call.pointers)), kernel_for(call)
        return Step(
            repr(self), kernel, pointers, call.sizes, cost.units, threads, cost.scratch_bytes
        )

    def _split_into_steps(self, call: KernelCall[Schedule], cost: Cost) -> list[Step]:
        """Returns one step for the call, or several if one would keep Ctrl-C waiting."""
        step = self._step(call, cost)
        threads = step.threads
        count = min(cost.cycles // (threads * CYCLES_A_STEP), cost.units // threads)
        if count < 2:
            return [step]
        units = ceil_div(cost.units, count * threads) * threads
        firsts = range(0, cost.units, units)
        return [replace(step, first_unit=n, units=min(units, cost.units - n)) for n in firsts]
