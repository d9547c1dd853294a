"""Schedules for `Contract`, the primitive behind convolutions and matrix products.

They are implicit GEMMs: a matrix of pixels by depth, gathered from the source as it is needed,
times a matrix of weights. `steps` has the inner multiply-adds, `tiling` the tile sizes and their
cost model, `operands` the loads and stores, and `schedule` the loops.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from sartor.backends.opencl.codegen.grid import lanes_for
from sartor.backends.opencl.codegen.instructions import WARP, Instruction, InstructionForm
from sartor.backends.opencl.codegen.syntax import WORD
from sartor.backends.opencl.device.traits import Traits
from sartor.backends.opencl.schedules.candidates import Candidates
from sartor.backends.opencl.schedules.contract.operands import pixel_shape
from sartor.backends.opencl.schedules.contract.packing import can_pack, packed
from sartor.backends.opencl.schedules.contract.schedule import ContractSchedule
from sartor.backends.opencl.schedules.contract.steps import DotStep, MacStep, MatrixStep, PairStep
from sartor.backends.opencl.schedules.contract.tiling import ContractProblem, Tiling
from sartor.ir import ceil_div, is_one
from sartor.kernels.expr import known
from sartor.kernels.primitives import Contract, Window
from sartor.kernels.scalar import Scalar

Instructions = Callable[[InstructionForm], Instruction | None]  # finds one on the device
_FEWEST_MATRIX_CHANNELS = 8  # of the 32 that a warp computes
_LEAST_DEPTH = 3  # for dot-product instructions: less would leave their words mostly empty
_LEAST_MATRIX_BYTES = 16  # of depth, which is one chunk


def contract_candidates(
    contract: Contract,
    producer: Window | None,
    traits: Traits,
    find_instruction: Instructions,
    halves: bool,
) -> Candidates:
    """Returns the ways to run a contraction. `producer` computes its source, if it is fused.

    With `halves`, constant weights are rounded to float16, and the source may be too.
    """
    batch, _, _, groups, channels = contract.shape
    weights, depth = contract.weights, contract.source.shape[4]
    is_packed, is_float = can_pack(weights), contract.initial.type.is_float
    is_wide = not traits.is_gpu and (known(channels) or 0) >= 32
    plain = MacStep(
        contract.initial.type, lanes_for(channels, 8 if is_wide else 4), lanes_for(depth, 4)
    )
    step = plain
    if is_packed and (halves or not is_float):
        step = _dot_product_step(contract, traits, find_instruction) or plain
    element = Scalar.FLOAT16 if halves and is_float else weights.element

    def schedules(step: MacStep, tiling: Tiling) -> list[ContractSchedule]:
        ready = packed(contract, step, element) if is_packed else contract
        return [ContractSchedule(ready, step, tiling, is_packed, producer)]

    problem = ContractProblem(
        step,
        groups * (1 if is_one(weights.shape[0]) else batch),
        math.prod(pixel_shape(contract)),  # type: ignore[arg-type]
        channels,
        contract.rows.taps * contract.columns.taps,
        depth,
        contract.source.element.value,
        producer.rows.taps * producer.columns.taps if producer else 0,
    )
    return Candidates(
        problem, lambda each: schedules(step, each), lambda: schedules(plain, Tiling(1, 1))
    )


def _dot_product_step(
    contract: Contract, traits: Traits, find_instruction: Instructions
) -> MacStep | None:
    """Returns the best step that multiplies several numbers in each word, or None.

    The weights must be constant, since they have to be packed into such words.
    """
    scalar, weights = contract.initial.type, contract.weights
    depth, channels = weights.shape[4:]
    fills_warp = channels >= _FEWEST_MATRIX_CHANNELS and traits.group_limit >= WARP
    if depth < _LEAST_DEPTH:
        return None
    if scalar.is_float:
        matrix, single, kind = InstructionForm.HALF_MATRIX, InstructionForm.PAIR, PairStep
    elif weights.element is Scalar.INT8 and contract.source.element.size == 1:
        if not is_one(weights.shape[0]):
            return None
        matrix, single, kind = InstructionForm.BYTE_MATRIX, InstructionForm.DOT, DotStep  # type: ignore[assignment]
        fills_warp &= depth >= _LEAST_MATRIX_BYTES
    else:
        return None
    if fills_warp and (instruction := find_instruction(matrix)):
        return MatrixStep(scalar, 4, 4, instruction)
    in_word = WORD // single.element.size
    if instruction := find_instruction(single):
        return kind(
            scalar, lanes_for(channels, 4), lanes_for(ceil_div(depth, in_word), 4), instruction
        )
    return None
