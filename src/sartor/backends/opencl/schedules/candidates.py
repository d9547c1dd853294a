"""The search space for one primitive's kernel, and the cost model that ranks it."""

from __future__ import annotations

import dataclasses
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from sartor.backends.opencl.codegen.grid import Schedule
from sartor.backends.opencl.device.traits import Traits
from sartor.ir import SymDim


@dataclass(frozen=True)
class KernelProblem(ABC):
    """The sizes and types that decide which kernel is fastest for a primitive.

    It leaves out the epilogue. Its `repr` is part of the key under which tuning results are cached.
    """

    @abstractmethod
    def choices(self, traits: Traits) -> Iterable[Any]:
        """Returns at least one choice, such as a tiling. Each must be right for any sizes.

        A choice is hashable, and its `repr` identifies it in the cache.
        """

    @abstractmethod
    def cost(self, choice: Any, traits: Traits) -> float:
        """Estimates the time of a choice. It can be compared only with that of other choices."""

    def sized(self, value_of: Callable[[SymDim], int]) -> Self:
        """Returns a copy in which `value_of` has turned each open size into a plain number."""
        fields = vars(self).items()
        sizes: Any = {name: value_of(each) for name, each in fields if isinstance(each, SymDim)}
        return dataclasses.replace(self, **sizes)


@functools.lru_cache(maxsize=1024)
def ranked(problem: KernelProblem, traits: Traits) -> tuple[Any, ...]:
    """Returns the problem's choices, with the most promising first."""
    return tuple(sorted(problem.choices(traits), key=lambda each: problem.cost(each, traits)))


@dataclass(frozen=True)
class Candidates:
    """A primitive's problem, and the functions that turn its choices into schedules."""

    problem: KernelProblem
    schedules: Callable[[Any], Sequence[Schedule]]  # for a choice: one for each launch, in order
    baseline: Callable[[], Sequence[Schedule]]  # the simplest, to check the others against
