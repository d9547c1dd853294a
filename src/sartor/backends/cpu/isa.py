"""Instruction sets, as the small records that drive the schedules and the printer."""

from __future__ import annotations

import os
import platform
from dataclasses import dataclass

import llvmlite.binding as llvm

from sartor.support.errors import BackendError


@dataclass(frozen=True)
class Isa:
    name: str
    architecture: str
    processor: str  # LLVM's name for the oldest that has it
    needs: tuple[str, ...]  # the features that `processor` stands for
    lanes: int  # of 32 bits in a register
    registers: int
    fused_multiply_add: bool = True
    masks: bool = False  # whether a masked load or store costs no more than a whole one
    converts_half: bool = True

    @property
    def vector_bytes(self) -> int:
        return 4 * self.lanes


_X86_V2 = ("popcnt", "sse4.1", "sse4.2", "ssse3")
_X86_V3 = (*_X86_V2, "avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe")
_X86_V4 = (*_X86_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")

AVX512 = Isa("avx512", "x86_64", "x86-64-v4", _X86_V4, lanes=16, registers=32, masks=True)
AVX2 = Isa("avx2", "x86_64", "x86-64-v3", _X86_V3, lanes=8, registers=16)
PORTABLE_X86 = Isa(
    "portable",
    "x86_64",
    "x86-64-v2",
    _X86_V2,
    lanes=4,
    registers=16,
    fused_multiply_add=False,
    converts_half=False,
)
PORTABLE_ARM = Isa("portable", "aarch64", "generic", (), lanes=4, registers=32)

ALL = (AVX512, AVX2, PORTABLE_X86, PORTABLE_ARM)  # best first
_ARCHITECTURES = {"amd64": "x86_64", "arm64": "aarch64"}


def available() -> list[Isa]:
    """Those that this machine runs, best first."""
    machine = platform.machine().lower()
    architecture = _ARCHITECTURES.get(machine, machine)
    features = llvm.get_host_cpu_features() if architecture == "x86_64" else {}
    return [
        isa
        for isa in ALL
        if isa.architecture == architecture and all(features.get(each) for each in isa.needs)
    ]


def chosen() -> Isa:
    """The best that this machine runs, unless SARTOR_ISA names another."""
    runnable = available()
    if not runnable:
        raise BackendError(
            "the cpu back end needs 64-bit Arm, or x86-64 with SSE4.2, "
            f'and this is {platform.machine()}; use backends=["reference"]'
        )
    wanted = os.environ.get("SARTOR_ISA", "").strip().lower()
    for isa in runnable:
        if wanted in ("", isa.name):
            return isa
    known = any(isa.name == wanted for isa in ALL)
    raise BackendError(
        f"SARTOR_ISA is {wanted!r}, which "
        f"{'this processor lacks' if known else 'is no instruction set'}; "
        f"choose from {', '.join(isa.name for isa in runnable)}"
    )
