"""How many multiply-adds a layer takes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sartor.ir import DType, Layer, Op, TensorType
from sartor.ops.fused import Fused
from sartor.ops.nn.linear import Conv, ConvTranspose, MatMul
from sartor.ops.nn.recurrence import Recurrence

_Operand = tuple[TensorType, bool]  # a type, and whether the tensor is a constant


@dataclass(frozen=True)
class MacCount:
    """The sums of products in one convolution or matrix product. Taps on padding count."""

    count: int
    source: DType
    weights: DType
    has_constant_weights: bool


def mac_counts_of(layer: Layer) -> list[MacCount]:
    operands = [(each.type, each.constant is not None) for each in layer.inputs]
    return list(_products(layer.op, operands, layer.outputs[0].type, 1))


def _products(
    op: Op, operands: Sequence[_Operand], output: TensorType, times: int
) -> Iterator[MacCount]:
    if isinstance(op, Fused):
        values = [*operands, *((step.type, False) for step in op.steps)]
        for step in op.steps:
            yield from _products(step.op, [values[n] for n in step.operands], step.type, times)
    elif isinstance(op, Recurrence):
        steps = times * int(operands[0][0].shape[0])
        outer = dict(zip(op.step.inputs, operands, strict=True))
        for layer in op.step.layers():
            inner = [outer.get(x, (x.type, x.constant is not None)) for x in layer.inputs]
            yield from _products(layer.op, inner, layer.outputs[0].type, steps)
    elif isinstance(op, Conv | ConvTranspose | MatMul):
        (x, _), (weights, is_constant) = operands[:2]
        if isinstance(op, MatMul):
            sizes = (*output.shape, x.shape[-1])
        else:  # each pixel of this side meets every weight once
            sizes = (*(output if isinstance(op, Conv) else x).shape[:-1], *weights.shape)
        yield MacCount(times * math.prod(map(int, sizes)), x.dtype, weights.dtype, is_constant)
