"""Rules that rewrite 3-D convolutions and pools as 2-D ones, which is all that kernels can do.

Each takes off the first spatial axis, so with more axes it applies again. A *slice* is the part of
a tensor at one index of that axis.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sartor.ir import Graph, Layer, Shape, Value, apply, ceil_div, constant
from sartor.ir.symbolic import same_size, size_max
from sartor.kernels.primitives import WindowAxis
from sartor.ops import (
    Broadcast,
    Concat,
    Conv,
    ConvTranspose,
    Pad,
    Pool,
    Pooling,
    Region,
    Relabel,
    Reshape,
    Sliding,
    Split,
    Transpose,
)
from sartor.ops.nn.linear import Convolution
from sartor.ops.nn.sliding import StridePhase, phases


def _part(sliding: Sliding, axes: slice) -> Sliding:
    parts = (sliding.strides[axes], sliding.dilations[axes], sliding.padding[axes])
    return Sliding(*parts, sliding.ceiling)


def _reshaped(x: Value, *shape: int) -> Value:
    return apply(Reshape(shape), x)


def _without_quantization(x: Value) -> Value:
    """Returns the same integers without their quantization."""
    return x if x.type.quantization is None else apply(Relabel(None), x)


def _strided_slice(x: Value, axis: int, first: int, count: int, step: int) -> Value:
    """Returns `count` indices of `x` along `axis`, from `first` on and `step` apart."""

    def along(usual: Shape, number: int) -> Shape:
        return (*usual[:axis], number, *usual[axis + 1 :])

    rank = x.type.rank
    region = Region(along((0,) * rank, first), along(x.shape, count), along((1,) * rank, step))
    return apply(Split((region,)), x)


def _by_slices(
    op: Convolution, window_axis: WindowAxis, count: int, inputs: Sequence[Value]
) -> Value:
    """Computes `count` slices of output, for a plain window along the first spatial axis.

    The input slices under one window are laid side by side as channels, and the output slices
    become images of the batch. What remains is one convolution with one spatial axis fewer.
    """
    x, weights, *bias = inputs
    images, size, *others, channels = x.shape
    beyond = size_max(window_axis.start(count - 1) + window_axis.span - size, 0)
    if not same_size(window_axis.padding + beyond, 0):
        margins = ((0, 0), (window_axis.padding, beyond), *[(0, 0)] * (len(others) + 1))
        x = apply(Pad(margins, value=op.zero_point), x)
    x = _reshaped(x, *x.shape[:-1], op.groups, channels // op.groups)
    seen = [
        _strided_slice(x, 1, tap * window_axis.dilation, count, window_axis.stride)
        for tap in range(window_axis.taps)
    ]
    x = apply(Concat(x.type.rank - 1), *seen)
    x = _reshaped(x, images * count, *others, window_axis.taps * channels)

    _, *taps, depth, outputs = weights.shape
    weights = apply(Transpose((*range(1, len(taps) + 1), 0, len(taps) + 1, len(taps) + 2)), weights)
    weights = _reshaped(weights, *taps, window_axis.taps * depth, outputs)
    result = apply(replace(op, sliding=_part(op.sliding, slice(1, None))), x, weights, *bias)
    return _reshaped(result, images, count, *result.shape[1:])


def slice_convolution(graph: Graph, layer: Layer) -> Value | None:
    """Takes the first spatial axis off a convolution. A transposed one goes phase by phase."""
    op = layer.op
    if not isinstance(op, Convolution) or len(op.sliding.strides) < 3:
        return None
    x, weights, *bias = map(_without_quantization, layer.inputs)
    window_axis, output = op.sliding.window_axes(weights.shape[:-2])[0], layer.output
    images, size, *others = output.shape
    if isinstance(op, Conv):
        return _by_slices(op, window_axis, size, [x, weights, *bias])
    assert isinstance(op, ConvTranspose)
    count = ceil_div(size, window_axis.stride)

    def of_phase(phase: StridePhase) -> Value:
        shape = (images, count, 1, *others)
        if not phase.window_axis.taps:
            filling = bias[0] if bias else constant(np.zeros((), output.type.dtype))
            return apply(Broadcast(shape), filling)
        source = _strided_slice(x, 1, phase.skipped, x.shape[1] - phase.skipped, 1)
        taps = _strided_slice(weights, 0, phase.tap, phase.window_axis.taps, phase.tap_step)
        return _reshaped(_by_slices(op, phase.window_axis, count, [source, taps, *bias]), *shape)

    interleaved = apply(Concat(2), *map(of_phase, phases(window_axis, x.shape[1], size)))
    return _strided_slice(
        _reshaped(interleaved, images, count * interleaved.shape[2], *others), 1, 0, size, 1
    )


def separate_pool(graph: Graph, layer: Layer) -> Value | None:
    """Pools within each slice, and then across the slices.

    It declines a mean of integers, which would be rounded twice.
    """
    op = layer.op
    if not isinstance(op, Pool) or len(op.window) < 3:
        return None
    (x,), output = layer.inputs, layer.output
    if op.pooling is not Pooling.MAX and x.type.dtype.kind != "f":
        return None
    images, size, *others = x.shape
    within = replace(op, window=op.window[1:], sliding=_part(op.sliding, slice(1, None)))
    across = replace(op, window=op.window[:1], sliding=_part(op.sliding, slice(1)))
    slices = apply(within, _reshaped(x, images * size, *others))
    pooled = apply(across, _reshaped(slices, images, size, math.prod(output.shape[2:])))
    return _reshaped(pooled, *output.shape)


RULES = (slice_convolution, separate_pool)
