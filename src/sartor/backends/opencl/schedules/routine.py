"""The schedule for `Routine`, in which one work-item runs each task from start to end."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from sartor.backends.opencl.codegen.grid import GLOBAL_ID, SCRATCH, GroupBuilder, Kernel, count
from sartor.backends.opencl.device.traits import Traits
from sartor.backends.opencl.schedules.candidates import Candidates, KernelProblem
from sartor.ir.symbolic import same_size, size_max, size_min
from sartor.kernels.expr import Expr, advance
from sartor.kernels.primitives import Sizes
from sartor.kernels.routines.base import Routine

_MOST_SCRATCH_BYTES = 32 << 20  # for all work-items together, unless a single one needs more


def routine_candidates(routine: Routine) -> Candidates:
    items, scratch_bytes = math.prod(routine.tasks), routine.scratch_bytes
    if routine.scratch:
        items = size_min(items, size_max(_MOST_SCRATCH_BYTES // size_max(scratch_bytes, 1), 1))
    takes_turns = not same_size(items, math.prod(routine.tasks))
    schedules = [RoutineSchedule(routine, items, scratch_bytes, takes_turns)]
    return Candidates(RoutineProblem(), lambda _: schedules, lambda: schedules)


@dataclass(frozen=True)
class RoutineProblem(KernelProblem):
    """There is only one schedule, so there is nothing to tune."""

    def choices(self, traits: Traits) -> list[str]:
        return ["in order"]

    def cost(self, choice: str, traits: Traits) -> float:
        return 1


@dataclass(frozen=True)
class RoutineSchedule:
    """Each work-item takes one task, or several in turn if scratch memory limits their number."""

    routine: Routine
    items: Any
    scratch_bytes: Any  # of one work-item
    takes_turns: bool

    def kernel(self) -> Kernel:
        b, tasks = GroupBuilder(), self.routine.tasks
        memory = advance(SCRATCH, GLOBAL_ID * self.scratch_bytes)
        own = b.range(GLOBAL_ID, count(tasks), self.items) if self.takes_turns else [GLOBAL_ID]
        for number in own:
            self.routine.emit(b, _task(b, number, tasks), memory)
        return Kernel(self.routine.name, b.body, self.items, self.items * self.scratch_bytes)


def _task(b: GroupBuilder, number: Expr, tasks: Sizes) -> list[Expr]:
    """Unravels a task's number, with subtractions in place of remainders.

    In an address over contiguous axes the quotients then cancel. NVIDIA's compiler can crash where
    it has to put a quotient and a remainder together again.
    """
    at = []
    for size in reversed(tasks[1:]):
        quotient = b.let(number // size)
        at.append(number - quotient * size)
        number = quotient
    return [number, *reversed(at)] if tasks else []
