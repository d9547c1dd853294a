"""The cpu back end's code for any processor, as text."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from sartor.backends.contract import BackendWorkload, Options
from sartor.backends.cpu import isa, jit
from sartor.backends.cpu.features import Processor
from sartor.backends.cpu.kernels import Kernel
from sartor.backends.cpu.schedules import plan
from sartor.backends.cpu.schedules.base import Schedule
from sartor.backends.generated import GeneratedWorkload, GeneratingBackend
from sartor.backends.handles import Context, TensorHandle
from sartor.ir import Layer
from sartor.support.errors import BackendError


@dataclass(frozen=True)
class Listed:
    kernel: Kernel
    layers: list[str]  # those that share it

    def assembly(self, number: int = 0) -> str:
        return jit.assembly([self.kernel.function(number)], self.kernel.schedule.isa)


class ListingBackend(GeneratingBackend):
    """Plans each layer as the cpu back end would on `processor`, and keeps the kernels."""

    name = "cpu"

    def __init__(self, options: Options, processor: Processor) -> None:
        super().__init__(options)
        self.isa = isa.chosen(processor, options.precision)
        self.precision = "half" if self.isa.halves else "single"
        self.kernels: dict[Schedule, Listed] = {}

    def workload(
        self, layer: Layer, inputs: Sequence[TensorHandle | None], outputs: Sequence[TensorHandle]
    ) -> BackendWorkload:
        workload = _Unrunnable(self, layer, inputs, outputs)
        threads = self.options.threads
        for call, _ in workload.calls(layer, lambda each: [plan(each, self.isa, threads).split()]):
            self.kernels.setdefault(call.form, Listed(Kernel(call), [])).layers.append(repr(layer))
        return workload


class _Unrunnable(GeneratedWorkload):
    def run(self, context: Context) -> None:
        raise BackendError("this model was loaded for a listing, and cannot run")
