"""Converters for quantized reductions, softmax and L2 normalization."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import Literal

from sartor import ops
from sartor.frontends.importer.compose.arithmetic import binary, cast, reduce, with_number
from sartor.frontends.importer.compose.operands import integers, resolve_axis
from sartor.frontends.importer.compose.shapes import reshape, split, squeeze, transpose
from sartor.frontends.importer.multipliers import rescaling
from sartor.frontends.importer.nodes import Node
from sartor.frontends.tflite.operators.quantized import lookup_tables
from sartor.frontends.tflite.operators.quantized.scales import (
    BYTES,
    INT8,
    INT16,
    INT32,
    INT64,
    QuantParams,
    quant_params,
    quantized,
)
from sartor.ir import TensorType, Value, apply
from sartor.ops import BinaryFunction, Reduction, Rounding
from sartor.ops.base import require
from sartor.support.errors import UnsupportedError

_BYTE_TABLE, _INTERPOLATION_TABLE = TensorType((256,), INT32), TensorType((513,), INT16)
_MAX_FACTORS = 256  # each factor adds layers to the graph


def _sum_or_mean(
    averages: bool, x: Value, axes: Value, *, keep_dims: bool = False, node: Node
) -> Value:
    source, target = quant_params(node, x)
    given = integers(axes, "the axes") if x.type.rank else ()
    over = {resolve_axis(axis, x.type.rank) for axis in given}
    count = int(math.prod(x.shape[axis] for axis in over))
    op = target.rescaling(source.scale / target.scale)
    if averages and count and op.shifts != (0,):
        # The division by the count is folded into the multiplier, which loses less than a bit.
        (multiplier,), (shift,) = op.multipliers, op.shifts
        places = min(count.bit_length() - 1, 62 - shift)
        op = replace(op, multipliers=((multiplier << places) // count,), shifts=(shift + places,))
    sums = reduce(Reduction.SUM, cast(x, INT32), over)
    result = apply(replace(op, source_zero_point=source.zero_point * count), sums)
    return result if keep_dims else squeeze(result, over)


quantized("MEAN")(partial(_sum_or_mean, True))
quantized("SUM")(partial(_sum_or_mean, False))


@quantized("REDUCE_PROD")
def product(x: Value, axes: Value, *, keep_dims: bool = False, node: Node) -> Value:
    """Multiplies the values one by one, and rescales and rounds after each, as LiteRT does.

    Each factor takes an equal share of the change from the input's scale to the output's.
    """
    source, target = quant_params(node, x, dtypes=(INT8, INT16))
    given = integers(axes, "the axes") if x.type.rank else ()
    over = sorted({resolve_axis(axis, x.type.rank) for axis in given})
    count = int(math.prod(x.shape[axis] for axis in over))
    if not 0 < count <= _MAX_FACTORS:
        raise UnsupportedError(f"it multiplies from 1 to {_MAX_FACTORS} values, not {count}")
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
    source = QuantParams.of(x)
    target = QuantParams.of_output(
        node, [source.dtype, INT16], any_zero_point=source.dtype in BYTES
    )
    require(0 < beta < math.inf, f"beta must be positive, not {beta}")
    if source.dtype in BYTES:
        if target.dtype == INT8:  # LiteRT checks the output's scale only for this type
            target.require(1 / 256, -128, node)
        powers = lookup_tables.lazy_table(
            lookup_tables.byte_softmax_exp, _BYTE_TABLE, beta * source.scale
        )
        return apply(ops.QuantizedSoftmax(target.dtype, target.quantization), x, powers)
    target.require(2**-15, 0, node)
    ratio = source.scale * beta / (10 / 65535)
    distance = replace(rescaling(ratio), dtype=INT16, bounds=target.bounds(), zero_point=2**15 - 1)
    tables = (
        lookup_tables.lazy_table(each, _INTERPOLATION_TABLE)
        for each in (lookup_tables.int16_softmax_exp, lookup_tables.int16_softmax_reciprocal)
    )
    return apply(ops.QuantizedSoftmaxInt16(distance, target.quantization), x, *tables)


@quantized("LOG_SOFTMAX")
def log_softmax(x: Value, *, node: Node) -> Value:
    source, target = quant_params(node, x, dtypes=BYTES)
    target.require(1 / 16, target.bounds()[1], node)
    fills = (lookup_tables.byte_softmax_exp, lookup_tables.byte_softmax_differences)
    tables = (lookup_tables.lazy_table(each, _BYTE_TABLE, source.scale) for each in fills)
    return apply(ops.QuantizedLogSoftmax(target.quantization), x, *tables)


@quantized("L2_NORMALIZATION")
def l2_normalization(
    x: Value, *, fused_activation_function: Literal["NONE"] = "NONE", node: Node
) -> Value:
    source, target = quant_params(node, x, dtypes=BYTES)
    target.require(1 / 128, target.bounds()[0] + 128, node)
    return apply(ops.QuantizedL2Normalization(source.zero_point, target.quantization), x)
