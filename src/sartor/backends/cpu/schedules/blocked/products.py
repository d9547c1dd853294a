"""Chooses the instruction for a blocked product, and emits the steps of one run with it."""

from __future__ import annotations

from collections.abc import Sequence

from sartor.backends.cpu.targets import intrinsics, mac_instructions
from sartor.backends.cpu.targets.isa import Isa
from sartor.backends.cpu.targets.mac_instructions import MacInstruction
from sartor.kernels.blocked.contract import BlockedContract
from sartor.kernels.builder import Builder
from sartor.kernels.expr import Expr, broadcast, cast, lane, literal, load, shuffle
from sartor.kernels.scalar import Scalar


def choose_mac(contract: BlockedContract, isa: Isa, is_one_row: bool) -> MacInstruction:
    """Returns an integer dot product if the source is rounded and there is one, or else the FMA.

    Floats hold a run's integer sum exactly, so every choice gives the same sums.
    """
    if contract.scale is None:
        return isa.float32_fma
    if isa.architecture == "x86_64":
        if isa.int8_dot == mac_instructions.VPDPBUSD:
            return mac_instructions.VPDPBUSD_UNSIGNED_WEIGHTS
        return mac_instructions.PMADDUBSW_NIBBLES if contract.encoding.bits <= 4 else isa.int16_dot
    if isa.int8_dot == mac_instructions.SMMLA and not is_one_row and contract.encoding.run >= 8:
        return mac_instructions.SMMLA
    return mac_instructions.SDOT if "dotprod" in isa.needs else isa.float32_fma


def for_one_row(mac: MacInstruction) -> MacInstruction:
    """Returns the instruction for the same types that serves one row at a time."""
    return mac_instructions.SDOT if mac.pixels > 1 else mac


def finished(mac: MacInstruction, total: Expr) -> Expr:
    """Returns the float32 value of a run's accumulator."""
    if mac == mac_instructions.PMADDUBSW_NIBBLES:
        total = mac_instructions.sum_of_halves(total)
    return cast(total, Scalar.FLOAT32)


def run_sums(
    k: Builder,
    isa: Isa,
    mac: MacInstruction,
    sources: Sequence[Expr],
    steps: Sequence[Sequence[Expr]],
) -> list[list[Expr]]:
    """Emits a run's steps, and returns each row's vectors of sums, for `finished`.

    `sources` points to each row's part of the run, and `steps` has each step's weights.
    """
    zero = literal(0, mac.accumulator)
    totals = [[k.variable(zero, isa.lanes) for _ in steps[0]] for _ in sources[:: mac.pixels]]
    together = isa.vector_bytes // mac.word.size if mac.by_lane else 1
    for first in range(0, len(steps), together):
        served = min(together, len(steps) - first)
        if mac.by_lane:
            words = [k.let(load(x, mac.word, first + lane(together, served))) for x in sources]
        for number in range(served):
            vectors = [k.let(each) for each in steps[first + number]]
            for row, sums in enumerate(totals):
                if not mac.by_lane:
                    word = k.let(broadcast(load(sources[row], mac.word, first), isa.lanes))
                elif mac.pixels == 1:
                    word = shuffle([number] * isa.lanes, words[row])
                else:
                    word = shuffle([number, 2 + number], *words[2 * row : 2 * row + 2])
                for total, vector in zip(sums, vectors, strict=True):
                    k.assign(total, mac.accumulate(total, word, vector))
            # For NEON, LLVM would load a whole run's weights first, and then spill them.
            if isa.loads_too_early or (mac.by_lane and len(sources) > 1 and number % 2):
                k.evaluate(intrinsics.after_all([total for sums in totals for total in sums]))
    if mac.pixels == 1:
        return totals
    # A vector holds two channels of two rows, and becomes four channels of one.
    return [
        [shuffle(picks, a, b) for a, b in zip(sums[::2], sums[1::2], strict=True)]
        for sums in totals
        for picks in ((0, 1, 4, 5), (2, 3, 6, 7))
    ]
