"""What the back ends that generate kernels have in common."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from sartor.backends.handles import Context, TensorHandle
from sartor.backends.interface import Backend, BackendWorkload, DeviceConstant, Options, Program
from sartor.backends.lowering_key import lowering_key, without_weights
from sartor.ir import Array, Constant, Layer, Layout
from sartor.kernels.expr import TRUE, Kind
from sartor.kernels.generalise import Call, generalise
from sartor.kernels.primitives import Map, Primitive
from sartor.kernels.tensor import Origin, Port
from sartor.ops.lowering import lower
from sartor.ops.nn.recurrence import Recurrence
from sartor.support.errors import UnsupportedError

Launch = TypeVar("Launch", bound=Any)  # a dataclass, whose `pointers` come from `locate`
Form = TypeVar("Form")
Facts = TypeVar("Facts")

_MOST_JUDGED = 4096  # tensors of weights


@dataclass
class _Lowered:
    primitive: Primitive
    calls: dict[Hashable, list[tuple[Call[Any], Any]]] = field(default_factory=dict)


class GeneratingBackend(Backend):
    """Supports whatever has a lowering."""

    takes_strides = True
    fuses = True

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        # By the likeness of layers, until the next link.
        self._objections: dict[Hashable, str | None] = {}
        self._lowered: dict[Hashable, list[_Lowered]] = {}
        self._verdicts: dict[Hashable, bool] = {}

    def check_weights(self, test: Callable[[Array], bool], constant: Constant) -> bool:
        """It remembers, so that a new shape reads no weights."""
        if (verdict := self._verdicts.get((test, constant.key))) is None:
            if len(self._verdicts) >= _MOST_JUDGED:
                self._verdicts.clear()
            verdict = self._verdicts[test, constant.key] = test(constant.array())
        return verdict

    def uses_float16(self, layer: Layer) -> bool:
        """In half precision, a layer keeps float32 if float16 would spoil its weights or masks."""
        return self.precision == "half" and all(
            self.check_weights(_fits_halves, each.constant)
            for each in layer.inputs
            if each.constant and each.type.dtype == np.float32 and each.type.rank > 1
        )

    def objection(self, layer: Layer) -> str | None:
        key = lowering_key(layer)
        try:
            return self._objections[key]
        except KeyError:
            found = self._objections[key] = _objection(layer)
            return found

    def lowered(self, layer: Layer, inputs: list[Layout], outputs: list[Layout]) -> list[_Lowered]:
        """Its constants are placeholders."""
        key = lowering_key(layer, inputs + outputs)
        found = self._lowered.get(key)
        if found is None:
            primitives = lower(without_weights(layer), inputs, outputs)
            found = self._lowered[key] = [_Lowered(each) for each in primitives]
        return found

    def link(self, workloads: Sequence[BackendWorkload], *rest: Any, **named: Any) -> Program:
        self._objections.clear()
        self._lowered.clear()
        return super().link(workloads, *rest, **named)


def _fits_halves(array: Array) -> bool:
    largest, half = np.abs(array).max(initial=0), np.finfo(np.float16)
    return bool(array.size == 1 or largest == 0 or half.smallest_normal <= largest <= half.max)


def _objection(layer: Layer) -> str | None:
    inputs, outputs = (
        [Layout.dense(value.shape) for value in values] for values in (layer.inputs, layer.outputs)
    )
    try:
        lower(layer, inputs, outputs)
    except UnsupportedError as error:
        return str(error)
    return None


class GeneratedWorkload(BackendWorkload):
    """A layer as primitives, whose pointers it can turn into places in buffers."""

    def __init__(
        self,
        backend: GeneratingBackend,
        layer: Layer,
        inputs: Sequence[TensorHandle | None],
        outputs: Sequence[TensorHandle],
    ) -> None:
        super().__init__(layer, inputs, outputs)
        self._backend = backend
        self._rounds = int(layer.inputs[0].shape[0]) if isinstance(layer.op, Recurrence) else 1
        self._device_constants: list[DeviceConstant] = []
        self._alone: Program | None = None

    def run(self, context: Context) -> None:
        if self._alone is None:
            self._alone = self._backend.program([self])
        self._alone.run(context)

    def kernel_calls(
        self,
        layer: Layer,
        schedule: Callable[[Primitive], Iterable[tuple[Form, Facts]]],
        variant: Hashable = None,
    ) -> list[tuple[Call[Form], Facts]]:
        """The kernels that `schedule` makes of the primitives that have something to do.

        The calls hold the layer's weights, so do not keep them. The facts must hold none. Like
        layers share their schedules, unless their `variant`s differ.
        """
        inputs = [
            Layout.dense(value.shape) if handle is None else handle.layout
            for value, handle in zip(layer.inputs, self.inputs, strict=True)
        ]
        constants = [value.constant for value in layer.inputs]

        def filled(origin: Origin) -> Origin:
            source = origin.source
            return (
                origin
                if isinstance(source, Port)
                else replace(origin, source=source.filled(constants))
            )

        calls = []
        for part in self._backend.lowered(layer, inputs, [each.layout for each in self.outputs]):
            if self._is_idle(part.primitive):
                continue
            if (made := part.calls.get(variant)) is None:
                made = [(generalise(form), facts) for form, facts in schedule(part.primitive)]
                part.calls[variant] = made
            calls += [(replace(c, pointers=(*map(filled, c.pointers),)), f) for c, f in made]
        return calls

    def locate(self, origin: Origin) -> tuple[Any, int]:
        """The buffer or slot that a pointer points into, and how many bytes into it."""
        if isinstance(origin.source, Constant):
            self._device_constants.append(self._backend.device_constant(origin.source))
            return self._device_constants[-1].buffer, origin.offset
        handle = self._handle(origin.source)
        return handle.buffer, handle.byte_offset + origin.offset

    def unroll_time_steps(
        self, launches: Sequence[tuple[Launch, Sequence[Origin]]]
    ) -> list[Launch]:
        """In running order. Those whose origins move on come last, and once for each step."""
        once, moving = [], []
        for launch, origins in launches:
            if all(each.step is None for each in origins):
                once.append(launch)
            else:
                steps = (each.step or 0 for each in origins)
                moving.append((launch, list(zip(launch.pointers, steps, strict=True))))
        return once + [
            replace(launch, pointers=tuple((to, at + number * step) for (to, at), step in walks))
            for number in range(self._rounds)
            for launch, walks in moving
        ]

    def _handle(self, port: Port) -> TensorHandle:
        handle = self.outputs[port.slot] if port.is_output else self.inputs[port.slot]
        assert handle is not None
        return handle

    def _is_idle(self, primitive: Primitive) -> bool:
        """Whether it stores nothing, or copies a tensor onto itself."""
        if not isinstance(primitive, Map):
            return False
        store, value = primitive.store, primitive.store.value
        if 0 in primitive.shape:
            return True
        if value.kind is not Kind.LOAD or value.args[1:] != (store.at, TRUE):
            return False
        source, target = value.args[0].payload, store.pointer.payload
        if isinstance(source.source, Constant) or source.step != target.step:
            return False
        shared = self._handle(source.source).shares_buffer(self._handle(target.source))
        return shared and self.locate(source)[1] == self.locate(target)[1]
