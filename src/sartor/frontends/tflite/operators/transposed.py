"""Converters for transposed convolutions, float and quantized."""

from sartor import ops
from sartor.frontends.importer.compose.operands import integers
from sartor.frontends.importer.compose.shapes import transpose
from sartor.frontends.importer.nodes import Node
from sartor.frontends.tflite.operators.elementwise import Activation, activate
from sartor.frontends.tflite.operators.layers import Padding, sliding
from sartor.frontends.tflite.operators.quantized.layers import BiasType, keep_name, quantized_layer
from sartor.frontends.tflite.operators.quantized.scales import quantized
from sartor.frontends.tflite.options import TRANSPOSE_CONV_BIAS
from sartor.frontends.tflite.table import operator
from sartor.ir import Shape, Value, apply
from sartor.ops.base import require


def _filters(weights: Value) -> Value:
    """Transposes the file's OHWI weights to the graph's HWIO."""
    require(weights.type.rank == 4, "the weights must have rank 4")
    return keep_name(transpose(weights, (1, 2, 3, 0)), weights)


def _conv_transpose(
    shape: Value, x: Value, filters: Value, padding: Padding, strides: Shape, dilations: Shape
) -> ops.ConvTranspose:
    """Describes the transposed convolution that gives an output of this `shape`.

    Its padding is that of the plain convolution which takes such a tensor as its input.
    """
    wanted, kernel = integers(shape, "the output's shape"), filters.shape[:-2]
    geometry = sliding(x, kernel, "VALID", strides, dilations)
    fits = len(wanted) == x.type.rank and (wanted[0], wanted[-1]) == (x.shape[0], filters.shape[-1])
    require(fits, f"{x.type} and its weights cannot give shape {list(wanted)}")
    if padding == "SAME":
        geometry = ops.Sliding.same(wanted[1:-1], kernel, strides, dilations)
    return ops.ConvTranspose(geometry.covering(x.shape[1:-1], kernel, wanted[1:-1]))


@operator("TRANSPOSE_CONV", ignores=["quantized_bias_type"])
def transpose_conv(
    shape: Value,
    weights: Value,
    x: Value,
    bias: Value | None = None,
    *,
    padding: Padding,
    stride_h: int,
    stride_w: int,
    fused_activation_function: Activation,
) -> Value:
    filters = _filters(weights)
    op = _conv_transpose(shape, x, filters, padding, (stride_h, stride_w), (1, 1))
    return activate(apply(op, x, filters, *([bias] if bias else [])), fused_activation_function)


@quantized("TRANSPOSE_CONV")
def quantized_transpose_conv(
    shape: Value,
    weights: Value,
    x: Value,
    bias: Value | None = None,
    *,
    padding: Padding,
    stride_h: int,
    stride_w: int,
    fused_activation_function: Activation,
    quantized_bias_type: BiasType = 0,
    node: Node,
) -> Value:
    filters = _filters(weights)
    op = _conv_transpose(shape, x, filters, padding, (stride_h, stride_w), (1, 1))
    operands, activation = (x, filters, bias), fused_activation_function
    return quantized_layer(
        op, operands, node, activation, asymmetric=True, bias_type=quantized_bias_type
    )


@operator("CONV_3D_TRANSPOSE")
def conv_3d_transpose(
    shape: Value,
    weights: Value,
    x: Value,
    bias: Value | None = None,
    *,
    padding: Padding,
    stride_d: int,
    stride_h: int,
    stride_w: int,
    dilation_d_factor: int,
    dilation_h_factor: int,
    dilation_w_factor: int,
    fused_activation_function: Activation,
) -> Value:
    require(weights.type.rank == 5, "the weights must have rank 5")
    filters = transpose(weights, (0, 1, 2, 4, 3))
    dilations = (dilation_d_factor, dilation_h_factor, dilation_w_factor)
    op = _conv_transpose(shape, x, filters, padding, (stride_d, stride_h, stride_w), dilations)
    return activate(apply(op, x, filters, *([bias] if bias else [])), fused_activation_function)


@operator(TRANSPOSE_CONV_BIAS)
def transpose_conv_bias(
    x: Value, weights: Value, bias: Value, *, padding: Padding, stride_h: int, stride_w: int
) -> Value:
    """MediaPipe's custom variant, whose output shape follows from its strides."""
    filters, strides = _filters(weights), (stride_h, stride_w)
    geometry = sliding(x, filters.shape[:2], "VALID", strides, (1, 1))
    if padding == "SAME":
        sizes, kernel = (x.shape[1] * stride_h, x.shape[2] * stride_w), filters.shape[:2]
        geometry = ops.Sliding.same(sizes, kernel, strides, (1, 1)).covering(
            x.shape[1:3], kernel, sizes
        )
    return apply(ops.ConvTranspose(geometry), x, filters, bias)
