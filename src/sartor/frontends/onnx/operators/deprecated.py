"""Operators that ONNX has removed, but that files from its first years still hold."""

import numpy as np

from sartor.frontends.importer.compose.arithmetic import unary
from sartor.frontends.importer.compose.operands import integers, scalar
from sartor.frontends.importer.compose.shapes import broadcast, crop
from sartor.frontends.importer.nodes import Integers, TypeName
from sartor.frontends.onnx.operators.formulas import add, multiply, tabulated
from sartor.frontends.onnx.operators.normalization import by_channel
from sartor.frontends.onnx.operators.shapes import slice_by_operands
from sartor.frontends.onnx.registry import operator
from sartor.ir import Value
from sartor.ops import UnaryFunction
from sartor.ops.base import require

operator("DynamicSlice")(slice_by_operands)


@operator("Affine")
def affine(x: Value, *, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return add(multiply(x, alpha), beta)


@operator("Scale")
def scale(x: Value, *, scale: float = 1.0) -> Value:
    return multiply(x, scale)


@operator("ImageScaler")
def image_scaler(x: Value, *, bias: tuple[float, ...] = (), scale: float = 1.0) -> Value:
    x = multiply(x, scale)
    if not bias:
        return x
    return add(x, by_channel(tabulated((len(bias),), x.type.dtype, np.array, bias), x))


@operator("ParametricSoftplus")
def parametric_softplus(x: Value, *, alpha: float, beta: float) -> Value:
    return multiply(unary(UnaryFunction.SOFTPLUS, multiply(x, beta)), alpha)


@operator("ScaledTanh")
def scaled_tanh(x: Value, *, alpha: float, beta: float) -> Value:
    return multiply(unary(UnaryFunction.TANH, multiply(x, beta)), alpha)


@operator("Crop")
def crop_image(x: Value, *, border: Integers, scale: Integers = ()) -> Value:
    """`scale` is the height and width of the result, and overrides the bottom and right borders."""
    fits = x.type.rank == len(border) == 4 and len(scale) in (0, 2)
    require(fits, f"the border and the scale do not fit {x.type}")
    left, top, right, bottom = border
    if scale:
        bottom, right = x.shape[2] - top - scale[0], x.shape[3] - left - scale[1]
    return crop(x, [(0, 0), (0, 0), (top, bottom), (left, right)])


@operator("ConstantFill")
def constant_fill(
    like: Value | None = None,
    *,
    dtype: TypeName = "float32",
    extra_shape: Integers = (),
    input_as_shape: int = 0,
    shape: Integers = (),
    value: float = 0.0,
) -> Value:
    if like is not None:
        shape = integers(like, "the shape") if input_as_shape else like.shape
    return broadcast(scalar(value, np.dtype(dtype)), (*shape, *extra_shape))
