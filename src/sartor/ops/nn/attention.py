"""Scaled dot-product attention."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from sartor.ir import Array, DType, Op, TensorType, Value, apply, apply_all, constant, is_one
from sartor.ops.base import require, require_kind, require_same_dtype, widened
from sartor.ops.core.elementwise import Binary, BinaryFunction, Select, Unary, UnaryFunction
from sartor.ops.core.sizes import Range
from sartor.ops.core.views import Reshape, Split, Transpose
from sartor.ops.nn.linear import MatMul
from sartor.ops.nn.normalization import Softmax

T = TypeVar("T")


@dataclass(frozen=True)
class Masks(Generic[T]):
    """The optional inputs of an `Attention`, which their types tell apart.

    Each has the axes batch, heads and queries, any of which may be broadcast, and then one more.
    """

    visible: T | None  # booleans for the keys. The score of a key that is not visible is `fill`
    bias: T | None  # floats for the keys, which are then added to the scores
    spans: T | None  # two int32s: the first key that the query sees, and the one after its last

    @staticmethod
    def of(masks: Sequence[T], kinds: Sequence[str]) -> Masks[T]:
        """Sorts the inputs by the NumPy kinds of their types."""
        by_kind = dict(zip(kinds, masks, strict=True))
        return Masks(*map(by_kind.get, "bfi"))


@dataclass(frozen=True)
class Attention(Op):
    """Computes softmax(scale * queries @ transposed keys) @ values, under optional `Masks`.

    The first three inputs have the axes batch, heads, tokens and features. If the keys and values
    have fewer heads, each serves a group of consecutive heads of queries.

    A key outside its query's span has the score -inf. Its value may be left unread, so the result
    is undefined if that value is not finite. The other masks have no such exception.
    """

    scale: float = 1.0
    softcap: float = 0.0  # unless it is 0, a scaled score s becomes softcap * tanh(s / softcap)
    fill: float = -math.inf
    # Whether weights of NaN become 0. A query's weights are NaN if all its scores are -inf.
    zeroes_nan: bool = False

    def infer(
        self, queries: TensorType, keys: TensorType, values: TensorType, *masks: TensorType
    ) -> TensorType:
        require_kind("f", queries, keys, values)
        require_same_dtype(queries, keys, values)
        ranks = {each.rank for each in (queries, keys, values, *masks)}
        require(ranks == {4}, "its inputs must have a rank of 4")
        batch, heads, length, depth = queries.shape
        require(keys.shape[:3] == values.shape[:3], "there must be a value for each key")
        require(keys.shape[0] == batch, "the queries and the keys differ in batch size")
        require(keys.shape[3] == depth, f"queries of {depth} meet keys of {keys.shape[3]}")
        groups = keys.shape[1]
        require(groups > 0 and heads % groups == 0, f"{heads} heads do not make {groups} groups")
        kinds = [each.dtype.kind for each in masks]
        require(len(set(kinds)) == len(kinds), "it has two masks of one kind")
        for mask in masks:
            require_kind("bfi", mask)
            is_spans = mask.dtype.kind == "i"
            wanted: DType = np.dtype(np.int32) if is_spans else queries.dtype
            require(mask.dtype in (bool, wanted), f"a mask cannot be {mask.dtype}")
            sizes = zip(mask.shape, (batch, heads, length), strict=False)
            fits = all(is_one(size) or size == whole for size, whole in sizes)
            fits = fits and mask.shape[3] == (2 if is_spans else keys.shape[2])
            require(fits, f"a mask of shape {list(mask.shape)} does not fit the scores")
        return queries.with_shape((batch, heads, length, values.shape[3]))

    def reference(self, queries: Array, keys: Array, values: Array, *given: Array) -> Array:
        masks = Masks.of(given, [each.dtype.kind for each in given])
        keys, values = (x.repeat(queries.shape[1] // x.shape[1], 1) for x in (keys, values))
        # The scores are rounded as a kernel's are, since a vast bias swallows them.
        rounded = np.promote_types(queries.dtype, np.float32)
        scores = self.scale * (widened(queries) @ widened(keys).swapaxes(2, 3))
        if self.softcap:
            scores = self.softcap * np.tanh(scores / self.softcap)
        if masks.visible is not None:
            scores = np.where(masks.visible, scores, self.fill)
        if masks.bias is not None:
            scores = (scores + masks.bias).astype(rounded)
        if masks.spans is not None:
            places = np.arange(keys.shape[2])
            inside = (masks.spans[..., :1] <= places) & (places < masks.spans[..., 1:])
            scores = np.where(inside, scores, -np.inf)
        weights = Softmax(3).reference(scores)
        if self.zeroes_nan:
            weights = np.where(np.isnan(weights), 0, weights)
        return np.asarray(weights @ widened(values))

    def spelled_out(self, queries: Value, keys: Value, values: Value, *given: Value) -> Value:
        """Builds the same result from two matrix products and a softmax."""
        result = self.infer(*(each.type for each in (queries, keys, values, *given)))
        masks = Masks.of(given, [each.type.dtype.kind for each in given])
        groups, count = keys.shape[1:3]

        def grouped(x: Value) -> Value:
            """Splits the heads into groups, so that keys and values broadcast over each group."""
            parts = (1, 1) if is_one(x.shape[1]) else (groups, x.shape[1] // groups)
            return apply(Reshape((x.shape[0], *parts, *x.shape[2:])), x)

        def number(x: float) -> Value:
            return constant(np.array(x, result.dtype))

        def binary(function: BinaryFunction, a: Value, b: Value) -> Value:
            return apply(Binary(function), a, b)

        transposed = apply(Transpose((0, 1, 2, 4, 3)), grouped(keys))
        scores = apply(MatMul(), grouped(queries), transposed)
        scores = binary(BinaryFunction.MUL, scores, number(self.scale / (self.softcap or 1)))
        if self.softcap:
            capped = apply(Unary(UnaryFunction.TANH), scores)
            scores = binary(BinaryFunction.MUL, capped, number(self.softcap))
        if masks.visible:
            scores = apply(Select(), grouped(masks.visible), scores, number(self.fill))
        if masks.bias:
            scores = binary(BinaryFunction.ADD, scores, grouped(masks.bias))
        if masks.spans:
            spans = grouped(masks.spans)
            first, stop = apply_all(Split.along(spans.shape, 4, (1, 1)), spans)
            places = apply(Range(0, 1, count, spans.type.dtype))
            inside = binary(
                BinaryFunction.AND,
                binary(BinaryFunction.LESS_EQUAL, first, places),
                binary(BinaryFunction.LESS, places, stop),
            )
            scores = apply(Select(), inside, scores, number(-math.inf))
        weights = apply(Softmax(4), scores)
        if self.zeroes_nan:
            is_number = binary(BinaryFunction.EQUAL, weights, weights)
            weights = apply(Select(), is_number, weights, number(0))
        return apply(Reshape(result.shape), apply(MatMul(), weights, grouped(values)))
