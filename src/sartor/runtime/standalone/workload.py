"""One layer, made from a descriptor and run on its own."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from sartor.backends.handles import TensorHandle
from sartor.compiler.assignment import NoBackendError
from sartor.compiler.memory.arena import Arena
from sartor.compiler.memory.planning import WorkingMemory
from sartor.compiler.observation import (
    DebugCallback,
    checked_debug,
    checked_profiler,
    device_time,
    record,
    recording,
    report,
)
from sartor.compiler.specialisation import Boundary, Specialisation
from sartor.ir import Op, TensorInfo
from sartor.runtime.standalone.binding import Form, bind
from sartor.runtime.standalone.declaration import Declaration, Input
from sartor.runtime.standalone.manager import CompileContext, MemoryManager
from sartor.support import forks
from sartor.support.errors import InputError, UnsupportedError
from sartor.support.profiler import Phase, Profiler, WorkloadInfo, new_guid, new_inference

MOST_FORMS = 8  # beyond these, the kernels for the strides that were met first are dropped


@dataclass(frozen=True)
class _State:
    """All that a replacement changes, so that one assignment undoes it."""

    ready: Specialisation
    inputs: tuple[TensorHandle | None, ...]
    outputs: tuple[TensorHandle | None, ...]
    buffers: list[Any] | None = None  # None until it is configured


class Workload:
    """A layer that is checked and compiled once, given its tensors, and executed often.

    An input is a `TensorInfo`, or a constant: an array, or a pair of an array and its
    `Quantization`. Without a `manager` it has one of its own, and without a `context` it takes the
    manager's, or else one for the `cpu` back end.
    """

    supports_replacement = True

    def __init__(
        self,
        descriptor: Op,
        inputs: Sequence[Input],
        outputs: Sequence[TensorInfo],
        *,
        name: str = "",
        layout: Literal["NHWC", "NCHW"] = "NHWC",
        activation: Op | None = None,
        context: CompileContext | None = None,
        manager: MemoryManager | None = None,
        debug: DebugCallback | None = None,
        profiler: Profiler | None = None,
    ) -> None:
        begun = time.monotonic_ns()
        self.debug, self.profiler = debug, profiler
        self._declared = declared = Declaration(
            descriptor, inputs, outputs, name, layout, activation
        )
        self._forms: dict[Form, Specialisation] = {}
        self._changing = forks.lock()
        with declared.naming():
            self.manager = (
                MemoryManager(context or CompileContext()) if manager is None else manager
            )
            if not isinstance(self.manager, MemoryManager):
                raise InputError(f"manager must be a MemoryManager, not {manager!r}")
            self.context = context or self.manager.context
            if not isinstance(self.context, CompileContext):
                raise InputError(f"context must be a CompileContext, not {context!r}")
            self._backend = self.context._backend
            if self._backend.memory is not self.manager._memory:
                raise InputError("the manager's memory is not the one that the context works in")
            ready = self._specialised(Form(tuple(range(len(outputs)))))
        self._state = _State(ready, (None,) * len(inputs), (None,) * len(outputs))
        self.manager._reserve(self.memory_needs)
        self.name, self.guid, self.descriptor = name, new_guid(), declared.descriptor
        self.input_infos, self.output_infos = declared.inputs, declared.outputs
        fused = () if declared.activation is None else (self.descriptor, declared.activation)
        self._info = WorkloadInfo(
            self.guid,
            name,
            self.descriptor.name,
            self._backend.name,
            self.descriptor,
            self.input_infos,
            self.output_infos,
            fused,
        )
        record(profiler, Phase.LOAD, self._info, begun)

    @property
    def inputs(self) -> tuple[TensorHandle | None, ...]:
        """None for a constant, and for all until it is configured."""
        return self._state.inputs

    @property
    def outputs(self) -> tuple[TensorHandle | None, ...]:
        return self._state.outputs

    @property
    def memory_needs(self) -> Arena:
        """The working memory of one execution with the present handles, or with dense ones."""
        return self._state.ready.plan.arenas[self._backend.memory]

    @property
    def debug(self) -> DebugCallback | None:
        return self._debug

    @debug.setter
    def debug(self, debug: DebugCallback | None) -> None:
        self._debug = checked_debug(debug)

    @property
    def profiler(self) -> Profiler | None:
        return self._profiler

    @profiler.setter
    def profiler(self, profiler: Profiler | None) -> None:
        self._profiler = checked_profiler(profiler)

    def configure(self, inputs: Sequence[Any] = (), outputs: Sequence[Any] = ()) -> None:
        """The step after allocation: takes a handle, or an array to wrap, for each slot in order.

        The manager allocates those that are None or left out. A constant takes none.
        """
        with self._changing, self._declared.naming():
            if self._state.buffers is not None:
                raise InputError("it is configured already; replace its handles instead")
            with recording(self._profiler, Phase.CONFIGURE, self._info):
                self._state = self._bound(
                    self._filled("input", inputs), self._filled("output", outputs)
                )
            self.manager._reserve(self.memory_needs)

    def replace_input(self, slot: int, handle: Any) -> None:
        """Takes a handle, or an array to wrap. If it fails, every slot stays as it was."""
        self._replace("input", slot, handle)

    def replace_output(self, slot: int, handle: Any) -> None:
        """Takes a handle, or an array to wrap. If it fails, every slot stays as it was."""
        self._replace("output", slot, handle)

    def reconfigure(self) -> None:
        """Each replacement calls it, with the new handle in place, and is undone if it raises."""

    def execute(self, working_memory: WorkingMemory | None = None) -> None:
        """Computes the outputs and waits for them, by default in the manager's working memory."""
        working = self.manager._shared if working_memory is None else working_memory
        with self._changing:  # so that it never sees a replacement that is then undone
            state = self._state
        memory, profiler, debug = self._backend.memory, self._profiler, self._debug
        with self._declared.naming():
            if not isinstance(working, WorkingMemory):
                raise InputError(f"it takes a WorkingMemory, not {working!r}")
            buffers = self._configured(state)
            with working.lock:
                begun, context, on_device = time.monotonic_ns(), working.context, None
                for each in buffers:
                    memory.await_owner(each)
                context.buffers = working.buffers(state.ready.plan) + buffers
                try:
                    if profiler is None:
                        state.ready.run(context)
                    else:
                        on_device = device_time(
                            [timing for _, timing in state.ready.timed(context)]
                        )
                    memory.finish(context)
                except BaseException:
                    memory.finish_quietly(context)
                    raise
                finally:
                    context.buffers = []
        if profiler is not None:
            record(profiler, Phase.EXECUTE, self._info, begun, on_device, new_inference())
        if debug is not None:
            for slot, handle in enumerate(state.outputs):
                assert handle is not None
                report(debug, self._info, slot, self.manager.read(handle))

    def __repr__(self) -> str:
        return f"<Workload {self._declared.label} on {self._backend.name}>"

    def _replace(self, side: str, slot: int, given: Any) -> None:
        with self._changing:
            before = self._state
            with self._declared.naming():
                if not self.supports_replacement:
                    raise UnsupportedError("its handles cannot be replaced")
                self._configured(before)
                handles = {"input": list(before.inputs), "output": list(before.outputs)}
                if not isinstance(slot, int) or not 0 <= slot < len(handles[side]):
                    raise InputError(f"it has no {side} {slot!r}")
            try:
                with recording(self._profiler, Phase.CONFIGURE, self._info):
                    with self._declared.naming():
                        handles[side][slot] = self._handle(side, slot, given)
                        self._state = self._bound(handles["input"], handles["output"])
                    self.reconfigure()
            except BaseException:
                self._state = before
                raise
            self.manager._reserve(self.memory_needs)

    def _configured(self, state: _State) -> list[Any]:
        if state.buffers is None:
            raise InputError("it has no handles yet; call `configure` first")
        return state.buffers

    def _filled(self, side: str, given: Sequence[Any]) -> list[Any]:
        infos = self.input_infos if side == "input" else self.output_infos
        if not isinstance(given, list | tuple) or len(given) > len(infos):
            raise InputError(f"it takes a list of up to {len(infos)} {side} handle(s)")
        handles = [*given, *[None] * (len(infos) - len(given))]
        for slot, (each, info) in enumerate(zip(handles, infos, strict=True)):
            if each is not None:
                handles[slot] = self._handle(side, slot, each)
            elif not self._is_constant(side, slot):
                handles[slot] = self.manager.allocate(info)
        return handles

    def _is_constant(self, side: str, slot: int) -> bool:
        return side == "input" and self._declared.constants[slot] is not None

    def _handle(self, side: str, slot: int, given: Any) -> TensorHandle:
        if self._is_constant(side, slot):
            raise InputError(f"input {slot} is a constant, and takes no handle")
        try:
            handle = given if isinstance(given, TensorHandle) else self.manager.wrap(given)
            self.manager._check(handle)
        except InputError as error:
            raise InputError(f"{side} {slot}: {error}") from None
        info = (self.input_infos if side == "input" else self.output_infos)[slot]
        if (handle.shape, handle.dtype) != (info.shape, info.dtype):
            wanted, found = (f"{each.dtype}{list(each.shape)}" for each in (info, handle))
            raise InputError(f"{side} {slot} must be {wanted}, not {found}")
        return handle

    def _bound(self, inputs: Sequence[TensorHandle | None], outputs: Sequence[Any]) -> _State:
        form, buffers = bind(self._declared, self._backend.memory, inputs, outputs)
        return _State(self._specialised(form), tuple(inputs), tuple(outputs), buffers)

    def _specialised(self, form: Form) -> Specialisation:
        if form not in self._forms:
            backend, graph = self._backend, self._declared.graph(form.written)
            if form.layouts and not backend.takes_strides:
                raise UnsupportedError(f"the back end {backend.name!r} takes only dense tensors")
            boundary = Boundary(backend.memory, dict(form.layouts))
            try:
                self._forms[form] = Specialisation(graph, [backend], boundary)
            except NoBackendError as error:
                raise UnsupportedError(
                    f"it has no kernel for {', '.join(error.problems)}"
                ) from None
            if len(self._forms) > MOST_FORMS:
                del self._forms[next(iter(self._forms))]
        return self._forms[form]
