"""Random numbers, computed from a key that is a hidden input which each run fills anew.

So these operators are pure functions like any other, and no pass folds or merges two that have
different keys.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

import numpy as np

from sartor.ir import Array, DType, Op, Shape, TensorType
from sartor.ops.base import require, require_kind

KEY = TensorType((3,), np.dtype(np.uint64))  # the model's seed, the run, and the draw in that run


def _generator(key: Array, seed: tuple[int, ...]) -> np.random.Generator:
    """Returns the generator for a key. An operator's own seed, if any, replaces the model's."""
    words = np.concatenate([np.array(seed, np.uint64), key[1:]]) if seed else key
    return np.random.Generator(np.random.PCG64(np.ascontiguousarray(words).view(np.uint32)))


class Distribution(Enum):
    UNIFORM = "uniform"  # from 0 up to, but not including, 1
    NORMAL = "normal"  # with mean 0 and deviation 1


@dataclass(frozen=True)
class Random(Op):
    """Draws a tensor of floats from a distribution."""

    distribution: Distribution
    shape: Shape
    dtype: DType
    seed: tuple[int, ...] = ()

    def infer(self, key: TensorType) -> TensorType:
        result = TensorType(self.shape, self.dtype)
        require_kind("f", result)
        return result

    def reference(self, key: Array) -> Array:
        generator = _generator(key, self.seed)
        drawn = np.float64 if self.dtype == np.float64 else np.float32
        if self.distribution is Distribution.NORMAL:
            return np.asarray(generator.standard_normal(self.shape, drawn))
        below_one = np.nextafter(self.dtype.type(1), self.dtype.type(0))
        return np.asarray(np.minimum(generator.random(self.shape, drawn), below_one))


@dataclass(frozen=True)
class Multinomial(Op):
    """Draws `count` classes for each row of logits, which are unnormalised log probabilities."""

    count: int
    dtype: DType
    seed: tuple[int, ...] = ()

    def infer(self, key: TensorType, logits: TensorType) -> TensorType:
        require_kind("f", logits)
        require(logits.rank == 2 and logits.shape[1] > 0, "it needs a row of classes for each draw")
        require(self.dtype.kind in "iu", f"classes cannot be {self.dtype}")
        return TensorType((logits.shape[0], self.count), self.dtype)

    def reference(self, key: Array, logits: Array) -> Array:
        usable = np.where(np.isfinite(logits), logits, -np.inf).astype(np.float64)
        totals = np.nan_to_num(np.exp(usable - usable.max(1, keepdims=True))).cumsum(1)
        points = _generator(key, self.seed).random((len(logits), self.count)) * totals[:, -1:]
        classes = [np.searchsorted(*each, "right") for each in zip(totals, points, strict=True)]
        return np.asarray(np.minimum(np.reshape(classes, points.shape), logits.shape[1] - 1))
