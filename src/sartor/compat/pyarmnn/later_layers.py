"""The layers that came after PyArmNN 20.08, in the form of those in `layers`."""

from __future__ import annotations

from typing import Any

import numpy as np

from sartor import Quantization, Tensor
from sartor.compat.pyarmnn import constants as c
from sartor.compat.pyarmnn.errors import require
from sartor.compat.pyarmnn.layers import Call, Conversion, _sizes, _weights_for, pooled


def _volume(call: Call, x: Tensor) -> dict[str, Any]:
    """How a window moves in three dimensions."""
    _sizes(x, 5)
    d = call.descriptor
    return {
        "stride": (d.m_StrideZ, *call.stride),
        "padding": [(d.m_PadFront, d.m_PadBack), *call.padding],
        "layout": call.choice("m_DataLayout", ("NHWC", "NCHW"), c.DataLayout_NDHWC),
    }


def _convolution(call: Call, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    """In either layout the weights are depth, height, width, inputs, outputs."""
    d, movement = call.descriptor, _volume(call, x)
    order = (4, 0, 1, 2, 3) if movement["layout"] == "NHWC" else (4, 3, 0, 1, 2)
    return call.net.conv(
        x,
        *_weights_for(call, x, call.net.transpose(weights, order), bias),
        dilation=(d.m_DilationZ, d.m_DilationY, d.m_DilationX),
        quantization=call.quantization(x),
        **movement,
    )


def _pooling(call: Call, x: Tensor) -> Tensor:
    d = call.descriptor
    return pooled(call, x, (d.m_PoolDepth, d.m_PoolHeight, d.m_PoolWidth), **_volume(call, x))


def _batch_matmul(call: Call, a: Tensor, b: Tensor) -> Tensor:
    """In a layout with channels last, the matrices lie on the two axes before the channels."""
    net, d = call.net, call.descriptor
    require(not (d.m_AdjointX or d.m_AdjointY), "Sartor has no adjugate matrices")
    lasts = {call.choice(f"m_DataLayout{side}", (False, True, True, False), 1) for side in "XY"}
    require(len(lasts) == 1, "both inputs must have their channels first, or both last")
    (last,) = lasts

    def reordered(x: Tensor, *ending: int) -> Tensor:
        require(len(x.shape) >= len(ending), f"an input needs a rank of {len(ending)} or more")
        return net.transpose(x, (*range(len(x.shape) - len(ending)), *ending))

    def matrices(x: Tensor, transposed: bool) -> Tensor:
        x = reordered(x, -1, -3, -2) if last else x
        return reordered(x, -1, -2) if transposed else reordered(x, -2, -1)

    left, right = matrices(a, d.m_TransposeX), matrices(b, d.m_TransposeY)
    right, _ = _weights_for(call, left, right, None)
    product = net.matmul(left, right, quantization=call.quantization(a))
    return reordered(product, -2, -1, -3) if last else product


def _reverse(call: Call, x: Tensor, axes: Tensor) -> Tensor:
    """The axes are a tensor, which may be an input of the network."""
    net, rank = call.net, len(x.shape)
    for axis in range(rank):
        named = net.reduce("max", net.binary("equal", axes % rank, axis))
        x = net.select(named, net.reverse(x, axis), x)
    return x


def _scatter(call: Call, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """Without `m_InputEnabled` the first input is a shape, for which the declared one stands."""
    net, d = call.net, call.descriptor
    require(not d.m_AxisEnabled, "Arm NN does not define m_AxisEnabled")
    combine = call.choice("m_Function", (None, "sum", "sum", "max", "min", "product"))
    if not d.m_InputEnabled:
        x = net.broadcast(net.constant(0, updates.dtype), tuple(call.output.GetShape()))
    updates = -updates if d.m_Function == c.ScatterNdFunction_Sub else updates
    return net.scatter(x, indices, updates, combine=combine)


def _cast(call: Call, x: Tensor) -> Tensor:
    """Of the stored values: scales and offsets count for nothing."""
    net, wanted = call.net, call.output._quantization
    if wanted is None:
        return net.cast(x, call.output._dtype)
    steps = net.quantize(net.cast(x, np.float32), Quantization((1,), (0,)), call.output._dtype)
    return (net.dequantize(steps) - wanted.zero_point[0]) * wanted.scale[0]


def _reduce(call: Call, x: Tensor) -> Tensor:
    function = call.choice("m_ReduceOperation", ("sum", "max", "mean", "min", "product"))
    d = call.descriptor
    return call.net.reduce(function, x, d.m_vAxis or None, keepdims=d.m_KeepDims)


def _chosen_binary(*functions: str) -> Conversion:
    return lambda call, a, b: call.net.binary(call.choice("m_Operation", functions), a, b)


ON_STORED_VALUES: dict[str, Conversion] = {
    "BatchMatMul": _batch_matmul,
    "BroadcastTo": lambda call, x: call.net.broadcast(x, tuple(call.descriptor.m_BroadcastToShape)),
    "Cast": _cast,
    "ChannelShuffle": lambda call, x: call.net.channel_shuffle(
        x, call.descriptor.m_NumGroups, call.descriptor.m_Axis
    ),
    "Convolution3d": _convolution,
    "GatherNd": lambda call, x, indices: call.net.gather_nd(x, indices),
    "Pooling3d": _pooling,
    "ReverseV2": _reverse,
    "Shape": lambda call, x: call.net.shape(x, np.int32),
    "Tile": lambda call, x: call.net.tile(x, call.descriptor.m_Multiples),
    "Transpose": lambda call, x: call.net.transpose(x, list(call.descriptor.m_DimMappings)),
}

LAYERS: dict[str, Conversion] = ON_STORED_VALUES | {
    "ElementwiseBinary": _chosen_binary(
        "add", "div", "max", "min", "mul", "sub", "squared_difference", "pow"
    ),
    "LogicalBinary": _chosen_binary("and", "or"),
    "Reduce": _reduce,
    "ScatterNd": _scatter,
}
