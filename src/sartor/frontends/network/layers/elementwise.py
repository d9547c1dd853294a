"""The methods of `Network` for element-wise arithmetic, activations and type conversions."""

from __future__ import annotations

import math
from functools import partial

import numpy.typing as npt

from sartor import ops
from sartor.frontends.importer.compose.quantization import dequantized, quantized
from sartor.frontends.network.arguments import (
    BinaryName,
    UnaryName,
    as_dtype,
    as_enum,
    as_real,
)
from sartor.frontends.network.recorder import Recorder, layer, operator_builder
from sartor.frontends.network.tensor import Operand, Tensor
from sartor.ir import Quantization, apply
from sartor.ops.base import require


class ElementwiseLayers(Recorder):
    @layer
    def unary(
        self,
        function: UnaryName,
        x: Operand,
        *,
        quantization: Quantization | None = None,
        name: str | None = None,
    ) -> Tensor:
        """Applies the named function to each element."""
        op = ops.Unary(as_enum(ops.UnaryFunction, function, "the function"))
        return self._record_operator(op, quantization, x)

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
        """Applies the named function to pairs of elements, which broadcast as in NumPy.

        On integers, "div" rounds toward zero.
        """
        op = ops.Binary(as_enum(ops.BinaryFunction, function, "the function"))
        return self._record_operator(op, quantization, a, b)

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
        """Takes `then` where `condition` holds and `otherwise` elsewhere, like `numpy.where`."""
        operands = self._operand_ids(condition) + self._operand_ids(then, otherwise)
        return self._record_all(operator_builder(ops.Select(), quantization), operands)[0]

    @layer
    def relu(
        self, x: Operand, *, quantization: Quantization | None = None, name: str | None = None
    ) -> Tensor:
        return self._record_operator(ops.Clamp(), quantization, x)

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
        op = ops.Clamp(as_real(low, "low", finite=False), as_real(high, "high", finite=False))
        require(op.low <= op.high, f"the lower bound {low} is above the upper bound {high}")
        return self._record_operator(op, quantization, x)

    @layer
    def leaky_relu(
        self,
        x: Operand,
        alpha: float = 0.01,
        *,
        quantization: Quantization | None = None,
        name: str | None = None,
    ) -> Tensor:
        return self._record_operator(ops.LeakyRelu(as_real(alpha, "alpha")), quantization, x)

    @layer
    def elu(
        self,
        x: Operand,
        alpha: float = 1.0,
        *,
        quantization: Quantization | None = None,
        name: str | None = None,
    ) -> Tensor:
        return self._record_operator(ops.Elu(as_real(alpha, "alpha")), quantization, x)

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
        """Computes `alpha * x + beta`, clamped between 0 and 1."""
        return self._record_operator(
            ops.HardSigmoid(as_real(alpha, "alpha"), as_real(beta, "beta")), quantization, x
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
        """Computes `alpha * x` where `x` is negative. The operands broadcast as in NumPy."""
        return self._record_operator(ops.PRelu(), quantization, x, alpha)

    @layer
    def cast(self, x: Operand, dtype: npt.DTypeLike, *, name: str | None = None) -> Tensor:
        """Converts the elements to another type, ignoring any scale and zero point.

        Floats that become integers are rounded toward zero, and saturate.
        """
        return self._record_operator(ops.Cast(as_dtype(dtype)), None, x)

    @layer
    def bitcast(self, x: Operand, dtype: npt.DTypeLike, *, name: str | None = None) -> Tensor:
        """Reinterprets the bits of each element as another type of the same size."""
        return self._record(partial(apply, ops.Reinterpret(as_dtype(dtype))), x)

    @layer
    def quantize(
        self,
        x: Operand,
        quantization: Quantization,
        dtype: npt.DTypeLike,
        *,
        name: str | None = None,
    ) -> Tensor:
        """Quantizes floats, or requantizes a quantized tensor. Ties round away from zero."""
        element = as_dtype(dtype)
        return self._record(lambda x: quantized(x, quantization, element), x)

    @layer
    def dequantize(self, x: Tensor, *, name: str | None = None) -> Tensor:
        """Returns the real values of a quantized tensor, as float32."""
        require(isinstance(x, Tensor) and x.quantization, "its input is not quantized")
        return self._record(dequantized, x)
