"""Rules that fold a layer into the weights, the bias or the padding of its neighbour.

New weights are recipes. No rule here reads one, so a second specialisation makes the same recipes
and finds their arrays in the back end.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from sartor.ir import Array, Constant, DType, Graph, Layer, Open, TensorType, Value, apply
from sartor.ops import BatchNorm, Binary, BinaryFunction, Conv, MatMul, Pad, PadMode, Pool, Pooling
from sartor.ops.linear import Convolution
from sartor.passes.matching import is_fixed, sole_variable

_ZERO, _ONE, _MINUS_ONE = (Constant.of(np.array(each, np.float32)) for each in (0, 1, -1))


@dataclass(frozen=True)
class _Affine:
    """x * scale + offset. Each has one element, or one for each index of the last axis."""

    scale: Constant = _ONE
    offset: Constant = _ZERO


def _affine(layer: Layer, x: Value) -> _Affine | None:
    """What the layer does to `x`, if that is all."""
    others = [value for value in layer.inputs if value is not x]
    constants = [value.constant for value in others if value.constant and is_fixed(value)]
    if len(constants) != len(layer.inputs) - 1 or x.type != layer.outputs[0].type:
        return None
    first = layer.inputs[0] is x
    match layer.op:
        case BatchNorm(axis=axis) as norm if first and axis == x.type.rank - 1:
            return _Affine(*norm.combined(constants))
        case Binary(function) if set(others[0].shape[:-1]) <= {1}:
            (c,) = constants
            subtraction = (
                _Affine(offset=Constant.derived(np.negative, c))
                if first
                else _Affine(_MINUS_ONE, c)
            )
            return {
                BinaryFunction.MUL: _Affine(scale=c),
                BinaryFunction.ADD: _Affine(offset=c),
                BinaryFunction.SUB: subtraction,
            }.get(function)
    return None


def _scaled_weights(weights: Array, scale: Array) -> Array:
    product = np.multiply(
        weights, scale.ravel(), dtype=np.float32 if weights.itemsize < 4 else None
    )
    return np.asarray(product, weights.dtype)


def _new_bias(bias: Array, scale: Array, offset: Array, channels: int, dtype: DType) -> Array:
    total = bias.astype(np.float64) * scale.ravel() + offset.ravel()
    return np.broadcast_to(total, (channels,)).astype(dtype)


def fold_affine(graph: Graph, layer: Layer) -> Value | None:
    """Scaling and shifting each channel of a convolution or a matrix product."""
    x = sole_variable(layer)
    if (
        x is None
        or (linear := x.producer) is None
        or not isinstance(linear.op, Convolution | MatMul)
    ):
        return None
    channels, dtype = x.shape[-1], x.type.dtype
    if graph.sole_use(x) is not layer or dtype.kind != "f" or isinstance(channels, Open):
        return None
    source, weights, *bias = linear.inputs
    if not all(map(is_fixed, bias)) or (affine := _affine(layer, x)) is None:
        return None
    if affine.scale != _ONE:
        if not is_fixed(weights):
            return None
        scaled = Constant.derived(_scaled_weights, weights.constant, affine.scale)
        weights = Value(weights.type, weights.name, scaled)
    if bias or affine.offset != _ZERO:
        old = bias[0].constant if bias else _ZERO
        new = Constant.derived(_new_bias, old, affine.scale, affine.offset, channels, dtype)
        bias = [Value(TensorType((channels,), dtype), constant=new)]
    return apply(linear.op, source, weights, *bias, name=linear.name)


def fold_padding(graph: Graph, layer: Layer) -> Value | None:
    """Zeros around an image, into a convolution or into a mean that divides by all it covers."""
    op = layer.op
    if not isinstance(op, Conv | Pool) or op.sliding.ceiling:
        return None
    padded, *rest = layer.inputs
    if padded.producer is None or not isinstance(pad := padded.producer.op, Pad):
        return None
    (x,), (batch, *spatial, channels) = padded.producer.inputs, pad.padding
    zeros = pad.mode is PadMode.CONSTANT and pad.value == op.zero_point
    if not zeros or not batch == channels == (0, 0) or x.type.size == 0:
        return None
    if isinstance(op, Pool):
        counts_all = op.count_padding or set(op.sliding.padding) == {(0, 0)}
        if op.pooling is Pooling.MAX or not counts_all:
            return None
        op = replace(op, count_padding=True)
    pairs = zip(spatial, op.sliding.padding, strict=True)
    padding = tuple((outer[0] + own[0], outer[1] + own[1]) for outer, own in pairs)
    return apply(replace(op, sliding=replace(op.sliding, padding=padding)), x, *rest)


RULES = (fold_affine, fold_padding)
