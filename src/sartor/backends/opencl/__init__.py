"""The back end that generates OpenCL C, for GPUs and whatever else has an OpenCL driver."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, cast

from sartor.backends.generated import GeneratedWorkload, GeneratingBackend
from sartor.backends.handles import TensorHandle
from sartor.backends.interface import BackendWorkload, Options, Program
from sartor.backends.opencl.compiler import Compiler, launch_of, naming
from sartor.backends.opencl.device.memory import Buffer, DeviceMemory, memory_for
from sartor.backends.opencl.device.traits import Traits
from sartor.backends.opencl.halves import keep_float16_weights, store_as_halves
from sartor.backends.opencl.program import OpenClProgram
from sartor.backends.opencl.schedules.candidates import Candidates
from sartor.backends.opencl.schedules.contract import contract_menu
from sartor.backends.opencl.schedules.map import map_menu
from sartor.backends.opencl.schedules.reduce import reduce_menu
from sartor.backends.opencl.schedules.separable import Chain, fuse_separable
from sartor.backends.opencl.schedules.window import window_menu
from sartor.backends.opencl.tuning.trials import Trials
from sartor.backends.opencl.tuning.tuner import Tuner
from sartor.ir import Array, Graph, Layer
from sartor.kernels.primitives import Contract, Map, Primitive, Reduce, Window


class OpenClBackend(GeneratingBackend):
    name = "opencl"
    memory: DeviceMemory

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.memory = memory_for(options.device)
        self.precision = options.precision
        self.traits = Traits.of(self.memory.device)
        self.compiler = Compiler(self.memory, self.traits)
        self.tuner = Tuner(self.memory.device, self.traits, options.tuning)

    @property
    def description(self) -> str:
        return f"{self.memory.device.name} ({self.memory.device.platform})"

    @property
    def queue(self) -> Any:
        return self.memory.queue

    def objection(self, layer: Layer) -> str | None:
        """Each constant has a buffer of its own, and the other tensors share the arena."""
        values = dict.fromkeys((*layer.inputs, *layer.outputs))
        shared = sum(each.type.nbytes for each in values if each.constant is None)
        needed = max(shared, *(each.type.nbytes for each in values))
        if needed > (largest := self.memory.largest_buffer):
            return f"it needs a buffer of {needed} bytes, and the device allows {largest}"
        return super().objection(layer)

    def adapt(self, graph: Graph, own: Collection[Layer]) -> dict[Layer, Layer]:
        keep_float16_weights(graph, own)
        made = fuse_separable(graph, own, self.traits)
        if self.precision == "half":
            store_as_halves(graph, {*filter(self.uses_float16, (*own, *made))})
        return made

    def workload(
        self, layer: Layer, inputs: Sequence[TensorHandle | None], outputs: Sequence[TensorHandle]
    ) -> BackendWorkload:
        return OpenClWorkload(self, layer, inputs, outputs)

    def program(self, workloads: Sequence[BackendWorkload]) -> Program:
        parts = [cast(OpenClWorkload, each).launches for each in workloads]
        return OpenClProgram(workloads, self.compiler, parts)

    def upload(self, array: Array) -> Buffer:
        return self.memory.constant(array)

    def menu(self, primitive: Primitive | Chain, halves: bool) -> Candidates:
        device = self.traits, self.compiler.instruction, halves
        match primitive:
            case Map():
                return map_menu(primitive)
            case Reduce():
                return reduce_menu(primitive)
            case Window():
                return window_menu(primitive)
            case Contract():
                return contract_menu(primitive, None, *device)
            case Chain(window, contract):
                return contract_menu(contract, window, *device)


class OpenClWorkload(GeneratedWorkload):
    def __init__(
        self,
        backend: OpenClBackend,
        layer: Layer,
        inputs: Sequence[TensorHandle | None],
        outputs: Sequence[TensorHandle],
    ) -> None:
        super().__init__(backend, layer, inputs, outputs)
        self._traits, halves = backend.traits, backend.uses_float16(layer)

        def trials() -> Trials:
            compiler = Compiler(backend.memory, backend.traits, caches=False)
            return Trials(backend, compiler, layer, inputs, outputs)

        def chosen(primitive: Primitive) -> list[tuple[Any, None]]:
            with naming(self):
                menu = backend.menu(primitive, halves)
                return [(each, None) for each in backend.tuner.schedules(menu, trials)]

        self._calls = [call for call, _ in self.kernel_calls(layer, chosen, halves)]

    def configure(self) -> None:
        """Packs and uploads the weights, and lets go of the calls, which hold the unpacked ones."""
        with naming(self):
            launches = [launch_of(repr(self), c, self.locate, self._traits) for c in self._calls]
        origins = (call.pointers for call in self._calls)
        self.launches = self.unroll_time_steps(list(zip(launches, origins, strict=True)))
        del self._calls
