"""What a back end provides: workloads for the layers that it supports, linked into programs."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from sartor.backends.handles import HOST, Context, Memory, TensorHandle
from sartor.ir import Array, Constant, Layer, Layout


@dataclass(frozen=True)
class Options:
    threads: int = 1
    device: str | int | None = None


class Workload(ABC):
    """A layer bound to its tensors: checked and prepared once, and run often."""

    def __init__(
        self, layer: Layer, inputs: Sequence[TensorHandle | None], outputs: Sequence[TensorHandle]
    ) -> None:
        """An input's handle is None where the layer has a constant."""
        self.name = layer.name
        self.op = layer.op
        self.inputs = tuple(inputs)
        self.outputs = tuple(outputs)

    @abstractmethod
    def run(self, context: Context) -> None:
        """Computes the outputs, or queues that work on the context's device."""

    def __repr__(self) -> str:
        return f"{self.op.name} {self.name!r}" if self.name else self.op.name


class Program:
    """Workloads of one back end that run one after the other."""

    def __init__(self, workloads: Sequence[Workload]) -> None:
        self.workloads = tuple(workloads)

    def run(self, context: Context) -> None:
        for workload in self.workloads:
            workload.run(context)


@dataclass(frozen=True, eq=False)
class Resident:
    """A constant in a back end's memory. It is freed with the last workload that holds it."""

    buffer: Any


class Backend(ABC):
    """One way to run layers. Each model has its own instance, for all of its specialisations."""

    name: ClassVar[str]
    memory: Memory = HOST
    # Whether its workloads take any strides. If not, they get dense tensors of their own.
    takes_strides: ClassVar[bool] = False
    # Whether it wants neighbouring layers that it supports as one `Fused` layer.
    fuses: ClassVar[bool] = False

    def __init__(self, options: Options) -> None:
        """Raises BackendError, saying what to install, if it cannot start."""
        self.options = options
        self._residents: weakref.WeakValueDictionary[object, Resident]
        self._residents = weakref.WeakValueDictionary()

    @property
    def description(self) -> str:
        """The device that it runs on, in a few words."""
        return self.name

    @abstractmethod
    def objection(self, layer: Layer) -> str | None:
        """Why it cannot run this layer, or None if it can."""

    @abstractmethod
    def workload(
        self, layer: Layer, inputs: Sequence[TensorHandle | None], outputs: Sequence[TensorHandle]
    ) -> Workload:
        """For a layer that it has no objection to."""

    def link(self, workloads: Sequence[Workload]) -> Program:
        """Finishes any compiling, so that the program's first run does not wait."""
        return Program(workloads)

    def resident(self, constant: Constant) -> Resident:
        """The constant, dense in this back end's memory. Equal constants share one copy."""
        found = self._residents.get(constant.key)
        if found is None:
            found = self._residents[constant.key] = Resident(self.upload(constant.array()))
        return found

    def upload(self, array: Array) -> Any:
        """A new buffer that holds `array`, ready for any context."""
        buffer = self.memory.allocate(array.nbytes)
        handle = TensorHandle(buffer, array.dtype, Layout.dense(array.shape))
        self.memory.write(Context(), handle, np.asarray(array, order="C"))
        return buffer
