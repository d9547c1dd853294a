"""The most multiply-adds that a device can do, measured on registers alone."""

from __future__ import annotations

import time
from dataclasses import dataclass

import numpy as np

from sartor.backends.handles import Context
from sartor.backends.opencl import OpenClBackend
from sartor.backends.opencl.compiler import Compiler, Launch
from sartor.backends.opencl.dot_products import DotProduct
from sartor.backends.opencl.grid import ITEM, Kernel
from sartor.backends.opencl.program import OpenClProgram
from sartor.backends.peaks import Arithmetic, best_rate
from sartor.kernels.builder import Builder
from sartor.kernels.expr import fma, lane, load
from sartor.kernels.generalise import pointer_parameter, size_parameter
from sartor.kernels.scalar import Scalar
from sartor.kernels.tensor import Store

CHAINS = 12  # sums under way at once in a work-item, to hide the latency of each
_ITEMS_FOR_A_CORE = 256
_ITEMS_FOR_A_GPU_UNIT = 8192  # several times what one holds at once
_NARROWEST, _WIDEST = 4, 16
_BYTES_IN_A_WORD = 4


@dataclass(frozen=True)
class PeakSchedule:
    """Its sizes are the rounds and the work-items. It reads one buffer and writes another.

    Each sum is squared, so that no compiler can fold the rounds into fewer.
    """

    scalar: Scalar
    lanes: int
    dot_product: DotProduct | None

    def kernel(self) -> Kernel:
        b, rounds, items = Builder(), size_parameter(0), size_parameter(1)
        source, target, at = pointer_parameter(0), pointer_parameter(1), lane(self.lanes)
        *totals, addend = (
            b.variable(load(source, self.scalar, at + (ITEM % 2 + number) * self.lanes))
            for number in range(CHAINS + 1)
        )
        for _ in b.range(0, rounds):
            for total in totals:
                b.assign(total, (self.dot_product or fma)(total, total, addend))
        b.store(Store(target, self.scalar, at + ITEM * self.lanes, sum(totals, addend)))
        return Kernel("peak", b.body, items)


def measure(backend: OpenClBackend, arithmetic: Arithmetic) -> float:
    """Multiply-adds a second: of float32, of int32, or of the dot product that its kernels use."""
    memory, device = backend.memory, backend.memory.device
    is_float = arithmetic in (Arithmetic.FLOAT32, Arithmetic.FLOAT16)
    schedule = PeakSchedule(
        Scalar.FLOAT32 if is_float else Scalar.INT32,
        min(max(device.native.native_vector_width_float, _NARROWEST), _WIDEST),
        backend.dot_product if arithmetic is Arithmetic.INT8 else None,
    )
    each_unit = _ITEMS_FOR_A_CORE if device.kind == "cpu" else _ITEMS_FOR_A_GPU_UNIT
    items = device.compute_units * each_unit
    source = memory.constant(np.zeros((CHAINS + 2, schedule.lanes), np.int32))
    pointers = ((source, 0), (memory.allocate(items * schedule.lanes * _BYTES_IN_A_WORD), 0))
    compiler, context = Compiler(memory), Context()

    def seconds(rounds: int) -> float:
        launches = [Launch("the peak's kernel", schedule, pointers, (rounds, items))]
        program = OpenClProgram((), memory, [launches], compiler.functions(launches))
        times = []
        for _ in range(2):  # the first run binds the arguments
            times.append(time.perf_counter())
            program.run(context)
            memory.finish(context)
        return time.perf_counter() - times[-1]

    depth = _BYTES_IN_A_WORD if schedule.dot_product else 1
    return best_rate(seconds) * items * CHAINS * schedule.lanes * depth
