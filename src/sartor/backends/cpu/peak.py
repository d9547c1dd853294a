"""The most multiply-adds that the processor can do, measured on registers alone."""

from __future__ import annotations

import ctypes
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from sartor.backends.cpu import CpuBackend
from sartor.backends.cpu.llvm import jit
from sartor.backends.cpu.runner.abi import Function
from sartor.backends.cpu.targets.isa import Isa
from sartor.backends.cpu.targets.mac_instructions import MacInstruction
from sartor.backends.peaks import Arithmetic, best_rate
from sartor.kernels.builder import Builder
from sartor.kernels.expr import bitcast, lane, load, symbol
from sartor.kernels.scalar import Scalar
from sartor.kernels.tensor import Store

_SPARE_REGISTERS = 4  # for the source, and for what a product needs on its way


def measure(backend: CpuBackend, arithmetic: Arithmetic) -> float:
    """Multiply-adds a second on all of its threads, with the instruction that its kernels use."""
    isa, threads = backend.isa, backend.threads
    product = product_for(isa, arithmetic)
    key = jit.key_of(f"peak of {product}", isa)
    code = jit.compiled({key: lambda: function(isa, product)}, isa)[key]
    jit.load([code])
    kernel = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(code.address)
    together = threading.Barrier(threads)

    def span(rounds: int) -> tuple[float, float]:
        words = np.zeros((chains(isa) + 1, isa.lanes), np.int32)
        together.wait()
        start = time.perf_counter()
        kernel(words.ctypes.data, rounds)  # ctypes lets go of the GIL
        return start, time.perf_counter()

    with ThreadPoolExecutor(threads) as pool:

        def seconds(rounds: int) -> float:
            starts, ends = zip(*pool.map(span, [rounds] * threads), strict=True)
            return float(max(ends) - min(starts))

        rounds_a_second = best_rate(seconds)
    return rounds_a_second * threads * chains(isa) * isa.lanes_of(product.total) * product.depth


def product_for(isa: Isa, arithmetic: Arithmetic) -> MacInstruction:
    return {
        Arithmetic.FLOAT32: isa.floats,
        Arithmetic.FLOAT16: isa.halves or isa.floats,
        Arithmetic.INT16: isa.pairs,
        Arithmetic.INT8: isa.int8_dot or isa.pairs,
    }[arithmetic]


def chains(isa: Isa) -> int:
    """How many sums are under way at once: enough to hide the latency of each."""
    return isa.registers - _SPARE_REGISTERS


def function(isa: Isa, product: MacInstruction) -> Function:
    """`words` holds a vector for each sum, and then the source.

    Each sum takes the next as its weights, so that no product can be shared or leave the loop.
    """
    words, rounds = symbol("words", Scalar.POINTER), symbol("rounds")
    k = Builder()
    places = [lane(isa.lanes) + number * isa.lanes for number in range(chains(isa) + 1)]
    *totals, source = (
        k.variable(bitcast(load(words, Scalar.INT32, at), product.total)) for at in places
    )
    for _ in k.range(0, rounds):
        for total, factor in zip(totals, [*totals[1:], totals[0]], strict=True):
            k.assign(total, product.accumulate(total, source, factor))
    for at, total in zip(places, totals, strict=False):
        k.store(Store(words, Scalar.INT32, at, bitcast(total, Scalar.INT32)))
    return Function("peak", (words, rounds), k.body)
