"""The back end that generates OpenCL C, for GPUs and whatever else has an OpenCL driver."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

from sartor.backends.contract import Options, Program, Workload
from sartor.backends.generated import GeneratedWorkload, GeneratingBackend
from sartor.backends.handles import Context, TensorHandle
from sartor.backends.opencl.compiler import Compiler, Launch, naming
from sartor.backends.opencl.devices import choose, list_devices
from sartor.backends.opencl.memory import Buffer, DeviceMemory, memory_of
from sartor.backends.opencl.program import OpenClProgram
from sartor.backends.opencl.schedules import schedule
from sartor.ir import Array, Layer
from sartor.kernels.generalise import generalise


class OpenClBackend(GeneratingBackend):
    name = "opencl"
    memory: DeviceMemory

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.memory = memory_of(choose(list_devices(), options.device))
        self._compiler = Compiler(self.memory)

    @property
    def description(self) -> str:
        return f"{self.memory.device.name} ({self.memory.device.platform})"

    def workload(
        self, layer: Layer, inputs: Sequence[TensorHandle | None], outputs: Sequence[TensorHandle]
    ) -> Workload:
        return OpenClWorkload(self, layer, inputs, outputs)

    def link(self, workloads: Sequence[Workload]) -> Program:
        launches = [launch for each in workloads for launch in cast(OpenClWorkload, each).launches]
        return OpenClProgram(workloads, self.memory, launches, self._compiler.functions(launches))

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
        calls = [generalise(each) for part in self.primitives(layer) for each in schedule(part)]
        with naming(self):
            self.launches = [
                Launch(repr(self), call.form, tuple(map(self.locate, call.pointers)), call.sizes)
                for call in calls
            ]
        self._alone: Program | None = None

    def run(self, context: Context) -> None:
        if self._alone is None:
            self._alone = self._backend.link([self])
        self._alone.run(context)
