"""Arithmetic, comparisons, activations and conversions."""

from functools import partial
from typing import Literal

import numpy as np

from sartor import ops
from sartor.frontends.compose.arithmetic import binary, cast, chain, prelu, select, unary
from sartor.frontends.compose.shapes import unsqueeze
from sartor.frontends.nodes import Node
from sartor.frontends.tflite.table import operator
from sartor.ir import Op, Value, apply
from sartor.ops import BinaryFunction, UnaryFunction
from sartor.ops.base import require

# The schema also has TANH and SIGN_BIT, which LiteRT's kernels for these operators pass over.
Activation = Literal["NONE", "RELU", "RELU_N1_TO_1", "RELU6"]

_PLAIN: dict[str, Op] = {
    "ABS": ops.Unary(UnaryFunction.ABS),
    "CEIL": ops.Unary(UnaryFunction.CEIL),
    "ELU": ops.Elu(),
    "EXP": ops.Unary(UnaryFunction.EXP),
    "FLOOR": ops.Unary(UnaryFunction.FLOOR),
    "HARD_SWISH": ops.Unary(UnaryFunction.HARD_SWISH),
    "LOG": ops.Unary(UnaryFunction.LOG),
    "LOGICAL_NOT": ops.Unary(UnaryFunction.NOT),
    "LOGISTIC": ops.Unary(UnaryFunction.SIGMOID),
    "NEG": ops.Unary(UnaryFunction.NEG),
    "RELU": ops.Clamp(),
    "RELU6": ops.Clamp(0, 6),
    "RELU_0_TO_1": ops.Clamp(0, 1),
    "RELU_N1_TO_1": ops.Clamp(-1, 1),
    "ROUND": ops.Unary(UnaryFunction.ROUND),
    "RSQRT": ops.Unary(UnaryFunction.RSQRT),
    "SIGN": ops.Unary(UnaryFunction.SIGN),
    "SQRT": ops.Unary(UnaryFunction.SQRT),
    "SQUARE": ops.Unary(UnaryFunction.SQUARE),
    "TANH": ops.Unary(UnaryFunction.TANH),
}

_BINARY = {
    "ADD": BinaryFunction.ADD,
    "BITWISE_XOR": BinaryFunction.XOR,
    "DIV": BinaryFunction.DIV,
    "EQUAL": BinaryFunction.EQUAL,
    "FLOOR_DIV": BinaryFunction.FLOOR_DIV,
    "FLOOR_MOD": BinaryFunction.FLOOR_MOD,
    "GREATER": BinaryFunction.GREATER,
    "GREATER_EQUAL": BinaryFunction.GREATER_EQUAL,
    "LESS": BinaryFunction.LESS,
    "LESS_EQUAL": BinaryFunction.LESS_EQUAL,
    "LOGICAL_AND": BinaryFunction.AND,
    "LOGICAL_OR": BinaryFunction.OR,
    "MAXIMUM": BinaryFunction.MAX,
    "MINIMUM": BinaryFunction.MIN,
    "MUL": BinaryFunction.MUL,
    "NOT_EQUAL": BinaryFunction.NOT_EQUAL,
    "POW": BinaryFunction.POW,
    "SQUARED_DIFFERENCE": BinaryFunction.SQUARED_DIFFERENCE,
    "SUB": BinaryFunction.SUB,
}


def activate(x: Value, activation: Activation) -> Value:
    return x if activation == "NONE" else apply(_PLAIN[activation], x)


def _plain(op: Op, x: Value) -> Value:
    return apply(op, x)


def _binary(
    function: BinaryFunction, a: Value, b: Value, *, fused_activation_function: Activation = "NONE"
) -> Value:
    return activate(binary(function, a, b), fused_activation_function)


for name, op in _PLAIN.items():
    operator(name)(partial(_plain, op))
for name, function in _BINARY.items():
    operator(name, ignores=["pot_scale_int16"])(partial(_binary, function))
operator("ADD_N")(partial(chain, BinaryFunction.ADD))
operator("PRELU")(prelu)
operator("SELECT_V2")(select)


@operator("SELECT")
def select_rows(condition: Value, then: Value, otherwise: Value) -> Value:
    """A vector of conditions picks along the first axis."""
    if condition.type.rank == 1 < then.type.rank:
        condition = unsqueeze(condition, range(1, then.type.rank))
    return select(condition, then, otherwise)


@operator("LEAKY_RELU")
def leaky_relu(x: Value, *, alpha: float = 0.0) -> Value:
    return apply(ops.LeakyRelu(alpha), x)


@operator("GELU")
def gelu(x: Value, *, approximate: bool = False) -> Value:
    return unary(UnaryFunction.GELU_TANH if approximate else UnaryFunction.GELU, x)


@operator("CAST", ignores=["in_data_type", "out_data_type"])
def cast_to_declared(x: Value, *, node: Node) -> Value:
    return cast(x, node.declared[0].dtype)


@operator("DEQUANTIZE")
def dequantize(x: Value) -> Value:
    require(x.type.dtype == np.float16, f"{x.type} is neither float16 nor quantized")
    return cast(x, np.dtype(np.float32))
