"""`Engine`, which holds a loaded model's code and memory and runs its inferences."""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import starmap
from typing import Any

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
from sartor.runtime.origin import Origin
from sartor.runtime.preprocessing import Preprocessed
from sartor.runtime.signature import Arrays, Shapes, plain_arrays
from sartor.runtime.state import State
from sartor.support import forks
from sartor.support.errors import InputError, ModelError
from sartor.support.limits import out_of_memory
from sartor.support.profiler import Profiler

_shape_of = operator.attrgetter("shape")


class Engine:
    """Everything behind a `Model`: its back ends, compiled stages, working memories and state.

    Only the model and the runs under way refer to an engine, and nothing inside it may refer back
    to it. Reference counting then frees its code, threads and memory as soon as they let go.
    """

    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    origin: Origin  # which `load` sets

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
        self._frame_inputs = list(parsed.frames) if isinstance(parsed, Preprocessed) else []
        overrides = signature.shapes_by_name(parsed.inputs, shapes)
        given = self._with_batch_axes(
            [overrides.get(info.name, info.shape) for info in parsed.inputs]
        )
        self.inputs = tuple(
            replace(info, shape=shape) for info, shape in zip(parsed.inputs, given, strict=True)
        )
        self._output_names = list(outputs or dict.fromkeys(info.name for info in parsed.outputs))
        self.parsed: ParsedModel | None = parsed
        is_open = any(signature.is_open(info) for info in self.inputs)
        self._has_callers_shapes = is_open or self.inputs != parsed.inputs
        self.backends = backends
        self.device = next((each for each in backends if each.memory is not HOST), None)
        self._input_names = [info.name for info in self.inputs]
        self._dtypes = [info.dtype for info in self.inputs]
        self.variables, self.seed = parsed.variables, seed
        self._tensor_names = self._input_names + [each.name for each in self.variables]
        self.state = State(self.variables, seed)
        snapshots = snapshots.narrowed([info.shape for info in self.inputs], self._output_names)
        self.stages = Stages(backends, debug, snapshots)
        self.latest: Collection[Stage] = []
        self.arena_pool = ArenaPool(calls_back)
        # The shapes and the stage of the latest run that needed one stage and no random numbers.
        self._latest_simple: tuple[object, Any] = None, None
        self._may_repeat = not (self.variables or calls_back)
        self.shortcut: Shortcut = no_shortcut  # for a run like the latest

        if not is_open:
            self.prepare({}, profiler)
        settled = next((stage.ready for stage in self.latest if stage.cut is None), None)
        left = settled and [shape for shape, _ in settled.outputs[len(self._output_names) :]]
        if settled is None or left != parsed.initial_shapes():
            infer = functools.partial(
                signature.infer_outputs, parsed, self.inputs, self._output_names
            )
            self.outputs = snapshots.remembered("outputs", infer)
            return
        self.outputs = tuple(
            TensorInfo(name, each.shape, each.dtype, each.quantization)
            for name, each in zip(self._output_names, settled.output_types.values(), strict=False)
        )
        self.parsed = None  # no other shapes can come, so the file's copy of the weights may go

    @property
    def may_compile_again(self) -> bool:
        """Whether a run may bring shapes or values for which nothing has been compiled yet."""
        return self.parsed is not None

    def prepare(self, shapes: Shapes, profiler: Profiler | None) -> None:
        given = {info.name: info.shape for info in self.inputs}
        given |= signature.shapes_by_name(self.inputs, shapes)
        sizes = (
            *self._with_batch_axes(list(given.values())),
            *(a.shape for a in self.state.arrays),
        )
        self.stages.may_store += 1
        self.latest, self.shortcut = (self._compile(sizes, profiler),), no_shortcut

    def run(
        self, inputs: Arrays, out: Arrays | None, state: State, profiler: Profiler | None
    ) -> dict[str, Any]:
        """Runs one inference on `state`. If there are variables, the caller must hold its lock."""
        arrays = plain_arrays(self._input_names, self._dtypes, inputs)
        is_plain = arrays is not None and out is None and profiler is None
        if arrays is None:
            arrays = signature.checked_arrays(self.inputs, inputs)
        arrays += state.arrays
        shapes = [*map(_shape_of, arrays)]
        known, stage = self._latest_simple
        if not (is_simple := shapes == known):
            key = self._with_batch_axes(shapes.copy())
            stage = self.stages.find(key) or self._compile(key, profiler)
            if is_simple := stage.cut is None and not stage.keys:
                self._latest_simple = shapes, stage
        arena_pool, self.shortcut = self.arena_pool, no_shortcut
        try:
            memory = arena_pool.idle.pop()
        except IndexError:
            memory = None
        if memory is None:
            memory = arena_pool.take(_is_nested())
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
                        ready, arena_pool, (self._input_names, self._output_names), arrays
                    )
            else:
                tensors = dict(zip(self._tensor_names, arrays, strict=True))
                run = Inference(self.stages, memory, self.device, profiler, state.draw)
                if is_plain:
                    results = run.plainly(stage, tensors)
                else:
                    results = run.fully(
                        stage, tensors, signature.listed_outputs(self._output_names, out)
                    )
                self.latest = run.visited
        except BaseException as error:
            for backend in self.backends:
                backend.memory.finish_quietly(context)
            if isinstance(error, MemoryError):
                raise out_of_memory(error) from None
            raise
        finally:
            context.buffers = []
            arena_pool.idle.append(memory)
            if arena_pool.is_contended:
                arena_pool.hand_over()
        if self.variables:
            state.arrays = results[len(self._output_names) :]
        elif len(results) == 1:
            return {self._output_names[0]: results[0]}
        return dict(zip(self._output_names, results))  # noqa: B905 - `strict` is slow

    def run_in_turn(
        self, inputs: Arrays, out: Arrays | None, profiler: Profiler | None
    ) -> dict[str, Any]:
        """Runs on the model's own state, one run at a time if there are variables."""
        with self.state.lock if self.variables else contextlib.nullcontext():
            return self.run(inputs, out, self.state, profiler)

    def _with_batch_axes(self, shapes: list[Any]) -> tuple[Any, ...]:
        """Adds the axes that a frame may lack: the batch, and for a grey frame the channels."""
        for number in self._frame_inputs:
            if len(shapes[number]) == 2:
                shapes[number] = (*shapes[number], 1)
            if len(shapes[number]) == 3:
                shapes[number] = (1, *shapes[number])
        return tuple(shapes)

    def _compile(self, shapes: tuple[Shape, ...], profiler: Profiler | None) -> Stage:
        """Returns the first stage for `shapes`, which lists the inputs and then the variables."""
        of_inputs = shapes[: len(self.inputs)]
        opened = [*signature.opened(self.inputs, of_inputs), *shapes[len(self.inputs) :]]

        parsed, names, are_callers = self.parsed, self._output_names, self._has_callers_shapes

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
