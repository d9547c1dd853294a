"""The compiled parts of a model, which are called stages, and a bounded cache of them."""

from __future__ import annotations

import copy
import functools
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

from sartor.backends.interface import Backend
from sartor.compiler.executable import Boundary, Executable
from sartor.compiler.observation import DebugCallback, record
from sartor.frontends.importer.parsed import Cut, Loop, Part
from sartor.ir.constant import SMALL
from sartor.runtime.cache.snapshots import NO_SNAPSHOTS, Snapshots
from sartor.support import forks, limits
from sartor.support.profiler import Phase, Profiler

MOST_STAGES = 256  # beyond these, the one that has been out of use for longest is dropped
# A loop may need a stage for each iteration, so small ones after a cut count as fractions of one.
_FULL_SIZE, _LEAST_SIZE = 64, 4  # in layers
MOST_STORED = 64  # stages that runs ask for: a server may meet new shapes for ever

Key = tuple[Hashable, ...]


class Stage:
    """One part of a model, compiled. It keeps no reference to the part's graph."""

    def __init__(self, part: Part, ready: Executable, is_first: bool, in_loop: bool) -> None:
        self.in_loop = in_loop
        layers = _FULL_SIZE if is_first else len(ready.placement)
        self.size = min(max(layers, _LEAST_SIZE), _FULL_SIZE)
        self.ready, self.cut = ready, part.cut
        self.takes, self.gives = tuple(part.takes), tuple(part.graph.outputs)
        self.keys = len(part.graph.inputs) - len(self.takes)
        # If the stage only turns a few numbers into a branch's condition, its results are cached.
        self.cached_results: dict[Hashable, list[object]] | None = None
        if part.cut and not self.keys and 0 < len(self.gives) == len(part.cut.asked):
            sizes = [each.type.size for each in (*part.graph.inputs, *part.graph.outputs.values())]
            if sum(sizes) <= SMALL and not part.cut.loops:
                self.cached_results = {}

    def stored(self) -> Stage:
        """A copy without the functions of its cut, which cannot be pickled."""
        stage = copy.copy(self)
        stage.cut = self.cut and _with_functions(self.cut, None, lambda _: None)
        return stage

    def restore(self, build: Callable[[], Part]) -> None:
        """Gives its cut functions again. They build the part only when they are called."""
        real: Any = functools.cache(lambda: build().cut)
        self.cut = self.cut and _with_functions(
            self.cut,
            lambda *answers: real().resume(*answers),
            lambda number: lambda shapes: real().loops[number].begin(shapes),
        )


def _with_functions(cut: Cut, resume: Any, begin: Callable[[int], Any]) -> Cut:
    loops = [replace(loop, begin=begin(number)) for number, loop in enumerate(cut.loops)]
    return replace(cut, resume=resume, loops=loops)


class Stages:
    """All the stages of one model. A key holds the shapes or values that led to its stage."""

    def __init__(
        self,
        backends: Sequence[Backend],
        debug: DebugCallback | None,
        snapshots: Snapshots = NO_SNAPSHOTS,
    ) -> None:
        self.backends, self.debug = backends, debug
        self._snapshots, self.limits = snapshots, limits.current()
        self.may_store = MOST_STORED
        # What stages and loops are called in every process.
        self._names: weakref.WeakKeyDictionary[Stage | Loop, str] = weakref.WeakKeyDictionary()
        self._made: OrderedDict[Hashable, Stage] = OrderedDict()
        self._making = forks.lock()

    def find(self, key: Hashable) -> Stage | None:
        try:
            self._made.move_to_end(key)
            return self._made[key]
        except KeyError:
            return None

    def make(
        self, key: Key, build: Callable[[], Part], profiler: Profiler | None, is_first: bool
    ) -> Stage:
        with self._making, limits.enforced(self.limits):
            if (stage := self.find(key)) is None:
                begun = time.monotonic_ns()
                stage = self._made[key] = self._fetched_or_built(key, build, profiler, is_first)
                self._drop_oldest()
                record(profiler, Phase.LOAD, None, begun)
            return stage

    def _drop_oldest(self) -> None:
        if len(self._made) > MOST_STAGES:
            # The plain dict's view, since runs reorder the stages meanwhile.
            total = sum([stage.size for stage in dict.values(self._made)])
            while total > MOST_STAGES * _FULL_SIZE:
                total -= self._made.popitem(last=False)[1].size

    def _fetched_or_built(
        self, key: Key, build: Callable[[], Part], profiler: Profiler | None, is_first: bool
    ) -> Stage:
        """Reads a stage from the disk cache, or compiles it.

        With a profiler it always compiles, so that the events of a load are recorded.
        """
        snapshots = self._snapshots
        path = (self._names[x] if isinstance(x, Stage | Loop) else str(x) for x in key)
        name = snapshots.name(*path) if snapshots.is_on else ""
        stage: Stage | None = snapshots.fetch(name) if profiler is None else None
        if stage is not None:
            stage.restore(build)
        else:
            part = build()
            in_loop = any(isinstance(x, Loop) or (isinstance(x, Stage) and x.in_loop) for x in key)
            is_read = in_loop or part.cut is not None
            ready = Executable(part.graph, self.backends, Boundary(), self.debug, profiler, is_read)
            stage = Stage(part, ready, is_first, in_loop)
            if self.may_store > 0:
                self.may_store -= 1
                snapshots.keep(name, stage.stored())
        self._names[stage] = name
        for number, loop in enumerate(stage.cut.loops if stage.cut else ()):
            self._names[loop] = f"{name} {number}"
        return stage
