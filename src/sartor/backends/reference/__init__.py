"""The back end that runs each operator's NumPy reference. Tests compare the others with it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from sartor.backends.handles import HOST, Context, TensorHandle
from sartor.backends.interface import Backend, BackendWorkload
from sartor.ir import Layer, Layout
from sartor.support import limits
from sartor.support.errors import InputError


class ReferenceBackend(Backend):
    """Supports every layer, and runs each one by itself, without fusion."""

    name = "reference"
    takes_strides = True

    @property
    def description(self) -> str:
        return f"NumPy {np.__version__}"

    @property
    def identity(self) -> object:
        return ()

    def objection(self, layer: Layer) -> str | None:
        return None

    def workload(
        self, layer: Layer, inputs: Sequence[TensorHandle | None], outputs: Sequence[TensorHandle]
    ) -> BackendWorkload:
        return ReferenceWorkload(self, layer, inputs, outputs)


class ReferenceWorkload(BackendWorkload):
    """Calls the operator's `evaluate`, under the limits that were in force when it was made."""

    def __init__(
        self,
        backend: Backend,
        layer: Layer,
        inputs: Sequence[TensorHandle | None],
        outputs: Sequence[TensorHandle],
    ) -> None:
        super().__init__(layer, inputs, outputs)
        self._types = [value.type for value in layer.outputs]
        self._limits = limits.current()
        self._constants = {
            slot: (backend.device_constant(value.constant), value.type)
            for slot, value in enumerate(layer.inputs)
            if value.constant is not None
        }

    def run(self, context: Context) -> None:
        if all(each.size == 0 for each in self._types):
            return
        handles = [handle or self._constant(slot) for slot, handle in enumerate(self.inputs)]
        try:
            with limits.enforced(self._limits):
                results = self.op.evaluate([context.array(each) for each in handles], self._types)
        except InputError as error:
            raise InputError(f"{self}: {error}") from None
        for handle, result in zip(self.outputs, results, strict=True):
            assert result.shape == handle.shape, f"the reference of {self} has the wrong shape"
            HOST.write(context, handle, result)

    def _constant(self, slot: int) -> TensorHandle:
        constant, type = self._constants[slot]
        return TensorHandle(constant.buffer, type.dtype, Layout.dense(type.shape))
