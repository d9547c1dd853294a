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

    def needs_scratch(self, choice: Any) -> bool:
        return False

    @property
    def open_sizes(self) -> dict[str, SymDim]:
        """The fields that may differ from run to run, by name."""
        return {name: each for name, each in vars(self).items() if type(each) is SymDim}

    def sized(self, value: Callable[[int], int]) -> Self:
        """Returns a copy in which `value` has turned each open size into a plain number.

        That number is at least 1, since an empty problem would rate all choices alike.
        """
        sizes: Any = {name: max(value(each), 1) for name, each in self.open_sizes.items()}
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
