"""Arithmetic, comparisons and conversions."""

from __future__ import annotations

from functools import partial

import numpy as np

from sartor import ops
from sartor.frontends.nodes import Node
from sartor.frontends.tflite.elementwise import Activation
from sartor.frontends.tflite.quantized.scales import (
    INT16,
    INT32,
    NARROW,
    Grid,
    grids,
    quantized,
    rescaling,
)
from sartor.ir import Value, apply, constant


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
    headroom = 15 if target.dtype == INT16 else 20
    common = 2 * float(max(left.scale, right.scale))
    op = ops.QuantizedAdd(
        rescaling(float(left.scale) / common),
        rescaling(float(right.scale) / common),
        headroom,
        target.rescaling(common / (2**headroom * float(target.scale)), fused_activation_function),
        (left.zero_point, right.zero_point),
        subtracts,
    )
    return apply(op, a, b)


quantized("ADD")(partial(_add, False))
quantized("SUB")(partial(_add, True))


@quantized("MUL")
def mul(a: Value, b: Value, *, fused_activation_function: Activation = "NONE", node: Node) -> Value:
    left, right, target = Grid.of(a), Grid.of(b, [a.type.dtype]), Grid.after(node)
    product = apply(ops.CentredProduct((left.zero_point, right.zero_point)), a, b)
    ratio = left.scale * right.scale / target.scale
    return apply(target.rescaling(ratio, fused_activation_function), product)


@quantized("QUANTIZE")
def quantize(x: Value, *, node: Node) -> Value:
    if x.type.dtype == np.float32:
        target = Grid.after(node)
        operands = (np.array(target.scale), np.array(target.zero_point, target.dtype))
        return apply(ops.Quantize(ops.Ties.AWAY, target.quantization), x, *map(constant, operands))
    source, target = Grid.of(x, [*NARROW, INT32]), Grid.after(node, [*NARROW, INT32])
    return apply(target.rescaling(float(source.scale) / float(target.scale), source=source), x)
