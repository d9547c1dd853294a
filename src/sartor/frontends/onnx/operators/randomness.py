"""Operators that draw random numbers."""

from __future__ import annotations

import numpy as np

from sartor import ops
from sartor.frontends.importer.compose.operands import scalar
from sartor.frontends.importer.nodes import Integers, TypeName
from sartor.frontends.onnx.registry import operator
from sartor.ir import DType, Value, apply
from sartor.ops.core.randomness import Distribution, Multinomial, Random

_FLOAT32 = np.dtype(np.float32)


def _dtype(name: TypeName | None, default: DType) -> DType:
    return default if name is None else np.dtype(name)


def _seed(seed: float | None) -> tuple[int, ...]:
    """Returns the bits of ONNX's seed, which is a float, or nothing if the node has no seed."""
    return () if seed is None else (int(np.float64(seed).view(np.uint64)),)


def _binary(function: ops.BinaryFunction, x: Value, number: float) -> Value:
    return apply(ops.Binary(function), x, scalar(number, x.type.dtype))


def _scaled(x: Value, scale: float, offset: float) -> Value:
    return _binary(ops.BinaryFunction.ADD, _binary(ops.BinaryFunction.MUL, x, scale), offset)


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
    drawn = _drawn(Distribution.UNIFORM, random_key, chances, (), None, seed)
    hits = apply(ops.Binary(ops.BinaryFunction.LESS), drawn, chances)
    return apply(ops.Cast(_dtype(dtype, chances.type.dtype)), hits)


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
