"""A network's elementwise layers, conversions and reductions."""

from __future__ import annotations

import math
from functools import partial
from typing import Literal

import numpy as np
import numpy.typing as npt

from sartor import ops
from sartor.frontends.importer.compose.operands import resolve_axes, resolve_axis
from sartor.frontends.importer.compose.quantization import dequantized, quantized
from sartor.frontends.importer.compose.shapes import squeeze
from sartor.frontends.network.arguments import Sizes, element_type, member, real, whole, wholes
from sartor.frontends.network.operators import apply_operator
from sartor.frontends.network.recorder import Recorder, layer, wired
from sartor.frontends.network.tensor import Operand, Tensor
from sartor.ir import Op, Quantization, Value, apply
from sartor.ops.base import require

# fmt: off
UnaryName = Literal[
    "abs", "neg", "sign", "square", "not", "floor", "ceil", "round", "sqrt", "rsqrt", "reciprocal",
    "exp", "log", "erf", "tanh", "sigmoid", "softplus", "hard_swish", "gelu", "gelu_tanh",
    "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh",
    "expm1", "log1p", "is_nan", "is_inf",
]
BinaryName = Literal[
    "add", "sub", "mul", "div", "floor_div", "floor_mod", "pow", "min", "max", "squared_difference",
    "and", "or", "xor", "equal", "not_equal", "less", "less_equal", "greater", "greater_equal",
    "remainder", "atan2", "shift_left", "shift_right",
]
# fmt: on
ReductionName = Literal["sum", "mean", "product", "max", "min"]


class Arithmetic(Recorder):
    @layer
    def unary(
        self,
        function: UnaryName,
        x: Operand,
        *,
        quantization: Quantization | None = None,
        name: str | None = None,
    ) -> Tensor:
        op = ops.Unary(member(ops.UnaryFunction, function, "the function"))
        return self._wire(op, quantization, x)

    @layer
    def binary(
        self,
        function: BinaryName,
        a: Operand,
        b: Operand,
        *,
        quantization: Quantization | None = None,
        name: str | None = None,
    ) -> Tensor:
        """The operands broadcast as in NumPy. Integer "div" rounds toward zero."""
        op = ops.Binary(member(ops.BinaryFunction, function, "the function"))
        return self._wire(op, quantization, a, b)

    @layer
    def select(
        self,
        condition: Operand,
        then: Operand,
        otherwise: Operand,
        *,
        quantization: Quantization | None = None,
        name: str | None = None,
    ) -> Tensor:
        operands = self._operands(condition) + self._operands(then, otherwise)
        return self._record_all(wired(ops.Select(), quantization), operands)[0]

    @layer
    def relu(
        self, x: Operand, *, quantization: Quantization | None = None, name: str | None = None
    ) -> Tensor:
        return self._wire(ops.Clamp(), quantization, x)

    @layer
    def clamp(
        self,
        x: Operand,
        low: float = -math.inf,
        high: float = math.inf,
        *,
        quantization: Quantization | None = None,
        name: str | None = None,
    ) -> Tensor:
        op = ops.Clamp(real(low, "low", finite=False), real(high, "high", finite=False))
        require(op.low <= op.high, f"the lower bound {low} is above the upper bound {high}")
        return self._wire(op, quantization, x)

    @layer
    def leaky_relu(
        self,
        x: Operand,
        alpha: float = 0.01,
        *,
        quantization: Quantization | None = None,
        name: str | None = None,
    ) -> Tensor:
        return self._wire(ops.LeakyRelu(real(alpha, "alpha")), quantization, x)

    @layer
    def elu(
        self,
        x: Operand,
        alpha: float = 1.0,
        *,
        quantization: Quantization | None = None,
        name: str | None = None,
    ) -> Tensor:
        return self._wire(ops.Elu(real(alpha, "alpha")), quantization, x)

    @layer
    def hard_sigmoid(
        self,
        x: Operand,
        alpha: float = 0.2,
        beta: float = 0.5,
        *,
        quantization: Quantization | None = None,
        name: str | None = None,
    ) -> Tensor:
        """alpha * x + beta, clamped between 0 and 1."""
        return self._wire(
            ops.HardSigmoid(real(alpha, "alpha"), real(beta, "beta")), quantization, x
        )

    @layer
    def prelu(
        self,
        x: Operand,
        alpha: Operand,
        *,
        quantization: Quantization | None = None,
        name: str | None = None,
    ) -> Tensor:
        """x where it is not negative, and alpha * x elsewhere. Both broadcast as in NumPy."""
        return self._wire(ops.PRelu(), quantization, x, alpha)

    @layer
    def cast(self, x: Operand, dtype: npt.DTypeLike, *, name: str | None = None) -> Tensor:
        """Converts stored values. Floats become integers toward zero, and saturate."""
        return self._wire(ops.Cast(element_type(dtype)), None, x)

    @layer
    def bitcast(self, x: Operand, dtype: npt.DTypeLike, *, name: str | None = None) -> Tensor:
        """The same bits, as another type of the same size."""
        return self._record(partial(apply, ops.Reinterpret(element_type(dtype))), x)

    @layer
    def quantize(
        self,
        x: Operand,
        quantization: Quantization,
        dtype: npt.DTypeLike,
        *,
        name: str | None = None,
    ) -> Tensor:
        """From floats or from another quantization. Ties round away from zero."""
        element = element_type(dtype)
        return self._record(lambda x: quantized(x, quantization, element), x)

    @layer
    def dequantize(self, x: Tensor, *, name: str | None = None) -> Tensor:
        """The real values, as float32."""
        require(isinstance(x, Tensor) and x.quantization, "its input is not quantized")
        return self._record(dequantized, x)

    @layer
    def reduce(
        self,
        function: ReductionName,
        x: Operand,
        axes: Sizes | None = None,
        *,
        keepdims: bool = False,
        quantization: Quantization | None = None,
        name: str | None = None,
    ) -> Tensor:
        """Over these axes, or over all."""
        rank = self._rank(x)
        over = resolve_axes(range(rank) if axes is None else wholes(axes, "the axes"), rank)
        op = ops.Reduce(member(ops.Reduction, function, "the function"), tuple(sorted(over)))
        return self._reduced(op, quantization, x, () if keepdims else over)

    @layer
    def argmax(
        self,
        x: Operand,
        axis: int = -1,
        *,
        keepdims: bool = False,
        last: bool = False,
        dtype: npt.DTypeLike = np.int64,
        name: str | None = None,
    ) -> Tensor:
        """Among equals it gives the first, or the `last`."""
        return self._extreme(x, axis, keepdims, False, last, dtype)

    @layer
    def argmin(
        self,
        x: Operand,
        axis: int = -1,
        *,
        keepdims: bool = False,
        last: bool = False,
        dtype: npt.DTypeLike = np.int64,
        name: str | None = None,
    ) -> Tensor:
        return self._extreme(x, axis, keepdims, True, last, dtype)

    def _extreme(
        self, x: Operand, axis: int, keep: bool, least: bool, last: bool, dtype: npt.DTypeLike
    ) -> Tensor:
        axis, element = resolve_axis(whole(axis, "the axis"), self._rank(x)), element_type(dtype)
        require(element in (np.int32, np.int64), f"indices are int32 or int64, not {element}")
        op = ops.ArgExtreme(axis, least, bool(last), element)
        return self._reduced(op, None, x, () if keep else (axis,))

    def _reduced(
        self, op: Op, quantization: Quantization | None, x: Operand, dropped: tuple[int, ...]
    ) -> Tensor:
        def action(x: Value) -> Value:
            return squeeze(apply_operator(op, [x], quantization)[0], dropped)

        return self._record(action, x)
