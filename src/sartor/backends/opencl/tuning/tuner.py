"""Makes the choice for each primitive: a measured one if there is any, or else the best guess."""

from __future__ import annotations

import json
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from sartor.backends.opencl.codegen.grid import Schedule
from sartor.backends.opencl.device.discovery import Device
from sartor.backends.opencl.device.traits import Traits
from sartor.backends.opencl.schedules.candidates import Candidates, Problem, ranked
from sartor.backends.opencl.tuning.trials import Trials
from sartor.ir.extents import probe
from sartor.support import cache

TRIED = {"rapid": 8, "exhaustive": 64}  # choices, from the most promising on
_WORTH_A_KERNEL = 2  # how many times slower an earlier choice must seem for new sizes to leave it
_CLEAR_GAIN = 0.97  # of the best guess's time. A smaller gain may be noise.


@dataclass(frozen=True)
class Outcome:
    """Of tuning one primitive."""

    layer: str
    tried: int
    refused: int  # those that did not build, or gave a wrong result
    guessed_ns: float | None  # None if the best guess was refused
    best_ns: float


Listener = Callable[[Outcome | None], object]
_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """It hears of every choice that this thread makes: with None if nothing had to be timed."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


class Tuner:
    def __init__(self, device: Device, traits: Traits, level: str | None) -> None:
        self._device, self._traits = device, traits
        self._effort = 0 if level is None else TRIED[level]
        self._store = cache.current()
        self._winners: dict[Problem, tuple[Any, int]] = {}  # each with the effort that found it
        self._earlier: dict[Problem, list[Any]] = {}  # by the problem at its probes

    def schedules(self, menu: Candidates, trials: Callable[[], Trials]) -> Sequence[Schedule]:
        problem, outcome = menu.problem.sized(int), None
        choice, effort = self._winners.get(problem) or self._stored(problem)
        if effort < self._effort and len(ranked(problem, self._traits)) > 1:
            choice, outcome = self._tuned(menu, problem, trials())
        form = menu.problem.sized(probe)
        if choice is None:
            choice = self._guess(problem, form)
        if form != problem and choice not in self._earlier.setdefault(form, []):
            self._earlier[form].append(choice)
        if (listener := _listener.get()) is not None:
            listener(outcome)
        return menu.schedules(choice)

    def _guess(self, problem: Problem, form: Problem) -> Any:
        """Other values of open sizes keep to a kernel that is built, unless it is far too slow."""
        traits = self._traits
        if not traits.is_gpu:
            return ranked(form, traits)[0]
        best = ranked(problem, traits)[0]
        built = self._earlier.get(form, [best])
        earlier = min(built, key=lambda each: problem.cost(each, traits))
        keeps = problem.cost(earlier, traits) <= _WORTH_A_KERNEL * problem.cost(best, traits)
        return earlier if keeps else best

    def _key(self, problem: Problem) -> str:
        return cache.key("tuning", problem, self._traits, self._device.identity)

    def _stored(self, problem: Problem) -> tuple[Any, int]:
        if self._store.folder is None or (data := self._store.read(self._key(problem))) is None:
            return None, 0
        name, effort = json.loads(bytes(data))
        found = (each for each in problem.choices(self._traits) if repr(each) == name)
        return next(((each, effort) for each in found), (None, 0))

    def _tuned(
        self, menu: Candidates, problem: Problem, trials: Trials
    ) -> tuple[Any, Outcome | None]:
        choices = ranked(problem, self._traits)[: self._effort]
        times = trials.times(menu.plainest(), [menu.schedules(each) for each in choices])
        passed = {each: ns for each, ns in zip(choices, times, strict=True) if ns is not None}
        if not passed:
            message = f"{trials.layer} is not tuned: no kernel passed the check on made-up inputs"
            warnings.warn(message, stacklevel=1)
            return None, None
        winner, guessed = min(passed, key=passed.__getitem__), times[0]
        if guessed is not None and passed[winner] >= _CLEAR_GAIN * guessed:
            winner = choices[0]
        self._winners[problem] = winner, self._effort
        self._store.write(self._key(problem), [json.dumps([repr(winner), self._effort]).encode()])
        refused = len(choices) - len(passed)
        return winner, Outcome(trials.layer, len(choices), refused, guessed, passed[winner])
