"""Arithmetic, comparisons, activations and conversions."""

import math
from functools import partial
from typing import Literal

import numpy as np

from sartor import ops
from sartor.frontends.importer.compose import powers
from sartor.frontends.importer.compose.arithmetic import (
    binary,
    fold,
    prelu,
    scaled,
    select,
    unary,
    with_number,
)
from sartor.frontends.importer.compose.operands import number, scalar
from sartor.frontends.importer.compose.shapes import reshape
from sartor.frontends.onnx.narrow_types import ElementName, bits, convert, element_type
from sartor.frontends.onnx.registry import operator
from sartor.ir import Value, apply
from sartor.ops import BinaryFunction, UnaryFunction
from sartor.ops.base import require
from sartor.support.errors import UnsupportedError

# fmt: off
_UNARY = {"BitwiseNot": UnaryFunction.NOT} | {name: UnaryFunction(name) for name in (
    "Abs", "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Ceil", "Cos", "Cosh", "Erf", "Exp",
    "Expm1", "Floor", "HardSwish", "IsNaN", "Log", "Log1p", "Neg", "Not", "Reciprocal", "Round",
    "Sigmoid", "Sign", "Sin", "Sinh", "Softplus", "Sqrt", "Tan", "Tanh",
)}
# fmt: on

_BINARY = {
    "Add": BinaryFunction.ADD,
    "And": BinaryFunction.AND,
    "BitwiseAnd": BinaryFunction.AND,
    "BitwiseOr": BinaryFunction.OR,
    "BitwiseXor": BinaryFunction.XOR,
    "Div": BinaryFunction.DIV,
    "Equal": BinaryFunction.EQUAL,
    "Greater": BinaryFunction.GREATER,
    "GreaterOrEqual": BinaryFunction.GREATER_EQUAL,
    "Less": BinaryFunction.LESS,
    "LessOrEqual": BinaryFunction.LESS_EQUAL,
    "Mul": BinaryFunction.MUL,
    "Or": BinaryFunction.OR,
    "Sub": BinaryFunction.SUB,
    "Xor": BinaryFunction.XOR,
}

_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)

for name, unary_function in _UNARY.items():
    operator(name)(partial(unary, unary_function))
for name, binary_function in _BINARY.items():
    operator(name)(partial(binary, binary_function))
operator("Max")(partial(fold, BinaryFunction.MAX))
operator("Min")(partial(fold, BinaryFunction.MIN))
operator("Sum")(partial(fold, BinaryFunction.ADD))
operator("PRelu")(prelu)
operator("Where")(select)


@operator("Identity")
def identity(x: Value) -> Value:
    return x


@operator("Cast", ignores=["round_mode"])  # it applies only to float8e8m0
def cast_to(x: Value, *, saturate: int = 1, to: ElementName) -> Value:
    return convert(x, element_type(to), bool(saturate))


@operator("CastLike", ignores=["round_mode"])
def cast_like(x: Value, like: Value, *, saturate: int = 1) -> Value:
    return convert(x, like.type.dtype, bool(saturate))


@operator("BitCast")
def bit_cast(x: Value, *, to: ElementName) -> Value:
    require(bits(x.type.dtype) == bits(element_type(to)), f"{x.type.dtype} and {to} differ in size")
    return apply(ops.Reinterpret(element_type(to)), x)


@operator("Mean")
def mean(first: Value, *rest: Value) -> Value:
    return with_number(BinaryFunction.DIV, fold(BinaryFunction.ADD, first, *rest), 1 + len(rest))


@operator("Pow")
def power(base: Value, exponent: Value) -> Value:
    return powers.power(base, exponent)


@operator("Mod")
def modulo(a: Value, b: Value, *, fmod: Literal[0, 1] = 0) -> Value:
    return binary(BinaryFunction.REMAINDER if fmod else BinaryFunction.FLOOR_MOD, a, b)


@operator("BitShift")
def bit_shift(a: Value, b: Value, *, direction: Literal["LEFT", "RIGHT"]) -> Value:
    return binary(BinaryFunction[f"SHIFT_{direction}"], a, b)


@operator("IsInf")
def is_infinite(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    if detect_negative and detect_positive:
        return unary(UnaryFunction.IS_INF, x)
    sought = math.inf if detect_positive else -math.inf if detect_negative else math.nan
    return with_number(BinaryFunction.EQUAL, x, sought)


@operator("Clip")
def clip_by_attributes(
    x: Value, *, min: float = -_LARGEST_FLOAT32, max: float = _LARGEST_FLOAT32
) -> Value:
    return apply(ops.Clamp(min, max), x)


@operator("Clip", since=11)
def clip(x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    if all(each.constant is not None for each in (low, high) if each):
        least = -math.inf if low is None else number(low, "the minimum")
        return apply(ops.Clamp(least, math.inf if high is None else number(high, "the maximum")), x)
    for function, bound in ((BinaryFunction.MAX, low), (BinaryFunction.MIN, high)):
        x = x if bound is None else binary(function, x, reshape(bound, ()))
    return x


@operator("Relu")
def relu(x: Value) -> Value:
    return apply(ops.Clamp(), x)


@operator("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return apply(ops.LeakyRelu(alpha), x)


@operator("ThresholdedRelu")
def thresholded_relu(x: Value, *, alpha: float = 1.0) -> Value:
    return select(with_number(BinaryFunction.GREATER, x, alpha), x, scalar(0, x.type.dtype))


@operator("Shrink")
def shrink(x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    below = with_number(BinaryFunction.LESS, x, -lambd)
    above = with_number(BinaryFunction.GREATER, x, lambd)
    rest = select(above, with_number(BinaryFunction.SUB, x, bias), scalar(0, x.type.dtype))
    return select(below, with_number(BinaryFunction.ADD, x, bias), rest)


@operator("Elu")
def elu(x: Value, *, alpha: float = 1.0) -> Value:
    return apply(ops.Elu(alpha), x)


@operator("Selu")
def selu(x: Value, *, alpha: float = 1.67326319, gamma: float = 1.05070102) -> Value:
    return scaled(elu(x, alpha=alpha), gamma)


@operator("Celu")
def celu(x: Value, *, alpha: float = 1.0) -> Value:
    if alpha <= 0:
        raise UnsupportedError("alpha is not positive")
    return scaled(elu(scaled(x, 1 / alpha)), alpha)


@operator("Gelu")
def gelu(x: Value, *, approximate: Literal["none", "tanh"] = "none") -> Value:
    return unary(UnaryFunction.GELU if approximate == "none" else UnaryFunction.GELU_TANH, x)


@operator("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return apply(ops.HardSigmoid(alpha, beta), x)


@operator("Softsign")
def softsign(x: Value) -> Value:
    divisor = with_number(BinaryFunction.ADD, unary(UnaryFunction.ABS, x), 1)
    return binary(BinaryFunction.DIV, x, divisor)


@operator("Mish")
def mish(x: Value) -> Value:
    gate = unary(UnaryFunction.TANH, unary(UnaryFunction.SOFTPLUS, x))
    return binary(BinaryFunction.MUL, x, gate)


@operator("Swish")
def swish(x: Value, *, alpha: float = 1.0) -> Value:
    return binary(BinaryFunction.MUL, x, unary(UnaryFunction.SIGMOID, scaled(x, alpha)))
