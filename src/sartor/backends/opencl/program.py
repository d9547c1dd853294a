"""Runs a list of kernel launches, whose sizes and offsets may be symbolic."""

from __future__ import annotations

import time
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from sartor.backends.handles import Context, Slot
from sartor.backends.interface import BackendWorkload, Program, Timing
from sartor.backends.opencl.binding import BoundProgram, PlannedLaunch
from sartor.backends.opencl.compiler import Compiler, Launch
from sartor.backends.opencl.device.discovery import leak_in_forked_child, translating_errors
from sartor.ir.substitution import symbols_in
from sartor.ir.symbolic import same_size, size_max
from sartor.kernels.expr import Expr, Kind, linear
from sartor.kernels.generalise import size_parameter


def _as_size(count: Expr, launch: Launch) -> int:
    """Converts a kernel's count of work-items or bytes into a size, by a launch's arguments."""
    parameters = {size_parameter(number): size for number, size in enumerate(launch.sizes)}

    def convert(each: Expr) -> int:
        if each.kind is Kind.SYMBOL:
            return parameters[each]
        if each.kind is Kind.SUM:
            terms, constant = linear(each)
            return sum((convert(term) * factor for term, factor in terms.items()), constant)
        assert each.kind in (Kind.MUL, Kind.DIV), each
        first, second = map(convert, each.args)
        return first * second if each.kind is Kind.MUL else first // second

    return convert(count)


def _aligned_slots(launch: Launch) -> list[int]:
    pairs = zip(launch.pointers, launch.aligned, strict=False)
    return [buffer.number for (buffer, _), flag in pairs if flag and isinstance(buffer, Slot)]


def _without_alignment(launch: Launch, slots: frozenset[int]) -> Launch:
    pairs = zip(launch.pointers, launch.aligned, strict=False)
    flags = (flag and not (isinstance(to, Slot) and to.number in slots) for (to, _), flag in pairs)
    return replace(launch, aligned=tuple(flags))


class OpenClProgram(Program):
    """The kernel launches of consecutive workloads. `run` queues them and does not wait."""

    is_native = True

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
        planned = (
            PlannedLaunch(n, x, f, _as_size(f.items, x), _as_size(f.scratch_bytes, x))
            for (n, x), f in zip(launches, functions, strict=True)
        )
        self._planned = [each for each in planned if not same_size(each.items, 0)]
        self.scratch_bytes = size_max(0, *(each.scratch_bytes for each in self._planned))
        self.symbols = tuple(symbols_in([each.launch for each in self._planned]))

    def run(self, context: Context) -> None:
        self._bound_to(context).run(context)

    def timed(self, context: Context) -> list[Timing]:
        bound, events = self._bound_to(context), list[tuple[int, Any]]()
        with self._memory.queue_for(context).profiling():
            end = time.monotonic_ns()
            bound.run(context, events)
        spans: list[list[tuple[int, int]]] = [[] for _ in self.workloads]
        with translating_errors("read its timers"):
            # The device has a clock of its own.
            clock_offset = end - events[0][1].profile.queued if events else 0
            for workload, event in events:
                spans[workload].append(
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
        launched: list[list[tuple[int, Any]]] = [[] for _ in range(runs)]
        with self._memory.queue_for(context).profiling():
            before.run(context)
            for events in launched:
                bound.run(context, events)
        with translating_errors("read its timers"):
            return [x[-1][1].profile.end - x[0][1].profile.start if x else 0 for x in launched]

    def _bound_to(self, context: Context) -> BoundProgram:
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
        by_program: weakref.WeakKeyDictionary[Program, BoundProgram]
        by_program = context.local(BoundProgram, weakref.WeakKeyDictionary)
        bound = by_program.get(self)
        if bound is None:
            bound = BoundProgram(
                self._memory, self._planned, self.symbols, saves_events=self._compiler.traits.is_gpu
            )
            by_program[self] = leak_in_forked_child(bound)
        return bound
