"""Transposed convolutions, float and quantized."""

from sartor import ops
from sartor.frontends.importer.compose.operands import integers
from sartor.frontends.importer.compose.shapes import transpose
from sartor.frontends.importer.nodes import Node
from sartor.frontends.tflite.operators.elementwise import Activation, activate
from sartor.frontends.tflite.operators.layers import Padding, sliding
from sartor.frontends.tflite.operators.quantized.layers import BiasType, _layer, _named
from sartor.frontends.tflite.operators.quantized.scales import quantized
from sartor.frontends.tflite.options import TRANSPOSE_CONV_BIAS
from sartor.frontends.tflite.table import operator
from sartor.ir import Shape, Value, apply
from sartor.ops.base import require


def _filters(weights: Value) -> Value:
    """They are stored as outputs, rows, columns, inputs."""
    require(weights.type.rank == 4, "the weights must have rank 4")
    return _named(transpose(weights, (1, 2, 3, 0)), weights)


def _reaching(
    shape: Value, x: Value, filters: Value, padding: Padding, strides: Shape, gaps: Shape
) -> ops.ConvTranspose:
    """The padding is that of a plain convolution of an output of this shape."""
    wanted, taps = integers(shape, "the output's shape"), filters.shape[:-2]
    movement = sliding(x, taps, "VALID", strides, gaps)
    fits = len(wanted) == x.type.rank and (wanted[0], wanted[-1]) == (x.shape[0], filters.shape[-1])
    require(fits, f"{x.type} and its weights cannot give shape {list(wanted)}")
    if padding == "SAME":
        movement = ops.Sliding.same(wanted[1:-1], taps, strides, gaps)
    return ops.ConvTranspose(movement.covering(x.shape[1:-1], taps, wanted[1:-1]))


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
    op = _reaching(shape, x, filters, padding, (stride_h, stride_w), (1, 1))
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
    op = _reaching(shape, x, filters, padding, (stride_h, stride_w), (1, 1))
    operands, activation = (x, filters, bias), fused_activation_function
    return _layer(op, operands, node, activation, asymmetric=True, bias_type=quantized_bias_type)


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
    gaps = (dilation_d_factor, dilation_h_factor, dilation_w_factor)
    op = _reaching(shape, x, filters, padding, (stride_d, stride_h, stride_w), gaps)
    return activate(apply(op, x, filters, *([bias] if bias else [])), fused_activation_function)


@operator(TRANSPOSE_CONV_BIAS)
def transpose_conv_bias(
    x: Value, weights: Value, bias: Value, *, padding: Padding, stride_h: int, stride_w: int
) -> Value:
    filters, strides = _filters(weights), (stride_h, stride_w)
    movement = sliding(x, filters.shape[:2], "VALID", strides, (1, 1))
    if padding == "SAME":
        sizes, taps = (x.shape[1] * stride_h, x.shape[2] * stride_w), filters.shape[:2]
        movement = ops.Sliding.same(sizes, taps, strides, (1, 1)).covering(
            x.shape[1:3], taps, sizes
        )
    return apply(ops.ConvTranspose(movement), x, filters, bias)
