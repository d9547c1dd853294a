"""The fused operators that ONNX Runtime's optimiser writes, in its `com.microsoft` domain.

They are taken apart into plain operators here, and Sartor's own passes fuse those again.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Literal

from sartor.frontends.importer.compose.arithmetic import cast, fold, matmul, reduce, scaled, unary
from sartor.frontends.importer.compose.operands import iota, scalar
from sartor.frontends.importer.compose.shapes import (
    broadcast,
    gather,
    move_axis,
    transpose_matrices,
)
from sartor.frontends.importer.nodes import Integers
from sartor.frontends.onnx.operators import deprecated, elementwise
from sartor.frontends.onnx.operators.formulas import I32, add, clamp, plus
from sartor.frontends.onnx.operators.layers import AutoPad, convolve, gemm
from sartor.frontends.onnx.operators.normalization import normalize_rows
from sartor.frontends.onnx.operators.quantized import dequantize_linear, single
from sartor.frontends.onnx.registry import operator
from sartor.ir import Value
from sartor.ops import BinaryFunction, Reduction, UnaryFunction
from sartor.ops.base import require
from sartor.support.errors import ModelError

# fmt: off
Activation = Literal[
    "", "Clip", "Elu", "HardSigmoid", "LeakyRelu", "ParametricSoftplus", "Relu", "ScaledTanh",
    "Selu", "Sigmoid", "Softplus", "Softsign", "Tanh", "ThresholdedRelu",
]
# fmt: on
# For each activation: its converter, and the names of its parameters in order.
_ACTIVATIONS: dict[str, tuple[Callable[..., Value], tuple[str, ...]]] = {
    "": (elementwise.identity, ()),
    "Clip": (partial(clamp, low=-math.inf, high=math.inf), ("low", "high")),
    "Elu": (elementwise.elu, ("alpha",)),
    "HardSigmoid": (elementwise.hard_sigmoid, ("alpha", "beta")),
    "LeakyRelu": (elementwise.leaky_relu, ("alpha",)),
    "ParametricSoftplus": (
        partial(deprecated.parametric_softplus, alpha=1, beta=1),
        ("alpha", "beta"),
    ),
    "Relu": (elementwise.relu, ()),
    "ScaledTanh": (partial(deprecated.scaled_tanh, alpha=1, beta=1), ("alpha", "beta")),
    "Selu": (elementwise.selu, ("alpha", "gamma")),
    "Sigmoid": (partial(unary, UnaryFunction.SIGMOID), ()),
    "Softplus": (partial(unary, UnaryFunction.SOFTPLUS), ()),
    "Softsign": (elementwise.softsign, ()),
    "Tanh": (partial(unary, UnaryFunction.TANH), ()),
    "ThresholdedRelu": (elementwise.thresholded_relu, ("alpha",)),
}


@operator("com.microsoft.FusedConv")
def fused_conv(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: Activation = "",
    activation_params: tuple[float, ...] = (),
    auto_pad: AutoPad = "NOTSET",
    dilations: Integers = (),
    group: int = 1,
    kernel_shape: Integers = (),
    pads: Integers = (),
    strides: Integers = (),
) -> Value:
    sums = convolve(x, weights, bias, 0, (auto_pad, pads, strides, dilations), group, kernel_shape)
    function, names = _ACTIVATIONS[activation]
    return function(plus(sums, residual), **dict(zip(names, activation_params, strict=False)))


@operator("com.microsoft.FusedGemm")
def fused_gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    activation: Activation = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,  # noqa: N803
    transB: int = 0,  # noqa: N803
) -> Value:
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    function, names = _ACTIVATIONS[activation]
    result = gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return function(result, **{name: given[name] for name in names if given.get(name) is not None})


@operator("com.microsoft.FusedMatMul")
@operator("com.microsoft.TransposeMatMul")
def fused_matmul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,  # noqa: N803
    transB: int = 0,  # noqa: N803
    transBatchA: int = 0,  # noqa: N803
    transBatchB: int = 0,  # noqa: N803
) -> Value:
    def arranged(x: Value, matrices: int, batch: int) -> Value:
        x = move_axis(x, 0, -2) if batch else x
        return transpose_matrices(x) if matrices and x.type.rank > 1 else x

    return scaled(matmul(arranged(a, transA, transBatchA), arranged(b, transB, transBatchB)), alpha)


def _gelu(function: UnaryFunction, x: Value, bias: Value | None = None) -> Value:
    return unary(function, plus(x, bias))


operator("com.microsoft.Gelu")(partial(_gelu, UnaryFunction.GELU))
operator("com.microsoft.BiasGelu")(partial(_gelu, UnaryFunction.GELU))
operator("com.microsoft.FastGelu")(partial(_gelu, UnaryFunction.GELU_TANH))
operator("com.microsoft.QuickGelu")(partial(elementwise.swish, alpha=1.702))


@operator("com.microsoft.SkipLayerNormalization")
def skip_layer_normalization(
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Value]:
    total = add(plus(x, bias), skip)
    return [*normalize_rows(True, total, gamma, beta, epsilon=epsilon), total]


@operator("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_simplified_layer_normalization(
    x: Value, skip: Value, gamma: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> list[Value]:
    total = add(plus(x, bias), skip)
    result, factor = normalize_rows(False, total, gamma, epsilon=epsilon)
    return [result, broadcast(scalar(0, factor.type.dtype), factor.shape), factor, total]


@operator("com.microsoft.EmbedLayerNormalization", ignores=["mask_index_type"])
def embed_layer_normalization(
    tokens: Value,
    segments: Value | None,
    token_table: Value,
    position_table: Value,
    segment_table: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None = None,
    positions: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Value]:
    rows = _embeddings(tokens, positions, segments, token_table, position_table, segment_table)
    return _normalized_embeddings(rows, gamma, beta, mask, epsilon)


@operator("com.microsoft.QEmbedLayerNormalization", ignores=["mask_index_type"])
def quantized_embed_layer_normalization(
    tokens: Value,
    segments: Value | None,
    token_table: Value,
    position_table: Value,
    segment_table: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None,
    *parameters: Value | None,
    epsilon: float = 1e-12,
) -> list[Value]:
    """`parameters` are the scales of the three tables, gamma and beta, then their zero points."""
    require(len(parameters) == 10, "it needs five scales and five zero points")

    def real(x: Value, slot: int) -> Value:
        if (scale := parameters[slot]) is None:
            raise ModelError("a scale is missing")
        return dequantize_linear(x, single(scale), parameters[5 + slot])

    rows = _embeddings(tokens, None, segments, token_table, position_table, segment_table)
    rows = [real(each, slot) for slot, each in enumerate(rows)]
    return _normalized_embeddings(rows, real(gamma, 3), real(beta, 4), mask, epsilon)[:2]


def _embeddings(
    tokens: Value,
    positions: Value | None,
    segments: Value | None,
    token_table: Value,
    position_table: Value,
    segment_table: Value | None,
) -> list[Value]:
    """Looks up the embeddings of the tokens, their positions and, if given, their segments."""
    require(tokens.type.rank == 2, f"{tokens.type} is no batch of sequences")
    require((segments is None) == (segment_table is None), "segments need a table of their own")
    positions = positions or iota(tokens.shape, 1)
    rows = [gather(token_table, tokens, 0), gather(position_table, positions, 0)]
    return [*rows, gather(segment_table, segments, 0)] if segments and segment_table else rows


def _normalized_embeddings(
    rows: list[Value], gamma: Value, beta: Value, mask: Value | None, epsilon: float
) -> list[Value]:
    """Returns the normalized sum of the embeddings, each sequence's length, and the plain sum."""
    total = fold(BinaryFunction.ADD, *rows)
    mask = mask or broadcast(scalar(0, I32), rows[0].shape[:2])
    lengths = reduce(Reduction.SUM, cast(mask, I32), [1], keep=False)
    return [normalize_rows(True, total, gamma, beta, epsilon=epsilon)[0], lengths, total]
