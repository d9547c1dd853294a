"""The back end that generates OpenCL C, for GPUs and whatever else has an OpenCL driver."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

from sartor.backends.contract import BackendWorkload, Options, Program
from sartor.backends.generated import GeneratedWorkload, GeneratingBackend
from sartor.backends.handles import TensorHandle
from sartor.backends.opencl.compiler import Compiler, Launch, naming
from sartor.backends.opencl.memory import Buffer, DeviceMemory, memory_for
from sartor.backends.opencl.program import OpenClProgram
from sartor.backends.opencl.schedules import schedule
from sartor.ir import Array, Layer


class OpenClBackend(GeneratingBackend):
    name = "opencl"
    memory: DeviceMemory

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.memory = memory_for(options.device)
        self._compiler = Compiler(self.memory)
        self.dot_product = self._compiler.dot_product()

    @property
    def description(self) -> str:
        return f"{self.memory.device.name} ({self.memory.device.platform})"

    @property
    def queue(self) -> Any:
        return self.memory.queue

    def workload(
        self, layer: Layer, inputs: Sequence[TensorHandle | None], outputs: Sequence[TensorHandle]
    ) -> BackendWorkload:
        return OpenClWorkload(self, layer, inputs, outputs)

    def program(self, workloads: Sequence[BackendWorkload]) -> Program:
        parts = [cast(OpenClWorkload, each).launches for each in workloads]
        functions = self._compiler.functions([launch for part in parts for launch in part])
        return OpenClProgram(workloads, self.memory, parts, functions)

    def upload(self, array: Array) -> Buffer:
        return self.memory.constant(array)


class OpenClWorkload(GeneratedWorkload):
    def __init__(
        self,
        backend: OpenClBackend,
        layer: Layer,
        inputs: Sequence[TensorHandle | None],
        outputs: Sequence[TensorHandle],
    ) -> None:
        super().__init__(backend, layer, inputs, outputs)
        calls = self.calls(
            layer, lambda part: [(s, None) for s in schedule(part, backend.dot_product)]
        )
        self._calls = [call for call, _ in calls]

    def configure(self) -> None:
        """Packs and uploads the weights, and lets go of the calls, which hold the unpacked ones."""
        with naming(self):
            launches = [
                Launch(repr(self), call.form, tuple(map(self.locate, call.pointers)), call.sizes)
                for call in self._calls
            ]
        origins = (call.pointers for call in self._calls)
        self.launches = self.repeated(list(zip(launches, origins, strict=True)))
        del self._calls
