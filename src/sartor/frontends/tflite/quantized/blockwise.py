"""Weights with a scale for each block of a row. The reader makes the scales the first input."""

from __future__ import annotations

from typing import Literal

import numpy as np

from sartor.frontends.compose.arithmetic import binary, cast, dense
from sartor.frontends.compose.shapes import gather, reshape, transpose_matrices
from sartor.frontends.nodes import Node
from sartor.frontends.tflite.elementwise import Activation, activate
from sartor.frontends.tflite.quantized.dynamic_range import F32, asymmetric_steps
from sartor.frontends.tflite.table import BLOCKWISE, operator
from sartor.ir import Value
from sartor.ops import BinaryFunction
from sartor.ops.base import require


def _by_row(scales: Value, weights: Value) -> Value:
    require(weights.type.rank == 2 and weights.type.dtype == np.int8, "it takes a matrix of int4")
    return reshape(scales, (weights.shape[0], -1))


def _real(scales: Value, weights: Value) -> Value:
    blocks = reshape(cast(weights, F32), (*scales.shape, weights.shape[-1] // scales.shape[-1]))
    each = reshape(cast(scales, F32), (*scales.shape, 1))
    return reshape(binary(BinaryFunction.MUL, blocks, each), weights.shape)


@operator(BLOCKWISE + "EMBEDDING_LOOKUP")
def embedding_lookup(scales: Value, indices: Value, table: Value, *, node: Node) -> Value:
    rows = (gather(each, indices, 0) for each in (_by_row(scales, table), table))
    return cast(_real(*rows), node.declared[0].dtype)


@operator(
    BLOCKWISE + "FULLY_CONNECTED", ignores=["asymmetric_quantize_inputs", "quantized_bias_type"]
)
def fully_connected(
    scales: Value,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    keep_num_dims: bool = False,
    weights_format: Literal["DEFAULT"] = "DEFAULT",
    fused_activation_function: Activation = "NONE",
) -> Value:
    """Each row of the input is quantized in each run, and the products are summed as floats."""
    require(x.type.dtype == F32, "its input must be float32")
    matrix = transpose_matrices(_real(_by_row(scales, weights), weights))
    steps, scale = asymmetric_steps(reshape(x, (-1, matrix.shape[0])), range(1, 2))
    result = binary(BinaryFunction.MUL, dense(cast(steps, F32), matrix, None), scale)
    if bias is not None:
        result = binary(BinaryFunction.ADD, result, reshape(bias, matrix.shape[1:]))
    result = activate(result, fused_activation_function)
    return reshape(result, (*x.shape[:-1], matrix.shape[1])) if keep_num_dims else result
