"""Converters for quantized activations and other unary functions. Most become lookup tables."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from functools import partial

import numpy as np

from sartor import ops
from sartor.frontends.importer.compose.arithmetic import cast, select, unary, with_number
from sartor.frontends.importer.compose.operands import scalar
from sartor.frontends.importer.nodes import Node
from sartor.frontends.tflite.operators.quantized import lookup_tables
from sartor.frontends.tflite.operators.quantized.lookup_tables import F32, apply_table, in_float32
from sartor.frontends.tflite.operators.quantized.scales import (
    BYTES,
    INT8,
    INT16,
    INT32,
    NARROW,
    QuantParams,
    quant_params,
    quantized,
)
from sartor.ir import Array, DType, Value, apply
from sartor.ops import BinaryFunction, UnaryFunction

_erfc = np.vectorize(math.erfc, otypes=[np.float64])


def _relu(activation: str, x: Value, *, node: Node) -> Value:
    source, target = quant_params(node, x)
    return apply(target.rescaling(source.scale / target.scale, activation, source=source), x)


for name in ("RELU", "RELU6", "RELU_0_TO_1", "RELU_N1_TO_1"):
    quantized(name)(partial(_relu, name))


def _centred(x: Value, source: QuantParams) -> Value:
    return with_number(BinaryFunction.SUB, cast(x, INT32), source.zero_point)


@quantized("ABS")
def absolute(x: Value, *, node: Node) -> Value:
    source, target = quant_params(node, x)
    size = unary(UnaryFunction.ABS, _centred(x, source))
    return apply(target.rescaling(source.scale / target.scale), size)


def _leaky(x: Value, slopes: Value, zero_point: int, scale: float, node: Node) -> Value:
    """Requantizes `x`, times a slope where it is negative. The slopes have this quantization."""
    source, target = quant_params(node, x)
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
    slopes = QuantParams.of(alpha)
    return _leaky(x, alpha, slopes.zero_point, slopes.scale, node)


@quantized("HARD_SWISH")
def hard_swish(x: Value, *, node: Node) -> Value:
    source, target = quant_params(node, x, dtypes=BYTES)
    if source.scale >= 128 * target.scale:  # LiteRT's fixed point cannot hold this ratio
        return _by_table(_hard_swish, BYTES, x, node=node)
    return apply_table(x, lookup_tables.hard_swish, source, target)


# These functions fill lookup tables. Each computes in float32, and may use the output's parameters
# for inputs outside its domain.
def _logistic(x: Array, target: QuantParams) -> Array:
    return np.asarray(1 / (1 + in_float32(np.exp, -x)))


def _hard_swish(x: Array, target: QuantParams) -> Array:
    return np.asarray(x * np.clip(x + 3, 0, 6) / 6)


def _tanh(x: Array, target: QuantParams) -> Array:
    return in_float32(np.tanh, x)


def _exp(x: Array, target: QuantParams) -> Array:
    return in_float32(np.exp, x)


def _elu(x: Array, target: QuantParams) -> Array:
    return np.where(x < 0, in_float32(np.expm1, x), x)


def _log(x: Array, target: QuantParams) -> Array:
    return np.where(x > 0, in_float32(np.log, x), F32(target.centred_values()[0]) * target.scale)


def _rsqrt(x: Array, target: QuantParams) -> Array:
    return np.where(x > 0, 1 / np.sqrt(x), F32(target.centred_values()[-1]) * target.scale)


def _gelu(x: Array, target: QuantParams) -> Array:
    return 0.5 * x * in_float32(_erfc, x * F32(-math.sqrt(0.5)))


def _gelu_tanh(x: Array, target: QuantParams) -> Array:
    inner = F32(math.sqrt(2 / math.pi)) * (x + 0.044715 * x * x * x)
    return np.asarray(0.5 * x * (1 + in_float32(np.tanh, inner)))


def _by_table(
    function: Callable[[Array, QuantParams], Array],
    dtypes: Collection[DType],
    x: Value,
    *,
    node: Node,
) -> Value:
    """Applies a float function through a lookup table, to a tensor of one of these types."""
    source, target = quant_params(node, x, dtypes=dtypes)
    return apply_table(x, lookup_tables.sampled, source, target, function)


quantized("ELU")(partial(_by_table, _elu, BYTES))
quantized("EXP")(partial(_by_table, _exp, NARROW))
quantized("LOG")(partial(_by_table, _log, NARROW))


@quantized("GELU")
def gelu(x: Value, *, approximate: bool = False, node: Node) -> Value:
    return _by_table(_gelu_tanh if approximate else _gelu, NARROW, x, node=node)


def _sigmoid(is_tanh: bool, x: Value, *, node: Node) -> Value:
    source, target = quant_params(node, x)
    if source.dtype in BYTES:
        return _by_table(_tanh if is_tanh else _logistic, BYTES, x, node=node)
    target.require(2**-15, 0, node)
    return apply_table(x, lookup_tables.int16_sigmoid, source, target, is_tanh)


quantized("LOGISTIC")(partial(_sigmoid, False))
quantized("TANH")(partial(_sigmoid, True))


@quantized("RSQRT")
def rsqrt(x: Value, *, node: Node) -> Value:
    if x.type.dtype == INT16:
        return _by_table(_rsqrt, NARROW, x, node=node)
    return apply_table(x, lookup_tables.byte_rsqrt, *quant_params(node, x))


@quantized("SQRT")
def sqrt(x: Value, *, node: Node) -> Value:
    return apply_table(x, lookup_tables.sqrt, *quant_params(node, x))
