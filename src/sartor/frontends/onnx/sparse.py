"""Reads ONNX's sparse tensors, and expands them into dense ones."""

from __future__ import annotations

import numpy as np

from sartor.frontends.importer.nodes import Unreadable, Weights
from sartor.frontends.onnx.messages import proto
from sartor.frontends.onnx.tensors import TensorFiles, read_tensor, text
from sartor.ir import Array, TensorType
from sartor.ir.types import require_possible
from sartor.ops.base import require
from sartor.support import limits
from sartor.support.errors import ModelError, quoted


def read_sparse_tensor(tensor: proto.SparseTensorProto, files: TensorFiles) -> Weights | Unreadable:
    """Returns the dense tensor, with zeros wherever the file lists no value."""
    what = f"sparse tensor {quoted(text(tensor.values.name))}"
    values = read_tensor(tensor.values, files)
    if isinstance(values, Unreadable):
        return values
    require(values.type.rank == 1, f"the values of {what} are {values.type}, which is no list")
    type = TensorType(tuple(tensor.dims), values.type.dtype)
    require_possible(type, what)
    limits.count("arena_bytes", type.nbytes)
    dense = np.zeros(type.size, type.dtype)
    if values.type.size:
        indices = read_tensor(tensor.indices, files)
        if isinstance(indices, Unreadable) or indices.type.dtype.kind not in "iu":
            raise ModelError(f"the indices of {what} are not integers")
        positions = _flat_positions(indices.constant.array(), values.type.size, type, what)
        dense[positions] = values.constant.array()
    return Weights.of(dense.reshape(type.shape))


def _flat_positions(indices: Array, count: int, type: TensorType, what: str) -> Array:
    """Returns each value's flat index. The file gives that, or else an index for each axis."""
    fits = indices.shape in ((count,), (count, type.rank)) and indices.size > 0
    require(fits, f"{what} has {count} value(s), but indices of shape {list(indices.shape)}")
    sizes = type.shape if indices.ndim == 2 else (type.size,)
    rows = indices.astype(np.int64).reshape(count, -1)
    require(np.all((rows >= 0) & (rows < sizes)), f"{what} has an index outside {type}")
    positions = np.asarray(np.ravel_multi_index(tuple(rows.T), sizes))
    require(len(np.unique(positions)) == count, f"{what} has two values for one element")
    return positions
