"""The measurement of a device's peak rate of multiply-adds."""

import re
from dataclasses import replace

import pytest

from sartor.backends import peaks
from sartor.backends.cpu import peak
from sartor.backends.cpu.llvm import jit
from sartor.backends.cpu.targets import isa, mac_instructions
from sartor.backends.peaks import Arithmetic
from sartor.tools.profile.roofline import Roofline
from tests.targets import start_or_skip

HALVES = replace(isa.NEON, needs=("fullfp16",), float16_fma=mac_instructions.FMLA_HALF)


@pytest.mark.parametrize(
    ("target", "arithmetic", "instruction", "each_sum"),
    [
        (isa.AVX512, Arithmetic.FLOAT32, r"vfmadd\d+ps\t%zmm", 1),
        (isa.AVX512_VNNI, Arithmetic.INT8, r"vpdpbusd\t%zmm", 1),
        (isa.AVX2_VNNI, Arithmetic.INT16, r"vpdpwssd\t%ymm", 1),
        (isa.AVX2, Arithmetic.INT8, r"vpmaddwd\t%ymm", 1),
        (isa.SSE, Arithmetic.FLOAT32, r"mulps\t%xmm", 1),
        (isa.NEON, Arithmetic.FLOAT32, r"fmla\tv\d+\.4s", 1),
        (isa.NEON, Arithmetic.INT8, r"smlal2?\tv\d+\.4s", 2),
        (isa.DOTPROD, Arithmetic.INT8, r"sdot\t", 1),
        (isa.I8MM, Arithmetic.INT8, r"smmla\t", 1),
        (HALVES, Arithmetic.FLOAT16, r"fmla\tv\d+\.8h", 1),
    ],
)
def test_the_loop_has_every_product_that_is_counted(target, arithmetic, instruction, each_sum):
    code = jit.assembly([peak.benchmark_function(target, peak.mac_for(target, arithmetic))], target)
    loop = re.search(r"^(\.?L\w+):.*?\t\1$", code, re.DOTALL | re.MULTILINE)[0]
    assert len(re.findall(instruction, loop)) == peak.accumulator_count(target) * each_sum
    assert not re.search(r"\(%|\[[xs]", loop), "it touches memory"


def test_a_trial_that_was_held_up_does_not_count():
    delays = iter([1.0])
    assert peaks.best_rate(lambda n: n / 1e6 + next(delays, 0)) == pytest.approx(1e6)


@pytest.mark.parametrize("target", ["cpu", "opencl"])
def test_a_device_has_a_roofline(target, monkeypatch):
    monkeypatch.setattr(peaks, "TRIALS", 1)
    roofline = Roofline(start_or_skip(target, threads=2))
    assert min(roofline.peak(Arithmetic.FLOAT32), roofline.peak(Arithmetic.INT8)) > 0
    assert roofline.bandwidth(100_000) == roofline.bandwidth(120_000) > 0
