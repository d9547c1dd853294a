"""ONNX Runtime's operators on weights that are quantized in blocks.

Constant matrices stay packed. Anything else is dequantized by plain layers.
"""

from typing import Literal

import numpy as np

from sartor.frontends.importer.compose.arithmetic import (
    as_declared,
    binary,
    cast,
    matmul,
    select,
    with_number,
)
from sartor.frontends.importer.compose.blocked import PackedMatrix
from sartor.frontends.importer.compose.operands import integers, iota, resolve_axis, scalar
from sartor.frontends.importer.compose.shapes import (
    broadcast,
    gather,
    reshape,
    sliced,
    transpose_matrices,
    unsqueeze,
)
from sartor.frontends.onnx.narrow_types import bits as bits_of
from sartor.frontends.onnx.narrow_types import widen, wider
from sartor.frontends.onnx.operators.formulas import add, multiply, subtract
from sartor.frontends.onnx.operators.quantized import F32, U8, along
from sartor.frontends.onnx.registry import operator
from sartor.ir import Value, ceil_div, constant
from sartor.ops import BinaryFunction
from sartor.ops.base import require
from sartor.support.errors import UnsupportedError

_ROUNDS_TO_INT8 = 4  # the `accuracy_level` that allows it


def _require_shape(x: Value, *shapes: tuple[int, ...]) -> None:
    wanted = " or ".join(str(list(each)) for each in shapes)
    require(x.shape in shapes, f"tensor {x.name!r} is {x.type}, but must have the shape {wanted}")


def _require_block_size(size: int) -> None:
    fits = size >= 16 and size.bit_count() == 1
    require(fits, f"block_size must be a power of 2 and at least 16, not {size}")


def _fields(data: Value, bits: int, count: int) -> Value:
    """Splits the bytes along the last axis, lowest bits first, and keeps `count` of the fields."""
    if bits < 8:
        shifts = constant(np.arange(0, 8, bits, dtype=np.uint8))
        shifted = binary(BinaryFunction.SHIFT_RIGHT, unsqueeze(data, [-1]), shifts)
        fields = with_number(BinaryFunction.AND, shifted, 2**bits - 1)
        data = reshape(fields, (*data.shape[:-1], data.shape[-1] * 8 // bits))
    return data if data.shape[-1] == count else sliced(data, {data.type.rank - 1: slice(count)})


def _float32(x: Value) -> Value:
    return cast(widen(x), F32)


@operator("com.microsoft.MatMulNBits")
def matmul_nbits(
    x: Value,
    weights: Value,
    scales: Value,
    zero_points: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,  # noqa: N803
    N: int,  # noqa: N803
    block_size: int,
    bits: Literal[2, 4, 8] = 4,
    accuracy_level: Literal[0, 1, 2, 3, 4] = 0,
    weight_prepacked: Literal[0] = 0,
) -> Value:
    _require_block_size(block_size)
    require(wider(x.type.dtype).kind == "f", f"tensor {x.name!r} must be of floats")
    require(x.type.rank > 0 and x.shape[-1] == K, f"tensor {x.name!r} is {x.type}, but K is {K}")
    require(weights.type.dtype == U8, f"tensor {weights.name!r} must be uint8")
    shape = N, ceil_div(K, block_size), block_size * bits // 8
    if weights.type.size == 0:  # the model leaves this product out
        _require_shape(weights, tuple(n and m for n, m in zip(weights.shape, shape, strict=False)))
        result = broadcast(scalar(0, F32), (*x.shape[:-1], N))
    else:
        _require_shape(weights, shape)
        rounds = accuracy_level == _ROUNDS_TO_INT8
        result = _product(_float32(x), weights, scales, zero_points, groups, bits, rounds)
    if bias is not None:
        _require_shape(bias, (N,))
        result = add(result, _float32(bias))
    return as_declared(result, x.type.dtype)


def _product(
    x: Value,
    weights: Value,
    scales: Value,
    zero_points: Value | None,
    groups: Value | None,
    bits: int,
    rounds: bool,
) -> Value:
    """`groups` gives the block of each position along the depth, if the blocks are not in order."""
    (channels, blocks, nbytes), depth = weights.shape, x.shape[-1]
    block = nbytes * 8 // bits

    def table(entries: Value, length: int) -> Value:
        _require_shape(entries, (channels, length), (channels * length,))
        return reshape(entries, (channels, length))

    scales = table(scales, blocks)
    if zero_points is not None and zero_points.type.dtype == U8:
        zero_points = _fields(table(zero_points, ceil_div(blocks * bits, 8)), bits, blocks)
    elif zero_points is not None:  # ONNX Runtime then multiplies floats, at any accuracy level
        zero_points, rounds = table(zero_points, blocks), False
    in_order = with_number(BinaryFunction.DIV, iota((depth,), 0), block)
    if groups is not None:
        _require_shape(groups, (depth,), (blocks * block,))
        groups, rounds = sliced(groups, {0: slice(depth)}), False
        if groups.constant is not None:
            numbers = integers(groups, "g_idx")
            require(all(0 <= n < blocks for n in numbers), f"g_idx must be from 0 to {blocks - 1}")
            groups = None if numbers == integers(in_order, "g_idx") else groups

    points = zero_points or 2 ** (bits - 1)
    shape = channels, depth
    if groups is None and (
        matrix := PackedMatrix.of(
            weights, scales, points, bits=bits, block=block, packed_shape=shape
        )
    ):
        return matrix.rounded_product(x) if rounds else matrix.product(x)

    def for_each_weight(entries: Value) -> Value:
        return gather(_float32(entries), groups or in_order, 1)

    steps = cast(_fields(reshape(weights, (channels, blocks * nbytes)), bits, depth), F32)
    middle = for_each_weight(points) if isinstance(points, Value) else scalar(points, F32)
    return matmul(x, transpose_matrices(multiply(subtract(steps, middle), for_each_weight(scales))))


@operator("com.microsoft.GatherBlockQuantized")
def gather_block_quantized(
    data: Value,
    indices: Value,
    scales: Value,
    zero_points: Value | None = None,
    *,
    bits: Literal[2, 4, 8] = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    """Bytes are full of weights along the last axis. An index out of range gives zeros."""
    _require_block_size(block_size)
    rank, dtype = data.type.rank, data.type.dtype
    axis, blocked = resolve_axis(gather_axis, rank), resolve_axis(quantize_axis, rank)
    is_bytes, shape = dtype == U8, list(data.shape)
    if wider(dtype).kind not in "iu":
        raise UnsupportedError(f"it does not take data of {dtype}")
    require(is_bytes or bits_of(dtype) == bits, f"tensor {data.name!r} must have {bits} bits")
    if is_bytes:
        fits = axis == 0 and blocked == rank - 1 > 0
        require(
            fits, "uint8 data must be gathered along its first axis, with blocks along its last"
        )
        shape[-1] *= 8 // bits
    counts = (*shape[:blocked], ceil_div(shape[blocked], block_size), *shape[blocked + 1 :])
    _require_shape(scales, counts)
    points: Value | float = 2 ** (bits - 1) if is_bytes else 0
    if zero_points is not None:
        require(zero_points.type.dtype == dtype, f"tensor {zero_points.name!r} must be {dtype}")
        length = ceil_div(counts[-1] * bits, 8) if is_bytes else counts[-1]
        _require_shape(zero_points, (*counts[:-1], length))
        points = _fields(zero_points, bits, counts[-1]) if is_bytes else widen(zero_points)

    above = with_number(BinaryFunction.GREATER_EQUAL, indices, -shape[axis])
    below = with_number(BinaryFunction.LESS, indices, shape[axis])
    is_inside = binary(BinaryFunction.AND, above, below)
    indices = select(is_inside, indices, scalar(0, indices.type.dtype))
    packed_shape = (shape[0], shape[-1]) if is_bytes else None
    if (rank, axis, blocked) == (2, 0, 1) and (
        matrix := PackedMatrix.of(
            widen(data), scales, points, bits=bits, block=block_size, packed_shape=packed_shape
        )
    ):
        picked = matrix.lookup(indices)
    else:
        steps = cast(_fields(data, bits, shape[-1]) if is_bytes else widen(data), F32)
        if isinstance(points, Value):
            middle = along(cast(points, F32), steps, blocked, block_size)
        else:
            middle = scalar(points, F32)
        real = multiply(
            subtract(steps, middle), along(_float32(scales), steps, blocked, block_size)
        )
        picked = gather(real, indices, axis)
    is_inside = reshape(is_inside, (*indices.shape, *[1] * (rank - 1 - axis)))
    return as_declared(select(is_inside, picked, scalar(0, F32)), scales.type.dtype)
