"""The methods of `Network` for normalization and softmax."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from sartor import ops
from sartor.frontends.importer.compose.arithmetic import (
    as_declared,
    binary,
    cast,
    reduce,
    unary,
    with_number,
)
from sartor.frontends.importer.compose.local_response_norm import local_response_norm
from sartor.frontends.importer.compose.operands import resolve_axes, resolve_axis
from sartor.frontends.importer.compose.quantization import dequantized, quantized
from sartor.frontends.network.arguments import (
    DataLayout,
    Sizes,
    as_int,
    as_ints,
    as_real,
    from_channels_last,
    is_channels_first,
    to_channels_last,
)
from sartor.frontends.network.recorder import Recorder, layer
from sartor.frontends.network.tensor import Operand, Tensor
from sartor.ir import Quantization, Value, apply
from sartor.ops import BinaryFunction, Reduction, UnaryFunction
from sartor.ops.base import require, require_kind


class NormalizationLayers(Recorder):
    @layer
    def batch_norm(
        self,
        x: Operand,
        *,
        mean: Operand,
        variance: Operand,
        gamma: Operand,
        beta: Operand,
        epsilon: float = 1e-5,
        layout: DataLayout = "NHWC",
        quantization: Quantization | None = None,
        name: str | None = None,
    ) -> Tensor:
        """Computes `gamma * (x - mean) / sqrt(variance + epsilon) + beta` for each channel."""
        epsilon = _epsilon(epsilon)
        axis = resolve_axis(1 if is_channels_first(layout) else -1, self._rank(x))
        op = ops.BatchNorm(axis, epsilon)
        return self._record_operator(op, quantization, x, mean, variance, beta, gamma)

    @layer
    def instance_norm(
        self,
        x: Operand,
        *,
        gamma: Operand = 1.0,
        beta: Operand = 0.0,
        epsilon: float = 1e-5,
        layout: DataLayout = "NHWC",
        quantization: Quantization | None = None,
        name: str | None = None,
    ) -> Tensor:
        """Works like `batch_norm`, with the mean and variance of each channel of each image."""
        offset = _epsilon(epsilon)

        def function(x: Value, gamma: Value, beta: Value) -> Value:
            require(x.type.rank >= 3, "its input lacks a batch, a channel or a spatial axis")
            x = to_channels_last(x, layout)
            fits = all(each.shape in ((), x.shape[-1:]) for each in (gamma, beta))
            require(fits, "gamma and beta must be one number, or one for each channel")
            image = range(1, x.type.rank - 1)
            centred = binary(BinaryFunction.SUB, x, reduce(Reduction.MEAN, x, image))
            variance = reduce(Reduction.MEAN, unary(UnaryFunction.SQUARE, centred), image)
            inverse = unary(UnaryFunction.RSQRT, with_number(BinaryFunction.ADD, variance, offset))
            scaled = binary(BinaryFunction.MUL, centred, binary(BinaryFunction.MUL, inverse, gamma))
            return from_channels_last(binary(BinaryFunction.ADD, scaled, beta), layout)

        return self._record_in_float(function, quantization, x, gamma, beta)

    @layer
    def l2_norm(
        self,
        x: Operand,
        axes: Sizes = -1,
        *,
        epsilon: float = 1e-12,
        quantization: Quantization | None = None,
        name: str | None = None,
    ) -> Tensor:
        """Computes `x / sqrt(max(sum of squares along the axes, epsilon))`."""
        over, least = resolve_axes(as_ints(axes, "the axes"), self._rank(x)), _epsilon(epsilon)

        def function(x: Value) -> Value:
            total = apply(
                ops.Clamp(least), reduce(Reduction.SUM, unary(UnaryFunction.SQUARE, x), over)
            )
            return binary(BinaryFunction.MUL, x, unary(UnaryFunction.RSQRT, total))

        return self._record_in_float(function, quantization, x)

    @layer
    def response_norm(
        self,
        x: Operand,
        radius: int,
        axes: Sizes = -1,
        *,
        bias: float = 1.0,
        alpha: float = 1.0,
        beta: float = 0.5,
        quantization: Quantization | None = None,
        name: str | None = None,
    ) -> Tensor:
        """Computes local response normalization: `x / (bias + alpha * s) ** beta`.

        `s` is the sum of the squares within `radius` of the element, along `axes`.
        """
        over, reach = as_ints(axes, "the axes"), as_int(radius, "the radius")
        factors = as_real(bias, "bias"), as_real(alpha, "alpha"), as_real(beta, "beta")
        return self._record_in_float(
            lambda x: local_response_norm(x, over, (reach, reach), *factors), quantization, x
        )

    @layer
    def softmax(
        self,
        x: Operand,
        axis: int = -1,
        *,
        beta: float = 1.0,
        log: bool = False,
        quantization: Quantization | None = None,
        name: str | None = None,
    ) -> Tensor:
        """Computes the softmax of `beta * x`, or its logarithm.

        An 8-bit softmax must have an output scale of 1/256, and its type's lowest value as zero
        point.
        """
        axis = resolve_axis(as_int(axis, "the axis"), self._rank(x))
        return self._record_operator(
            ops.Softmax(axis, as_real(beta, "beta"), bool(log)), quantization, x
        )

    def _record_in_float(
        self, function: Callable[..., Value], quantization: Quantization | None, *operands: Operand
    ) -> Tensor:
        """Records `function` on the operands' real values, and converts back to the input's type.

        It computes in at least float32, because sums of squares soon overflow float16.
        """

        def build(x: Value, *others: Value) -> Value:
            is_quantized = x.type.quantization is not None
            rule = "it takes a quantization if its input is quantized, and only then"
            require(is_quantized == (quantization is not None), rule)
            reals = [dequantized(each) for each in (x, *others)]
            require_kind("f", *(each.type for each in reals))
            wide = np.promote_types(reals[0].type.dtype, np.float32)
            result = function(*(cast(each, wide) for each in reals))
            if quantization is None:
                return as_declared(result, x.type.dtype)
            return quantized(result, quantization, x.type.dtype)

        return self._record(build, *operands)


def _epsilon(epsilon: float) -> float:
    require(as_real(epsilon, "epsilon") >= 0, f"epsilon must not be negative, and is {epsilon}")
    return float(epsilon)
