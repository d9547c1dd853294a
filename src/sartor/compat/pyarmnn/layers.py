"""Each of Arm NN's layers, as calls of a `sartor.Network`.

A function takes the layer's inputs and then its constants, and its results are converted to the
types that the script declared.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sartor import Network, Quantization, Tensor
from sartor.compat.pyarmnn import constants as c
from sartor.compat.pyarmnn.errors import require
from sartor.compat.pyarmnn.recurrent import lstm, lstm_of_rank, quantized_lstm
from sartor.compat.pyarmnn.tensors import TensorInfo


@dataclass(frozen=True)
class Call:
    net: Network
    descriptor: Any
    output: TensorInfo  # the first, as declared
    has_constants: bool

    def choice(self, field: str, choices: Sequence[Any], first: int = 0) -> Any:
        """What an enumerated field means, given the meanings in the order of its constants."""
        value = getattr(self.descriptor, field)
        require(0 <= value - first < len(choices), f"{field} cannot be {value}")
        return choices[value - first]

    @property
    def layout(self) -> Any:
        return self.choice("m_DataLayout", ("NCHW", "NHWC"), c.DataLayout_NCHW)

    @property
    def stride(self) -> tuple[int, int]:
        return self.descriptor.m_StrideY, self.descriptor.m_StrideX

    @property
    def padding(self) -> list[tuple[int, int]]:
        d = self.descriptor
        return [(d.m_PadTop, d.m_PadBottom), (d.m_PadLeft, d.m_PadRight)]

    def quantization(self, x: Tensor) -> Quantization | None:
        """The output's, if it can come straight from a layer on `x`."""
        if x.quantization is None:
            return None
        require(x.dtype == self.output._dtype, "its input and its output differ in type")
        return self.output._quantization

    def nhwc(self, x: Tensor) -> Tensor:
        require(len(x.shape) == 4, f"a tensor of shape {list(x.shape)} must have rank 4")
        return self.net.transpose(x, (0, 2, 3, 1)) if self.layout == "NCHW" else x

    def laid_out(self, nhwc: Tensor) -> Tensor:
        return self.net.transpose(nhwc, (0, 3, 1, 2)) if self.layout == "NCHW" else nhwc


def _sizes(x: Tensor, rank: int | None = None) -> tuple[int, ...]:
    require(rank in (None, len(x.shape)), f"a tensor of shape {list(x.shape)} needs rank {rank}")
    return tuple(size for size in x.shape if isinstance(size, int))  # none is open


def _activation(call: Call, x: Tensor) -> Tensor:
    net, a, b = call.net, call.descriptor.m_A, call.descriptor.m_B
    functions: list[Callable[[], Tensor]] = [
        lambda: net.unary("sigmoid", x),
        lambda: a * net.unary("tanh", b * x),
        lambda: a * x + b,
        lambda: net.relu(x),
        lambda: net.clamp(x, min(a, b), a),
        lambda: net.unary("softplus", x),
        lambda: net.leaky_relu(x, a),
        lambda: abs(x),
        lambda: net.unary("sqrt", x),
        lambda: net.unary("square", x),
        lambda: net.elu(x, a),
        lambda: net.unary("hard_swish", x),
        lambda: net.unary("gelu", x),
    ]
    chosen: Callable[[], Tensor] = call.choice("m_Function", functions)
    return chosen()


def _unary(call: Call, x: Tensor) -> Tensor:
    functions = ("abs", "exp", "sqrt", "rsqrt", "neg", "not", "log", "sin", "ceil")
    return call.net.unary(call.choice("m_Operation", functions), x)


def _binary(function: Any) -> Callable[[Call, Tensor, Tensor], Tensor]:
    return lambda call, a, b: call.net.binary(function, a, b)


def _comparison(call: Call, a: Tensor, b: Tensor) -> Tensor:
    functions = ("equal", "greater", "greater_equal", "less", "less_equal", "not_equal")
    return call.net.binary(call.choice("m_Operation", functions), a, b)


def _arg_min_max(call: Call, x: Tensor) -> Tensor:
    find = call.net.argmax if call.choice("m_Function", (False, True)) else call.net.argmin
    return find(x, call.descriptor.m_Axis, dtype=np.int32)


def _mean(call: Call, x: Tensor) -> Tensor:
    d = call.descriptor
    return call.net.reduce("mean", x, d.m_Axis or None, keepdims=d.m_KeepDims)


def _softmax(log: bool) -> Callable[[Call, Tensor], Tensor]:
    return lambda call, x: call.net.softmax(
        x, call.descriptor.m_Axis, beta=call.descriptor.m_Beta, log=log
    )


def _batch_normalization(
    call: Call, x: Tensor, mean: Tensor, variance: Tensor, beta: Tensor, gamma: Tensor
) -> Tensor:
    eps, layout = call.descriptor.m_Eps, call.layout
    return call.net.batch_norm(
        x, mean=mean, variance=variance, gamma=gamma, beta=beta, epsilon=eps, layout=layout
    )


def _instance_normalization(call: Call, x: Tensor) -> Tensor:
    d = call.descriptor
    _sizes(x, 4)
    gamma, beta = (call.net.constant(each, np.float32) for each in (d.m_Gamma, d.m_Beta))
    return call.net.instance_norm(x, gamma=gamma, beta=beta, epsilon=d.m_Eps, layout=call.layout)


def _l2_normalization(call: Call, x: Tensor) -> Tensor:
    """A tensor of lower rank counts as one of rank 4 with leading ones."""
    net, shape, axis = call.net, _sizes(x), -3 if call.layout == "NCHW" else -1
    x = net.reshape(x, (1,) * (4 - len(shape)) + shape)
    return net.reshape(net.l2_norm(x, axis, epsilon=call.descriptor.m_Eps), shape)


def _normalization(call: Call, x: Tensor) -> Tensor:
    d = call.descriptor
    by_brightness = d.m_NormMethodType == c.NormalizationAlgorithmMethod_LocalBrightness
    require(by_brightness, "only the method LocalBrightness is defined")
    axes, factors = call.choice("m_NormChannelType", (3, (1, 2))), (d.m_K, d.m_Alpha, d.m_Beta)
    named = dict(zip(("bias", "alpha", "beta"), factors, strict=True))
    return call.laid_out(call.net.response_norm(call.nhwc(x), d.m_NormSize // 2, axes, **named))


def _pooling(call: Call, x: Tensor) -> Tensor:
    _sizes(x, 4)
    window = (call.descriptor.m_PoolHeight, call.descriptor.m_PoolWidth)
    return pooled(call, x, window, call.stride, call.padding, call.layout)


def pooled(
    call: Call, x: Tensor, window: Sequence[int], stride: Sequence[int], padding: Any, layout: Any
) -> Tensor:
    function = call.choice("m_PoolType", ("max", "average", "l2"))
    if not any(stride):
        return call.net.pool(function, x, layout=layout, quantization=call.quantization(x))
    return call.net.pool(
        function,
        x,
        window,
        stride=stride,
        padding=padding,
        ceiling=call.choice("m_OutputShapeRounding", (False, True)),
        count_padding=call.choice("m_PaddingMethod", (True, False)),
        layout=layout,
        quantization=call.quantization(x),
    )


def _convolution(
    call: Call, x: Tensor, weights: Tensor, bias: Tensor | None = None, groups: int = 1
) -> Tensor:
    _sizes(x, 4)
    return call.net.conv(
        x,
        *_weights_for(call, x, weights, bias),
        stride=call.stride,
        padding=call.padding,
        dilation=(call.descriptor.m_DilationY, call.descriptor.m_DilationX),
        groups=groups,
        layout=call.layout,
        quantization=call.quantization(x),
    )


def _weights_for(
    call: Call, x: Tensor, weights: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Float data takes the real values of quantized weights."""
    if x.quantization is not None or weights.quantization is None:
        return weights, bias
    return call.net.cast(call.net.dequantize(weights), x.dtype), bias


def _depthwise(call: Call, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    """In either layout the weights are multiplier, channels, height, width.

    As an input of the layer, which later releases make them, they are 1, height, width, outputs.
    """
    if not call.has_constants:
        filters = call.laid_out(call.net.transpose(weights, (3, 1, 2, 0)))
        return _convolution(call, x, filters, bias, _sizes(x, 4)[1 if call.layout == "NCHW" else 3])
    _, channels, height, width = _sizes(weights, 4)
    filters = call.net.reshape(call.net.transpose(weights, (1, 0, 2, 3)), (-1, height, width, 1))
    return _convolution(call, x, call.laid_out(filters), bias, channels)


def _transpose_convolution(
    call: Call, x: Tensor, weights: Tensor, bias: Tensor | None = None
) -> Tensor:
    _, *sizes, _ = _sizes(x := call.nhwc(x))
    _, *taps, _ = _sizes(weights := call.nhwc(weights))
    padding = call.padding
    require(min(map(min, padding)) >= 0, "the padding must not be negative")
    if call.descriptor.m_OutputShapeEnabled:
        shape = call.descriptor.m_OutputShape
        require(len(shape) == 4, "m_OutputShape must have 4 sizes")
        wanted = shape[2:] if call.layout == "NCHW" else shape[1:3]
        axes = zip(sizes, call.stride, taps, padding, wanted, strict=True)
        padding = [(a, (n - 1) * step + count - a - size) for n, step, count, (a, _), size in axes]
    result = call.net.conv_transpose(
        x,
        *_weights_for(call, x, weights, bias),
        stride=call.stride,
        padding=padding,
        quantization=call.quantization(x),
    )
    return call.laid_out(result)


def _fully_connected(call: Call, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    net = call.net
    _sizes(weights, 2)
    weights = net.transpose(weights, (1, 0)) if call.descriptor.m_TransposeWeightMatrix else weights
    rows = net.reshape(x, (_sizes(x)[0], -1))
    operands = _weights_for(call, x, weights, bias)
    return net.matmul(rows, *operands, quantization=call.quantization(x))


def _resize(call: Call, x: Tensor) -> Tensor:
    d, linear = call.descriptor, call.choice("m_Method", (True, False))
    _sizes(x, 4)
    require(not (d.m_AlignCorners and d.m_HalfPixelCenters), "corners and centres are both set")
    nearest: Any = "half_up" if d.m_AlignCorners else "floor"
    centres = "half_pixel" if linear else "tf_half_pixel_for_nn"
    coordinates: Any = centres if d.m_HalfPixelCenters else "asymmetric"
    return call.net.resize(
        x,
        (d.m_TargetHeight, d.m_TargetWidth),
        interpolation="linear" if linear else nearest,
        coordinates="align_corners" if d.m_AlignCorners else coordinates,
        layout=call.layout,
    )


def _splitter(call: Call, x: Tensor) -> list[Tensor]:
    return call.net.views(x, call.descriptor._origins, call.descriptor._sizes)


def _concat(call: Call, *inputs: Tensor) -> Tensor:
    """The origins decide the axis and the order."""
    require(inputs, "it has no inputs")
    views = sorted(zip(call.descriptor._origins, inputs, strict=True), key=lambda view: view[0])
    origins, parts = [origin for origin, _ in views], [part for _, part in views]
    axis = next((axis for axis, start in enumerate(origins[-1]) if start), 0)
    rank = call.descriptor.GetNumDimensions()
    starts = itertools.accumulate((_sizes(part, rank)[axis] for part in parts[:-1]), initial=0)
    in_a_row = [[start * (each == axis) for each in range(rank)] for start in starts]
    require(origins == in_a_row, "its views must follow each other along one dimension")
    return call.net.concat(parts, axis, quantization=call.quantization(parts[0]))


def _stack(call: Call, *inputs: Tensor) -> Tensor:
    require(inputs, "it has no inputs")
    return call.net.stack(inputs, call.descriptor.m_Axis, quantization=call.quantization(inputs[0]))


def _pad(call: Call, x: Tensor) -> Tensor:
    """Arm NN takes the value as it is stored."""
    value = call.descriptor.m_PadValue
    mode = call.choice("m_PaddingMode", ("constant", "reflect", "symmetric"))
    if x.quantization is not None:
        value = (int(value) - x.quantization.zero_point[0]) * x.quantization.scale[0]
    return call.net.pad(x, call.descriptor.m_PadList, mode, value=value)


def _strided_slice(call: Call, x: Tensor) -> Tensor:
    d, rank = call.descriptor, len(x.shape)
    require(not d.m_EllipsisMask and not d.m_NewAxisMask, "Arm NN has no ellipsis or new axes")
    fits = len(d.m_Begin) == len(d.m_End) == len(d.m_Stride) == rank
    require(fits, f"m_Begin, m_End and m_Stride must each have {rank} entries")
    index: list[int | slice] = []
    for axis, (begin, end, step) in enumerate(zip(d.m_Begin, d.m_End, d.m_Stride, strict=True)):
        start = None if d.m_BeginMask >> axis & 1 else begin
        stop = None if d.m_EndMask >> axis & 1 else end
        index.append((start or 0) if d.m_ShrinkAxisMask >> axis & 1 else slice(start, stop, step))
    return x[tuple(index)]


def _detections(call: Call, encodings: Tensor, scores: Tensor, anchors: Tensor) -> list[Tensor]:
    d = call.descriptor
    return call.net.detections(
        encodings,
        scores,
        anchors,
        classes=d.m_NumClasses,
        most_detections=d.m_MaxDetections,
        least_score=d.m_NmsScoreThreshold,
        most_overlap=d.m_NmsIouThreshold,
        scales=(d.m_ScaleY, d.m_ScaleX, d.m_ScaleH, d.m_ScaleW),
        classes_per_box=d.m_MaxClassesPerDetection,
        most_per_class=d.m_DetectionsPerClass if d.m_UseRegularNms else None,
    )


def _fill(call: Call, sizes: Tensor) -> Tensor:
    """As in Arm NN, the declared shape counts and the input does not."""
    value = call.net.constant(call.descriptor.m_Value, np.float32)
    value = value if call.output.IsQuantized() else call.net.cast(value, call.output._dtype)
    return call.net.broadcast(value, tuple(call.output.GetShape()))


Conversion = Callable[..., Tensor | list[Tensor]]

# These take quantized tensors as they are.
ON_STORED_VALUES: dict[str, Conversion] = {
    "ArgMinMax": _arg_min_max,
    "BatchToSpaceNd": lambda call, x: call.net.batch_to_space(
        x, call.descriptor.m_BlockShape, call.descriptor.m_Crops, layout=call.layout
    ),
    "Concat": _concat,
    "Constant": lambda call, x: x,
    "Convolution2d": _convolution,
    "DepthToSpace": lambda call, x: call.net.depth_to_space(
        x, call.descriptor.m_BlockSize, layout=call.layout
    ),
    "DepthwiseConvolution2d": _depthwise,
    "Dequantize": lambda call, x: call.net.dequantize(x),
    "Fill": _fill,
    "FullyConnected": _fully_connected,
    "Gather": lambda call, x, indices: call.net.gather(x, indices, call.descriptor.m_Axis),
    "Pad": _pad,
    "Permute": lambda call, x: call.net.transpose(
        x, np.argsort(list(call.descriptor.m_DimMappings))
    ),
    "Pooling2d": _pooling,
    "QLstm": lambda *arguments: lstm_of_rank(2, *arguments),
    "Quantize": lambda call, x: x,
    "QuantizedLstm": quantized_lstm,
    "Rank": lambda call, x: call.net.constant([len(x.shape)], np.int32),
    "Reshape": lambda call, x: call.net.reshape(x, tuple(call.descriptor.m_TargetShape)),
    "Slice": lambda call, x: call.net.views(x, [call.descriptor.m_Begin], [call.descriptor.m_Size]),
    "SpaceToBatchNd": lambda call, x: call.net.space_to_batch(
        x, call.descriptor.m_BlockShape, call.descriptor.m_PadList, layout=call.layout
    ),
    "SpaceToDepth": lambda call, x: call.net.space_to_depth(
        x, call.descriptor.m_BlockSize, layout=call.layout
    ),
    "Splitter": _splitter,
    "Stack": _stack,
    "StridedSlice": _strided_slice,
    "TransposeConvolution2d": _transpose_convolution,
    "UnidirectionalSequenceLstm": lambda *arguments: lstm_of_rank(3, *arguments),
}

LAYERS: dict[str, Conversion] = ON_STORED_VALUES | {
    "Activation": _activation,
    "Addition": _binary("add"),
    "BatchNormalization": _batch_normalization,
    "Comparison": _comparison,
    "DetectionPostProcess": _detections,
    "Division": _binary("div"),
    "ElementwiseUnary": _unary,
    "Floor": lambda call, x: call.net.unary("floor", x),
    "InstanceNormalization": _instance_normalization,
    "L2Normalization": _l2_normalization,
    "LogSoftmax": _softmax(log=True),
    "Lstm": lstm,
    "Maximum": _binary("max"),
    "Mean": _mean,
    "Minimum": _binary("min"),
    "Multiplication": _binary("mul"),
    "Normalization": _normalization,
    "Prelu": lambda call, x, alpha: call.net.prelu(x, alpha),
    "Resize": _resize,
    "Softmax": _softmax(log=False),
    "Subtraction": _binary("sub"),
}
