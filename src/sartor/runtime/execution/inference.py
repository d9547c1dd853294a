"""Runs one inference of a model that may have several stages and loops."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sartor.backends.interface import Backend, Timing
from sartor.compiler.memory.planning import WorkingMemory
from sartor.compiler.observation import device_time
from sartor.frontends.importer.guessing import guessed_types
from sartor.frontends.importer.parsed import Loop, Part
from sartor.ir import Array, TensorType
from sartor.ops.core.randomness import KEY
from sartor.runtime.execution.io_binding import IoBinding
from sartor.runtime.execution.stages import Key, Stage, Stages
from sartor.runtime.signature import is_on_device, on_host
from sartor.support.errors import InputError, ModelError, quoted
from sartor.support.limits import enforced, exceeded
from sartor.support.profiler import Event, Phase, Profiler, WorkloadInfo, new_inference

_MOST_CACHED_RESULTS = 64  # for one stage


class Inference:
    """One run. Between stages all tensors are on the host, but for the caller's own arrays."""

    def __init__(
        self,
        stages: Stages,
        memory: WorkingMemory,
        device: Backend | None,
        profiler: Profiler | None,
        draw: Callable[[], tuple[int, int]],
    ) -> None:
        """`draw` gives the seed and the number of this run, if it turns out to need them."""
        self.visited: dict[Stage, None] = {}
        self._stages, self._memory = stages, memory
        self._device, self._profiler, self._draw = device, profiler, draw
        self._origin: tuple[int, int] | None = None
        self._keys = self._trips = 0
        self._timings: list[tuple[WorkloadInfo, Timing]] = []
        self._like: Any = None  # the first input on a device

    def plainly(self, first: Stage, tensors: dict[str, Any]) -> list[Any]:
        """Runs on inputs that are all on the host, and returns the outputs in new arrays."""
        return self._compute(self._last(first, tensors), tensors)

    def fully(self, first: Stage, tensors: dict[str, Any], out: Sequence[Any]) -> list[Any]:
        """Runs with any arrays and with the profiler. Returns the outputs, then the variables.

        `out` has the caller's array, or None, for each output.
        """
        begun = time.monotonic_ns()
        self._like = next(filter(is_on_device, tensors.values()), None)
        results = self._compute_with_binding(self._last(first, tensors), tensors, out)
        if (profiler := self._profiler) is not None:
            duration, number = time.monotonic_ns() - begun, new_inference()
            for info, t in self._timings:
                profiler.record(
                    Event(Phase.EXECUTE, info, t.start_ns, t.duration_ns, t.device_ns, number)
                )
            on_device = device_time([timing for _, timing in self._timings])
            profiler.record(Event(Phase.EXECUTE, None, begun, duration, on_device, number))
        return results

    def _last(self, stage: Stage, tensors: dict[str, Any]) -> Stage:
        """Runs every stage but the last, and returns the last."""
        while (cut := stage.cut) is not None:
            self.visited[stage] = None
            if stage.gives:
                tensors.update(zip(stage.gives, self._recalled(stage, tensors), strict=True))
            answers = [on_host(tensors[name]) for name in cut.asked]
            types: list[TensorType] = []
            for loop, entering in zip(cut.loops, cut.entering, strict=True):
                types += self._repeat(loop, entering, tensors)
            key = (stage, *[each.tobytes() for each in answers], *types)
            stage = self._stages.find(key) or self._make(
                key, cut.resume, [each.copy() for each in answers], types
            )
        self.visited[stage] = None
        return stage

    def _make(self, key: Key, build: Callable[..., Part], *arguments: Any) -> Stage:
        try:
            return self._stages.make(key, lambda: build(*arguments), self._profiler, is_first=False)
        except ModelError as error:
            raise InputError(f"the model does not take these values: {error}") from None

    def _recalled(self, stage: Stage, tensors: dict[str, Any]) -> list[Any]:
        """Computes a stage, or reuses its results if it only picks a branch from a few numbers."""
        if stage.cached_results is None or self._profiler or self._stages.debug:
            return self._compute(stage, tensors)
        key = tuple([on_host(tensors[name]).tobytes() for name in stage.takes])
        if (found := stage.cached_results.get(key)) is None:
            if len(stage.cached_results) >= _MOST_CACHED_RESULTS:
                stage.cached_results.clear()
            found = stage.cached_results[key] = self._compute(stage, tensors)
        return found

    def _arguments(self, stage: Stage, tensors: dict[str, Any]) -> list[Any]:
        arrays = [tensors[name] for name in stage.takes]
        for _ in range(stage.keys):
            self._origin = self._origin or self._draw()
            self._keys += 1
            arrays.append(np.array([*self._origin, self._keys], KEY.dtype))
        return arrays

    def _compute(self, stage: Stage, tensors: dict[str, Any]) -> list[Any]:
        if self._like is not None or self._profiler is not None:
            return self._compute_with_binding(stage, tensors, ())
        ready, context = stage.ready, self._memory.context
        results = [np.empty(shape, dtype) for shape, dtype in ready.outputs]
        buffers = self._memory.buffers(ready.plan)
        context.buffers = buffers + self._arguments(stage, tensors) + results
        ready.run(context)
        return results

    def _compute_with_binding(
        self, stage: Stage, tensors: dict[str, Any], out: Sequence[Any]
    ) -> list[Any]:
        ready, context = stage.ready, self._memory.context
        buffers = self._memory.buffers(ready.plan)
        binding = IoBinding(ready, self._device, context, buffers, self._like)
        names = [*stage.takes, *[""] * stage.keys]
        binding.bind_inputs(names, self._arguments(stage, tensors))
        own = [np.empty(shape, dtype) for shape, dtype in ready.outputs[len(out) :]]
        results = binding.bind_outputs(stage.gives, [*out, *own])
        if self._profiler is None:
            ready.run(context)
        else:
            self._timings += ready.timed(context)
        binding.complete()
        return results

    def _repeat(
        self, loop: Loop, entering: Sequence[TensorType], tensors: dict[str, Any]
    ) -> list[TensorType]:
        """Runs a loop, adds its outputs to `tensors`, and returns their types.

        Each iteration passes through Python here, so Ctrl-C can interrupt it.
        """
        count = None if loop.count is None else on_host(tensors[loop.count]).item()
        goes_on = loop.condition is None or bool(on_host(tensors[loop.condition]).item())
        carried = [tensors[name] for name in loop.carried]
        shared = [tensors[name] for name in loop.shared]
        rows: list[list[Array]] = []
        last, body_condition = None, True
        most, collected = self._stages.limits, 0
        for number in itertools.count() if count is None else range(count):
            if not goes_on:
                break
            self._trips += 1
            to_come = count - number - 1 if count and loop.condition is None else 0
            if (trips := self._trips + to_come) > most.loop_trips:
                what = f"with loop {quoted(loop.name)} the run makes {trips} or more trips"
                raise exceeded("loop_trips", what, most)
            key = (loop, *[each.shape for each in carried])
            first = self._stages.find(key) or self._make(key, loop.begin, key[1:])
            arrays = [np.array(number, np.int64), np.array(body_condition), *carried, *shared]
            inner = dict(zip(loop.body_inputs, arrays, strict=True))
            last = self._last(first, inner)
            condition, *results = self._compute(last, inner)
            _check_iteration(loop, entering, condition, results)
            body_condition = bool(condition.item())
            goes_on = body_condition or loop.condition is None
            carried = results[: len(carried)]
            if row := results[len(carried) :]:
                rows.append(row)
                if (collected := collected + max(x.nbytes for x in row)) > most.tensor_bytes:
                    what = f"loop {quoted(loop.name)} collects {collected} or more bytes"
                    raise exceeded("tensor_bytes", what, most)
        if last is None:
            with enforced(most):
                scanned = _row_types(loop, entering)
            stacks = [np.empty((0, *map(int, each.shape)), each.dtype) for each in scanned]
        else:
            scanned = list(last.ready.output_types.values())[1 + len(carried) :]
            stacks = [_stacked(loop, column) for column in zip(*rows, strict=True)]
        tensors.update(zip(loop.outputs, (*carried, *stacks), strict=True))
        pairs = zip((*entering, *scanned), (*carried, *stacks), strict=True)
        return [type.with_shape(array.shape) for type, array in pairs]


def _check_iteration(
    loop: Loop, entering: Sequence[TensorType], condition: Array, results: Sequence[Array]
) -> None:
    if condition.size != 1:
        raise ModelError(f"the condition of loop {quoted(loop.name)} is not one value")
    for type, result in zip(entering, results, strict=False):
        if type.dtype != result.dtype:
            raise ModelError(f"loop {quoted(loop.name)} turns {type.dtype} into {result.dtype}")


def _row_types(loop: Loop, entering: Sequence[TensorType]) -> list[TensorType]:
    """Returns the types of the rows that a loop would collect, when it makes no iteration.

    Such a loop often has empty inputs, on which its body fails or gives an empty row. The types
    that the file declares are used then.
    """
    rows = list(loop.declared_rows)
    with contextlib.suppress(ModelError):
        if rows and (guess := guessed_types(loop.begin([each.shape for each in entering]))):
            pairs = zip(guess.types[1 + len(entering) :], rows, strict=True)
            rows = [found if found.size else declared or found for found, declared in pairs]
    if None in rows:
        raise InputError(f"loop {quoted(loop.name)} must run at least once to have any shapes")
    return [*filter(None, rows)]


def _stacked(loop: Loop, rows: Sequence[Array]) -> Array:
    if len({each.shape for each in rows}) > 1:
        raise InputError(f"the rows that loop {quoted(loop.name)} collects differ in shape")
    return np.stack(rows)
