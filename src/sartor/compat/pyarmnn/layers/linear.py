"""Converters for convolutions and matrix products."""

from __future__ import annotations

from sartor import Tensor
from sartor.compat.pyarmnn.errors import require
from sartor.compat.pyarmnn.layers.context import LayerContext, static_shape, window_3d


def convolution_2d(
    layer: LayerContext, x: Tensor, weights: Tensor, bias: Tensor | None = None, groups: int = 1
) -> Tensor:
    static_shape(x, 4)
    return layer.net.conv(
        x,
        *_weights_and_bias(layer, x, weights, bias),
        stride=layer.stride,
        padding=layer.padding,
        dilation=(layer.descriptor.m_DilationY, layer.descriptor.m_DilationX),
        groups=groups,
        layout=layer.layout,
        quantization=layer.quantization(x),
    )


def convolution_3d(
    layer: LayerContext, x: Tensor, weights: Tensor, bias: Tensor | None = None
) -> Tensor:
    """Converts Convolution3d, whose weights are [depth, height, width, in, out] in any layout."""
    d, movement = layer.descriptor, window_3d(layer, x)
    order = (4, 0, 1, 2, 3) if movement["layout"] == "NHWC" else (4, 3, 0, 1, 2)
    return layer.net.conv(
        x,
        *_weights_and_bias(layer, x, layer.net.transpose(weights, order), bias),
        dilation=(d.m_DilationZ, d.m_DilationY, d.m_DilationX),
        quantization=layer.quantization(x),
        **movement,
    )


def depthwise_convolution_2d(
    layer: LayerContext, x: Tensor, weights: Tensor, bias: Tensor | None = None
) -> Tensor:
    """Converts DepthwiseConvolution2d to a grouped convolution.

    Constant weights are [multiplier, channels, height, width] in either layout. Weights that come
    through an input slot, as in Arm NN's releases after 20.08, are [1, height, width, outputs].
    """
    if not layer.has_constants:
        filters = layer.from_nhwc(layer.net.transpose(weights, (3, 1, 2, 0)))
        return convolution_2d(
            layer, x, filters, bias, static_shape(x, 4)[1 if layer.layout == "NCHW" else 3]
        )
    _, channels, height, width = static_shape(weights, 4)
    filters = layer.net.reshape(layer.net.transpose(weights, (1, 0, 2, 3)), (-1, height, width, 1))
    return convolution_2d(layer, x, layer.from_nhwc(filters), bias, channels)


def transpose_convolution_2d(
    layer: LayerContext, x: Tensor, weights: Tensor, bias: Tensor | None = None
) -> Tensor:
    _, *sizes, _ = static_shape(x := layer.to_nhwc(x))
    _, *taps, _ = static_shape(weights := layer.to_nhwc(weights))
    padding = layer.padding
    require(min(map(min, padding)) >= 0, "the padding must not be negative")
    if layer.descriptor.m_OutputShapeEnabled:
        shape = layer.descriptor.m_OutputShape
        require(len(shape) == 4, "m_OutputShape must have 4 sizes")
        wanted = shape[2:] if layer.layout == "NCHW" else shape[1:3]
        axes = zip(sizes, layer.stride, taps, padding, wanted, strict=True)
        padding = [(a, (n - 1) * step + count - a - size) for n, step, count, (a, _), size in axes]
    result = layer.net.conv_transpose(
        x,
        *_weights_and_bias(layer, x, weights, bias),
        stride=layer.stride,
        padding=padding,
        quantization=layer.quantization(x),
    )
    return layer.from_nhwc(result)


def fully_connected(
    layer: LayerContext, x: Tensor, weights: Tensor, bias: Tensor | None = None
) -> Tensor:
    net = layer.net
    static_shape(weights, 2)
    weights = (
        net.transpose(weights, (1, 0)) if layer.descriptor.m_TransposeWeightMatrix else weights
    )
    rows = net.reshape(x, (static_shape(x)[0], -1))
    operands = _weights_and_bias(layer, x, weights, bias)
    return net.matmul(rows, *operands, quantization=layer.quantization(x))


def batch_matmul(layer: LayerContext, a: Tensor, b: Tensor) -> Tensor:
    """Converts BatchMatMul. With channels last, the matrices are the two axes before them."""
    net, d = layer.net, layer.descriptor
    require(not (d.m_AdjointX or d.m_AdjointY), "Sartor has no adjugate matrices")
    lasts = {layer.choice(f"m_DataLayout{side}", (False, True, True, False), 1) for side in "XY"}
    require(len(lasts) == 1, "both inputs must have their channels first, or both last")
    (last,) = lasts

    def reordered(x: Tensor, *ending: int) -> Tensor:
        require(len(x.shape) >= len(ending), f"an input needs a rank of {len(ending)} or more")
        return net.transpose(x, (*range(len(x.shape) - len(ending)), *ending))

    def matrices(x: Tensor, transposed: bool) -> Tensor:
        x = reordered(x, -1, -3, -2) if last else x
        return reordered(x, -1, -2) if transposed else reordered(x, -2, -1)

    left, right = matrices(a, d.m_TransposeX), matrices(b, d.m_TransposeY)
    right, _ = _weights_and_bias(layer, left, right, None)
    product = net.matmul(left, right, quantization=layer.quantization(a))
    return reordered(product, -2, -1, -3) if last else product


def _weights_and_bias(
    layer: LayerContext, x: Tensor, weights: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Returns both for a call on `x`. If `x` is float, quantized weights are dequantized."""
    if x.quantization is not None or weights.quantization is None:
        return weights, bias
    return layer.net.cast(layer.net.dequantize(weights), x.dtype), bias
