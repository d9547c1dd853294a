"""Converters for MediaPipe's max pooling that also gives each maximum's place, and its inverse.

A place is the index of a cell in the window, counted row by row, as a float with 0.1 added.
"""

import itertools
import math

import numpy as np

from sartor import ops
from sartor.frontends.importer.compose import shapes
from sartor.frontends.importer.compose.arithmetic import (
    arg_extreme,
    binary,
    cast,
    select,
    with_number,
)
from sartor.frontends.importer.compose.operands import iota, scalar
from sartor.frontends.tflite.operators.elementwise import Activation, activate
from sartor.frontends.tflite.operators.layers import Padding, sliding
from sartor.frontends.tflite.options import POOL_WITH_ARGMAX, UNPOOLING
from sartor.frontends.tflite.table import operator
from sartor.ir import Value, apply
from sartor.ops import BinaryFunction
from sartor.ops.base import require, require_kind
from sartor.support.errors import UnsupportedError

_INT32 = np.dtype(np.int32)


@operator(POOL_WITH_ARGMAX)
def pool_with_argmax(
    x: Value,
    *,
    padding: Padding,
    strides: tuple[int, ...],
    window: tuple[int, ...],
    activation: Activation,
) -> list[Value]:
    require_kind("f", x.type)
    geometry = sliding(x, window, padding, strides, (1, 1))
    greatest = apply(ops.Pool(ops.Pooling.MAX, window, geometry), x)
    padded = shapes.pad(x, [(0, 0), *geometry.padding, (0, 0)], value=-math.inf)
    along = [
        [slice(tap, tap + (count - 1) * stride + 1, stride) for tap in range(taps)]
        for taps, stride, count in zip(window, strides, greatest.shape[1:3], strict=True)
    ]
    cells = [shapes.sliced(padded, dict(enumerate(each, 1))) for each in itertools.product(*along)]
    places = cast(arg_extreme(shapes.stack(cells, 0), 0, _INT32, least=False), x.type.dtype)
    return [activate(greatest, activation), with_number(BinaryFunction.ADD, places, 0.1)]


@operator(UNPOOLING, ignores=["padding", "activation"])
def unpool(x: Value, places: Value, *, strides: tuple[int, ...], window: tuple[int, ...]) -> Value:
    require(x.type.rank == 4 and places.shape == x.shape, "it takes two images of one shape")
    require(min(window) > 0, "window sizes must be positive")
    if strides != window:
        raise UnsupportedError("its strides must be the sizes of its window")
    (batch, height, width, channels), (down, across) = x.shape, window
    cells = shapes.reshape(iota((down * across,), 0, _INT32), (down, 1, across, 1))
    hit = binary(BinaryFunction.EQUAL, shapes.unsqueeze(cast(places, _INT32), [2, 4]), cells)
    spread = select(hit, shapes.unsqueeze(x, [2, 4]), scalar(0, x.type.dtype))
    return shapes.reshape(spread, (batch, height * down, width * across, channels))
