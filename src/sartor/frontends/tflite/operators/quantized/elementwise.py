"""Arithmetic, comparisons and conversions."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from sartor import ops
from sartor.frontends.importer.compose import quantization as quantization_layers
from sartor.frontends.importer.compose.arithmetic import binary, unary
from sartor.frontends.importer.compose.operands import scalar
from sartor.frontends.importer.converters import Function
from sartor.frontends.importer.nodes import Node
from sartor.frontends.tflite.operators.elementwise import Activation
from sartor.frontends.tflite.operators.quantized.curves import exponent_of
from sartor.frontends.tflite.operators.quantized.scales import (
    BYTES,
    INT16,
    INT32,
    NARROW,
    Grid,
    grids,
    quantization_of,
    quantized,
    rescaling,
)
from sartor.frontends.tflite.operators.quantized.shapes import labelled
from sartor.frontends.tflite.table import QUANTIZED, register_form
from sartor.ir import Value, apply
from sartor.ops import BinaryFunction, UnaryFunction
from sartor.ops.base import require
from sartor.support.errors import UnsupportedError

# Arm NN runs these on quantized tensors, by way of the real values. LiteRT refuses them.
THROUGH_FLOATS = ("COS", "L2_POOL_2D", "LOCAL_RESPONSE_NORMALIZATION", "POW", "SIN", "SQUARE")


def _aligned(
    left: Grid, right: Grid, headroom: int, result: ops.Requantize, subtracts: bool
) -> ops.QuantizedAdd:
    """A sum in steps of twice the larger scale, over 2**headroom."""
    common = 2 * max(left.scale, right.scale)
    first, second = (rescaling(each.scale / common) for each in (left, right))
    zero_points = (left.zero_point, right.zero_point)
    return ops.QuantizedAdd(first, second, headroom, result, zero_points, subtracts)


def _add(
    subtracts: bool,
    a: Value,
    b: Value,
    *,
    fused_activation_function: Activation = "NONE",
    pot_scale_int16: bool = False,
    node: Node,
) -> Value:
    left, right, target = grids(node, a, b)
    first, second, last = (exponent_of(each.scale) for each in (left, right, target))
    by_shifts = pot_scale_int16 and target.dtype == INT16
    if by_shifts and first is not None and second is not None and last is not None:
        require(max(first, second) == last, "its output must have the larger of its inputs' scales")
        parts = rescaling(2.0 ** (first - last - 1)), rescaling(2.0 ** (second - last - 1))
        result = target.rescaling(1, fused_activation_function)
        return apply(ops.QuantizedAdd(*parts, 1, result, subtracts=subtracts), a, b)
    headroom = 15 if target.dtype == INT16 else 20
    ratio = 2 * max(left.scale, right.scale) / (2**headroom * target.scale)
    result = target.rescaling(ratio, fused_activation_function)
    return apply(_aligned(left, right, headroom, result, subtracts), a, b)


quantized("ADD")(partial(_add, False))
quantized("SUB")(partial(_add, True))


@quantized("SQUARED_DIFFERENCE")
def squared_difference(a: Value, b: Value, *, node: Node) -> Value:
    left, right, target = grids(node, a, b, dtypes=BYTES)
    difference = apply(_aligned(left, right, 7, rescaling(1), subtracts=True), a, b)
    ratio = (2 * max(left.scale, right.scale)) ** 2 / (2**14 * target.scale)
    return apply(target.rescaling(ratio), unary(UnaryFunction.SQUARE, difference))


@quantized("MUL")
def mul(a: Value, b: Value, *, fused_activation_function: Activation = "NONE", node: Node) -> Value:
    left, right, target = Grid.of(a), Grid.of(b, [a.type.dtype]), Grid.after(node)
    product = apply(ops.WideningMul((left.zero_point, right.zero_point)), a, b)
    ratio = left.scale * right.scale / target.scale
    return apply(target.rescaling(ratio, fused_activation_function), product)


@quantized("DIV")
def div(a: Value, b: Value, *, fused_activation_function: Activation = "NONE", node: Node) -> Value:
    left, right, target = grids(node, a, b)
    result = target.rescaling(left.scale / (right.scale * target.scale), fused_activation_function)
    return apply(ops.QuantizedDiv(result, (left.zero_point, right.zero_point)), a, b)


def _compare(function: BinaryFunction, a: Value, b: Value) -> Value:
    """In real steps of 1/256, however fine the scales are. Only the order of int16 is exact."""
    if a.type.dtype == INT16 and function not in (BinaryFunction.EQUAL, BinaryFunction.NOT_EQUAL):
        if Grid.of(a) != Grid.of(b):
            raise UnsupportedError("int16 values must have one scale to be put in order")
        return binary(function, labelled(a, None), labelled(b, None))

    def coarse(x: Value) -> Value:
        source = Grid.of(x)
        raised = apply(ops.WideningMul((source.zero_point, 0)), x, scalar(256, INT16))
        return apply(rescaling(source.scale), raised)

    return binary(function, coarse(a), coarse(b))


for name in ("EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL", "NOT_EQUAL"):
    quantized(name)(partial(_compare, BinaryFunction[name]))


@quantized("QUANTIZE")
def quantize(x: Value, *, node: Node) -> Value:
    if x.type.dtype == np.float32:
        dtype = node.declared[0].dtype
        quantization = quantization_of(node.declared[0], node.outputs[0])
        parameters = quantization_layers.scale_and_zero_point(quantization, dtype, x.type.rank)
        return apply(ops.Quantize(ops.Ties.AWAY, quantization), x, *parameters)
    source = Grid.of(x, [*NARROW, INT32], any_zero_point=True)
    target = Grid.after(node, [*NARROW, INT32], any_zero_point=True)
    return apply(target.rescaling(source.scale / target.scale, source=source), x)


@quantized("DEQUANTIZE")
def dequantize(x: Value) -> Value:
    quantization_of(x.type, x.name)
    return quantization_layers.dequantized(x)


def _through_floats(function: Function, *inputs: Value, node: Node, **attributes: Any) -> Value:
    *_, target = grids(node, *inputs)
    result = function(*map(quantization_layers.dequantized, inputs), **attributes)
    assert isinstance(result, Value)
    return quantization_layers.quantized(result, target.quantization, target.dtype)


for name in THROUGH_FLOATS:
    register_form(QUANTIZED, name, _through_floats)
