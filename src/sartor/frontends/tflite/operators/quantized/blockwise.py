"""Converters for matrices of weights with a scale, and perhaps a zero point, for each block.

`variants.py` makes the scales and the zero points the node's first two inputs. A file gives the
blocks either a `block_size` along each row or a `block_shape`, whose last blocks may be cut short.
"""

from __future__ import annotations

from typing import Literal

import numpy as np

from sartor import ops
from sartor.frontends.importer.compose.arithmetic import (
    binary,
    cast,
    dense,
    fold,
    unary,
    with_number,
)
from sartor.frontends.importer.compose.blocked import PackedMatrix
from sartor.frontends.importer.compose.shapes import broadcast, gather, reshape, transpose_matrices
from sartor.frontends.importer.nodes import Integers, Node
from sartor.frontends.tflite.operators.elementwise import Activation, activate
from sartor.frontends.tflite.operators.quantized.dynamic_range import (
    F32,
    quantize_symmetric,
    quantize_with_zero_points,
)
from sartor.frontends.tflite.operators.quantized.scales import INT8, QuantParams
from sartor.frontends.tflite.operators.quantized.shapes import with_quantization
from sartor.frontends.tflite.table import BLOCKWISE, operator
from sartor.ir import DType, Value, apply, ceil_div, constant
from sartor.ops import BinaryFunction, UnaryFunction
from sartor.ops.base import require
from sartor.support.errors import quoted

_F64 = np.dtype(np.float64)


class _BlockwiseWeights:
    """A matrix of quantized weights, with its checked tables of scales and zero points."""

    def __init__(
        self, weights: Value, scales: Value, zero_points: Value | None, size: int, shape: Integers
    ) -> None:
        name = quoted(weights.name)
        require(weights.type.rank == 2, f"tensor {name} has blocks, so it must be a matrix")
        self._weights, self._shape = with_quantization(weights, None), shape or (1, size)
        fits = len(self._shape) == 2 and min(self._shape) > 0
        require(fits, f"tensor {name} cannot have blocks of shape {list(self._shape)}")
        counts = tuple(map(ceil_div, weights.shape, self._shape))

        def table(x: Value, what: str) -> Value:
            """Checks a table's shape. Along either axis, one entry may serve all the blocks."""
            if not shape and x.type.size == counts[0] * counts[1]:
                x = reshape(x, counts)
            pairs = zip(x.shape, counts, strict=False)
            fits = x.type.rank == 2 and all(has in (1, count) for has, count in pairs)
            require(fits, f"tensor {name} does not have one {what} for each block")
            return with_quantization(x, None)

        self._scales = table(scales, "scale")
        self._zero_points = zero_points and table(zero_points, "zero point")

    def packed(self) -> PackedMatrix | None:
        """Returns the weights in the form that keeps them small, if their blocks allow it."""
        (channels, depth), size = self._weights.shape, self._shape[1]

        def for_each_block(table: Value) -> Value:
            return broadcast(self._spread(table, 0), (channels, ceil_div(depth, size)))

        zero_points = for_each_block(self._zero_points) if self._zero_points else 0
        return PackedMatrix.of(self._weights, for_each_block(self._scales), zero_points, block=size)

    def dequantize(self, dtype: DType, rows: Value | None = None) -> Value:
        """Returns the weights' real values: all of them, or only the rows with these indices."""

        def picked(x: Value) -> Value:
            return cast(x if rows is None else gather(x, rows, 0), dtype)

        def for_each_weight(table: Value) -> Value:
            table = picked(self._spread(table, 0))
            return self._spread(table, 1) if table.shape[-1] > 1 else table

        steps = picked(self._weights)
        if self._zero_points is not None:
            steps = binary(BinaryFunction.SUB, steps, for_each_weight(self._zero_points))
        return binary(BinaryFunction.MUL, steps, for_each_weight(self._scales))

    def _spread(self, table: Value, axis: int) -> Value:
        """Repeats each block's entry along one axis, so that there is one for each weight."""
        size, count = self._weights.shape[axis], table.shape[axis - 2]
        if count == size:
            return table
        blocks = np.arange(size, dtype=np.int32) // self._shape[axis]
        return gather(table, constant(np.minimum(blocks, count - 1)), axis - 2)


@operator(BLOCKWISE + "EMBEDDING_LOOKUP")
def embedding_lookup(
    scales: Value,
    zero_points: Value | None,
    indices: Value,
    table: Value,
    *,
    block_size: int,
    block_shape: Integers,
    blocks_in_input: Literal[1],
    node: Node,
) -> Value:
    dtype = node.declared[0].dtype
    require(dtype.kind == "f", f"its output cannot be {dtype}")
    blocks = _BlockwiseWeights(table, scales, zero_points, block_size, block_shape)
    matrix = blocks.packed()
    return cast(matrix.lookup(indices) if matrix else blocks.dequantize(F32, indices), dtype)


@operator(BLOCKWISE + "FULLY_CONNECTED", ignores=["quantized_bias_type"])
def fully_connected(
    scales: Value,
    zero_points: Value | None,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    block_size: int,
    block_shape: Integers,
    blocks_in_input: Literal[1],
    keep_num_dims: bool = False,
    weights_format: Literal["DEFAULT"] = "DEFAULT",
    fused_activation_function: Activation = "NONE",
    asymmetric_quantize_inputs: bool = False,
    node: Node,
) -> Value:
    blocks = _BlockwiseWeights(weights, scales, zero_points, block_size, block_shape)
    channels, depth = weights.shape
    rows = reshape(x, (-1, depth))
    if bias is not None and bias.shape != (channels,):
        bias = reshape(bias, (channels,))
    if x.type.dtype.kind == "f":
        # LiteRT's kernel for a `block_size` ignores the option, and is always asymmetric.
        asymmetric = asymmetric_quantize_inputs or not block_shape
        result = _float_layer(cast(rows, F32), blocks, bias, asymmetric)
        result = cast(activate(result, fused_activation_function), x.type.dtype)
    else:
        params = QuantParams.of(x, [INT8]), QuantParams.of_output(node, [INT8])
        result = _int8_layer(
            rows, blocks.dequantize(_F64), bias, *params, fused_activation_function
        )
    return reshape(result, (*x.shape[:-1], channels)) if keep_num_dims else result


def _float_layer(
    rows: Value, blocks: _BlockwiseWeights, bias: Value | None, asymmetric: bool
) -> Value:
    """Quantizes each input row in each run, and multiplies it by the weights."""
    quantize = quantize_with_zero_points if asymmetric else quantize_symmetric
    steps, scale, *zero_point = quantize(rows, range(1, 2))
    zero_point = [cast(each, F32) for each in zero_point]
    centred = fold(BinaryFunction.SUB, cast(steps, F32), *zero_point)
    if matrix := blocks.packed():
        result = matrix.product(steps, scale, matrix.run_sums(centred), *zero_point)
    else:
        sums = dense(centred, transpose_matrices(blocks.dequantize(F32)), None)
        result = binary(BinaryFunction.MUL, sums, scale)
    if bias is None:
        return result
    require(bias.type.dtype.kind == "f", f"the bias of floats cannot be {bias.type.dtype}")
    return binary(BinaryFunction.ADD, result, cast(bias, F32))


def _int8_layer(
    rows: Value,
    weights: Value,
    bias: Value | None,
    source: QuantParams,
    target: QuantParams,
    activation: Activation,
) -> Value:
    """Sums the real values in float64, as LiteRT does. The bias has scales of its own."""
    steps = with_number(
        BinaryFunction.SUB, cast(with_quantization(rows, None), _F64), source.zero_point
    )
    sums = dense(steps, transpose_matrices(weights), None)
    sums = with_number(BinaryFunction.MUL, sums, source.scale)
    if bias is not None:
        scales = bias.type.quantization.scale if bias.type.quantization else ()
        require(len(scales) in (1, bias.type.size), f"tensor {quoted(bias.name)} needs a scale")
        factors = constant(np.array(scales, _F64))
        real = binary(BinaryFunction.MUL, cast(with_quantization(bias, None), _F64), factors)
        sums = binary(BinaryFunction.ADD, sums, real)
    steps = with_number(BinaryFunction.DIV, sums, target.scale)
    size = with_number(BinaryFunction.ADD, unary(UnaryFunction.ABS, steps), 0.5)
    sign = unary(UnaryFunction.SIGN, steps)
    rounded = binary(BinaryFunction.MUL, unary(UnaryFunction.FLOOR, size), sign)
    shifted = with_number(BinaryFunction.ADD, rounded, target.zero_point)
    bounded = apply(ops.Clamp(*target.bounds(activation)), shifted)
    return with_quantization(cast(bounded, INT8), target.quantization)
