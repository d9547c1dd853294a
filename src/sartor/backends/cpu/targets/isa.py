"""Instruction sets, as the small records that drive the schedules and the printer."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace

from sartor.backends.cpu.targets import features, mac_instructions
from sartor.backends.cpu.targets.features import X86_V2, X86_V3, X86_V4
from sartor.backends.cpu.targets.mac_instructions import MacInstruction
from sartor.kernels.scalar import Scalar
from sartor.support.errors import BackendError


@dataclass(frozen=True)
class Isa:
    name: str
    architecture: str
    processor: str  # LLVM's name for the oldest that has it
    needs: tuple[str, ...]  # as LLVM spells features
    lanes: int  # of 32 bits in a register
    registers: int
    floats: MacInstruction
    pairs: MacInstruction  # of 16-bit integers
    int8_dot: MacInstruction | None = None  # of 8-bit ones, if that is quicker
    halves: MacInstruction | None = None  # of float16s, if they were asked for in place of `floats`
    tuning: tuple[str, ...] = ()  # LLVM's features that only change how code is arranged
    tuned_for: str = "generic"  # the processor whose pipeline instructions are ordered for
    masks: bool = False  # whether a masked load or store costs no more than a whole one
    converts_half: bool = True

    @property
    def vector_bytes(self) -> int:
        return 4 * self.lanes

    def for_small_weights(self) -> Isa:
        """For int8 weights of which few are large."""
        return (
            replace(self, int8_dot=mac_instructions.PMADDUBSW)
            if self.pairs == mac_instructions.PMADDWD
            else self
        )

    def lanes_of(self, scalar: Scalar) -> int:
        return self.vector_bytes // scalar.size


AVX512 = Isa(
    "avx512",
    "x86_64",
    "x86-64-v4",
    X86_V4,
    16,
    32,
    mac_instructions.FMA,
    mac_instructions.PMADDWD,
    masks=True,
)
AVX2 = Isa(
    "avx2", "x86_64", "x86-64-v3", X86_V3, 8, 16, mac_instructions.FMA, mac_instructions.PMADDWD
)
SSE = Isa(
    "portable",
    "x86_64",
    "x86-64-v2",
    X86_V2,
    4,
    16,
    mac_instructions.MUL_ADD,
    mac_instructions.PMADDWD,
    converts_half=False,
)
NEON = Isa(
    "portable", "aarch64", "generic", (), 4, 32, mac_instructions.FMLA, mac_instructions.SMLAL
)


def _with_vnni(isa: Isa, feature: str) -> Isa:
    name, needs = f"{isa.name}vnni", (*isa.needs, feature)
    return replace(
        isa,
        name=name,
        needs=needs,
        pairs=mac_instructions.VPDPWSSD,
        int8_dot=mac_instructions.VPDPBUSD,
    )


AVX512_VNNI, AVX2_VNNI = _with_vnni(AVX512, "avx512vnni"), _with_vnni(AVX2, "avxvnni")
# In-order cores set the tuning, since the others hardly mind. The A55 stalls on paired loads.
DOTPROD = replace(
    NEON,
    name="dotprod",
    needs=("dotprod",),
    int8_dot=mac_instructions.SDOT,
    tuning=("disable-ldp",),
    tuned_for="cortex-a55",
)
I8MM = replace(DOTPROD, name="i8mm", needs=("dotprod", "i8mm"), int8_dot=mac_instructions.SMMLA)

ALL = (AVX512_VNNI, AVX512, AVX2_VNNI, AVX2, SSE, I8MM, DOTPROD, NEON)  # best first


def available(processor: features.Processor) -> list[Isa]:
    """Those that it runs, best first."""
    return [
        isa
        for isa in ALL
        if isa.architecture == processor.architecture and processor.features.issuperset(isa.needs)
    ]


def chosen(processor: features.Processor, precision: str = "single") -> Isa:
    """The best that it runs, unless SARTOR_ISA names another. It multiplies in half if it can."""
    isa = _named_or_best(processor)
    if precision == "half" and "fullfp16" in processor.features:
        return replace(isa, needs=(*isa.needs, "fullfp16"), halves=mac_instructions.FMLA_HALF)
    return isa


def _named_or_best(processor: features.Processor) -> Isa:
    runnable = available(processor)
    if not runnable:
        raise BackendError(
            "the cpu back end needs 64-bit Arm, or x86-64 with SSE4.2, "
            f'and this is {processor.architecture}; use backends=["reference"]'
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
