"""All that an open model holds, and how it runs."""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import starmap
from typing import TYPE_CHECKING, Any

import numpy as np

from sartor.backends.handles import HOST
from sartor.backends.interface import Backend
from sartor.compiler.observation import DebugCallback
from sartor.frontends.importer.parsed import ParsedModel, Part
from sartor.ir import Shape, TensorInfo
from sartor.runtime import signature
from sartor.runtime.cache.snapshots import Snapshots
from sartor.runtime.execution.arena_pool import ArenaPool
from sartor.runtime.execution.inference import Inference
from sartor.runtime.execution.shortcut import Shortcut, no_shortcut, shortcut
from sartor.runtime.execution.stages import Stage, Stages
from sartor.runtime.preprocessing import Preprocessed
from sartor.runtime.signature import Arrays, Shapes, plain_arrays
from sartor.runtime.state import State
from sartor.support import forks
from sartor.support.errors import InputError, ModelError
from sartor.support.limits import out_of_memory
from sartor.support.profiler import Profiler

if TYPE_CHECKING:
    from sartor.runtime.pickling import Recipe

_shape_of = operator.attrgetter("shape")


class Engine:
    """Only its model and the runs under way refer to it, and nothing in it refers back.

    So it is freed, with its code, threads and memory, when the last of those lets go.
    """

    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    recipe: Recipe  # from `load`

    def __init__(
        self,
        parsed: ParsedModel,
        backends: Sequence[Backend],
        shapes: Shapes,
        outputs: Sequence[str] | None,
        debug: DebugCallback | None,
        profiler: Profiler | None,
        seed: int | None,
        snapshots: Snapshots,
        calls_back: bool,
    ) -> None:
        self._frames = list(parsed.frames) if isinstance(parsed, Preprocessed) else []
        overrides = signature.shapes_by_name(parsed.inputs, shapes)
        given = self._batched([overrides.get(info.name, info.shape) for info in parsed.inputs])
        self.inputs = tuple(
            replace(info, shape=shape) for info, shape in zip(parsed.inputs, given, strict=True)
        )
        self._names = list(outputs or dict.fromkeys(info.name for info in parsed.outputs))
        self.parsed: ParsedModel | None = parsed
        is_open = any(signature.is_open(info) for info in self.inputs)
        self._callers_shapes = is_open or self.inputs != parsed.inputs
        self.backends = backends
        self.device = next((each for each in backends if each.memory is not HOST), None)
        self._input_names = [info.name for info in self.inputs]
        self._dtypes = [info.dtype for info in self.inputs]
        self.variables, self.seed = parsed.variables, seed
        self._kept_as = self._input_names + [each.name for each in self.variables]
        self.state = State(self.variables, seed)
        snapshots = snapshots.narrowed([info.shape for info in self.inputs], self._names)
        self.stages = Stages(backends, debug, snapshots)
        self.latest: Collection[Stage] = []
        self.lender = ArenaPool(calls_back)
        # The shapes of the latest run that took one stage and no more, and that stage.
        self._simple: tuple[object, Any] = None, None
        self._may_repeat = not (self.variables or calls_back)
        self.shortcut: Shortcut = no_shortcut  # for a run like the latest

        if not is_open:
            self.prepare({}, profiler)
        settled = next((stage.ready for stage in self.latest if stage.cut is None), None)
        left = settled and [shape for shape, _ in settled.outputs[len(self._names) :]]
        if settled is None or left != parsed.initial_shapes():
            infer = functools.partial(signature.infer_outputs, parsed, self.inputs, self._names)
            self.outputs = snapshots.remembered("outputs", infer)
            return
        self.outputs = tuple(
            TensorInfo(name, each.shape, each.dtype, each.quantization)
            for name, each in zip(self._names, settled.output_types.values(), strict=False)
        )
        self.parsed = None  # no other shapes can come, so the file's copy of the weights may go

    def prepare(self, shapes: Shapes, profiler: Profiler | None) -> None:
        given = {info.name: info.shape for info in self.inputs}
        given |= signature.shapes_by_name(self.inputs, shapes)
        sizes = (*self._batched(list(given.values())), *(a.shape for a in self.state.arrays))
        self.stages.may_store += 1
        self.latest, self.shortcut = (self._specialise(sizes, profiler),), no_shortcut

    def run(
        self, inputs: Arrays, out: Arrays | None, state: State, profiler: Profiler | None
    ) -> dict[str, Any]:
        """If there are variables, the caller holds the state's lock."""
        arrays = plain_arrays(self._input_names, self._dtypes, inputs)
        is_plain = arrays is not None and out is None and profiler is None
        if arrays is None:
            arrays = signature.checked_arrays(self.inputs, inputs)
        arrays += state.arrays
        shapes = [*map(_shape_of, arrays)]
        known, stage = self._simple
        if not (is_simple := shapes == known):
            key = self._batched(shapes.copy())
            stage = self.stages.find(key) or self._specialise(key, profiler)
            if is_simple := stage.cut is None and not stage.keys:
                self._simple = shapes, stage
        lender, self.shortcut = self.lender, no_shortcut
        try:
            memory = lender.idle.pop()
        except IndexError:
            memory = None
        if memory is None:
            memory = lender.take(_is_nested())
        context = memory.context
        try:
            if is_plain and is_simple:
                self.latest, ready = (stage,), stage.ready
                results = [*starmap(np.empty, ready.outputs)]
                context.buffers = [*memory.buffers(ready.plan), *arrays, *results]
                for program in ready.programs:
                    program.run(context)
                if self._may_repeat and state is self.state and len(ready.programs) == 1:
                    self.shortcut = shortcut(
                        ready, lender, (self._input_names, self._names), arrays
                    )
            else:
                tensors = dict(zip(self._kept_as, arrays, strict=True))
                run = Inference(self.stages, memory, self.device, profiler, state.draw)
                if is_plain:
                    results = run.plainly(stage, tensors)
                else:
                    results = run.fully(stage, tensors, signature.listed_outputs(self._names, out))
                self.latest = run.visited
        except BaseException as error:
            for backend in self.backends:
                backend.memory.finish_quietly(context)
            if isinstance(error, MemoryError):
                raise out_of_memory(error) from None
            raise
        finally:
            context.buffers = []
            lender.idle.append(memory)
            if lender.is_crowded:
                lender.pass_on()
        if self.variables:
            state.arrays = results[len(self._names) :]
        elif len(results) == 1:
            return {self._names[0]: results[0]}
        return dict(zip(self._names, results))  # noqa: B905 - `strict` is slow

    def run_in_turn(
        self, inputs: Arrays, out: Arrays | None, profiler: Profiler | None
    ) -> dict[str, Any]:
        """On the model's own state."""
        with self.state.lock if self.variables else contextlib.nullcontext():
            return self.run(inputs, out, self.state, profiler)

    def _batched(self, shapes: list[Any]) -> tuple[Any, ...]:
        """A frame may come without its batch axis, and a grey one without its channels too."""
        for number in self._frames:
            if len(shapes[number]) == 2:
                shapes[number] = (*shapes[number], 1)
            if len(shapes[number]) == 3:
                shapes[number] = (1, *shapes[number])
        return tuple(shapes)

    def _specialise(self, shapes: tuple[Shape, ...], profiler: Profiler | None) -> Stage:
        """The shapes of the variables follow those of the inputs."""
        of_inputs = shapes[: len(self.inputs)]
        opened = [*signature.opened(self.inputs, of_inputs), *shapes[len(self.inputs) :]]

        parsed, names, are_callers = self.parsed, self._names, self._callers_shapes

        def begin() -> Part:  # a stage may keep it, so it must not hold the engine
            assert parsed is not None
            try:
                return parsed.begin(opened, names)
            except ModelError as error:
                if not are_callers:
                    raise
                given = " and ".join(str(list(shape)) for shape in of_inputs)
                raise InputError(f"the model does not take shape {given}: {error}") from None

        return self.stages.make(shapes, begin, profiler, is_first=True)


def _is_nested() -> bool:
    """Whether the calling run is inside another, of any model, on this thread."""
    runs = Engine.run.__code__, *shortcut.__code__.co_consts
    return any(frame.f_code in runs for frame in forks.callers(sys._getframe(2)))
