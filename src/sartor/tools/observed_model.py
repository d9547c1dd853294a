"""Compiles a model and keeps its graphs and layers, for `sartor inspect` and `sartor profile`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from sartor.backends import start
from sartor.backends.interface import Backend, BackendWorkload, Options
from sartor.compiler.assignment import Transfer
from sartor.compiler.observation import PlanObserver
from sartor.frontends.importer.parsed import Observations, ParsedModel
from sartor.ir import Graph, Layer, Shape, Value
from sartor.runtime.model import Model
from sartor.runtime.options import warn_if_not_half
from sartor.runtime.signature import Shapes
from sartor.tools.planned_layer import PlannedLayer

_ALL_EVENTS = 2**31 - 1


class _LayerRecorder(PlanObserver):
    """Keeps every event, and every layer that the compiler plans."""

    def __init__(self) -> None:
        super().__init__(_ALL_EVENTS)
        self.planned: dict[
            int, PlannedLayer
        ] = {}  # by the workload's GUID, in the order of planning

    def layer_planned(self, layer: Layer, workload: BackendWorkload, backend: Backend) -> None:
        self.planned[workload.guid] = PlannedLayer(layer, workload, backend)


class _PartRecorder(ParsedModel):
    """Wraps a parsed model, and keeps every part of the graph that is built from it.

    The compiler rewrites a part's graph in place, so the kept graphs end up as the optimised ones.
    """

    def __init__(self, inner: ParsedModel) -> None:
        self._inner = inner
        self.inputs, self.outputs, self.variables = inner.inputs, inner.outputs, inner.variables
        self.graphs: list[Graph] = []

    def default_shapes(self) -> Sequence[Shape] | None:
        return self._inner.default_shapes()

    def build(
        self, shapes: Sequence[Shape], outputs: Sequence[str], seen: Observations | None = None
    ) -> Graph:
        self.graphs.append(self._inner.build(shapes, outputs, seen))
        return self.graphs[-1]


class ObservedModel:
    """A `Model`, together with the layers that the compiler planned for it.

    The model has a profiler, so it is always compiled afresh and never read from the program cache.
    Unlike other models, it keeps its graphs in memory, and with them the original weights.
    """

    def __init__(
        self, parsed: ParsedModel, backend_names: Sequence[str], options: Options, shapes: Shapes
    ) -> None:
        self.profiler = _LayerRecorder()
        self.planned = self.profiler.planned
        self.backends = [start(name, options) for name in backend_names]
        warn_if_not_half(self.backends)
        self._recorder = _PartRecorder(parsed)
        self.model = Model(self._recorder, self.backends, shapes, None, profiler=self.profiler)

    @property
    def is_cut(self) -> bool:
        """Whether data decides shapes, branches or loops, so only a run compiles all layers."""
        return any(graph.control for graph in self._recorder.graphs)

    def boundary_names(self) -> dict[Value, str]:
        """Maps the inputs and outputs of every part to the names by which a run passes them on."""
        found: dict[Value, str] = {}
        for graph in self._recorder.graphs:
            found |= {before_transfers(value): name for name, value in graph.outputs.items()}
            found.update((each, each.name) for each in graph.inputs)
        return found

    def fallback_reasons(self) -> Iterator[str | None]:
        """Yields, for each layer in `planned`, why the preferred back ends declined it, or None."""
        found = {(each.name, each.op, each.backend): each.reason for each in self.model.placement}
        for each in self.planned.values():
            yield found.get((each.layer.name, each.layer.op.name, each.backend.name))


def before_transfers(value: Value) -> Value:
    """Follows copies between memories back to the tensor that they were made from."""
    while value.producer is not None and isinstance(value.producer.op, Transfer):
        value = value.producer.inputs[0]
    return value
