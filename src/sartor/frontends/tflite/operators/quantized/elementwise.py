"""Converters for quantized arithmetic and comparisons, and for QUANTIZE and DEQUANTIZE."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from sartor import ops
from sartor.frontends.importer.compose import quantization
from sartor.frontends.importer.compose.arithmetic import binary, unary
from sartor.frontends.importer.compose.operands import scalar
from sartor.frontends.importer.converters import Function
from sartor.frontends.importer.multipliers import rescaling
from sartor.frontends.importer.nodes import Node
from sartor.frontends.tflite.operators.elementwise import Activation
from sartor.frontends.tflite.operators.quantized.lookup_tables import exponent_of
from sartor.frontends.tflite.operators.quantized.scales import (
    BYTES,
    INT16,
    INT32,
    NARROW,
    QuantParams,
    quant_params,
    quantization_of,
    quantized,
)
from sartor.frontends.tflite.operators.quantized.shapes import with_quantization
from sartor.frontends.tflite.table import QUANTIZED, register_variant
from sartor.ir import Value, apply
from sartor.ops import BinaryFunction, UnaryFunction
from sartor.ops.base import require
from sartor.support.errors import UnsupportedError

# LiteRT refuses these on quantized tensors. Arm NN dequantizes, runs them and quantizes again.
THROUGH_FLOATS = ("COS", "L2_POOL_2D", "LOCAL_RESPONSE_NORMALIZATION", "POW", "SIN", "SQUARE")


def _add_at_common_scale(
    left: QuantParams, right: QuantParams, left_shift: int, result: ops.Requantize, subtracts: bool
) -> ops.QuantizedAdd:
    """Describes a sum whose operands are first brought to one scale.

    That scale is twice the larger of theirs, divided by 2**left_shift. `result` requantizes the
    sum.
    """
    common = 2 * max(left.scale, right.scale)
    first, second = (rescaling(each.scale / common) for each in (left, right))
    zero_points = (left.zero_point, right.zero_point)
    return ops.QuantizedAdd(first, second, left_shift, result, zero_points, subtracts)


def _add(
    subtracts: bool,
    a: Value,
    b: Value,
    *,
    fused_activation_function: Activation = "NONE",
    pot_scale_int16: bool = False,
    node: Node,
) -> Value:
    left, right, target = quant_params(node, a, b)
    first, second, last = (exponent_of(each.scale) for each in (left, right, target))
    # With `pot_scale_int16`, int16 values whose scales are powers of two are only shifted.
    by_shifts = pot_scale_int16 and target.dtype == INT16
    if by_shifts and first is not None and second is not None and last is not None:
        require(max(first, second) == last, "its output must have the larger of its inputs' scales")
        parts = rescaling(2.0 ** (first - last - 1)), rescaling(2.0 ** (second - last - 1))
        result = target.rescaling(1, fused_activation_function)
        return apply(ops.QuantizedAdd(*parts, 1, result, subtracts=subtracts), a, b)
    left_shift = 15 if target.dtype == INT16 else 20
    ratio = 2 * max(left.scale, right.scale) / (2**left_shift * target.scale)
    result = target.rescaling(ratio, fused_activation_function)
    return apply(_add_at_common_scale(left, right, left_shift, result, subtracts), a, b)


quantized("ADD")(partial(_add, False))
quantized("SUB")(partial(_add, True))


@quantized("SQUARED_DIFFERENCE")
def squared_difference(a: Value, b: Value, *, node: Node) -> Value:
    left, right, target = quant_params(node, a, b, dtypes=BYTES)
    difference = apply(_add_at_common_scale(left, right, 7, rescaling(1), subtracts=True), a, b)
    ratio = (2 * max(left.scale, right.scale)) ** 2 / (2**14 * target.scale)
    return apply(target.rescaling(ratio), unary(UnaryFunction.SQUARE, difference))


@quantized("MUL")
def mul(a: Value, b: Value, *, fused_activation_function: Activation = "NONE", node: Node) -> Value:
    left, right, target = (
        QuantParams.of(a),
        QuantParams.of(b, [a.type.dtype]),
        QuantParams.of_output(node),
    )
    product = apply(ops.WideningMul((left.zero_point, right.zero_point)), a, b)
    ratio = left.scale * right.scale / target.scale
    return apply(target.rescaling(ratio, fused_activation_function), product)


@quantized("DIV")
def div(a: Value, b: Value, *, fused_activation_function: Activation = "NONE", node: Node) -> Value:
    left, right, target = quant_params(node, a, b)
    result = target.rescaling(left.scale / (right.scale * target.scale), fused_activation_function)
    return apply(ops.QuantizedDiv(result, (left.zero_point, right.zero_point)), a, b)


def _compare(function: BinaryFunction, a: Value, b: Value) -> Value:
    """Compares real values rounded to 1/256, however fine the scales are, as LiteRT does.

    Only the ordering of int16 values is exact, and it needs both to have the same scale.
    """
    if a.type.dtype == INT16 and function not in (BinaryFunction.EQUAL, BinaryFunction.NOT_EQUAL):
        if QuantParams.of(a) != QuantParams.of(b):
            raise UnsupportedError("int16 values must have one scale to be put in order")
        return binary(function, with_quantization(a, None), with_quantization(b, None))

    def coarse(x: Value) -> Value:
        source = QuantParams.of(x)
        raised = apply(ops.WideningMul((source.zero_point, 0)), x, scalar(256, INT16))
        return apply(rescaling(source.scale), raised)

    return binary(function, coarse(a), coarse(b))


for name in ("EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL", "NOT_EQUAL"):
    quantized(name)(partial(_compare, BinaryFunction[name]))


@quantized("QUANTIZE")
def quantize(x: Value, *, node: Node) -> Value:
    if x.type.dtype == np.float32:
        dtype = node.declared[0].dtype
        declared = quantization_of(node.declared[0], node.outputs[0])
        parameters = quantization.scale_and_zero_point(declared, dtype, x.type.rank)
        return apply(ops.Quantize(ops.Ties.AWAY, declared), x, *parameters)
    source = QuantParams.of(x, [*NARROW, INT32], any_zero_point=True)
    target = QuantParams.of_output(node, [*NARROW, INT32], any_zero_point=True)
    return apply(target.rescaling(source.scale / target.scale, source=source), x)


@quantized("DEQUANTIZE")
def dequantize(x: Value) -> Value:
    quantization_of(x.type, x.name)
    return quantization.dequantized(x)


def _through_floats(function: Function, *inputs: Value, node: Node, **attributes: Any) -> Value:
    *_, target = quant_params(node, *inputs)
    result = function(*map(quantization.dequantized, inputs), **attributes)
    assert isinstance(result, Value)
    return quantization.quantized(result, target.quantization, target.dtype)


for name in THROUGH_FLOATS:
    register_variant(QUANTIZED, name, _through_floats)
