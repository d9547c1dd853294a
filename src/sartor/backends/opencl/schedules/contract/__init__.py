"""Kernels for Contract: a matrix product whose left side is gathered from the source as it goes."""

from __future__ import annotations

import math
from collections.abc import Callable

from sartor.backends.opencl.codegen.grid import lanes_for
from sartor.backends.opencl.codegen.instructions import WARP, Form, Instruction
from sartor.backends.opencl.codegen.syntax import WORD
from sartor.backends.opencl.device.traits import Traits
from sartor.backends.opencl.schedules.candidates import Candidates
from sartor.backends.opencl.schedules.contract.factors import pixel_shape
from sartor.backends.opencl.schedules.contract.packing import can_pack, packed
from sartor.backends.opencl.schedules.contract.schedule import ContractSchedule
from sartor.backends.opencl.schedules.contract.steps import DotStep, MacStep, MatrixStep, PairStep
from sartor.backends.opencl.schedules.contract.tiling import ContractProblem, Tiling
from sartor.ir import ceil_div, is_one
from sartor.kernels.expr import known
from sartor.kernels.primitives import Contract, Window
from sartor.kernels.scalar import Scalar

Instructions = Callable[[Form], Instruction | None]  # the device's
_FEWEST_MATRIX_CHANNELS = 8  # of the 32 that a warp computes
_LEAST_DEPTH = 3  # less would leave words mostly empty
_LEAST_MATRIX_BYTES = 16  # of depth, which is one chunk


def contract_menu(
    contract: Contract, producer: Window | None, traits: Traits, has: Instructions, halves: bool
) -> Candidates:
    """With `halves`, constant weights are rounded to float16, and the source may be."""
    batch, _, _, groups, channels = contract.shape
    weights, depth = contract.weights, contract.source.shape[4]
    is_packed, is_float = can_pack(weights), contract.initial.type.is_float
    is_wide = not traits.is_gpu and (known(channels) or 0) >= 32
    plain = MacStep(
        contract.initial.type, lanes_for(channels, 8 if is_wide else 4), lanes_for(depth, 4)
    )
    step = plain
    if is_packed and (halves or not is_float):
        step = _packing_step(contract, traits, has) or plain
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


def _packing_step(contract: Contract, traits: Traits, has: Instructions) -> MacStep | None:
    """The best that multiplies several numbers in a word, for constant weights."""
    scalar, weights = contract.initial.type, contract.weights
    depth, channels = weights.shape[4:]
    fills_warp = channels >= _FEWEST_MATRIX_CHANNELS and traits.group_limit >= WARP
    if depth < _LEAST_DEPTH:
        return None
    if scalar.is_float:
        matrix, single, kind = Form.HALF_MATRIX, Form.PAIR, PairStep
    elif weights.element is Scalar.INT8 and contract.source.element.size == 1:
        if not is_one(weights.shape[0]):
            return None
        matrix, single, kind = Form.BYTE_MATRIX, Form.DOT, DotStep  # type: ignore[assignment]
        fills_warp &= depth >= _LEAST_MATRIX_BYTES
    else:
        return None
    if fills_warp and (instruction := has(matrix)):
        return MatrixStep(scalar, 4, 4, instruction)
    in_word = WORD // single.element.size
    if instruction := has(single):
        return kind(
            scalar, lanes_for(channels, 4), lanes_for(ceil_div(depth, in_word), 4), instruction
        )
    return None
