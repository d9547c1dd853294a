"""A network's layers that normalize a tensor by its own statistics."""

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
from sartor.frontends.importer.compose.operands import resolve_axes
from sartor.frontends.importer.compose.quantization import dequantized, quantized
from sartor.frontends.network.arguments import (
    DataLayout,
    Sizes,
    from_layout,
    real,
    to_layout,
    whole,
    wholes,
)
from sartor.frontends.network.recorder import Recorder, layer
from sartor.frontends.network.tensor import Operand, Tensor
from sartor.ir import Quantization, Value, apply
from sartor.ops import BinaryFunction, Reduction, UnaryFunction
from sartor.ops.base import require, require_kind


class Normalizing(Recorder):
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
        """As `batch_norm`, with the mean and variance of each channel of each image."""
        least = _epsilon(epsilon)

        def function(x: Value, gamma: Value, beta: Value) -> Value:
            require(x.type.rank >= 3, "its input lacks a batch, a channel or a spatial axis")
            x = from_layout(x, layout)
            fits = all(each.shape in ((), x.shape[-1:]) for each in (gamma, beta))
            require(fits, "gamma and beta must be one number, or one for each channel")
            image = range(1, x.type.rank - 1)
            centred = binary(BinaryFunction.SUB, x, reduce(Reduction.MEAN, x, image))
            variance = reduce(Reduction.MEAN, unary(UnaryFunction.SQUARE, centred), image)
            inverse = unary(UnaryFunction.RSQRT, with_number(BinaryFunction.ADD, variance, least))
            scaled = binary(BinaryFunction.MUL, centred, binary(BinaryFunction.MUL, inverse, gamma))
            return to_layout(binary(BinaryFunction.ADD, scaled, beta), layout)

        return self._on_real_values(function, quantization, x, gamma, beta)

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
        """x / sqrt(max(sum of squares, epsilon))."""
        over, least = resolve_axes(wholes(axes, "the axes"), self._rank(x)), _epsilon(epsilon)

        def function(x: Value) -> Value:
            total = apply(
                ops.Clamp(least), reduce(Reduction.SUM, unary(UnaryFunction.SQUARE, x), over)
            )
            return binary(BinaryFunction.MUL, x, unary(UnaryFunction.RSQRT, total))

        return self._on_real_values(function, quantization, x)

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
        """x / (bias + alpha * sum of squares within `radius` along `axes`) ** beta."""
        over, reach = wholes(axes, "the axes"), whole(radius, "the radius")
        factors = real(bias, "bias"), real(alpha, "alpha"), real(beta, "beta")
        return self._on_real_values(
            lambda x: local_response_norm(x, over, (reach, reach), *factors), quantization, x
        )

    def _on_real_values(
        self, function: Callable[..., Value], quantization: Quantization | None, *operands: Operand
    ) -> Tensor:
        """Sums of squares soon overflow float16, so they are taken in float32 at least."""

        def action(x: Value, *others: Value) -> Value:
            stored = x.type.quantization is not None
            rule = "it takes a quantization if its input is quantized, and only then"
            require(stored == (quantization is not None), rule)
            reals = [dequantized(each) for each in (x, *others)]
            require_kind("f", *(each.type for each in reals))
            wide = np.promote_types(reals[0].type.dtype, np.float32)
            result = function(*(cast(each, wide) for each in reals))
            if quantization is None:
                return as_declared(result, x.type.dtype)
            return quantized(result, quantization, x.type.dtype)

        return self._record(action, *operands)


def _epsilon(epsilon: float) -> float:
    require(real(epsilon, "epsilon") >= 0, f"epsilon must not be negative, and is {epsilon}")
    return float(epsilon)
