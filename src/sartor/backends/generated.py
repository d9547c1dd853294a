"""What the back ends that generate kernels have in common."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

from sartor.backends.contract import Backend, BackendWorkload, Program, Resident
from sartor.backends.handles import Context, TensorHandle
from sartor.ir import Constant, Layer, Layout
from sartor.kernels.expr import TRUE, Kind
from sartor.kernels.primitives import Map, Primitive
from sartor.kernels.tensor import Origin, Port
from sartor.ops.lowering import lower
from sartor.ops.recurrence import Recurrence
from sartor.support.errors import UnsupportedError

Launch = TypeVar("Launch", bound=Any)  # a dataclass, whose `pointers` come from `locate`


class GeneratingBackend(Backend):
    """Supports whatever has a lowering."""

    takes_strides = True
    fuses = True

    def objection(self, layer: Layer) -> str | None:
        inputs, outputs = (
            [Layout.dense(value.shape) for value in values]
            for values in (layer.inputs, layer.outputs)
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
        backend: Backend,
        layer: Layer,
        inputs: Sequence[TensorHandle | None],
        outputs: Sequence[TensorHandle],
    ) -> None:
        super().__init__(layer, inputs, outputs)
        self._backend = backend
        self._rounds = int(layer.inputs[0].shape[0]) if isinstance(layer.op, Recurrence) else 1
        self._residents: list[Resident] = []
        self._alone: Program | None = None

    def run(self, context: Context) -> None:
        if self._alone is None:
            self._alone = self._backend.program([self])
        self._alone.run(context)

    def primitives(self, layer: Layer) -> list[Primitive]:
        """Those that have something to do. They hold the layer's weights, so do not keep them."""
        inputs = [
            Layout.dense(value.shape) if handle is None else handle.layout
            for value, handle in zip(layer.inputs, self.inputs, strict=True)
        ]
        lowered = lower(layer, inputs, [handle.layout for handle in self.outputs])
        return [each for each in lowered if not self._is_idle(each)]

    def locate(self, origin: Origin) -> tuple[Any, int]:
        """The buffer or slot that a pointer points into, and how many bytes into it."""
        if isinstance(origin.source, Constant):
            self._residents.append(self._backend.resident(origin.source))
            return self._residents[-1].buffer, origin.offset
        handle = self._handle(origin.source)
        return handle.buffer, handle.byte_offset + origin.offset

    def repeated(self, launches: Sequence[tuple[Launch, Sequence[Origin]]]) -> list[Launch]:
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
