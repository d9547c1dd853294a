"""Links the cpu back end's workloads into the kernel calls of a step table."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from sartor.backends.cpu.kernels import Kernel, compile_all
from sartor.backends.cpu.runner.chains import ChainLink, chain_steps
from sartor.backends.handles import HOST, Context, Slot
from sartor.backends.interface import Timing
from sartor.backends.steps.assembler import Assembler, Repeat, Step
from sartor.backends.steps.machine import Machine, NativeRunner, StoppedError
from sartor.backends.steps.native import NativeProgram, failed_workload, timings_in
from sartor.backends.steps.table import SCRATCH_SLOT, Allocation, Opcode, Role, StepTable
from sartor.ir.symbolic import size_max
from sartor.support.errors import InputError


class CpuProgram(NativeProgram):
    """A model's table takes in its steps. Run by itself, it makes a table of nothing else."""

    def __init__(
        self, workloads: Sequence[Any], load: Callable[[StepTable], NativeRunner | None]
    ) -> None:
        """The workloads are the cpu back end's, and configured. `load` is its `runner`."""
        super().__init__(workloads)
        links = (each.link.step for each in workloads if each.link is not None)
        calls = _calls([*links, *(step for each in workloads for step in each.steps)])
        own = size_max(0, *dict.fromkeys(x.scratch_stride * x.most_threads for x in calls))
        # Bands lie after the threads' own scratch. Chains never run at once, so they share space.
        self.steps, ends = _in_order(workloads, own)
        self.scratch_bytes = size_max(own, *ends)
        self._load = load
        self._alone: tuple[StepTable, NativeRunner | None, dict[Any, int]] | None = None

    @property
    def kernels(self) -> list[Kernel]:
        return [each.kernel for each in _calls(self.steps)]

    def emit(self, assembler: Assembler, segment: int) -> None:
        assembler.reserve(SCRATCH_SLOT, self.scratch_bytes, Allocation(Role.SCRATCH, HOST.name))
        assembler.emit(Opcode.ENTER, segment)
        assembler.steps(self.steps)

    def run(self, context: Context, log: list[list[int]] | None = None) -> None:
        table, runner, symbols = self._own_table()
        machines: weakref.WeakKeyDictionary[CpuProgram, Machine]
        machines = context.local(CpuProgram, weakref.WeakKeyDictionary)
        if (machine := machines.get(self)) is None:
            machine = machines[self] = Machine(table, runner)
        if len(context.buffers) < table.slots:
            raise InputError(f"the context needs a list of {table.slots} buffers")
        for slot in range(table.slots):
            machine.put(slot, context.buffers[slot], 0)
        for symbol, register in symbols.items():
            machine.registers[register] = context.sizes.get(symbol, symbol.example)
        try:
            machine.run(_ScratchOnly(context), log)
        except StoppedError as stop:
            layer = self.workloads[failed_workload(table, stop.instruction)[1]]
            raise InputError(f"{layer}: an index is out of range") from None
        finally:
            machine.empty()

    def timed(self, context: Context) -> list[Timing]:
        log: list[list[int]] = []
        self.run(context, log)
        ((_, timings, _),) = timings_in(self._own_table()[0], log, [len(self.workloads)])
        return timings

    def _own_table(self) -> tuple[StepTable, NativeRunner | None, dict[Any, int]]:
        if self._alone is None:
            compile_all(self.kernels)
            buffers = (buffer for each in _calls(self.steps) for buffer, _ in each.pointers)
            slots = [each.number for each in buffers if isinstance(each, Slot)]
            assembler = Assembler(max(slots, default=-1) + 1)
            self.emit(assembler, 0)
            table = assembler.finish()
            self._alone = table, self._load(table), assembler.symbols
        return self._alone


class _ScratchOnly:
    """The host of a table whose buffers, but for the scratch, are all given."""

    def __init__(self, context: Context) -> None:
        self._context = context

    def allocate(self, machine: Machine, slot: int, nbytes: int, allocation: Allocation) -> None:
        machine.put(slot, self._context.scratch(nbytes), nbytes)

    def run_segment(self, machine: Machine, segment: int) -> None:
        raise AssertionError("the table has only kernels")


def _calls(steps: Iterable[Step | Repeat]) -> Iterator[Step]:
    for each in steps:
        yield from _calls(each.steps) if isinstance(each, Repeat) else [each]


def _numbered(steps: Iterable[Step | Repeat], workload: int) -> list[Step | Repeat]:
    return [
        replace(each, steps=_numbered(each.steps, workload))
        if isinstance(each, Repeat)
        else replace(each, workload=workload)
        for each in steps
    ]


def _in_order(workloads: Sequence[Any], start: int) -> tuple[list[Step | Repeat], list[int]]:
    """Returns the steps, each with its workload's number, and where each chain's bands end."""
    steps: list[Step | Repeat] = []
    links: list[ChainLink] = []
    ends = []
    for number, workload in enumerate(workloads):
        if (link := workload.link) is None:
            steps += _numbered(workload.steps, number)
            continue
        links.append(replace(link, step=replace(link.step, workload=number)))
        if link.band is None:
            chain, end = chain_steps(links, start)
            steps, links = steps + chain, []
            ends.append(end)
    assert not links, "a program must hold the whole of a chain"
    return steps, ends
