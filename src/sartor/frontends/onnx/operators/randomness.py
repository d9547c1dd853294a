"""Operators that draw random numbers."""

from __future__ import annotations

import numpy as np

from sartor import ops
from sartor.frontends.importer.compose.arithmetic import binary, with_number
from sartor.frontends.importer.compose.operands import number, scalar
from sartor.frontends.importer.compose.shapes import broadcast, reshape
from sartor.frontends.importer.nodes import Integers, Node, TypeName
from sartor.frontends.onnx.registry import operator
from sartor.ir import DType, Shape, Value, apply
from sartor.ops.base import require, require_kind
from sartor.ops.core.randomness import Distribution, Multinomial, Random

_FLOAT32 = np.dtype(np.float32)


def _dtype(name: TypeName | None, default: DType) -> DType:
    return default if name is None else np.dtype(name)


def _seed(seed: float | None) -> tuple[int, ...]:
    """Returns the bits of ONNX's seed, which is a float, or nothing if the node has no seed."""
    return () if seed is None else (int(np.float64(seed).view(np.uint64)),)


def _scaled(x: Value, scale: float, offset: float) -> Value:
    return with_number(
        ops.BinaryFunction.ADD, with_number(ops.BinaryFunction.MUL, x, scale), offset
    )


@operator("RandomNormal")
@operator("RandomNormalLike")
def normal(
    like: Value | None = None,
    *,
    random_key: Value,
    shape: Integers = (),
    dtype: TypeName | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Value:
    return _scaled(_drawn(Distribution.NORMAL, random_key, like, shape, dtype, seed), scale, mean)


@operator("RandomUniform")
@operator("RandomUniformLike")
def uniform(
    like: Value | None = None,
    *,
    random_key: Value,
    shape: Integers = (),
    dtype: TypeName | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Value:
    drawn = _drawn(Distribution.UNIFORM, random_key, like, shape, dtype, seed)
    return _scaled(drawn, high - low, low)


def _drawn(
    distribution: Distribution,
    key: Value,
    like: Value | None,
    shape: Integers,
    dtype: TypeName | None,
    seed: float | None,
) -> Value:
    """Draws a tensor with the shape of `like`, or with `shape` if there is no `like`."""
    shape, default = (shape, _FLOAT32) if like is None else (like.shape, like.type.dtype)
    return apply(Random(distribution, shape, _dtype(dtype, default), _seed(seed)), key)


@operator("Bernoulli")
def bernoulli(
    chances: Value, *, random_key: Value, dtype: TypeName | None = None, seed: float | None = None
) -> Value:
    hits = _trials(random_key, chances.shape, chances, seed)
    return apply(ops.Cast(_dtype(dtype, chances.type.dtype)), hits)


def _trials(key: Value, shape: Shape, chances: Value, seed: float | None) -> Value:
    """Draws booleans that are true with these chances. Float16 would be too coarse to draw in."""
    require_kind("f", chances.type)
    dtype = np.promote_types(chances.type.dtype, _FLOAT32)
    drawn = apply(Random(Distribution.UNIFORM, shape, dtype, _seed(seed)), key)
    return binary(ops.BinaryFunction.LESS, drawn, apply(ops.Cast(dtype), chances))


@operator("Dropout", ignores=["ratio"])
def dropout(
    x: Value,
    ratio: Value | None = None,
    training: Value | None = None,
    *,
    node: Node,
    random_key: Value,
    seed: int | None = None,
) -> list[Value]:
    """In training mode it zeroes elements at random, and scales the others to keep the mean."""
    if training is None or not number(training, "training_mode"):
        mask = scalar(1, np.dtype(bool) if node.version >= 10 else x.type.dtype)
        return [x, broadcast(mask, x.shape)]
    ratio = ratio or scalar(0.5, _FLOAT32)
    require(ratio.type.size == 1, f"the ratio must be one number, not {ratio.type}")
    share = binary(ops.BinaryFunction.SUB, scalar(1, ratio.type.dtype), reshape(ratio, ()))
    mask = _trials(random_key, x.shape, share, seed)
    kept = binary(ops.BinaryFunction.MUL, x, apply(ops.Cast(x.type.dtype), mask))
    return [binary(ops.BinaryFunction.DIV, kept, apply(ops.Cast(x.type.dtype), share)), mask]


@operator("Multinomial")
def multinomial(
    logits: Value,
    *,
    random_key: Value,
    dtype: TypeName | None = None,
    sample_size: int = 1,
    seed: float | None = None,
) -> Value:
    op = Multinomial(sample_size, _dtype(dtype, np.dtype(np.int32)), _seed(seed))
    return apply(op, random_key, logits)
