"""The parts of a model that are ready to run, and the bounded store of them."""

from __future__ import annotations

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence

from sartor.backends.contract import Backend
from sartor.frontends.parsed import Part
from sartor.ir.constant import SMALL
from sartor.runtime.observation import DebugCallback, record
from sartor.runtime.specialisation import Boundary, Specialisation
from sartor.support.profiler import Phase, Profiler

MOST_STAGES = 256  # beyond these, the one that has been out of use for longest is dropped
# A loop may need a stage for each iteration, so small ones after a cut count as fractions of one.
_FULL_SIZE, _LEAST_SIZE = 64, 4  # in layers


class Stage:
    """One part, specialised. It keeps nothing of the part's graph."""

    def __init__(self, part: Part, ready: Specialisation, is_first: bool) -> None:
        layers = _FULL_SIZE if is_first else len(ready.placement)
        self.size = min(max(layers, _LEAST_SIZE), _FULL_SIZE)
        self.ready, self.cut = ready, part.cut
        self.takes, self.gives = tuple(part.takes), tuple(part.graph.outputs)
        self.keys = len(part.graph.inputs) - len(self.takes)
        # Where a few numbers do nothing but decide what comes next, their verdicts are remembered.
        self.verdicts: dict[Hashable, list[object]] | None = None
        if part.cut and not self.keys and 0 < len(self.gives) == len(part.cut.asked):
            sizes = [each.type.size for each in (*part.graph.inputs, *part.graph.outputs.values())]
            if sum(sizes) <= SMALL and not part.cut.loops:
                self.verdicts = {}


class Stages:
    """All that one model has specialised. Each key says what the stage follows from."""

    def __init__(self, backends: Sequence[Backend], debug: DebugCallback | None) -> None:
        self.backends, self.debug = backends, debug
        self._made: OrderedDict[Hashable, Stage] = OrderedDict()
        self._total = 0
        self._making = threading.Lock()

    def find(self, key: Hashable) -> Stage | None:
        try:
            self._made.move_to_end(key)
            return self._made[key]
        except KeyError:
            return None

    def make(
        self, key: Hashable, build: Callable[[], Part], profiler: Profiler | None, is_first: bool
    ) -> Stage:
        with self._making:
            if (stage := self.find(key)) is None:
                begun, part = time.monotonic_ns(), build()
                ready = Specialisation(part.graph, self.backends, Boundary(), self.debug, profiler)
                stage = self._made[key] = Stage(part, ready, is_first)
                self._total += stage.size
                record(profiler, Phase.LOAD, None, begun)
                while self._total > MOST_STAGES * _FULL_SIZE:
                    self._total -= self._made.popitem(last=False)[1].size
            return stage
