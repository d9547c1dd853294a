"""Functions of one tensor, and PReLU."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from functools import partial

import numpy as np

from sartor import ops
from sartor.frontends.importer.compose.arithmetic import cast, select, unary, with_number
from sartor.frontends.importer.compose.operands import scalar
from sartor.frontends.importer.nodes import Node
from sartor.frontends.tflite.operators.quantized import curves
from sartor.frontends.tflite.operators.quantized.curves import F32, looked_up, single
from sartor.frontends.tflite.operators.quantized.scales import (
    BYTES,
    INT8,
    INT16,
    INT32,
    NARROW,
    Grid,
    grids,
    quantized,
)
from sartor.ir import Array, DType, Value, apply
from sartor.ops import BinaryFunction, UnaryFunction

_erfc = np.vectorize(math.erfc, otypes=[np.float64])


def _relu(activation: str, x: Value, *, node: Node) -> Value:
    source, target = grids(node, x)
    return apply(target.rescaling(source.scale / target.scale, activation, source=source), x)


for name in ("RELU", "RELU6", "RELU_0_TO_1", "RELU_N1_TO_1"):
    quantized(name)(partial(_relu, name))


def _centred(x: Value, source: Grid) -> Value:
    return with_number(BinaryFunction.SUB, cast(x, INT32), source.zero_point)


@quantized("ABS")
def absolute(x: Value, *, node: Node) -> Value:
    source, target = grids(node, x)
    size = unary(UnaryFunction.ABS, _centred(x, source))
    return apply(target.rescaling(source.scale / target.scale), size)


def _leaky(x: Value, slopes: Value, zero_point: int, scale: float, node: Node) -> Value:
    source, target = grids(node, x)
    product = apply(ops.WideningMul((source.zero_point, zero_point)), x, slopes)
    below = apply(target.rescaling(source.scale * scale / target.scale), product)
    above = apply(target.rescaling(source.scale / target.scale, source=source), x)
    negative = with_number(BinaryFunction.LESS, cast(x, INT32), source.zero_point)
    return select(negative, below, above)


@quantized("LEAKY_RELU")
def leaky_relu(x: Value, *, alpha: float = 0.0, node: Node) -> Value:
    return _leaky(x, scalar(-1 if alpha < 0 else 1, INT8), 0, abs(alpha), node)


@quantized("PRELU")
def prelu(x: Value, alpha: Value, *, node: Node) -> Value:
    slopes = Grid.of(alpha)
    return _leaky(x, alpha, slopes.zero_point, slopes.scale, node)


@quantized("HARD_SWISH")
def hard_swish(x: Value, *, node: Node) -> Value:
    source, target = grids(node, x, dtypes=BYTES)
    if source.scale >= 128 * target.scale:  # beyond the reach of LiteRT's fixed point
        return _sampled(_hard_swish, BYTES, x, node=node)
    return looked_up(x, curves.hard_swish, source, target)


# Each is a function of float32 values, in float32, and of the output's grid.
def _logistic(x: Array, target: Grid) -> Array:
    return np.asarray(1 / (1 + single(np.exp, -x)))


def _hard_swish(x: Array, target: Grid) -> Array:
    return np.asarray(x * np.clip(x + 3, 0, 6) / 6)


def _tanh(x: Array, target: Grid) -> Array:
    return single(np.tanh, x)


def _exp(x: Array, target: Grid) -> Array:
    return single(np.exp, x)


def _elu(x: Array, target: Grid) -> Array:
    return np.where(x < 0, single(np.expm1, x), x)


def _log(x: Array, target: Grid) -> Array:
    return np.where(x > 0, single(np.log, x), F32(target.steps()[0]) * target.scale)


def _rsqrt(x: Array, target: Grid) -> Array:
    return np.where(x > 0, 1 / np.sqrt(x), F32(target.steps()[-1]) * target.scale)


def _gelu(x: Array, target: Grid) -> Array:
    return 0.5 * x * single(_erfc, x * F32(-math.sqrt(0.5)))


def _gelu_tanh(x: Array, target: Grid) -> Array:
    return np.asarray(
        0.5 * x * (1 + single(np.tanh, F32(math.sqrt(2 / math.pi)) * (x + 0.044715 * x * x * x)))
    )


def _sampled(
    curve: Callable[[Array, Grid], Array], dtypes: Collection[DType], x: Value, *, node: Node
) -> Value:
    source, target = grids(node, x, dtypes=dtypes)
    return looked_up(x, curves.sampled, source, target, curve)


quantized("ELU")(partial(_sampled, _elu, BYTES))
quantized("EXP")(partial(_sampled, _exp, NARROW))
quantized("LOG")(partial(_sampled, _log, NARROW))


@quantized("GELU")
def gelu(x: Value, *, approximate: bool = False, node: Node) -> Value:
    return _sampled(_gelu_tanh if approximate else _gelu, NARROW, x, node=node)


def _sigmoid(is_tanh: bool, x: Value, *, node: Node) -> Value:
    source, target = grids(node, x)
    if source.dtype in BYTES:
        return _sampled(_tanh if is_tanh else _logistic, BYTES, x, node=node)
    target.require(2**-15, 0, node)
    return looked_up(x, curves.word_sigmoid, source, target, is_tanh)


quantized("LOGISTIC")(partial(_sigmoid, False))
quantized("TANH")(partial(_sigmoid, True))


@quantized("RSQRT")
def rsqrt(x: Value, *, node: Node) -> Value:
    if x.type.dtype == INT16:
        return _sampled(_rsqrt, NARROW, x, node=node)
    return looked_up(x, curves.byte_inverse_root, *grids(node, x))


@quantized("SQRT")
def sqrt(x: Value, *, node: Node) -> Value:
    return looked_up(x, curves.root, *grids(node, x))
