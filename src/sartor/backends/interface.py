"""What a back end provides: workloads for the layers that it supports, linked into programs."""

from __future__ import annotations

import math
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from sartor.backends.handles import HOST, Context, Memory, TensorHandle
from sartor.ir import Array, Constant, Graph, Layer
from sartor.support.profiler import new_guid


@dataclass(frozen=True)
class Options:
    threads: int = 1
    device: Any = None  # an index, part of a name, or PyOpenCL's context or queue
    precision: str = "single"  # or "half": float16 arithmetic, on a device that has it
    cores: tuple[int, ...] = ()  # to keep the cpu back end's threads on
    spin: bool = True
    tuning: str | None = None  # or "rapid" or "exhaustive": time kernels, and keep the fastest


class BackendWorkload(ABC):
    """A layer bound to its tensors: checked and prepared once, and run often.

    Its handles name slots, whose buffers each run brings. So it holds no address, several threads
    may run it at once, and a tensor is replaced without its knowing.
    """

    scratch_bytes = 0  # the most that it asks of `Context.scratch`

    def __init__(
        self, layer: Layer, inputs: Sequence[TensorHandle | None], outputs: Sequence[TensorHandle]
    ) -> None:
        """An input's handle is None where the layer has a constant."""
        self.guid = new_guid()
        self.name = layer.name
        self.op = layer.op
        self.inputs = tuple(inputs)
        self.outputs = tuple(outputs)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, guid=new_guid())

    def configure(self) -> None:  # noqa: B027
        """Called once, when memory has been planned and before the first run."""

    @abstractmethod
    def run(self, context: Context) -> None:
        """Computes the outputs, or queues that work on the context's device."""

    def __repr__(self) -> str:
        return f"{self.op.name} {self.name!r}" if self.name else self.op.name


@dataclass(frozen=True)
class Timing:
    """One run of one workload, on the clock of `time.monotonic_ns`."""

    start_ns: int
    duration_ns: int
    device_ns: int | None = None


class Program:
    """Workloads of one back end that run one after the other."""

    def __init__(self, workloads: Sequence[BackendWorkload]) -> None:
        self.workloads = tuple(workloads)
        self.scratch_bytes = max((each.scratch_bytes for each in workloads), default=0)

    def run(self, context: Context) -> None:
        for workload in self.workloads:
            workload.run(context)

    def bound(self, context: Context, first: list[Any]) -> Callable[[list[Any]], None]:
        """`run`, made ready for many calls. Each gives the buffers that follow the `first`."""

        def call(rest: list[Any]) -> None:
            context.buffers = first + rest
            try:
                self.run(context)
            finally:
                context.buffers = []

        return call

    def timed(self, context: Context) -> list[Timing]:
        """Runs, and gives a timing for each workload."""
        timings = []
        for workload in self.workloads:
            start = time.monotonic_ns()
            workload.run(context)
            timings.append(Timing(start, time.monotonic_ns() - start))
        return timings


@dataclass(frozen=True, eq=False)
class DeviceConstant:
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
    # From this size on, it runs convolutions and pools in turns, with a `Band` between two.
    least_banded_bytes: float = math.inf
    # What it multiplies floats in. It is "half" only if that was asked for and the device has it.
    precision: str = "single"

    def __init__(self, options: Options) -> None:
        """Raises BackendError, saying what to install, if it cannot start."""
        self.options = options
        self._device_constants: weakref.WeakValueDictionary[object, DeviceConstant]
        self._device_constants = weakref.WeakValueDictionary()
        self.adopt: Callable[[Any], Any] | None = None  # may swap a new buffer for an equal one

    @property
    def description(self) -> str:
        """The device that it runs on, in a few words."""
        return self.name

    @property
    def queue(self) -> Any:
        """A PyOpenCL queue on which callers can make arrays for it, if it takes such."""
        return None

    @property
    def identity(self) -> object:
        """All that its programs depend on, as `repr` shows it. None if they cannot be pickled."""
        return None

    @abstractmethod
    def objection(self, layer: Layer) -> str | None:
        """Why it cannot run this layer, or None if it can."""

    def adapt(self, graph: Graph, own: Collection[Layer]) -> dict[Layer, Layer]:
        """May rewrite its own layers after fusion. Gives each new one with one it replaces."""
        return {}

    @abstractmethod
    def workload(
        self, layer: Layer, inputs: Sequence[TensorHandle | None], outputs: Sequence[TensorHandle]
    ) -> BackendWorkload:
        """For a layer that it has no objection to."""

    def link(
        self,
        workloads: Sequence[BackendWorkload],
        around: Callable[[BackendWorkload], AbstractContextManager[object]] = nullcontext,
    ) -> Program:
        """Configures each workload, inside `around` it, and makes a program of them."""
        for workload in workloads:
            with around(workload):
                workload.configure()
        return self.program(workloads)

    def program(self, workloads: Sequence[BackendWorkload]) -> Program:
        """Of configured workloads. It finishes any compiling, so that no run waits for that."""
        return Program(workloads)

    def device_constant(self, constant: Constant) -> DeviceConstant:
        """The constant, dense in this back end's memory. Equal constants share one copy."""
        found = self._device_constants.get(constant.key)
        if found is None:
            buffer = self.upload(constant.array())
            found = DeviceConstant(buffer if self.adopt is None else self.adopt(buffer))
            self._device_constants[constant.key] = found
        return found

    def weights(self) -> list[Any]:
        """The buffers of its residents."""
        return [each.buffer for each in self._device_constants.values()]

    def upload(self, array: Array) -> Any:
        """A new buffer that holds `array`, ready for any context."""
        handle = self.memory.dense(array.shape, array.dtype)
        self.memory.write(Context(), handle, np.asarray(array, order="C"))
        return handle.buffer
