"""Rules that fold a layer into the weights, the bias or the padding of its neighbour.

A plain Mul, Add or Sub after a convolution or a matrix product is not folded. Files use those for
masks, epsilons and rounding, as in `(t - 3) * -1e38` or `t + 1e-8`, which hold only in the order
in which they are written. Fusion puts them in the layer's epilogue, at one instruction each.

New weights are recipes, so a second compilation finds their arrays in the back end.
"""

from __future__ import annotations

import math
import weakref
from collections import defaultdict
from dataclasses import replace

import numpy as np

from sartor.compiler.passes.driver import Driver
from sartor.compiler.passes.matching import contents, is_fixed
from sartor.ir import (
    Array,
    Constant,
    DType,
    Graph,
    Layer,
    SymDim,
    TensorType,
    Value,
    apply,
    apply_all,
    ceil_div,
)
from sartor.ir.symbolic import always_equal, is_empty, is_one, known_equal
from sartor.ops import BatchNorm, Cast, Concat, Conv, MatMul, Pad, PadMode, Pool, Pooling, Split
from sartor.ops.core.views import Movement
from sartor.ops.nn.linear import Convolution

# The largest weight must lie between these, both as it is and times each channel's multiplier.
# Float32 then has room above it for inputs of 1e29, and room below it for 24 bits of other weights.
_LEAST_WEIGHT, _MOST_WEIGHT = 2.0**-100, 2.0**30
# A folded layer sums the products and the mean together, so its rounding error grows with the mean.
# The mean and beta may be this large, in standard deviations and also in units of the result.
_MOST_SHIFT = 64
_BLOCK = 16  # a convolution takes about as long for fewer output channels as for this many
_LEAST_TERMS = 32  # in a sum. With fewer, taking the joint result apart costs more than is saved

_largest_weights: weakref.WeakKeyDictionary[Constant, float] = weakref.WeakKeyDictionary()


def _largest_weight(weights: Value) -> float:
    """Returns the largest magnitude among the weights.

    It is cached for as long as the model holds them, so that a second compilation reads none.
    To find that entry, it looks back through the casts and rearrangements that an importer folded.
    """
    while (layer := weights.folded_from) and len(layer.inputs) == 1:
        is_widening = isinstance(layer.op, Cast) and np.can_cast(
            layer.inputs[0].type.dtype, weights.type.dtype
        )
        rearranges = (
            isinstance(layer.op, Movement) and layer.inputs[0].type.size == weights.type.size
        )
        if not (is_widening or rearranges):
            break
        (weights,) = layer.inputs
    assert weights.constant is not None
    if (largest := _largest_weights.get(weights.constant)) is None:
        array = contents(weights)
        largest = max(float(array.max(initial=0)), -float(array.min(initial=0)))
        _largest_weights[weights.constant] = largest
    return largest


def _is_safe_to_fold(norm: BatchNorm, statistics: list[Value], linear: Layer) -> bool:
    """Whether the folded layer keeps the range and accuracy of the two. Any NaN says no."""
    _, weights, *bias = linear.inputs
    mean, variance, beta, gamma = (contents(each).astype(np.float64) for each in statistics)
    with np.errstate(all="ignore"):
        deviation = np.sqrt(variance + norm.epsilon)
        shift = np.abs(mean - (contents(bias[0]) if bias else 0)) / deviation
        shifts = np.concatenate([shift, shift * np.abs(gamma), np.abs(beta)])
        multipliers = np.append(np.abs(gamma / deviation), 1)
        largest = _largest_weight(weights) * multipliers[multipliers != 0]
    in_range = np.all((largest >= _LEAST_WEIGHT) & (largest <= _MOST_WEIGHT))
    return bool(in_range and np.all(shifts <= _MOST_SHIFT))


def _new_bias(
    multiplier: Array, mean: Array, beta: Array, dtype: DType, bias: Array | int
) -> Array:
    return np.asarray((bias - mean.astype(np.float64)) * multiplier + beta, dtype)


def fold_batch_norm(graph: Graph, layer: Layer) -> Value | None:
    """Folds a batch normalization into the weights and the bias of the layer before it."""
    if not isinstance(norm := layer.op, BatchNorm):
        return None
    x, *statistics = layer.inputs
    if (linear := x.producer) is None or not isinstance(linear.op, Convolution | MatMul):
        return None
    channels, dtype = x.shape[-1], x.type.dtype
    if (
        graph.sole_use(x) is not layer
        or norm.axis != x.type.rank - 1
        or isinstance(channels, SymDim)
    ):
        return None
    source, weights, *bias = linear.inputs
    if dtype == np.float16 or not all(map(is_fixed, (weights, *bias, *statistics))):
        return None
    if not _is_safe_to_fold(norm, statistics, linear):
        return None
    mean, variance, beta, gamma = (each.constant for each in statistics)
    assert variance is not None
    assert gamma is not None
    multiplier = norm.multiplier(variance, gamma, dtype)
    scaled = Constant.derived(np.multiply, weights.constant, multiplier)
    shifted = Constant.derived(
        _new_bias, multiplier, mean, beta, dtype, bias[0].constant if bias else 0
    )
    return apply(
        linear.op,
        source,
        Value(weights.type, weights.name, scaled),
        Value(TensorType((channels,), dtype), constant=shifted),
        name=linear.name,
    )


def fold_padding(graph: Graph, layer: Layer) -> Value | None:
    """Folds a Pad with zeros into the padding of the convolution or mean pool that reads it.

    A pool qualifies only if its mean already divides by all the cells that it covers.
    """
    op = layer.op
    if not isinstance(op, Conv | Pool) or op.sliding.ceiling:
        return None
    padded, *rest = layer.inputs
    if padded.producer is None or not isinstance(pad := padded.producer.op, Pad):
        return None
    (x,), (batch, *spatial, channels) = padded.producer.inputs, pad.padding
    zeros = pad.mode is PadMode.CONSTANT and pad.value == op.zero_point
    if not zeros or not always_equal((*batch, *channels), (0,) * 4) or is_empty(x.shape):
        return None
    if isinstance(op, Pool):
        counts_all = op.count_padding or set(op.sliding.padding) == {(0, 0)}
        if op.pooling is Pooling.MAX or not counts_all:
            return None
        op = replace(op, count_padding=True)
    pairs = zip(spatial, op.sliding.padding, strict=True)
    padding = tuple((outer[0] + own[0], outer[1] + own[1]) for outer, own in pairs)
    return apply(replace(op, sliding=replace(op.sliding, padding=padding)), x, *rest)


def merge_narrow_convolutions(driver: Driver) -> None:
    """Joins convolutions of one input that have few channels each, such as a detector's heads.

    Alone, each would fill only a part of a kernel's vectors, and would read the whole input.
    """
    siblings = defaultdict(list)
    for layer in filter(_is_narrow, driver.graph.layers()):
        x, weights, *bias = layer.inputs
        siblings[x, weights.shape[:-1], len(bias)].append(layer)
    for first, *others in siblings.values():
        group = [first, *(each for each in others if known_equal(each.op, first.op))]
        channels = [each.output.shape[-1] for each in group]
        if ceil_div(sum(channels), _BLOCK) >= sum(ceil_div(each, _BLOCK) for each in channels):
            continue
        operands = zip(*(each.inputs[1:] for each in group), strict=True)
        joined = [apply(Concat(parts[0].type.rank - 1), *parts) for parts in operands]
        whole = apply(first.op, first.inputs[0], *joined, name=first.name)
        parts = apply_all(Split.along(whole.shape, whole.type.rank - 1, channels), whole)
        for layer, part in zip(group, parts, strict=True):
            driver.replace(layer, part, merge_narrow_convolutions.__name__)


def _is_narrow(layer: Layer) -> bool:
    if not isinstance(layer.op, Conv) or not is_one(layer.op.groups):
        return False
    _, weights, *bias = layer.inputs
    if layer.output.type.dtype != np.float32 or not all(map(is_fixed, (weights, *bias))):
        return False
    *terms, channels = weights.shape
    return math.prod(terms) >= _LEAST_TERMS and channels < 2 * _BLOCK and channels % _BLOCK > 0


RULES = (fold_batch_norm, fold_padding)
