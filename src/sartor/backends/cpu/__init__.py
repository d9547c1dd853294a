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
from typing import TYPE_CHECKING, cast

from sartor.backends.cpu.kernels import compile_all, kernel_for
from sartor.backends.cpu.llvm import jit
from sartor.backends.cpu.planner import PlanningBackend
from sartor.backends.cpu.runner.chains import COPY_BYTES, LEAST_TURNS, ChainLink, turn_bytes
from sartor.backends.cpu.runner.native_runner import CpuRunner
from sartor.backends.cpu.runner.pool_table import CYCLES_WORTH_A_THREAD
from sartor.backends.cpu.runner.program import CpuProgram
from sartor.backends.cpu.runner.thread_pool import shared_pool
from sartor.backends.cpu.targets import features
from sartor.backends.generated import GeneratedWorkload
from sartor.backends.handles import ALIGNMENT, Band, TensorHandle
from sartor.backends.interface import BackendWorkload, Options, Program
from sartor.backends.steps.assembler import Repeat, Step
from sartor.backends.steps.machine import NativeRunner
from sartor.backends.steps.table import StepTable
from sartor.ir import Layer, ceil_div
from sartor.ir.symbolic import highest, new_symbol
from sartor.kernels.generalise import KernelCall
from sartor.kernels.tensor import Origin
from sartor.support.errors import BackendError

if TYPE_CHECKING:
    from sartor.backends.cpu.schedules.base import Cost, Schedule


class CpuBackend(PlanningBackend):
    """Runs layers as generated kernels on this machine's processor."""

    def __init__(self, options: Options, processor: features.Processor | None = None) -> None:
        """With a `processor`, it compiles for that one, and this process must not run the code."""
        if processor is None and os.name != "posix":
            raise BackendError('the cpu back end needs Linux or macOS; use backends=["reference"]')
        super().__init__(options, processor or features.host())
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
        settings = self.threads, options.cores, options.spin, options.shares_weights
        return self.isa, processor, jit.toolchain(), *settings

    def workload(
        self, layer: Layer, inputs: Sequence[TensorHandle | None], outputs: Sequence[TensorHandle]
    ) -> BackendWorkload:
        return CpuWorkload(self, layer, inputs, outputs)

    def program(self, workloads: Sequence[BackendWorkload]) -> Program:
        return CpuProgram(workloads, self.runner)

    def compile(self, programs: Sequence[Program]) -> None:
        compile_all(kernel for each in programs for kernel in cast(CpuProgram, each).kernels)

    def runner(self, table: StepTable) -> NativeRunner | None:
        return CpuRunner(table, shared_pool(self.options.cores, self.options.spin))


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
        # A link has no steps, since it runs only as part of its chain.
        self.steps: list[Step | Repeat] = []
        if any(each and isinstance(each.buffer, Band) for each in (*self.inputs, *self.outputs)):
            ((call, cost),) = self._calls
            self.link = self._link(self._step(call, cost), cost)
        else:
            self.steps = self._over_time(
                [(self._step(x, cost), x.pointers) for x, cost in self._calls]
            )
        del self._calls

    def _compaction_step(self) -> Step:
        """Returns a step that copies within a band. The chain fills in its pointers and units."""
        from sartor.backends.cpu.schedules.map import copy_kernel

        return Step(kernel_for(copy_kernel(self._isa, COPY_BYTES)), (), (), 0, 0)

    def _link(self, step: Step, cost: Cost) -> ChainLink:
        (output,) = self.outputs
        assert cost.flow is not None
        if not isinstance(output.buffer, Band):
            return ChainLink(step, cost.flow)
        pixel_bytes = output.shape[-1] * output.dtype.itemsize
        return ChainLink(step, cost.flow, output.buffer, pixel_bytes, self._compaction_step())

    def _step(self, call: KernelCall[Schedule], cost: Cost) -> Step:
        # The interpreter picks the threads for each run. This bound only sizes the scratch.
        useful = min(highest(cost.units), highest(cost.cycles) // CYCLES_WORTH_A_THREAD)
        threads = max(min(self._threads, useful), 1)
        stride = ceil_div(cost.scratch_bytes, 2 * ALIGNMENT) * 2 * ALIGNMENT
        pointers = tuple(map(self.locate, call.pointers))
        return Step(
            kernel_for(call), pointers, call.sizes, cost.units, cost.cycles, threads, stride
        )

    def _over_time(self, steps: Sequence[tuple[Step, Sequence[Origin]]]) -> list[Step | Repeat]:
        """Puts the steps of a recurrence whose pointers move into a loop, after the others."""
        counter = new_symbol(0, 0)
        once, moving = self.split_by_time_step(steps, counter)
        return [*once, *([Repeat(counter, self.time_steps, moving)] if moving else [])]
