"""Converters for float convolutions, matrix products, pooling and resizing."""

from functools import partial
from typing import Literal

import numpy as np

from sartor import ops
from sartor.frontends.importer.compose.arithmetic import dense
from sartor.frontends.importer.compose.operands import integers
from sartor.frontends.importer.compose.shapes import reshape, transpose, transpose_matrices
from sartor.frontends.importer.nodes import Integers, Node
from sartor.frontends.tflite.operators.elementwise import Activation, activate
from sartor.frontends.tflite.options import POOLS_3D
from sartor.frontends.tflite.table import QUANTIZED, operator
from sartor.ir import Array, Constant, Shape, TensorType, Value, apply
from sartor.ir.types import require_possible
from sartor.ops import Coordinates, Interpolation
from sartor.ops.base import require
from sartor.ops.nn.resize import nearest
from sartor.support.errors import UnsupportedError

Padding = Literal["SAME", "VALID"]


def sliding(
    x: Value, kernel: Shape, padding: Padding, strides: Shape, dilations: Shape
) -> ops.Sliding:
    """Returns the strides, dilations and explicit padding of a window that slides over `x`."""
    require(x.type.rank == len(strides) + 2, f"{x.type} must have rank {len(strides) + 2}")
    require(len(kernel) == len(strides), f"the weights must have rank {len(strides) + 2}")
    if padding == "SAME":
        return ops.Sliding.same(x.shape[1:-1], kernel, strides, dilations)
    return ops.Sliding(strides, dilations, ((0, 0),) * len(strides))


def convolution(
    x: Value, weights: Value, padding: Padding, strides: Shape, dilations: Shape
) -> ops.Conv:
    """Describes a convolution by HWIO weights. As in LiteRT, their shape decides the groups."""
    geometry = sliding(x, weights.shape[:-2], padding, strides, dilations)
    return ops.Conv(geometry, int(x.shape[-1]) // max(weights.shape[-2], 1) or 1)


def _convolve(
    x: Value, weights: Value, bias: Value | None, padding: Padding, strides: Shape, dilations: Shape
) -> Value:
    op = convolution(x, weights, padding, strides, dilations)
    return apply(op, x, weights, *([bias] if bias else []))


def _conv_2d(
    order: Shape,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    padding: Padding,
    stride_h: int,
    stride_w: int,
    dilation_h_factor: int,
    dilation_w_factor: int,
    fused_activation_function: Activation,
) -> Value:
    """`order` is the permutation that takes the file's weights to the graph's layout."""
    require(weights.type.rank == 4, "the weights must have rank 4")
    strides, dilations = (stride_h, stride_w), (dilation_h_factor, dilation_w_factor)
    result = _convolve(x, transpose(weights, order), bias, padding, strides, dilations)
    return activate(result, fused_activation_function)


# The file's weights are OHWI, or 1HWO if they are depthwise. The graph's are HWIO.
operator("CONV_2D", ignores=["quantized_bias_type"])(partial(_conv_2d, (1, 2, 3, 0)))
operator("DEPTHWISE_CONV_2D", ignores=["depth_multiplier"])(partial(_conv_2d, (1, 2, 0, 3)))


@operator("CONV_3D")
def conv_3d(
    x: Value,
    weights: Value,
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
    strides = (stride_d, stride_h, stride_w)
    dilations = (dilation_d_factor, dilation_h_factor, dilation_w_factor)
    result = _convolve(x, weights, bias, padding, strides, dilations)
    return activate(result, fused_activation_function)


@operator("FULLY_CONNECTED", ignores=["asymmetric_quantize_inputs", "quantized_bias_type"])
def fully_connected(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    keep_num_dims: bool = False,
    weights_format: Literal["DEFAULT"] = "DEFAULT",
    fused_activation_function: Activation = "NONE",
) -> Value:
    require(weights.type.rank == 2, "the weights must have rank 2")
    channels, depth = weights.shape
    if bias is not None and bias.shape != (channels,):
        bias = reshape(bias, (channels,))
    if not keep_num_dims and x.shape[1:] != (depth,):
        x = reshape(x, (-1, depth))
    return activate(dense(x, transpose_matrices(weights), bias), fused_activation_function)


@operator("BATCH_MATMUL", ignores=["asymmetric_quantize_inputs"])
def batch_matmul(a: Value, b: Value, *, adj_x: bool = False, adj_y: bool = False) -> Value:
    left, right = transpose_matrices(a) if adj_x else a, transpose_matrices(b) if adj_y else b
    return apply(ops.MatMul(), left, right)


def _pool(
    pooling: ops.Pooling,
    x: Value,
    *,
    padding: Padding,
    stride_h: int,
    stride_w: int,
    filter_height: int,
    filter_width: int,
    fused_activation_function: Activation,
) -> Value:
    window = (filter_height, filter_width)
    geometry = sliding(x, window, padding, (stride_h, stride_w), (1, 1))
    return activate(apply(ops.Pool(pooling, window, geometry), x), fused_activation_function)


operator("AVERAGE_POOL_2D")(partial(_pool, ops.Pooling.AVERAGE))
operator("L2_POOL_2D")(partial(_pool, ops.Pooling.L2))
operator("MAX_POOL_2D")(partial(_pool, ops.Pooling.MAX))


def _pool_3d(
    pooling: ops.Pooling,
    x: Value,
    *,
    padding: Padding,
    strides: tuple[int, ...],
    ksize: tuple[int, ...],
    data_format: Literal["NDHWC"] = "NDHWC",
    node: Node,
) -> Value:
    """As in TensorFlow, `ksize` and `strides` have entries for the batch and channels too."""
    fits = all(len(each) == 5 and each[0] == each[4] == 1 for each in (strides, ksize))
    require(fits, "it pools over depth, height and width only")
    require(x.type.quantization == node.declared[0].quantization, "its scales must not change")
    geometry = sliding(x, ksize[1:4], padding, strides[1:4], (1, 1, 1))
    return apply(ops.Pool(pooling, ksize[1:4], geometry), x)


for name, pooling in zip(POOLS_3D, (ops.Pooling.AVERAGE, ops.Pooling.MAX), strict=True):
    for form in ("", QUANTIZED):
        operator(form + name, ignores=["T"])(partial(_pool_3d, pooling))


def linear_coordinates(align_corners: bool, half_pixel_centers: bool) -> Coordinates:
    """Returns the mapping from output to input coordinates that the two flags stand for."""
    if align_corners and half_pixel_centers:
        raise UnsupportedError("align_corners and half_pixel_centers are both set")
    if align_corners:
        return Coordinates.ALIGN_CORNERS
    return Coordinates.HALF_PIXEL if half_pixel_centers else Coordinates.ASYMMETRIC


def _indices_with_both_flags(size: int, count: int) -> Array:
    """Returns the input index that each output index takes, where both flags are set.

    LiteRT then takes the step from `align_corners` and the offset from `half_pixel_centers`.
    """
    corners = int(count > 1)
    step = np.float32(size - corners) / np.float32(count - corners)
    positions = (np.arange(count, dtype=np.float32) + 0.5) * step
    return nearest(positions, size, Interpolation.HALF_UP)


def _nearest_with_both_flags(x: Value, sizes: Integers) -> Value:
    """Resizes by two gathers, since unlike a `Resize` it shifts even an axis of unchanged size."""
    require(min(*sizes, *x.shape[1:3]) > 0, f"{x.type} cannot be resized to {list(sizes)}")
    for axis, count in enumerate(sizes, 1):
        table = TensorType((int(count),), np.dtype(np.int32))
        require_possible(table, "the table of indices")
        indices = Constant.derived(_indices_with_both_flags, x.shape[axis], count)
        x = apply(ops.Gather(axis), x, Value(table, constant=indices))
    return x


def _resize(
    linear: bool,
    x: Value,
    size: Value,
    *,
    align_corners: bool = False,
    half_pixel_centers: bool = False,
) -> Value:
    sizes = integers(size, "the size")
    require(x.type.rank == 4 and len(sizes) == 2, f"{x.type} cannot be resized to {list(sizes)}")
    if align_corners and half_pixel_centers and not linear:
        return _nearest_with_both_flags(x, sizes)
    coordinates = linear_coordinates(align_corners, half_pixel_centers)
    if half_pixel_centers and not linear:
        coordinates = Coordinates.TF_HALF_PIXEL_FOR_NN
    rounding = Interpolation.HALF_UP if align_corners else Interpolation.FLOOR
    shape = (x.shape[0], *sizes, x.shape[3])
    return apply(ops.Resize(shape, Interpolation.LINEAR if linear else rounding, coordinates), x)


operator("RESIZE_BILINEAR")(partial(_resize, True))
operator("RESIZE_NEAREST_NEIGHBOR")(partial(_resize, False))
