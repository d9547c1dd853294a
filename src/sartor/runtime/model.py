"""A loaded model, and running it."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from sartor.backends.contract import Backend
from sartor.backends.handles import HOST
from sartor.frontends.parsed import ParsedModel, Part
from sartor.ir import Shape, TensorInfo
from sartor.runtime import signature
from sartor.runtime.arena import Arena
from sartor.runtime.inference import Inference
from sartor.runtime.observation import DebugCallback, checked_profiler
from sartor.runtime.options import precision_of
from sartor.runtime.planning import WorkingMemory
from sartor.runtime.preprocessing import Preprocessed
from sartor.runtime.signature import Arrays, Shapes, plain_arrays
from sartor.runtime.snapshots import NO_SNAPSHOTS, Snapshots
from sartor.runtime.specialisation import Placement
from sartor.runtime.stages import Stage, Stages
from sartor.runtime.state import State
from sartor.runtime.stream import Stream
from sartor.support.errors import InputError, ModelError
from sartor.support.limits import out_of_memory
from sartor.support.profiler import Profiler

if TYPE_CHECKING:
    from concurrent.futures import Future

    from sartor.runtime.pickling import Recipe


class Model:
    """A loaded model, made by `load`. Its methods are safe to call from several threads."""

    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    _recipe: Recipe  # from `load`

    def __init__(
        self,
        parsed: ParsedModel,
        backends: Sequence[Backend],
        shapes: Shapes,
        outputs: Sequence[str] | None,
        debug: DebugCallback | None = None,
        profiler: Profiler | None = None,
        seed: int | None = None,
        snapshots: Snapshots = NO_SNAPSHOTS,
    ) -> None:
        self.profiler = profiler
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
        self._variables, self._seed = parsed.variables, seed
        self._kept_as = self._input_names + [each.name for each in self._variables]
        self._state = State(self._variables, seed)
        snapshots = snapshots.narrowed([info.shape for info in self.inputs], self._names)
        self._stages = Stages(backends, debug, snapshots)
        self._latest: Collection[Stage] = []
        self._idle: list[WorkingMemory] = []

        if not is_open:
            self.prepare({})
        settled = next((stage.ready for stage in self._latest if stage.cut is None), None)
        left = settled and [shape for shape, _ in settled.outputs[len(self._names) :]]
        if settled is None or left != parsed.initial_shapes():
            infer = functools.partial(signature.infer_outputs, parsed, self.inputs, self._names)
            self.outputs = snapshots.remembered("outputs", infer)
            return
        self.outputs = tuple(
            TensorInfo(name, each.shape, each.dtype, each.quantization)
            for name, each in zip(self._names, settled.output_types.values(), strict=False)
        )
        self._parsed = None  # no other shapes can come, so the file's copy of the weights may go

    @property
    def placement(self) -> tuple[Placement, ...]:
        """Where each layer runs, for the latest shapes. Empty until there have been any.

        Where data decides shapes or branches, it has the parts that the latest run went through.
        """
        return tuple(each for stage in self._latest for each in stage.ready.placement)

    @property
    def arenas(self) -> tuple[Arena, ...]:
        """The working memory of one inference at the latest shapes, for each kind of memory."""
        each_stage = [stage.ready.plan.arenas.values() for stage in self._latest]
        return tuple(max(kind, key=lambda a: a.nbytes) for kind in zip(*each_stage, strict=True))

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
        sizes = (*self._batched(list(given.values())), *(a.shape for a in self._state.arrays))
        self._stages.may_store += 1
        self._latest = (self._specialise(sizes),)

    def run(self, inputs: Arrays, out: Arrays | None = None) -> dict[str, Any]:
        """One inference, on a dict by name, a list in order, or one array.

        Outputs go into the arrays of `out`, given likewise, or else into new ones. Those are on the
        OpenCL device if an input is.
        """
        if not self._variables:
            return self._run(inputs, out, self._state)
        with self._state.lock:
            return self._run(inputs, out, self._state)

    def run_async(self, inputs: Arrays, out: Arrays | None = None) -> Future[dict[str, Any]]:
        """Starts `run` on another thread. Leave the arrays alone until the future is done."""
        from sartor.runtime.background import executor  # it is slow to import

        # A caller may well fill the same dict or list anew for the next frame.
        inputs, out = (x.copy() if isinstance(x, dict | list) else x for x in (inputs, out))
        return executor().submit(self.run, inputs, out)

    def stream(self, carry: Mapping[str, str] | None = None) -> Stream:
        """A sequence of runs with a state of its own. It shares the weights and kernels.

        `carry` maps the names of outputs to those of the inputs that they feed in the next run.
        """
        return Stream(self, {} if carry is None else carry)

    def reset_state(self) -> None:
        """Drops all that lasts from one run to the next, so the next run is as the first."""
        self._state.reset()
        self._idle.clear()

    def __reduce__(self) -> Any:
        with self._state.lock:
            return self._recipe.portable().load, (), {"variables": self._state.arrays}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._state.arrays = state["variables"]

    def _run(self, inputs: Arrays, out: Arrays | None, state: State) -> dict[str, Any]:
        arrays = plain_arrays(self._input_names, self._dtypes, inputs)
        is_plain = arrays is not None and out is None and self._profiler is None
        if arrays is None:
            arrays = signature.checked_arrays(self.inputs, inputs)
        arrays += state.arrays
        shapes = tuple([array.shape for array in arrays])
        if self._frames:
            shapes = self._batched(list(shapes))
        stage = self._stages.find(shapes) or self._specialise(shapes)
        try:
            memory = self._idle.pop()
        except IndexError:
            memory = WorkingMemory()
        context = memory.context
        try:
            if is_plain and stage.cut is None and not stage.keys:
                self._latest, ready = (stage,), stage.ready
                results = [np.empty(shape, dtype) for shape, dtype in ready.outputs]
                context.buffers = memory.buffers(ready.plan) + arrays + results
                for program in ready.programs:
                    program.run(context)
            else:
                tensors = dict(zip(self._kept_as, arrays, strict=True))
                run = Inference(self._stages, memory, self._device, self._profiler, state.draw)
                if is_plain:
                    results = run.plainly(stage, tensors)
                else:
                    results = run.fully(stage, tensors, signature.listed_outputs(self._names, out))
                self._latest = run.visited
        except MemoryError as error:
            raise out_of_memory(error) from None
        finally:
            context.buffers = []
            self._idle.append(memory)
        if self._variables:
            state.arrays = results[len(self._names) :]
        return dict(zip(self._names, results))  # noqa: B905 - `strict` is slow

    def _batched(self, shapes: list[Any]) -> tuple[Any, ...]:
        """A frame may come without its batch axis, and a grey one without its channels too."""
        for number in self._frames:
            if len(shapes[number]) == 2:
                shapes[number] = (*shapes[number], 1)
            if len(shapes[number]) == 3:
                shapes[number] = (1, *shapes[number])
        return tuple(shapes)

    def _specialise(self, shapes: tuple[Shape, ...]) -> Stage:
        """The shapes of the variables follow those of the inputs."""
        of_inputs = shapes[: len(self.inputs)]
        opened = [*signature.opened(self.inputs, of_inputs), *shapes[len(self.inputs) :]]

        parsed, names, are_callers = self._parsed, self._names, self._callers_shapes

        def begin() -> Part:  # a stage may keep it, so it must not hold the model
            assert parsed is not None
            try:
                return parsed.begin(opened, names)
            except ModelError as error:
                if not are_callers:
                    raise
                given = " and ".join(str(list(shape)) for shape in of_inputs)
                raise InputError(f"the model does not take shape {given}: {error}") from None

        return self._stages.make(shapes, begin, self._profiler, is_first=True)
