"""Instruction sets, as the small records that drive the schedules and the printer."""

from __future__ import annotations

import os
import platform
from dataclasses import dataclass, replace

import llvmlite.binding as llvm

from sartor.backends.cpu.products import (
    FUSED,
    PAIRS,
    PMADDWD,
    UNFUSED,
    VNNI_BYTES,
    VNNI_PAIRS,
    Product,
)
from sartor.support.errors import BackendError


@dataclass(frozen=True)
class Isa:
    name: str
    architecture: str
    processor: str  # LLVM's name for the oldest that has it
    needs: tuple[str, ...]  # as LLVM spells features
    lanes: int  # of 32 bits in a register
    registers: int
    floats: Product
    pairs: Product  # of 16-bit integers
    octets: Product | None = None  # of 8-bit ones, if that is quicker
    masks: bool = False  # whether a masked load or store costs no more than a whole one
    converts_half: bool = True

    @property
    def vector_bytes(self) -> int:
        return 4 * self.lanes


_X86_V2 = ("popcnt", "sse4.1", "sse4.2", "ssse3")
_X86_V3 = (*_X86_V2, "avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe")
_X86_V4 = (*_X86_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")

AVX512 = Isa("avx512", "x86_64", "x86-64-v4", _X86_V4, 16, 32, FUSED, PMADDWD, masks=True)
AVX2 = Isa("avx2", "x86_64", "x86-64-v3", _X86_V3, 8, 16, FUSED, PMADDWD)
PORTABLE_X86 = Isa(
    "portable", "x86_64", "x86-64-v2", _X86_V2, 4, 16, UNFUSED, PMADDWD, converts_half=False
)
PORTABLE_ARM = Isa("portable", "aarch64", "generic", (), 4, 32, FUSED, PAIRS)


def _with_vnni(isa: Isa, feature: str) -> Isa:
    needs = (*isa.needs, feature)
    return replace(isa, name=f"{isa.name}vnni", needs=needs, pairs=VNNI_PAIRS, octets=VNNI_BYTES)


AVX512_VNNI, AVX2_VNNI = _with_vnni(AVX512, "avx512vnni"), _with_vnni(AVX2, "avxvnni")

ALL = (AVX512_VNNI, AVX512, AVX2_VNNI, AVX2, PORTABLE_X86, PORTABLE_ARM)  # best first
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
