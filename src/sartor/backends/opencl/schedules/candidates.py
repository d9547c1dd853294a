"""The ways to run one primitive, with a guess at the time that each takes."""

from __future__ import annotations

import dataclasses
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from sartor.backends.opencl.codegen.grid import Schedule
from sartor.backends.opencl.device.traits import Traits
from sartor.ir import Open


@dataclass(frozen=True)
class Problem(ABC):
    """What the speed of a primitive depends on, but for its epilogue. Its `repr` names it."""

    @abstractmethod
    def choices(self, traits: Traits) -> Iterable[Any]:
        """Frozen dataclasses, each of which is right for any sizes. There is at least one."""

    @abstractmethod
    def cost(self, choice: Any, traits: Traits) -> float:
        """A guess at the time, to be held only against that of other choices."""

    def sized(self, value_of: Callable[[Open], int]) -> Self:
        """With a plain number in place of each open size."""
        fields = vars(self).items()
        sizes: Any = {name: value_of(each) for name, each in fields if isinstance(each, Open)}
        return dataclasses.replace(self, **sizes)


@functools.lru_cache(maxsize=1024)
def ranked(problem: Problem, traits: Traits) -> tuple[Any, ...]:
    """The choices, the most promising first."""
    return tuple(sorted(problem.choices(traits), key=lambda each: problem.cost(each, traits)))


@dataclass(frozen=True)
class Candidates:
    problem: Problem
    schedules: Callable[[Any], Sequence[Schedule]]  # for a choice: one for each launch, in order
    plainest: Callable[[], Sequence[Schedule]]  # to check the others against
