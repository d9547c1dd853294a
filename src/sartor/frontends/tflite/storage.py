"""Weights that a file keeps in fewer bits than a byte, or without their zeros."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import tflite
from flatbuffers.number_types import Int32Flags

from sartor.frontends.tflite.options import listed
from sartor.frontends.tflite.records import Blocks
from sartor.ir import Array, TensorType, ceil_div
from sartor.ir.types import require_possible
from sartor.ops.base import require

_INDEX_VECTORS = {
    tflite.SparseIndexVector.Int32Vector: tflite.Int32Vector,
    tflite.SparseIndexVector.Uint16Vector: tflite.Uint16Vector,
    tflite.SparseIndexVector.Uint8Vector: tflite.Uint8Vector,
}
_BLOCKWISE = 2  # among the details of a quantization. The `tflite` package is older than it
# The types of less than a byte: the bits of each, and the type in which Sartor holds its values.
PACKED = {"int2": (2, "int8"), "int4": (4, "int8"), "uint4": (4, "uint8")}


def read_blocks(quantization: Any) -> Blocks | None:
    """None if the quantization's details are of another kind."""
    if quantization.DetailsType() != _BLOCKWISE or (table := quantization.Details()) is None:
        return None
    scales, zero_points, size = (int(table.GetSlot(slot, 0, Int32Flags)) for slot in (4, 6, 8))
    shape = (
        listed(table.GetVectorAsNumpy(Int32Flags, offset)) if (offset := table.Offset(10)) else ()
    )
    return Blocks(scales, zero_points, size, shape)


def unpacked(data: Array, kind: str, count: int) -> Array:
    """A byte for each value of a `PACKED` type. The lowest bits of a byte come first."""
    bits, holder = PACKED[kind]
    fits = len(data) == ceil_div(count * bits, 8)
    require(fits, f"{count} values of {kind} are not {len(data)} bytes")
    # Each value moves to the top of a byte, so that the shift back extends its sign if it has one.
    raised = np.stack([data << places for places in range(8 - bits, -1, -bits)], -1)
    return np.asarray((raised.view(holder) >> (8 - bits)).view(np.uint8).ravel()[:count])


def densified(data: Array, type: TensorType, sparsity: Any) -> Array:
    """The bytes of the whole tensor.

    A sparse tensor is a tree with a level for each axis, and then one for each axis of its blocks.
    A level is either dense, or lists the children of each node before it as in CSR.
    """
    require_possible(type, "it")
    order, blocked = listed(sparsity.TraversalOrderAsNumpy()), listed(sparsity.BlockMapAsNumpy())
    require(
        sparsity.DimMetadataLength() == len(order) <= 2 * type.rank,
        "its levels do not fit its axes",
    )
    levels = [sparsity.DimMetadata(each) for each in range(sparsity.DimMetadataLength())]
    fits = sorted(order[: type.rank]) == list(range(type.rank))
    fits &= sorted(order) == list(range(type.rank + len(blocked)))
    fits &= len(set(blocked) & set(range(type.rank))) == len(blocked)
    require(fits, "its levels do not fit its axes")

    blocks = [levels[order.index(type.rank + each)].DenseSize() for each in range(len(blocked))]
    sizes, steps = list(type.shape), [math.prod(type.shape[a + 1 :]) for a in range(type.rank)]
    for axis, block in zip(blocked, blocks, strict=True):
        require(block > 0 and sizes[axis] % block == 0, "its blocks do not divide its axes")
        sizes.append(block)
        steps.append(steps[axis])
        sizes[axis], steps[axis] = sizes[axis] // block, steps[axis] * block

    places = np.zeros(1, np.int64)
    for axis, level in zip(order, levels, strict=True):
        places = _children(places, level, sizes[axis], steps[axis])
    wanted = len(places) * type.dtype.itemsize
    require(len(data) == wanted, f"its values need {wanted} bytes, but have {len(data)}")
    dense = np.zeros((type.size, type.dtype.itemsize), np.uint8)
    dense[places] = data.reshape(len(places), type.dtype.itemsize)
    return dense.ravel()


def _children(places: Array, level: Any, size: int, step: int) -> Array:
    if level.Format() == tflite.DimensionType.DENSE:
        require(level.DenseSize() == size, f"a level has size {level.DenseSize()}, not {size}")
        return np.add.outer(places, np.arange(size) * step).ravel()
    bounds = _indices(level.ArraySegmentsType(), level.ArraySegments())
    indices = _indices(level.ArrayIndicesType(), level.ArrayIndices())
    counts = np.diff(bounds)
    fits = len(bounds) == len(places) + 1 and (bounds[0], bounds[-1]) == (0, len(indices))
    require(fits and (counts >= 0).all(), "its segments do not fit its indices")
    require(((indices >= 0) & (indices < size)).all(), f"an index is outside an axis of {size}")
    return np.asarray(places.repeat(counts) + indices * step)


def _indices(kind: int, table: Any) -> Array:
    require(kind in _INDEX_VECTORS and table is not None, "a level lacks its indices")
    vector = _INDEX_VECTORS[kind]()
    vector.Init(table.Bytes, table.Pos)
    return np.asarray(vector.ValuesAsNumpy() if vector.ValuesLength() else (), np.int64)
