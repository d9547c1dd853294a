"""Reshaping, slicing, joining and padding."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

from sartor import ops
from sartor.frontends.importer.compose.operands import resolve_axes, resolve_axis
from sartor.frontends.importer.scope import depends_on_data
from sartor.ir import Value, apply, apply_all, ceil_div, guards, is_one
from sartor.ir.symbolic import example, is_symbolic, one_if_less, same_size, size_max, size_min
from sartor.ops.base import require
from sartor.support import limits

# A slice's bound that lies this far out means "to the end". Exporters write 10**7 or more.
_FAR = 2**20


def reshape(x: Value, shape: Sequence[int]) -> Value:
    """Reshapes `x`. One size may be -1, and is then inferred from the others."""
    if -1 in shape:
        given = [size for size in shape if size != -1]
        require(len(given) == len(shape) - 1, f"shape {list(shape)} has more than one -1")
        known = math.prod(given)
        fits = known > 0 and x.type.size % known == 0
        require(fits, f"{x.type} does not make shape {list(shape)}")
        shape = [x.type.size // known if size == -1 else size for size in shape]
    return apply(ops.Reshape(tuple(shape)), x)


def flatten(x: Value, axis: int) -> Value:
    """Reshapes `x` to a matrix whose columns are the axes from `axis` on, which may be none."""
    axis = axis if axis == x.type.rank else resolve_axis(axis, x.type.rank)
    return reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def squeeze(x: Value, axes: Iterable[int] | None = None) -> Value:
    """Removes these axes of size 1, or all axes of size 1 if `axes` is None."""
    if axes is None:
        axes = [axis for axis, size in enumerate(x.shape) if size == 1]
    axes = resolve_axes(axes, x.type.rank)
    for axis in axes:
        require(x.shape[axis] == 1, f"axis {axis} of {x.type} does not have size 1")
    return reshape(x, [n for axis, n in enumerate(x.shape) if axis not in axes]) if axes else x


def unsqueeze(x: Value, axes: Sequence[int]) -> Value:
    """Inserts axes of size 1. `axes` are their positions in the result."""
    shape = list(x.shape)
    for axis in sorted(resolve_axes(axes, x.type.rank + len(axes))):
        shape.insert(axis, 1)
    return reshape(x, shape)


def transpose(x: Value, permutation: Iterable[int]) -> Value:
    return apply(ops.Transpose(resolve_axes(permutation, x.type.rank)), x)


def move_axis(x: Value, source: int, destination: int) -> Value:
    order = list(range(x.type.rank))
    moved = order.pop(resolve_axis(source, x.type.rank))
    order.insert(resolve_axis(destination, x.type.rank), moved)
    return x if order == sorted(order) else transpose(x, order)


def transpose_matrices(x: Value) -> Value:
    return transpose(x, (*range(x.type.rank - 2), -1, -2))


def channels_last(x: Value) -> Value:
    require(x.type.rank >= 3, f"{x.type} lacks a batch, a channel or a spatial axis")
    return transpose(x, (0, *range(2, x.type.rank), 1))


def channels_first(x: Value) -> Value:
    return transpose(x, (0, -1, *range(1, x.type.rank - 1)))


def broadcast(x: Value, shape: Sequence[int]) -> Value:
    return apply(ops.Broadcast(tuple(shape)), x)


def tile(x: Value, repeats: Sequence[int]) -> Value:
    require(len(repeats) == x.type.rank, f"{len(repeats)} repeats do not fit {x.type}")
    spaced: list[int] = []
    stretched: list[int] = []
    for size, count in zip(x.shape, repeats, strict=True):
        spaced += [size] if is_one(count) else [1, size]
        stretched += [size] if is_one(count) else [count, size]
    shape = [size * count for size, count in zip(x.shape, repeats, strict=True)]
    return reshape(broadcast(reshape(x, spaced), stretched), shape)


def sliced(x: Value, slices: Mapping[int, slice]) -> Value:
    """Slices `x` by Python's rules. `slices` maps axes to slices; other axes stay whole."""
    by_axis = dict(zip(resolve_axes(slices, x.type.rank), slices.values(), strict=True))
    ranges = [
        _slice_range(size, by_axis[axis]) if axis in by_axis else (0, size, 1)
        for axis, size in enumerate(x.shape)
    ]
    origin, shape, steps = (tuple(each[part] for each in ranges) for part in range(3))
    plain = all(map(is_one, steps))
    return apply(ops.Split((ops.Region(origin, shape, () if plain else steps),)), x)


def _slice_range(size: int, part: slice) -> tuple[int, int, int]:
    """Returns a slice's first index, count and step. `slice.indices` would pin symbolic sizes."""
    step = 1 if part.step is None else part.step
    require(step != 0, "a step is 0")
    sign, low, high = (1, 0, size) if step > 0 else (-1, -1, size - 1)

    def bound(given: int | None, default: int) -> int:
        if given is None:
            return default
        if example(given) < 0 and depends_on_data(given):
            # Its sign may change from trip to trip, as that of a sliding window's start does.
            return given + size * one_if_less(given, 0)
        is_far = not is_symbolic(given) and abs(given) >= _FAR
        if given < 0:
            return max(low, given + size) if is_far else given + size
        return min(high, given) if is_far else given

    start = bound(part.start, low if sign > 0 else high)
    stop = bound(part.stop, high if sign > 0 else low)
    first, last = (start, stop)[::sign]
    length = last - first
    # A slice of a fixed length, as by a loop's counter, keeps that length while it stays inside.
    is_inside = low <= example(first) and example(last) <= example(high)
    if is_symbolic(length) or not (is_inside and low <= first and last <= high):
        length = _smaller(last, high) - _larger(first, low)
        start = _smaller(_larger(start, low), high)
    length = _larger(length, 0)
    if step * sign > (_FAR if is_symbolic(size, step) else 1) and step * sign > size:
        length, step = size_min(length, 1), sign  # a vast step would overflow a stride
    count = ceil_div(length, step * sign)
    return (0, 0, 1) if same_size(count, 0) else (start, count, step)


def _smaller(a: int, b: int) -> int:
    """Returns `size_min(a, b)`, or simply `a` where a guard already keeps it within `b`."""
    return a if guards.implied(lambda: a <= b) else size_min(a, b)


def _larger(a: int, b: int) -> int:
    return a if guards.implied(lambda: a >= b) else size_max(a, b)


def crop(x: Value, margins: Sequence[tuple[int, int]]) -> Value:
    """Removes elements at the start and the end of each axis, as many as `margins` says."""
    require(len(margins) == x.type.rank, f"{len(margins)} margins do not fit {x.type}")
    origin, shape = [], []
    for size, (before, after) in zip(x.shape, margins, strict=True):
        fits = 0 <= before <= size - after <= size
        require(fits, f"{before} and {after} cannot be cut from an axis of {size}")
        origin.append(before)
        shape.append(size - before - after)
    if all(map(same_size, shape, x.shape)):
        return x
    return apply(ops.Split((ops.Region(tuple(origin), tuple(shape)),)), x)


def split(x: Value, axis: int, sizes: Sequence[int]) -> list[Value]:
    return apply_all(ops.Split.along(x.shape, resolve_axis(axis, x.type.rank), sizes), x)


def split_evenly(x: Value, axis: int, count: int) -> list[Value]:
    size = x.shape[resolve_axis(axis, x.type.rank)]
    require(count > 0 and size % count == 0, f"an axis of {size} does not split {count} ways")
    limits.check("layers", count, "it has {} parts")
    return split(x, axis, [size // count] * count)


def concatenate(values: Sequence[Value], axis: int) -> Value:
    return apply(ops.Concat(resolve_axis(axis, values[0].type.rank)), *values)


def stack(values: Sequence[Value], axis: int) -> Value:
    return concatenate([unsqueeze(each, [axis]) for each in values], axis)


def gather(x: Value, indices: Value, axis: int) -> Value:
    return apply(ops.Gather(resolve_axis(axis, x.type.rank)), x, indices)


def pad(
    x: Value,
    padding: Sequence[tuple[int, int]],
    mode: ops.PadMode = ops.PadMode.CONSTANT,
    value: float = 0,
) -> Value:
    return apply(ops.Pad(tuple(padding), mode, value), x)


def depth_to_space(x: Value, block: int, channel_major: bool = False) -> Value:
    """Moves channels into square blocks of pixels, in a channels-last image.

    The channels are ordered by block row, block column and depth (ONNX's DCR). With
    `channel_major`, the depth comes first (CRD).
    """
    require(x.type.rank == 4 and block > 0, f"{x.type} has no blocks of {block}")
    batch, height, width, channels = x.shape
    depth = channels // (block * block)
    if channel_major:
        x = transpose(reshape(x, (batch, height, width, depth, block, block)), (0, 1, 4, 2, 5, 3))
    else:
        x = transpose(reshape(x, (batch, height, width, block, block, depth)), (0, 1, 3, 2, 4, 5))
    return reshape(x, (batch, height * block, width * block, depth))


def space_to_depth(x: Value, block: int, channel_major: bool = False) -> Value:
    """The inverse of `depth_to_space`."""
    require(x.type.rank == 4 and block > 0, f"{x.type} has no blocks of {block}")
    batch, height, width, depth = x.shape
    rows, columns = height // block, width // block
    x = reshape(x, (batch, rows, block, columns, block, depth))
    x = transpose(x, (0, 1, 3, 5, 2, 4) if channel_major else (0, 1, 3, 2, 4, 5))
    return reshape(x, (batch, rows, columns, depth * block * block))


def _require_blocks(x: Value, blocks: Sequence[int]) -> None:
    fits = len(blocks) == x.type.rank - 2 and min(blocks, default=0) > 0
    require(fits, f"{x.type} has no blocks of {list(blocks)}")


def space_to_batch(x: Value, blocks: Sequence[int]) -> Value:
    """Moves each position within a block to the batch axis, in a channels-last tensor.

    The new batch is ordered by that position first, and by the original item second.
    """
    _require_blocks(x, blocks)
    batch, *sizes, channels = x.shape
    counts = [size // block for size, block in zip(sizes, blocks, strict=True)]
    spatial = [size for pair in zip(counts, blocks, strict=True) for size in pair]
    x = reshape(x, (batch, *spatial, channels))
    last = x.type.rank - 1
    x = transpose(x, (*range(2, last, 2), 0, *range(1, last, 2), last))
    return reshape(x, (batch * math.prod(blocks), *counts, channels))


def batch_to_space(x: Value, blocks: Sequence[int], crops: Sequence[tuple[int, int]]) -> Value:
    """Inverts `space_to_batch`, and then crops the spatial axes by `crops`."""
    _require_blocks(x, blocks)
    require(len(crops) == len(blocks), "there must be one pair of crops for each block size")
    total, *counts, channels = x.shape
    batch, axes = total // math.prod(blocks), len(blocks)
    x = reshape(x, (*blocks, batch, *counts, channels))
    spatial = [each for axis in range(axes) for each in (axes + 1 + axis, axis)]
    sizes = [count * block for count, block in zip(counts, blocks, strict=True)]
    x = reshape(transpose(x, (axes, *spatial, -1)), (batch, *sizes, channels))
    return crop(x, [(0, 0), *crops, (0, 0)])
