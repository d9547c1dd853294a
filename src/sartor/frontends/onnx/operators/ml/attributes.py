"""From the lists in a node's attributes to arrays and constants, and from its input to rows."""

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


def stored(numbers: npt.ArrayLike, dtype: DType = F32) -> Value:
    """A constant that is known by its contents, so that every input shape finds the same one."""
    return shared_constant(np.asarray(numbers, dtype))


def listed(tensor: Weights) -> Array:
    """The elements of an attribute that is a tensor."""
    require_kind("fiu", tensor.type)
    return tensor.constant.array().ravel()


def matrix(numbers: Floats, rows: int, columns: int, name: str) -> Array:
    """The attribute `name`, which lists a matrix row by row."""
    fits = rows > 0 and len(numbers) == rows * columns > 0
    require(fits, f"{name} has {len(numbers)} number(s), not {rows} row(s) of {columns}")
    return np.array(numbers, F32).reshape(rows, columns)


def float_type(x: Value) -> DType:
    """Floats of 64 bits stay as they are, and anything else is worked on in float32."""
    return F64 if x.type.dtype == F64 else F32


def feature_rows(x: Value, dtype: DType = F32) -> Value:
    """The input of a model as a row of features for each sample. A vector is one sample."""
    require(x.type.rank in (1, 2), f"{x.type} is neither a row of features nor a batch of rows")
    return cast(unsqueeze(x, [0]) if x.type.rank == 1 else x, dtype)
