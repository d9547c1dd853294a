"""Turns the attributes of `ai.onnx.ml` nodes into arrays and constants, and inputs into rows."""

import numpy as np
import numpy.typing as npt

from sartor.frontends.importer.compose.arithmetic import cast
from sartor.frontends.importer.compose.shapes import unsqueeze
from sartor.frontends.importer.nodes import Weights
from sartor.frontends.onnx.operators.formulas import F32
from sartor.ir import Array, DType, Value, shared_constant
from sartor.ops.base import require, require_kind

Floats = tuple[float, ...]
F64 = np.dtype(np.float64)


def as_constant(numbers: npt.ArrayLike, dtype: DType = F32) -> Value:
    """Makes a constant that is identified by its contents, so that all input shapes share it."""
    return shared_constant(np.asarray(numbers, dtype))


def tensor_elements(tensor: Weights) -> Array:
    """Returns the elements of a tensor attribute, as a flat array."""
    require_kind("fiu", tensor.type)
    return tensor.constant.array().ravel()


def matrix(numbers: Floats, rows: int, columns: int, name: str) -> Array:
    """Reshapes the attribute `name`, which lists a matrix row by row."""
    fits = rows > 0 and len(numbers) == rows * columns > 0
    require(fits, f"{name} has {len(numbers)} number(s), not {rows} row(s) of {columns}")
    return np.array(numbers, F32).reshape(rows, columns)


def float_type(x: Value) -> DType:
    """Returns the type to compute in: float64 for a float64 input, and otherwise float32."""
    return F64 if x.type.dtype == F64 else F32


def feature_rows(x: Value, dtype: DType = F32) -> Value:
    """Returns the input as a matrix with a row for each sample. A vector is one sample."""
    require(x.type.rank in (1, 2), f"{x.type} is neither a row of features nor a batch of rows")
    return cast(unsqueeze(x, [0]) if x.type.rank == 1 else x, dtype)
