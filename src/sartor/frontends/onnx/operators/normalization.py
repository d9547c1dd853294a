"""Normalizations that take their statistics from the tensor itself.

Float16 tensors are normalized in float32.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Literal

import numpy as np

from sartor.frontends.importer.compose.arithmetic import (
    as_declared,
    cast,
    reduce,
    unary,
    without_overflow,
)
from sartor.frontends.importer.compose.local_response_norm import local_response_norm
from sartor.frontends.importer.compose.operands import resolve_axis
from sartor.frontends.importer.compose.shapes import reshape
from sartor.frontends.importer.nodes import Integers
from sartor.frontends.onnx.narrow_types import convert, element_type
from sartor.frontends.onnx.operators.formulas import (
    F32,
    add,
    divide,
    equal,
    multiply,
    plus,
    subtract,
    where,
)
from sartor.frontends.onnx.operators.reductions import lp_norm
from sartor.frontends.onnx.registry import operator
from sartor.ir import Value
from sartor.ops import Reduction, UnaryFunction
from sartor.ops.base import require

StashName = Literal["float16", "bfloat16", "float32", "float64"]


def _widened(x: Value, stash: StashName = "float32") -> Value:
    """Casts `x` to the type in which statistics are computed, which is at least float32."""
    return cast(x, np.promote_types(x.type.dtype, np.float64 if stash == "float64" else F32))


def _mean_square(x: Value, axes: Iterable[int]) -> Value:
    return reduce(Reduction.MEAN, unary(UnaryFunction.SQUARE, x), axes)


def _standardized(x: Value, axes: Sequence[int], epsilon: float, centre: bool) -> list[Value]:
    """Returns the normalized `x`, its mean (only with `centre`), and 1 / standard deviation."""
    means = [reduce(Reduction.MEAN, x, axes)] if centre else []
    x = subtract(x, *means) if centre else x
    factor = unary(UnaryFunction.RSQRT, add(_mean_square(x, axes), epsilon))
    return [multiply(x, factor), *means, factor]


def _affine(x: Value, scale: Value, bias: Value | None) -> Value:
    """Computes `x * scale + bias`, and returns it in the type of `scale`."""
    scaled = multiply(x, cast(scale, x.type.dtype))
    result = plus(scaled, bias and cast(bias, x.type.dtype))
    require(result.shape == x.shape, f"the scale and the bias do not broadcast to {x.type}")
    return as_declared(result, scale.type.dtype)


def normalize_rows(
    centre: bool,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: StashName = "float32",
) -> list[Value]:
    """Layer normalization over the axes from `axis` on, or without `centre` RMS normalization."""
    axes = range(resolve_axis(axis, x.type.rank), x.type.rank)
    result, *statistics = _standardized(_widened(x, stash_type), axes, epsilon, centre)
    stash = element_type(stash_type)
    return [_affine(result, scale, bias), *(convert(each, stash) for each in statistics)]


operator("LayerNormalization")(partial(normalize_rows, True))
operator("RMSNormalization")(partial(normalize_rows, False))
operator("SimplifiedLayerNormalization")(partial(normalize_rows, False))


def by_channel(vector: Value, x: Value) -> Value:
    """Shapes a vector to broadcast along the channel axis of `x`, which is the second."""
    fits = x.type.rank > 1 and vector.shape == x.shape[1:2]
    require(fits, f"{vector.type} does not fit the channels of {x.type}")
    return reshape(vector, (*vector.shape, *[1] * (x.type.rank - 2)))


@operator("InstanceNormalization")
def instance_normalization(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    result, *_ = _standardized(_widened(x), range(2, x.type.rank), epsilon, True)
    return _affine(result, by_channel(scale, x), by_channel(bias, x))


def _group_normalization(
    by_group: bool,
    x: Value,
    scale: Value,
    bias: Value,
    *,
    epsilon: float = 1e-5,
    num_groups: int,
    stash_type: StashName = "float32",
) -> Value:
    """`by_group` says that the scale and the bias are per group, as before opset 21."""
    fits = x.type.rank > 1 and num_groups > 0 and x.shape[1] % num_groups == 0
    require(fits, f"{x.type} does not make {num_groups} groups")
    shape = (x.shape[0], num_groups, x.shape[1] // num_groups, *x.shape[2:])
    groups = reshape(_widened(x, stash_type), shape)
    result, *_ = _standardized(groups, range(2, len(shape)), epsilon, True)
    result = result if by_group else reshape(result, x.shape)
    return reshape(_affine(result, by_channel(scale, result), by_channel(bias, result)), x.shape)


operator("GroupNormalization")(partial(_group_normalization, True))
operator("GroupNormalization", since=21)(partial(_group_normalization, False))


@operator("MeanVarianceNormalization")
def mean_variance_normalization(
    x: Value,
    *,
    across_channels: int = 0,
    axes: Integers | None = None,
    epsilon: float = 1e-9,
    normalize_variance: int = 1,
) -> Value:
    """`across_channels` and `normalize_variance` belong to the version that had no `axes`."""
    axes = (0, 2, 3) if axes is None and not across_channels else axes or (*range(x.type.rank),)
    centred = subtract(wide := _widened(x), reduce(Reduction.MEAN, wide, axes))
    if normalize_variance:
        deviation = unary(UnaryFunction.SQRT, _mean_square(centred, axes))
        centred = divide(centred, add(deviation, epsilon))
    return as_declared(centred, x.type.dtype)


@operator("LpNormalization")
def lp_normalization(x: Value, *, axis: int = -1, p: Literal[1, 2] = 2) -> Value:
    norm = lp_norm(wide := _widened(x), p, partial(reduce, Reduction.SUM, axes=[axis]))
    return as_declared(where(equal(norm, 0), 0, divide(wide, norm)), x.type.dtype)


@operator("LRN")
def local_response_normalization(
    x: Value, *, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0, size: int
) -> Value:
    require(size > 0 and x.type.rank > 1, f"{x.type} has no windows of {size} channels")
    reach = ((size - 1) // 2, size // 2)
    return without_overflow(
        lambda x: local_response_norm(x, [1], reach, bias, alpha / size, beta), x
    )
