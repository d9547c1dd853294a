"""Converters for operators that rearrange tensors, or make them from shapes."""

from typing import Literal

import numpy as np

from sartor.frontends.importer.compose import shapes
from sartor.frontends.importer.compose.arithmetic import cast, select, with_number
from sartor.frontends.importer.compose.operands import (
    arange_counted_in,
    integer,
    integer_pairs,
    integers,
    number,
    resolve_axis,
    scalar,
)
from sartor.frontends.importer.nodes import Integers, Node
from sartor.frontends.tflite.table import operator
from sartor.ir import Value, apply
from sartor.ops import BinaryFunction, GatherND, PadMode
from sartor.ops.base import broadcast_shape, require
from sartor.ops.core.sizes import shape_of


@operator("RANGE")
def range_(start: Value, limit: Value, step: Value) -> Value:
    return arange_counted_in(np.dtype(np.float32), start, limit, step)


@operator("SHAPE")
def shape(x: Value, *, out_type: Literal["int32", "int64"] = "int32") -> Value:
    return cast(shape_of(x), np.dtype(out_type))


@operator("RANK")
def rank(x: Value) -> Value:
    return scalar(x.type.rank, np.dtype(np.int32))


@operator("FILL")
def fill(shape: Value, value: Value) -> Value:
    return broadcast_to(shapes.reshape(value, ()), shape)


@operator("ZEROS_LIKE")
def zeros_like(x: Value) -> Value:
    return shapes.broadcast(scalar(0, x.type.dtype), x.shape)


@operator("BROADCAST_TO")
def broadcast_to(x: Value, shape: Value) -> Value:
    return shapes.broadcast(x, integers(shape, "the shape"))


@operator("RESHAPE")
def reshape(x: Value, shape: Value | None = None, *, new_shape: Integers = ()) -> Value:
    """Takes the shape from the second input if that is a vector, and else from the option.

    In the option, old files write a scalar's shape as [0].
    """
    if shape is not None and shape.type.rank == 1:
        return shapes.reshape(x, integers(shape, "the shape"))
    return shapes.reshape(x, () if new_shape == (0,) else new_shape)


@operator("SQUEEZE")
def squeeze(x: Value, *, squeeze_dims: Integers = ()) -> Value:
    return shapes.squeeze(x, {resolve_axis(axis, x.type.rank) for axis in squeeze_dims} or None)


@operator("EXPAND_DIMS")
def expand_dims(x: Value, axis: Value) -> Value:
    return shapes.unsqueeze(x, [integer(axis, "the axis")])


@operator("TRANSPOSE")
def transpose(x: Value, permutation: Value) -> Value:
    return shapes.transpose(x, integers(permutation, "the permutation"))


@operator("TILE")
def tile(x: Value, repeats: Value) -> Value:
    return shapes.tile(x, integers(repeats, "the repeats"))


@operator("REVERSE_V2")
def reverse(x: Value, axes: Value) -> Value:
    return shapes.sliced(x, dict.fromkeys(integers(axes, "the axes"), slice(None, None, -1)))


@operator("SLICE")
def slice_by_size(x: Value, begin: Value, size: Value) -> Value:
    starts, counts = integers(begin, "the start"), integers(size, "the size")
    require(len(starts) == len(counts) == x.type.rank, f"the start and size do not fit {x.type}")
    margins = []
    for start, count, whole in zip(starts, counts, x.shape, strict=True):
        stop = whole if count == -1 else start + count
        require(0 <= start <= stop <= whole, f"{count} from {start} leaves an axis of {whole}")
        margins.append((start, whole - stop))
    return shapes.crop(x, margins)


@operator("STRIDED_SLICE")
def strided_slice(
    x: Value,
    begin: Value,
    end: Value,
    strides: Value,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
    offset: bool = False,
) -> Value:
    """Indexes as NumPy does. Bit `i` of each mask describes the `i`-th item in the brackets."""
    starts, stops = integers(begin, "the start"), integers(end, "the end")
    steps = integers(strides, "the strides")
    require(len(starts) == len(stops) == len(steps), "the start, end and strides differ in length")
    bits = [1 << item for item in range(len(starts))]
    require(sum(bool(bit & ellipsis_mask) for bit in bits) <= 1, "there is more than one ellipsis")
    skipped = x.type.rank - sum(not bit & (ellipsis_mask | new_axis_mask) for bit in bits)
    require(skipped >= 0, f"there are too many indices for {x.type}")

    slices: dict[int, slice] = {}
    kept: list[int | None] = []  # the result's axes: one of the input's, or None for a new one
    axis = 0
    for bit, start, stop, step in zip(bits, starts, stops, steps, strict=True):
        if bit & ellipsis_mask:
            kept += range(axis, axis + skipped)
            axis += skipped
        elif bit & new_axis_mask:
            kept.append(None)
        elif bit & shrink_axis_mask:
            index, size = 0 if bit & begin_mask else start, x.shape[axis]
            require(-size <= index < size, f"index {index} is outside an axis of {size}")
            index = index + size if index < 0 else index
            slices[axis] = slice(index, index + 1)
            axis += 1
        else:
            first = None if bit & begin_mask else start
            if offset:  # the end counts from where the slice starts
                stop += slice(first, None, step).indices(x.shape[axis])[0]
            slices[axis] = slice(first, None if bit & end_mask else stop, step)
            kept.append(axis)
            axis += 1
    kept += range(axis, x.type.rank)
    result = shapes.sliced(x, slices)
    if kept == list(range(x.type.rank)):
        return result
    return shapes.reshape(result, [1 if each is None else result.shape[each] for each in kept])


@operator("SPLIT", ignores=["num_splits"])
def split(axis: Value, x: Value, *, node: Node) -> list[Value]:
    return shapes.split_evenly(x, integer(axis, "the axis"), len(node.outputs))


@operator("SPLIT_V", ignores=["num_splits"])
def split_by_sizes(x: Value, sizes: Value, axis: Value, *, node: Node) -> list[Value]:
    along, given = (
        resolve_axis(integer(axis, "the axis"), x.type.rank),
        integers(sizes, "the sizes"),
    )
    require(len(given) == len(node.outputs), "there must be one size for each output")
    rest = x.shape[along] - sum(size for size in given if size != -1)
    return shapes.split(x, along, [rest if size == -1 else size for size in given])


@operator("UNPACK", ignores=["num"])
def unpack(x: Value, *, axis: int = 0, node: Node) -> list[Value]:
    return [shapes.squeeze(each, [axis]) for each in shapes.split(x, axis, [1] * len(node.outputs))]


@operator("PACK", ignores=["values_count"])
def pack(first: Value, *rest: Value, axis: int = 0) -> Value:
    return shapes.stack([first, *rest], axis)


@operator("CONCATENATION")
def concatenation(
    first: Value, *rest: Value, axis: int = 0, fused_activation_function: Literal["NONE"] = "NONE"
) -> Value:
    return shapes.concatenate([first, *rest], axis)


@operator("GATHER_ND")
def gather_nd(x: Value, indices: Value) -> Value:
    return apply(GatherND(), x, indices)


@operator("EMBEDDING_LOOKUP")
def embedding_lookup(indices: Value, table: Value) -> Value:
    return shapes.gather(table, indices, 0)


@operator("PAD")
@operator("PADV2")
def pad(x: Value, padding: Value, value: Value | None = None) -> Value:
    filling = 0 if value is None else number(value, "the value")
    return shapes.pad(x, integer_pairs(padding, "the padding"), value=filling)


@operator("MIRROR_PAD")
def mirror_pad(x: Value, padding: Value, *, mode: Literal["REFLECT", "SYMMETRIC"]) -> Value:
    return shapes.pad(x, integer_pairs(padding, "the padding"), PadMode[mode])


@operator("DEPTH_TO_SPACE")
def depth_to_space(x: Value, *, block_size: int) -> Value:
    return shapes.depth_to_space(x, block_size)


@operator("SPACE_TO_DEPTH")
def space_to_depth(x: Value, *, block_size: int) -> Value:
    return shapes.space_to_depth(x, block_size)


@operator("SPACE_TO_BATCH_ND")
def space_to_batch(x: Value, block_shape: Value, padding: Value) -> Value:
    return padded_space_to_batch(x, block_shape, padding, 0)


def padded_space_to_batch(x: Value, block_shape: Value, padding: Value, filling: int) -> Value:
    """Pads with `filling`, which for a quantized tensor is its zero point."""
    x = shapes.pad(x, [(0, 0), *integer_pairs(padding, "the padding"), (0, 0)], value=filling)
    return shapes.space_to_batch(x, integers(block_shape, "the block shape"))


@operator("BATCH_TO_SPACE_ND")
def batch_to_space(x: Value, block_shape: Value, crops: Value) -> Value:
    blocks = integers(block_shape, "the block shape")
    return shapes.batch_to_space(x, blocks, integer_pairs(crops, "the crops"))


@operator("BROADCAST_ARGS")
def broadcast_args(first: Value, second: Value) -> Value:
    """Broadcasts two shapes. It computes on their tensors, so that open sizes stay open."""
    rank = len(broadcast_shape(integers(first, "a shape"), integers(second, "a shape")))
    a, b = (shapes.pad(x, [(rank - x.type.size, 0)], value=1) for x in (first, second))
    return select(with_number(BinaryFunction.EQUAL, a, 1), b, a)


@operator("DENSIFY")
def densify(x: Value) -> Value:
    """Changes nothing, because the reader has already filled in a sparse tensor's zeros."""
    return shapes.reshape(x, x.shape)
