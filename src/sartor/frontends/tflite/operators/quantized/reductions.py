"""Reductions and softmax."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import Literal

from sartor import ops
from sartor.frontends.importer.compose.arithmetic import binary, cast, reduce, with_number
from sartor.frontends.importer.compose.operands import integers, resolve_axis
from sartor.frontends.importer.compose.shapes import reshape, split, squeeze, transpose
from sartor.frontends.importer.nodes import Node
from sartor.frontends.tflite.operators.quantized import curves
from sartor.frontends.tflite.operators.quantized.scales import (
    BYTES,
    INT8,
    INT16,
    INT32,
    INT64,
    Grid,
    grids,
    quantized,
    rescaling,
)
from sartor.ir import TensorType, Value, apply
from sartor.ops import BinaryFunction, Reduction, Rounding
from sartor.ops.base import require
from sartor.support.errors import UnsupportedError

_BY_BYTE, _BY_SEGMENT = TensorType((256,), INT32), TensorType((513,), INT16)
_MOST_FACTORS = 256  # each is a step of the graph


def _total(averages: bool, x: Value, axes: Value, *, keep_dims: bool = False, node: Node) -> Value:
    source, target = grids(node, x)
    given = integers(axes, "the axes") if x.type.rank else ()
    over = {resolve_axis(axis, x.type.rank) for axis in given}
    count = int(math.prod(x.shape[axis] for axis in over))
    op = target.rescaling(source.scale / target.scale)
    if averages and count and op.shifts != (0,):
        # The multiplier takes in the division, and loses less than a bit.
        (multiplier,), (shift,) = op.multipliers, op.shifts
        places = min(count.bit_length() - 1, 62 - shift)
        op = replace(op, multipliers=((multiplier << places) // count,), shifts=(shift + places,))
    sums = reduce(Reduction.SUM, cast(x, INT32), over)
    result = apply(replace(op, source_zero_point=source.zero_point * count), sums)
    return result if keep_dims else squeeze(result, over)


quantized("MEAN")(partial(_total, True))
quantized("SUM")(partial(_total, False))


@quantized("REDUCE_PROD")
def product(x: Value, axes: Value, *, keep_dims: bool = False, node: Node) -> Value:
    """Each factor brings an equal share of the rescaling, and each product is rounded."""
    source, target = grids(node, x, dtypes=(INT8, INT16))
    given = integers(axes, "the axes") if x.type.rank else ()
    over = sorted({resolve_axis(axis, x.type.rank) for axis in given})
    count = int(math.prod(x.shape[axis] for axis in over))
    if not 0 < count <= _MOST_FACTORS:
        raise UnsupportedError(f"it multiplies from 1 to {_MOST_FACTORS} values, not {count}")
    shape = [1 if axis in over else size for axis, size in enumerate(x.shape)]
    x = transpose(x, [*over, *(axis for axis in range(x.type.rank) if axis not in over)])
    steps = with_number(BinaryFunction.SUB, cast(reshape(x, (count, -1)), INT32), source.zero_point)
    ratio = source.scale / target.scale ** (1 / count)
    total, *factors = split(steps, 0, [1] * count)
    for factor in factors:
        wide = binary(BinaryFunction.MUL, cast(total, INT64), cast(factor, INT64))
        total = apply(rescaling(ratio, Rounding.ONCE), wide)
    result = reshape(apply(target.rescaling(ratio, rounding=Rounding.ONCE), total), shape)
    return result if keep_dims else squeeze(result, over)


@quantized("SOFTMAX")
def softmax(x: Value, *, beta: float, node: Node) -> Value:
    source = Grid.of(x)
    target = Grid.after(node, [source.dtype, INT16], any_zero_point=source.dtype in BYTES)
    require(0 < beta < math.inf, f"beta must be positive, not {beta}")
    if source.dtype in BYTES:
        if target.dtype == INT8:  # LiteRT lets the other types claim any grid
            target.require(1 / 256, -128, node)
        powers = curves.table(curves.byte_powers, _BY_BYTE, beta * source.scale)
        return apply(ops.ByteSoftmax(target.dtype, target.quantization), x, powers)
    target.require(2**-15, 0, node)
    ratio = source.scale * beta / (10 / 65535)
    distance = replace(rescaling(ratio), dtype=INT16, bounds=target.bounds(), zero_point=2**15 - 1)
    tables = (
        curves.table(each, _BY_SEGMENT) for each in (curves.word_powers, curves.word_inverses)
    )
    return apply(ops.WordSoftmax(distance, target.quantization), x, *tables)


@quantized("LOG_SOFTMAX")
def log_softmax(x: Value, *, node: Node) -> Value:
    source, target = grids(node, x, dtypes=BYTES)
    target.require(1 / 16, target.bounds()[1], node)
    fills = (curves.byte_powers, curves.byte_logarithms)
    tables = (curves.table(each, _BY_BYTE, source.scale) for each in fills)
    return apply(ops.ByteLogSoftmax(target.quantization), x, *tables)


@quantized("L2_NORMALIZATION")
def l2_normalization(
    x: Value, *, fused_activation_function: Literal["NONE"] = "NONE", node: Node
) -> Value:
    source, target = grids(node, x, dtypes=BYTES)
    target.require(1 / 128, target.bounds()[0] + 128, node)
    return apply(ops.ByteL2Normalization(source.zero_point, target.quantization), x)
