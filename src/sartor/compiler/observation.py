"""Reports a model's work to the debug callback and to the profiler."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from sartor.backends.handles import Context, TensorHandle
from sartor.backends.interface import Backend, BackendWorkload, Program, Timing
from sartor.compiler.assignment import Transfer
from sartor.compiler.memory.copying import download
from sartor.ir import Array, Layer, Op, Quantization, TensorInfo, Value
from sartor.ir.substitution import substituted, symbols_in
from sartor.ops.base import result_count
from sartor.ops.fused import Fused
from sartor.support.errors import InputError
from sartor.support.profiler import Event, Phase, Profiler, WorkloadInfo, new_inference


@dataclass(frozen=True, eq=False)
class LayerOutput:
    """One output of one layer, as a debug callback receives it. The callback may keep the array."""

    guid: int
    name: str
    op: str
    slot: int
    array: Array
    quantization: Quantization | None


DebugCallback = Callable[[LayerOutput], object]


class PlanObserver(Profiler, ABC):
    """A profiler to which the compiler also shows each layer that it plans.

    A profiler's events describe a layer only by names and types. The tools that explain a model
    need the layer itself and its workload.
    """

    @abstractmethod
    def layer_planned(self, layer: Layer, workload: BackendWorkload, backend: Backend) -> None:
        """Is called in execution order, for every layer but the transfers between memories."""


def checked_debug(debug: DebugCallback | None) -> DebugCallback | None:
    if debug is not None and not callable(debug):
        raise InputError(f"debug must be a function or None, not {debug!r}")
    return debug


def checked_profiler(profiler: Profiler | None) -> Profiler | None:
    if not isinstance(profiler, Profiler | None):
        raise InputError(f"profiler must be a sartor.Profiler or None, not {profiler!r}")
    return profiler


def report_output(debug: DebugCallback, info: WorkloadInfo, slot: int, array: Array) -> None:
    debug(LayerOutput(info.guid, info.name, info.op, slot, array, info.outputs[slot].quantization))


class DebugProgram(Program):
    """Runs after one workload, and passes copies of its outputs to the debug callback."""

    def __init__(
        self,
        backend: Backend,
        op: Op,
        outputs: Sequence[TensorHandle],
        info: WorkloadInfo,
        debug: DebugCallback,
    ) -> None:
        super().__init__(())
        self._backend, self._outputs = backend, tuple(outputs[: result_count(op)])
        self._info, self._debug = info, debug
        self.symbols = tuple(symbols_in(self._outputs))

    def run(self, context: Context) -> None:
        for slot, handle in enumerate(substituted(self._outputs, context.sizes)):
            report_output(self._debug, self._info, slot, download(self._backend, context, handle))

    def timed(self, context: Context) -> list[Timing]:
        self.run(context)
        return []


def describe(guid: int, layer: Layer, backend: Backend | None) -> WorkloadInfo:
    """Describes a layer for the profiler and the debug callback.

    A transfer has no back end, so it is listed under the device that it copies to or from.
    """
    op = layer.op
    tensors = _infos(layer.inputs), _infos(layer.outputs)
    if backend is None:
        assert isinstance(op, Transfer)
        return WorkloadInfo(guid, layer.name, op.name, op.device.name, None, *tensors)
    fused = tuple(step.op for step in op.steps) if isinstance(op, Fused) else ()
    descriptor = next((each for each in fused if each.name == op.name), op)
    return WorkloadInfo(guid, layer.name, op.name, backend.name, descriptor, *tensors, fused)


def _infos(values: Sequence[Value]) -> tuple[TensorInfo, ...]:
    return tuple(
        TensorInfo(each.name, each.shape, each.type.dtype, each.type.quantization)
        for each in values
    )


def device_time(timings: Sequence[Timing]) -> int | None:
    """Returns the total time on devices in nanoseconds, or None if no workload ran on one."""
    times = [each.device_ns for each in timings if each.device_ns is not None]
    return sum(times) if times else None


def record(
    profiler: Profiler | None,
    phase: Phase,
    info: WorkloadInfo | None,
    start_ns: int,
    device_ns: int | None = None,
    inference: int | None = None,
) -> None:
    """Records an event that began at `start_ns` and ends now, if there is a profiler."""
    if profiler is not None:
        duration = time.monotonic_ns() - start_ns
        profiler.record(Event(phase, info, start_ns, duration, device_ns, inference))


def record_run(
    profiler: Profiler, timings: Sequence[tuple[WorkloadInfo, Timing]], start_ns: int
) -> None:
    """Records an event for each workload of a run that ends now, and one for the whole."""
    duration, number = time.monotonic_ns() - start_ns, new_inference()
    for info, t in timings:
        profiler.record(Event(Phase.EXECUTE, info, t.start_ns, t.duration_ns, t.device_ns, number))
    on_device = device_time([timing for _, timing in timings])
    profiler.record(Event(Phase.EXECUTE, None, start_ns, duration, on_device, number))


@contextmanager
def recording(profiler: Profiler | None, phase: Phase, info: WorkloadInfo | None) -> Iterator[None]:
    """Records the time that the `with` block takes as one event."""
    start = time.monotonic_ns()
    yield
    record(profiler, phase, info, start)
