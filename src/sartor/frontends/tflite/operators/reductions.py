"""Converters for reductions, and for the normalizations that are built on them."""

from functools import partial
from typing import Literal

import numpy as np

from sartor.frontends.importer.compose import arithmetic
from sartor.frontends.importer.compose.arithmetic import binary, reduce, unary, with_number
from sartor.frontends.importer.compose.local_response_norm import local_response_norm
from sartor.frontends.importer.compose.operands import integer, integers
from sartor.frontends.importer.nodes import Node
from sartor.frontends.tflite.table import operator
from sartor.ir import Value
from sartor.ops import BinaryFunction, Reduction, UnaryFunction
from sartor.ops.base import require

_REDUCTIONS = {
    "MEAN": Reduction.MEAN,
    "REDUCE_ALL": Reduction.MIN,
    "REDUCE_ANY": Reduction.MAX,
    "REDUCE_MAX": Reduction.MAX,
    "REDUCE_MIN": Reduction.MIN,
    "REDUCE_PROD": Reduction.PRODUCT,
    "SUM": Reduction.SUM,
}
_MIN_NORM = 1e-6


def _reduce(reduction: Reduction, x: Value, axes: Value, *, keep_dims: bool = False) -> Value:
    over = integers(axes, "the axes") if x.type.rank else ()
    return reduce(reduction, x, over, keep_dims)


def _arg_extreme(least: bool, x: Value, axis: Value, *, node: Node) -> Value:
    dtype = node.declared[0].dtype
    require(dtype in (np.int32, np.int64), f"an index cannot be {dtype}")
    numeric = arithmetic.cast(x, np.dtype(np.uint8)) if x.type.dtype == bool else x
    return arithmetic.arg_extreme(numeric, integer(axis, "the axis"), dtype, least=least)


for name, reduction in _REDUCTIONS.items():
    operator(name)(partial(_reduce, reduction))
operator("ARG_MAX", ignores=["output_type"])(partial(_arg_extreme, False))
operator("ARG_MIN", ignores=["output_type"])(partial(_arg_extreme, True))


@operator("SOFTMAX")
def softmax(x: Value, *, beta: float) -> Value:
    return arithmetic.softmax(x, -1, beta)


@operator("LOG_SOFTMAX")
def log_softmax(x: Value) -> Value:
    return arithmetic.softmax(x, -1, log=True)


@operator("L2_NORMALIZATION")
def l2_normalization(x: Value, *, fused_activation_function: Literal["NONE"] = "NONE") -> Value:
    norm = unary(UnaryFunction.SQRT, reduce(Reduction.SUM, unary(UnaryFunction.SQUARE, x), [-1]))
    return binary(BinaryFunction.DIV, x, with_number(BinaryFunction.MAX, norm, _MIN_NORM))


@operator("LOCAL_RESPONSE_NORMALIZATION")
def local_response(x: Value, *, radius: int, bias: float, alpha: float, beta: float) -> Value:
    """Follows TensorFlow. Only LiteRT's reference kernel leaves out a window's last channel."""
    return local_response_norm(x, [-1], (radius, radius), bias, alpha, beta)
