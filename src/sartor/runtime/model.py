"""Loading a model and running it."""

from __future__ import annotations

import os
import threading
import time
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from sartor.backends import start
from sartor.backends.contract import Backend
from sartor.backends.handles import HOST, Context
from sartor.frontends import parse
from sartor.frontends.network import Network
from sartor.frontends.parsed import ParsedModel
from sartor.ir import Shape, TensorInfo
from sartor.runtime import signature
from sartor.runtime.arena import Arena
from sartor.runtime.exchange import Exchange
from sartor.runtime.observation import (
    DebugCallback,
    checked_debug,
    checked_profiler,
    device_time,
    record,
)
from sartor.runtime.options import checked_options, precision_of, warn_if_not_half
from sartor.runtime.planning import WorkingMemory
from sartor.runtime.preprocessing import Preprocess, Preprocessed
from sartor.runtime.signature import Arrays, Shapes
from sartor.runtime.specialisation import Boundary, Placement, Specialisation
from sartor.support.errors import InputError, ModelError
from sartor.support.profiler import Event, Phase, Profiler, new_inference

if TYPE_CHECKING:
    from concurrent.futures import Future

DEFAULT_BACKENDS = ("cpu", "reference")
MOST_SPECIALISATIONS = 256  # beyond these, the one that was made first is dropped
_CONTIGUOUS_AND_ALIGNED = 0x101  # among an array's flags, as in NumPy's C interface

Source = str | os.PathLike[str] | bytes | Network | ParsedModel


def load(
    source: Source,
    *,
    backends: Sequence[str] | None = None,
    threads: int | None = None,
    device: Any = None,
    precision: str = "single",
    cores: Iterable[int] | None = None,
    spin: bool = True,
    shapes: Shapes | None = None,
    outputs: Sequence[str] | None = None,
    preprocess: Preprocess | Mapping[str, Preprocess] | None = None,
    debug: DebugCallback | None = None,
    profiler: Profiler | None = None,
) -> Model:
    """Reads a TFLite or ONNX model, or a `Network`, and compiles it if its input shapes are fixed.

    `backends` are in order of preference. `threads` defaults to the cores that the process may
    use. `device` picks an OpenCL device by name or index. `shapes` overrides the file's input
    shapes, and `outputs` names the tensors to return in place of the file's outputs.
    `preprocess` makes image inputs take uint8 frames. `debug` is called with every layer's output,
    and `profiler` records events from the load on. `precision="half"` multiplies in float16 where
    the processor can. `cores` pins the threads, and `spin=False` lets them sleep at once.
    """
    names = DEFAULT_BACKENDS if backends is None else _listed(backends, "backends")
    options = checked_options(threads, device, precision, cores, spin)
    parsed = parsed_source(source, needs_outputs=outputs is None)
    started = [start(name, options) for name in names]
    warn_if_not_half(started)
    return Model(
        parsed if preprocess is None else Preprocessed(parsed, preprocess),
        started,
        shapes or {},
        None if outputs is None else _listed(outputs, "outputs"),
        checked_debug(debug),
        profiler,
    )


def parsed_source(source: Source, needs_outputs: bool = True) -> ParsedModel:
    if isinstance(source, Network):
        return source._recording(needs_outputs)
    return source if isinstance(source, ParsedModel) else parse(source)


def _listed(names: Sequence[str], what: str) -> list[str]:
    listed = [names] if isinstance(names, str) else list(dict.fromkeys(names))
    if not listed:
        raise InputError(f"{what} must name at least one")
    return listed


class Model:
    """A loaded model, made by `load`. Its methods are safe to call from several threads."""

    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]

    def __init__(
        self,
        parsed: ParsedModel,
        backends: Sequence[Backend],
        shapes: Shapes,
        outputs: Sequence[str] | None,
        debug: DebugCallback | None = None,
        profiler: Profiler | None = None,
    ) -> None:
        self._debug, self.profiler = debug, profiler
        self._frames = list(parsed.frames) if isinstance(parsed, Preprocessed) else []
        overrides = signature.shapes_by_name(parsed.inputs, shapes)
        given = self._batched([overrides.get(info.name, info.shape) for info in parsed.inputs])
        self.inputs = tuple(
            replace(info, shape=shape) for info, shape in zip(parsed.inputs, given, strict=True)
        )
        self._names = list(outputs or dict.fromkeys(info.name for info in parsed.outputs))
        self._parsed: ParsedModel | None = parsed
        is_open = any(signature.is_open(info) for info in self.inputs)
        self._callers_shapes = is_open or self.inputs != parsed.inputs
        self._backends = backends
        self._device = next((each for each in backends if each.memory is not HOST), None)
        self._input_names = [info.name for info in self.inputs]
        self._dtypes = [info.dtype for info in self.inputs]
        self._specialisations: OrderedDict[tuple[Shape, ...], Specialisation] = OrderedDict()
        self._specialising = threading.Lock()
        self._latest: Specialisation | None = None
        self._idle: list[WorkingMemory] = []

        if is_open:
            self.outputs = signature.infer_outputs(parsed, self.inputs, self._names)
            return
        self.prepare({})
        assert self._latest is not None
        self.outputs = tuple(
            TensorInfo(name, each.shape, each.dtype, each.quantization)
            for name, each in self._latest.output_types.items()
        )
        self._parsed = None  # no other shapes can come, so the file's copy of the weights may go

    @property
    def placement(self) -> tuple[Placement, ...]:
        """Where each layer runs, for the latest shapes. Empty until there have been any."""
        return () if self._latest is None else self._latest.placement

    @property
    def arenas(self) -> tuple[Arena, ...]:
        """The working memory of one inference at the latest shapes, for each kind of memory."""
        return () if self._latest is None else tuple(self._latest.plan.arenas.values())

    @property
    def precision(self) -> str:
        """What floats are multiplied in: "half" only if asked for, and the device has it."""
        return precision_of(self._backends)

    @property
    def queue(self) -> Any:
        """A PyOpenCL queue on which to make arrays for this model, or None without `opencl`."""
        return None if self._device is None else self._device.queue

    @property
    def profiler(self) -> Profiler | None:
        """Where events go. It may be set, or set to None, at any time."""
        return self._profiler

    @profiler.setter
    def profiler(self, profiler: Profiler | None) -> None:
        self._profiler = checked_profiler(profiler)

    def prepare(self, shapes: Shapes) -> None:
        """Compiles for these input shapes now. Inputs of fixed shape may be left out."""
        given = {info.name: info.shape for info in self.inputs}
        given |= signature.shapes_by_name(self.inputs, shapes)
        self._specialise(self._batched(list(given.values())))

    def run(self, inputs: Arrays, out: Arrays | None = None) -> dict[str, Any]:
        """One inference, on a dict by name, a list in order, or one array.

        Outputs go into the arrays of `out`, given likewise, or else into new ones. Those are on the
        OpenCL device if an input is.
        """
        arrays = self._plain(inputs)
        is_plain = arrays is not None and out is None and self._profiler is None
        if arrays is None:
            arrays = signature.checked_arrays(self.inputs, inputs)
        shapes = tuple([array.shape for array in arrays])
        if self._frames:
            shapes = self._batched(list(shapes))
        ready = self._latest = self._specialisations.get(shapes) or self._specialise(shapes)
        try:
            memory = self._idle.pop()
        except IndexError:
            memory = WorkingMemory()
        context = memory.context
        try:
            buffers = memory.buffers(ready.plan)
            if is_plain:
                results = [np.empty(shape, dtype) for shape, dtype in ready.outputs]
                context.buffers = buffers + arrays + results
                for program in ready.programs:
                    program.run(context)
            else:
                results = self._run_fully(ready, context, buffers, arrays, out)
        finally:
            context.buffers = []
            self._idle.append(memory)
        return dict(zip(self._names, results))  # noqa: B905 - `strict` is slow

    def run_async(self, inputs: Arrays, out: Arrays | None = None) -> Future[dict[str, Any]]:
        """Starts `run` on another thread. Leave the arrays alone until the future is done."""
        from sartor.runtime.background import executor  # it is slow to import

        # A caller may well fill the same dict or list anew for the next frame.
        inputs, out = (x.copy() if isinstance(x, dict | list) else x for x in (inputs, out))
        return executor().submit(self.run, inputs, out)

    def _plain(self, inputs: Arrays) -> list[Any] | None:
        """The arrays in order, if kernels can take them as they are. Every run passes through."""
        kind = type(inputs)
        if kind is np.ndarray:
            arrays = [inputs]
        elif kind is dict and len(inputs) == len(self._dtypes):
            arrays = [*map(inputs.get, self._input_names)]  # type: ignore[union-attr]
        elif kind is list or kind is tuple:
            arrays = [*inputs]
        else:
            return None
        if len(arrays) != len(self._dtypes):
            return None
        for array, dtype in zip(arrays, self._dtypes):  # noqa: B905
            if type(array) is not np.ndarray or array.dtype != dtype:
                return None
            if ~array.flags.num & _CONTIGUOUS_AND_ALIGNED:
                return None
        return arrays

    def _run_fully(
        self,
        ready: Specialisation,
        context: Context,
        buffers: list[Any],
        arrays: Sequence[Any],
        out: Arrays | None,
    ) -> list[Any]:
        profiler, begun = self._profiler, time.monotonic_ns()
        exchange = Exchange(ready, self._device, context, buffers)
        exchange.take_inputs(self._input_names, arrays)
        results = exchange.take_outputs(self._names, signature.listed_outputs(self._names, out))
        if profiler is None:
            ready.run(context)
            exchange.complete()
            return results
        timings, inference = ready.timed(context), new_inference()
        exchange.complete()
        duration = time.monotonic_ns() - begun
        for info, t in timings:
            profiler.record(
                Event(Phase.EXECUTE, info, t.start_ns, t.duration_ns, t.device_ns, inference)
            )
        on_device = device_time([timing for _, timing in timings])
        profiler.record(Event(Phase.EXECUTE, None, begun, duration, on_device, inference))
        return results

    def _batched(self, shapes: list[Any]) -> tuple[Any, ...]:
        """A frame may come without its batch axis, and a grey one without its channels too."""
        for number in self._frames:
            if len(shapes[number]) == 2:
                shapes[number] = (*shapes[number], 1)
            if len(shapes[number]) == 3:
                shapes[number] = (1, *shapes[number])
        return tuple(shapes)

    def reset_state(self) -> None:
        """Drops all that lasts from one run to the next, so the next run is as the first."""
        self._idle.clear()

    def _specialise(self, shapes: tuple[Shape, ...]) -> Specialisation:
        opened = signature.opened(self.inputs, shapes)
        with self._specialising:
            if shapes not in self._specialisations:
                assert self._parsed is not None
                begun, profiler = time.monotonic_ns(), self._profiler
                try:
                    graph = self._parsed.build(opened, self._names)
                except ModelError as error:
                    if not self._callers_shapes:
                        raise
                    given = " and ".join(str(list(shape)) for shape in shapes)
                    raise InputError(f"the model does not take shape {given}: {error}") from None
                made = Specialisation(graph, self._backends, Boundary(), self._debug, profiler)
                record(profiler, Phase.LOAD, None, begun)
                self._specialisations[shapes] = made
                if len(self._specialisations) > MOST_SPECIALISATIONS:
                    self._specialisations.popitem(last=False)
            self._latest = self._specialisations[shapes]
            return self._latest
