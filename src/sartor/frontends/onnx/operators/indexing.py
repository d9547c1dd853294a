"""Operators that work with indices: gathers, scatters, TopK, cumulative sums and triangles."""

from functools import partial
from typing import Literal

from sartor import ops
from sartor.frontends.importer.compose import indexing
from sartor.frontends.importer.compose.arithmetic import arg_extreme, cast
from sartor.frontends.importer.compose.operands import integer, iota, resolve_axis, scalar
from sartor.frontends.importer.compose.shapes import broadcast, flatten, reshape, split
from sartor.frontends.onnx.narrow_types import ElementName, convert, element_type
from sartor.frontends.onnx.operators.formulas import (
    I64,
    add,
    at_most,
    equal,
    less,
    modulo,
    subtract,
    where,
)
from sartor.frontends.onnx.registry import operator
from sartor.ir import Value, apply, apply_all
from sartor.ops import Reduction
from sartor.ops.base import require

ReductionName = Literal["none", "add", "mul", "max", "min", "mean"]
_REDUCTIONS = {
    "none": None,
    "add": Reduction.SUM,
    "mul": Reduction.PRODUCT,
    "max": Reduction.MAX,
    "min": Reduction.MIN,
    "mean": Reduction.MEAN,
}


@operator("GatherElements")
def gather_elements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return indexing.gather_elements(x, indices, axis)


@operator("GatherND")
def gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    return indexing.gather_nd(x, indices, batch_dims)


@operator("Scatter")
@operator("ScatterElements")
def scatter_elements(
    x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: ReductionName = "none"
) -> Value:
    return indexing.scatter_elements(x, indices, updates, axis, _REDUCTIONS[reduction])


@operator("ScatterND")
def scatter_nd(
    x: Value, indices: Value, updates: Value, *, reduction: ReductionName = "none"
) -> Value:
    return indexing.scatter_nd(x, indices, updates, _REDUCTIONS[reduction])


def _by_batch(numbers: Value, x: Value, axis: int) -> Value:
    """Shapes one integer for each index of `axis` so that they broadcast against `x`."""
    require(numbers.shape == (x.shape[axis],), f"{numbers.type} does not fit the batch of {x.type}")
    return reshape(cast(numbers, I64), iota(x.shape, axis).shape)


@operator("TensorScatter")
def tensor_scatter(
    cache: Value,
    update: Value,
    starts: Value | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Value:
    axis = resolve_axis(axis, cache.type.rank)
    require(axis > 0, "the sequence cannot be the batch axis")
    require(update.type.rank == cache.type.rank, "the cache and the update differ in rank")
    positions = iota(update.shape, axis)
    positions = positions if starts is None else add(positions, _by_batch(starts, update, 0))
    positions = modulo(positions, cache.shape[axis]) if mode == "circular" else positions
    return indexing.scatter_elements(cache, broadcast(positions, update.shape), update, axis)


@operator("ReverseSequence")
def reverse_sequence(
    x: Value, lengths: Value, *, batch_axis: Literal[0, 1] = 1, time_axis: Literal[0, 1] = 0
) -> Value:
    return indexing.reverse_sequence(x, lengths, time_axis, batch_axis)


@operator("TopK")
def top_k_by_attribute(x: Value, *, axis: int = -1, k: int) -> list[Value]:
    return apply_all(ops.TopK(resolve_axis(axis, x.type.rank), k), x)


@operator("TopK", since=10, ignores=["sorted"])
def top_k(x: Value, count: Value, *, axis: int = -1, largest: int = 1) -> list[Value]:
    return apply_all(ops.TopK(resolve_axis(axis, x.type.rank), integer(count, "k"), not largest), x)


def _cumulative(
    product: bool, x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0
) -> Value:
    along = resolve_axis(integer(axis, "the axis"), x.type.rank)
    return apply(ops.Cumulative(along, product, bool(exclusive), bool(reverse)), x)


operator("CumSum")(partial(_cumulative, False))
operator("CumProd")(partial(_cumulative, True))


@operator("OneHot")
def one_hot(indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    count = integer(cast(depth, I64), "the depth")
    off, on = split(reshape(values, [-1]), 0, (1, 1))
    indices = cast(indices, I64)
    indices = where(less(indices, 0), add(indices, count), indices)
    return indexing.one_hot(indices, count, axis, on, off)


@operator("Hardmax", since=13)
def hardmax(x: Value, *, axis: int = -1) -> Value:
    winners = arg_extreme(x, axis, I64, least=False, keep=True)
    return cast(equal(winners, iota(x.shape, resolve_axis(axis, x.type.rank))), x.type.dtype)


@operator("Hardmax")
def flattening_hardmax(x: Value, *, axis: int = 1) -> Value:
    return reshape(hardmax(flatten(x, axis)), x.shape)


def _diagonals(x: Value) -> Value:
    """Returns how far each element of a matrix lies above the main diagonal."""
    require(x.type.rank >= 2, f"{x.type} is no matrix")
    return subtract(iota(x.shape[-2:], 1), iota(x.shape[-2:], 0))


@operator("Trilu")
def triangle(x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    edge = scalar(0, I64) if k is None else reshape(k, ())
    return where(at_most(edge, _diagonals(x)) if upper else at_most(_diagonals(x), edge), x, 0)


@operator("EyeLike")
def eye_like(x: Value, *, dtype: ElementName | None = None, k: int = 0) -> Value:
    require(x.type.rank == 2, f"{x.type} is no matrix")
    return convert(equal(_diagonals(x), k), x.type.dtype if dtype is None else element_type(dtype))
