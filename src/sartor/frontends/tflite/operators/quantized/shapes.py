"""Converters for operators that move or pick quantized values.

As in LiteRT, most of them leave the integers as they are, whatever scale the output declares.
"""

from __future__ import annotations

from functools import partial
from typing import Any, Literal

import numpy as np

from sartor import ops
from sartor.frontends.importer.compose.arithmetic import cast
from sartor.frontends.importer.compose.operands import scalar
from sartor.frontends.importer.compose.quantization import scale_and_zero_point
from sartor.frontends.importer.converters import Function
from sartor.frontends.importer.nodes import Node

# The variants below wrap these families' converters, which must be registered first.
from sartor.frontends.tflite.operators import elementwise, indexing, layers, reductions, shapes  # noqa: F401
from sartor.frontends.tflite.operators.quantized import lookup_tables
from sartor.frontends.tflite.operators.quantized.scales import (
    BYTES,
    INT8,
    quant_params,
    quantization_of,
    quantized,
)
from sartor.frontends.tflite.table import QUANTIZED, register_variant
from sartor.ir import Quantization, Value, apply
from sartor.ops.base import require
from sartor.support.errors import UnsupportedError

# These operators only move values, so their inputs are given the output's quantization.
_MOVING = (
    *("BATCH_TO_SPACE_ND", "BROADCAST_TO", "DEPTH_TO_SPACE", "EXPAND_DIMS", "FILL", "GATHER"),
    *("MIRROR_PAD", "PACK", "RESHAPE", "RESIZE_NEAREST_NEIGHBOR", "REVERSE_V2"),
    *("SELECT", "SELECT_V2", "SLICE", "SPACE_TO_DEPTH", "SPLIT", "SPLIT_V", "SQUEEZE"),
    *("GATHER_ND", "STRIDED_SLICE", "TILE", "TRANSPOSE", "UNPACK"),
    *("DYNAMIC_UPDATE_SLICE", "REVERSE_SEQUENCE"),
)
# These treat quantized values as plain integers.
_ON_PLAIN_INTEGERS = (
    *("ARG_MAX", "ARG_MIN", "CAST", "MAXIMUM", "MINIMUM", "RANK", "REDUCE_MAX", "REDUCE_MIN"),
    *("BITCAST", "DENSIFY", "MATRIX_DIAG", "MATRIX_SET_DIAG", "SCATTER_ND", "SHAPE"),
    *("FLOOR_DIV", "FLOOR_MOD", "NEG", "SPARSE_TO_DENSE", "TOPK_V2"),
)


def with_quantization(x: Value, quantization: Quantization | None) -> Value:
    """Returns the same integers, declared with another quantization or with none."""
    return x if x.type.quantization == quantization else apply(ops.Relabel(quantization), x)


def _on_quantized_values(
    moves: bool, function: Function, *inputs: Value | None, node: Node, **attributes: Any
) -> list[Value]:
    """Applies the plain converter, and gives its results the declared quantizations."""
    output = node.declared[0]
    per_tensor = output.quantization is not None and output.quantization.axis is None
    common = output.quantization if moves and per_tensor else None
    given = [
        x and with_quantization(x, common if x.type.dtype == output.dtype else None) for x in inputs
    ]
    results: Any = function(*given, **attributes)
    results = [results] if isinstance(results, Value) else results
    pairs = list(zip(results, node.declared, strict=False))
    for result, declared in pairs:
        require(result.type.dtype == declared.dtype, f"its output cannot be {declared.dtype}")
    return [with_quantization(result, declared.quantization) for result, declared in pairs]


for name in (*_MOVING, *_ON_PLAIN_INTEGERS):
    register_variant(QUANTIZED, name, partial(_on_quantized_values, name in _MOVING))


@quantized("CONCATENATION")
def concatenation(
    first: Value,
    *rest: Value,
    axis: int = 0,
    fused_activation_function: Literal["NONE"] = "NONE",
    node: Node,
) -> Value:
    """Joins the inputs, and first requantizes any whose parameters differ from the output's."""
    *sources, target = quant_params(node, first, *rest)
    parts = [
        x
        if source == target
        else lookup_tables.apply_table(x, lookup_tables.requantize_in_floats, source, target)
        for x, source in zip((first, *rest), sources, strict=True)
    ]
    return shapes.concatenation(*parts, axis=axis)


@quantized("PAD")
@quantized("PADV2")
def pad(x: Value, padding: Value, value: Value | None = None, *, node: Node) -> Value:
    _, target = quant_params(node, x)
    filling = scalar(target.zero_point, target.dtype) if value is None else value
    require(filling.type.dtype == target.dtype, "the value must have the input's type")
    return shapes.pad(with_quantization(x, target.quantization), padding, filling)


@quantized("SPACE_TO_BATCH_ND")
def space_to_batch(x: Value, block_shape: Value, padding: Value, *, node: Node) -> Value:
    _, target = quant_params(node, x)
    return shapes.padded_space_to_batch(
        with_quantization(x, target.quantization), block_shape, padding, target.zero_point
    )


@quantized("EMBEDDING_LOOKUP")
def embedding_lookup(indices: Value, table: Value, *, node: Node) -> Value:
    """Picks rows, and only then dequantizes them if need be, so the table stays in bytes."""
    rows = shapes.embedding_lookup(indices, with_quantization(table, None))
    if node.declared[0].dtype == table.type.dtype:
        return with_quantization(rows, node.declared[0].quantization)
    quantization = quantization_of(table.type, table.name)
    if table.type.dtype not in BYTES or quantization.axis not in (None, 0):
        raise UnsupportedError("the table must be of bytes, with one scale or one for each row")
    # Old files declare int8 tables as uint8, with a zero point of 0.
    is_offset = any(quantization.zero_point)
    dtype = table.type.dtype if is_offset else INT8
    scales, zero_points = scale_and_zero_point(quantization, dtype, table.type.rank)
    if quantization.axis == 0:
        scales = shapes.embedding_lookup(indices, scales)
        zero_points = (
            shapes.embedding_lookup(indices, zero_points) if is_offset else scalar(0, INT8)
        )
    reals = apply(ops.Dequantize(), cast(rows, dtype), scales, zero_points)
    return cast(reals, np.dtype(np.float16)) if node.declared[0].dtype == np.float16 else reals
