"""Operators that preprocess features: they scale, impute, select, concatenate and encode them."""

import math
from typing import Literal

import numpy as np

from sartor.frontends.importer.compose.arithmetic import cast, reduce, unary
from sartor.frontends.importer.compose.indexing import one_hot
from sartor.frontends.importer.compose.operands import scalar
from sartor.frontends.importer.compose.shapes import (
    concatenate,
    flatten,
    gather,
    pad,
    reshape,
    sliced,
    unsqueeze,
)
from sartor.frontends.importer.nodes import Integers, Weights
from sartor.frontends.onnx.operators.formulas import (
    F32,
    I64,
    divide,
    equal,
    less,
    multiply,
    subtract,
    where,
)
from sartor.frontends.onnx.operators.ml.attributes import (
    F64,
    Floats,
    as_constant,
    float_type,
    tensor_elements,
)
from sartor.frontends.onnx.registry import operator
from sartor.ir import Array, Value, apply
from sartor.ops import Reduction, UnaryFunction
from sartor.ops.base import require
from sartor.ops.core.categories import FindKey


def _by_feature(numbers: Floats, x: Value, name: str) -> Value:
    """Makes a constant, in the type of `x`, of one number for all features or one for each."""
    fits = (len(numbers),) in ((1,), x.shape[-1:])
    require(fits, f"{name} has {len(numbers)} number(s), which do not fit {x.type}")
    return as_constant(numbers[0] if len(numbers) == 1 else numbers, x.type.dtype)


@operator("ai.onnx.ml.Scaler")
def scaler(x: Value, *, offset: Floats = (0.0,), scale: Floats = (1.0,)) -> Value:
    x = cast(x, float_type(x))
    centred = subtract(x, _by_feature(offset, x, "offset"))
    return cast(multiply(centred, _by_feature(scale, x, "scale")), F32)


@operator("ai.onnx.ml.Normalizer")
def normalizer(x: Value, *, norm: Literal["MAX", "L1", "L2"] = "MAX") -> Value:
    """A row whose norm is 0 stays as it is."""
    x = cast(x, float_type(x))
    if norm == "MAX":
        size = reduce(Reduction.MAX, x, [-1])
    elif norm == "L1":
        size = reduce(Reduction.SUM, unary(UnaryFunction.ABS, x), [-1])
    else:
        size = unary(UnaryFunction.SQRT, reduce(Reduction.SUM, multiply(x, x), [-1]))
    return cast(divide(x, where(equal(size, 0), 1, size)), F32)


@operator("ai.onnx.ml.Binarizer")
def binarizer(x: Value, *, threshold: float = 0.0) -> Value:
    return cast(less(threshold, x if x.type.dtype == F32 else cast(x, F64)), x.type.dtype)


@operator("ai.onnx.ml.Imputer")
def imputer(
    x: Value,
    *,
    imputed_value_floats: Floats = (),
    imputed_value_int64s: Integers = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Value:
    if x.type.dtype.kind != "f":
        filling = _by_feature(imputed_value_int64s, x, "imputed_value_int64s")
        return where(equal(x, replaced_value_int64), filling, x)
    seeks_nan = math.isnan(replaced_value_float)
    missing = unary(UnaryFunction.IS_NAN, x) if seeks_nan else equal(x, replaced_value_float)
    return where(missing, _by_feature(imputed_value_floats, x, "imputed_value_floats"), x)


@operator("ai.onnx.ml.ArrayFeatureExtractor")
def array_feature_extractor(x: Value, indices: Value) -> Value:
    """The indices count as one list, whatever their shape. A vector gives one row."""
    rows = unsqueeze(x, [0]) if x.type.rank == 1 else x
    return gather(rows, reshape(indices, [indices.type.size]), -1)


@operator("ai.onnx.ml.FeatureVectorizer")
def feature_vectorizer(first: Value, *rest: Value, inputdimensions: Integers) -> Value:
    """Each input is cut, or padded with zeros, to its stated number of columns."""
    fits = len(inputdimensions) == 1 + len(rest) and min(inputdimensions) >= 0
    require(fits, "inputdimensions must have a size for each input")
    parts = []
    for x, width in zip((first, *rest), inputdimensions, strict=True):
        rows = sliced(cast(flatten(x, 1 if x.type.rank > 1 else 0), F32), {1: slice(width)})
        lacking = width - rows.shape[1]
        parts.append(pad(rows, [(0, 0), (0, lacking)]) if lacking else rows)
    return concatenate(parts, 1)


@operator("ai.onnx.ml.OneHotEncoder")
def one_hot_encoder(x: Value, *, cats_int64s: Integers, zeros: int = 1) -> Value:
    """An unknown category gives a row of zeros, or fails the run if `zeros` is 0."""
    x, categories = cast(x, I64), as_constant(cats_int64s, I64)
    if zeros:
        return cast(equal(unsqueeze(x, [-1]), categories), F32)
    indices = apply(FindKey(required=True), x, categories)
    return one_hot(indices, len(cats_int64s), -1, scalar(1, F32), scalar(0, F32))


def _one_list(floats: Floats, integers: Integers, tensor: Weights | None, what: str) -> Array:
    given: list[Array] = [np.array(floats, F32), np.array(integers, I64)]
    given += [tensor_elements(tensor)] if tensor else []
    given = [each for each in given if each.size]
    require(len(given) == 1, f"it needs exactly one list of {what}")
    return given[0]


@operator("ai.onnx.ml.LabelEncoder", since=2, ignores=["default_string"])
def label_encoder(
    x: Value,
    *,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_tensor: Weights | None = None,
    keys_floats: Floats = (),
    keys_int64s: Integers = (),
    keys_tensor: Weights | None = None,
    values_floats: Floats = (),
    values_int64s: Integers = (),
    values_tensor: Weights | None = None,
) -> Value:
    keys = _one_list(keys_floats, keys_int64s, keys_tensor, "keys")
    values = _one_list(values_floats, values_int64s, values_tensor, "values")
    require(len(keys) == len(values), f"it has {len(keys)} key(s) and {len(values)} value(s)")
    default = np.array([default_float if values.dtype.kind == "f" else default_int64])
    if default_tensor is not None:
        default = tensor_elements(default_tensor)
        require(default.size == 1, "default_tensor must be one number")
    table = as_constant(np.append(values, default.astype(values.dtype)), values.dtype)
    return gather(table, apply(FindKey(), x, as_constant(keys, keys.dtype)), 0)
