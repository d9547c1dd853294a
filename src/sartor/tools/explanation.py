"""A model that remembers its layers, so that it can say what each is and how much work it has."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from sartor.backends import start
from sartor.backends.interface import Backend, BackendWorkload, Options
from sartor.backends.peaks import Arithmetic
from sartor.compiler.assignment import Transfer
from sartor.compiler.observation import PlanObserver
from sartor.frontends.importer.parsed import ParsedModel, Part
from sartor.ir import Graph, Layer, Shape, Value
from sartor.ops import Gather, GatherElements, GatherND, Recurrence
from sartor.ops.core.views import Movement
from sartor.ops.fused import Fused
from sartor.ops.mac_counts import MacCount, mac_counts_of
from sartor.ops.nn.recurrence import result_count
from sartor.runtime.model import Model
from sartor.runtime.options import warn_if_not_half
from sartor.runtime.signature import Shapes

_SELECTING = (Gather, GatherElements, GatherND, Movement)  # they read no more than they write
_ALL_EVENTS = 2**31 - 1


@dataclass(frozen=True, eq=False)
class Planned:
    """A layer of the optimised graph, and its workload."""

    layer: Layer
    workload: BackendWorkload
    backend: Backend

    @property
    def fused(self) -> list[str]:
        """If it is several layers in one kernel, the operator of each."""
        op = self.layer.op
        return [step.op.name for step in op.steps] if isinstance(op, Fused) else []

    @property
    def outputs(self) -> list[Value]:
        """Without the inner tensors of a recurrence."""
        return self.layer.outputs[: result_count(self.layer.op)]

    @property
    def multiply_adds(self) -> int:
        return sum(each.count for each in mac_counts_of(self.layer))

    @property
    def arithmetic(self) -> Arithmetic | None:
        """That of most of its multiply-adds, if it has any."""
        most = max(mac_counts_of(self.layer), key=lambda each: each.count, default=None)
        return None if most is None else _arithmetic(most, self.backend)

    @property
    def weights(self) -> list[Value]:
        layers = [self.layer]
        if isinstance(self.layer.op, Recurrence):
            layers += self.layer.op.step.layers()
        return list({x.constant: x for each in layers for x in each.inputs if x.constant}.values())

    @property
    def is_view(self) -> bool:
        """Whether its outputs and inputs share their memory, so that nothing moves."""
        return isinstance(self.layer.op, Movement) and not self._copied_bytes()

    @property
    def moved_bytes(self) -> int:
        """The least that it can read and write: each element that it needs, once."""
        if isinstance(self.layer.op, Movement):
            return 2 * self._copied_bytes()
        sizes = [int(each.type.nbytes) for each in dict.fromkeys(self.layer.inputs)]
        written = sum(int(each.type.nbytes) for each in self.outputs)
        op = self.layer.op
        ops = [step.op for step in op.steps] if isinstance(op, Fused) else [op]
        if any(isinstance(each, _SELECTING) for each in ops):
            elements = int(self.layer.outputs[0].type.size)
            widths = (each.type.dtype.itemsize for each in dict.fromkeys(self.layer.inputs))
            sizes = [min(size, elements * width) for size, width in zip(sizes, widths, strict=True)]
        return sum(sizes) + written

    def _copied_bytes(self) -> int:
        inputs, outputs = self.workload.inputs, self.workload.outputs
        written = zip(self.layer.outputs, outputs, strict=True)
        apart = [x for x, handle in written if handle.parent is None or handle.parent not in inputs]
        read = zip(self.layer.inputs, inputs, strict=True)
        in_place = [x for x, handle in read if handle is not None and handle.parent in outputs]
        return sum(int(x.type.nbytes) for x in apart) - sum(int(x.type.nbytes) for x in in_place)


def _arithmetic(products: MacCount, backend: Backend) -> Arithmetic:
    if products.source.kind == "f":
        is_half = backend.precision == "half" and products.has_constant_weights
        return Arithmetic.FLOAT16 if is_half else Arithmetic.FLOAT32
    are_bytes = products.source.itemsize == products.weights.itemsize == 1
    return Arithmetic.INT8 if are_bytes and products.has_constant_weights else Arithmetic.INT16


class _LayerRecorder(PlanObserver):
    """Keeps every event, and every layer that the compiler plans."""

    def __init__(self) -> None:
        super().__init__(_ALL_EVENTS)
        self.planned: dict[int, Planned] = {}  # by the workload's GUID, in the order of planning

    def layer_planned(self, layer: Layer, workload: BackendWorkload, backend: Backend) -> None:
        self.planned[workload.guid] = Planned(layer, workload, backend)


class _Watched(ParsedModel):
    """Keeps every part that is built of it. Planning rewrites a part's graph in place."""

    def __init__(self, inner: ParsedModel) -> None:
        self._inner = inner
        self.inputs, self.outputs, self.variables = inner.inputs, inner.outputs, inner.variables
        self.parts: list[Part] = []

    def default_shapes(self) -> Sequence[Shape] | None:
        return self._inner.default_shapes()

    def build(self, shapes: Sequence[Shape], outputs: Sequence[str]) -> Graph:
        return self._inner.build(shapes, outputs)

    def begin(self, shapes: Sequence[Shape], outputs: Sequence[str]) -> Part:
        return self._kept(self._inner.begin, shapes, outputs)

    def _kept(self, build: Callable[..., Part], *arguments: object) -> Part:
        self.parts.append(part := build(*arguments))
        if (cut := part.cut) is None:
            return part
        loops = [replace(each, begin=partial(self._kept, each.begin)) for each in cut.loops]
        return replace(part, cut=replace(cut, resume=partial(self._kept, cut.resume), loops=loops))


class Explained:
    """`model` is planned anew, as it has a profiler. It keeps its graphs, and so its weights."""

    def __init__(
        self, parsed: ParsedModel, names: Sequence[str], options: Options, shapes: Shapes
    ) -> None:
        self.profiler = _LayerRecorder()
        self.planned = self.profiler.planned
        self.backends = [start(name, options) for name in names]
        warn_if_not_half(self.backends)
        self._watched = _Watched(parsed)
        self.model = Model(self._watched, self.backends, shapes, None, profiler=self.profiler)

    @property
    def is_cut(self) -> bool:
        """Whether data decides its shapes, branches or loops, so that only a run plans it all."""
        return any(part.cut is not None for part in self._watched.parts)

    def ends(self) -> dict[Value, str]:
        """The inputs and outputs of all its parts, with the names that a run keeps them under."""
        found: dict[Value, str] = {}
        for part in self._watched.parts:
            found |= {untransferred(value): name for name, value in part.graph.outputs.items()}
            found.update(zip(part.graph.inputs, part.takes, strict=False))
        return found

    def reasons(self) -> Iterator[str | None]:
        """For each of `planned`, why the back ends preferred to its own declined it."""
        found = {(each.name, each.op, each.backend): each.reason for each in self.model.placement}
        for each in self.planned.values():
            yield found.get((each.layer.name, each.layer.op.name, each.backend.name))


def untransferred(value: Value) -> Value:
    """The tensor of which this is a copy in another memory, or else itself."""
    while value.producer is not None and isinstance(value.producer.op, Transfer):
        value = value.producer.inputs[0]
    return value
