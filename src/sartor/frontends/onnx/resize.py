"""Resize, and the Upsample that came before it."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from sartor import ops
from sartor.frontends.compose.operands import integers, numbers, resolve_axes
from sartor.frontends.nodes import Integers
from sartor.frontends.onnx.table import operator
from sartor.ir import Shape, Value, apply
from sartor.ir.extents import extent, probe
from sartor.ops import Coordinates, Interpolation
from sartor.ops.base import require
from sartor.support.errors import UnsupportedError

Mode = Literal["nearest", "linear"]


def _stretched(size: int, scale: float, rounding: float = 0) -> int:
    """The product is rounded to float32 first, so that 10 * 0.7 is 7."""

    def stretch(count: int) -> int:
        with np.errstate(over="ignore"):
            return math.floor(float(np.float32(count) * np.float32(scale)) + rounding)

    return size if scale == 1 else extent(stretch(int(size)), stretch(probe(size)))


def _scaled_shape(x: Value, scales: Sequence[float]) -> Shape:
    require(len(scales) == x.type.rank, f"{len(scales)} scales do not fit {x.type}")
    require(all(0 < scale < math.inf for scale in scales), "scales must be positive and finite")
    return tuple(map(_stretched, x.shape, scales))


@operator("Upsample")
@operator("Resize")
def upsample(
    x: Value,
    operand: Value | None = None,
    *,
    mode: Mode = "nearest",
    scales: tuple[float, ...] = (),
) -> Value:
    """These versions leave the rounding open. As in ONNX Runtime, it is up on axes that shrink."""
    scales = scales if operand is None else numbers(operand, "the scales")
    _scaled_shape(x, scales)
    steps = {Interpolation.LINEAR: scales}
    if mode == "nearest":
        steps = {
            Interpolation.CEIL: tuple(min(scale, 1) for scale in scales),
            Interpolation.FLOOR: tuple(max(scale, 1) for scale in scales),
        }
    for interpolation, step in steps.items():
        if any(scale != 1 for scale in step):
            shape = _scaled_shape(x, step)
            x = apply(ops.Resize(shape, interpolation, Coordinates.ASYMMETRIC, step), x)
    return x


# Without cubic weights, cropping or antialiasing, these three change nothing.
@operator("Resize", since=11, ignores=["cubic_coeff_a", "exclude_outside", "extrapolation_value"])
def resize(
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    antialias: Literal[0] = 0,
    axes: Integers = (),
    coordinate_transformation_mode: Literal[
        "align_corners",
        "asymmetric",
        "half_pixel",
        "half_pixel_symmetric",
        "pytorch_half_pixel",
        "tf_half_pixel_for_nn",
    ] = "half_pixel",
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Mode = "nearest",
    nearest_mode: Literal[
        "ceil", "floor", "round_prefer_ceil", "round_prefer_floor"
    ] = "round_prefer_floor",
) -> Value:
    axes = resolve_axes(axes or range(x.type.rank), x.type.rank)
    given = [each for each in (scales, sizes) if each is not None and each.type.size > 0]
    require(len(given) == 1, "it needs either scales or sizes")
    require(given[0].shape == (len(axes),), f"it needs {len(axes)} scales or sizes")
    coordinates = Coordinates(coordinate_transformation_mode)
    if given[0] is scales:
        factors = _by_axis(x, axes, numbers(given[0], "the scales"))
        shape = _scaled_shape(x, factors)
    else:
        shape, factors = _fit(x, axes, integers(given[0], "the sizes"), keep_aspect_ratio_policy)
    if coordinates is Coordinates.ALIGN_CORNERS:
        _refuse_fractional_sizes(x.shape, shape, factors)
    interpolation = Interpolation(nearest_mode if mode == "nearest" else mode)
    return apply(ops.Resize(shape, interpolation, coordinates, factors), x)


def _by_axis(x: Value, axes: Integers, scales: Sequence[float]) -> tuple[float, ...]:
    given = dict(zip(axes, scales, strict=True))
    return tuple(given.get(axis, 1.0) for axis in range(x.type.rank))


def _fit(x: Value, axes: Integers, sizes: Integers, policy: str) -> tuple[Shape, tuple[float, ...]]:
    """The shape and the scales that these sizes come to."""
    wanted = dict(zip(axes, sizes, strict=True))
    ratios = [
        float(np.float32(size) / np.float32(x.shape[axis])) if size and x.shape[axis] else 1.0
        for axis, size in wanted.items()
    ]
    if policy != "stretch":
        ratios = [min(ratios) if policy == "not_larger" else max(ratios)] * len(axes)
        wanted = {axis: _stretched(x.shape[axis], ratios[0], 0.5) for axis in axes}
    shape = tuple(wanted.get(axis, size) for axis, size in enumerate(x.shape))
    return shape, _by_axis(x, axes, ratios)


def _refuse_fractional_sizes(sizes: Shape, counts: Shape, scales: Sequence[float]) -> None:
    """ONNX's own tests align with the size before it is rounded, and runtimes with that after."""
    for size, count, scale in zip(sizes, counts, scales, strict=True):
        if count > 1 and not math.isclose(size * scale, count, rel_tol=1e-6):
            raise UnsupportedError("align_corners is ambiguous for a size that is not whole")
