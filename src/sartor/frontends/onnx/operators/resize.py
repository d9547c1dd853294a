"""Resize, and the Upsample that came before it."""

import math
from collections.abc import Sequence
from typing import Literal, TypeVar

import numpy as np

from sartor import ops
from sartor.frontends.importer.compose.arithmetic import cast, unary, without_overflow
from sartor.frontends.importer.compose.operands import integers, numbers, resolve_axes
from sartor.frontends.importer.nodes import Integers
from sartor.frontends.onnx.operators.resize_filters import Filter, filtered
from sartor.frontends.onnx.registry import operator
from sartor.ir import Shape, Value, apply
from sartor.ir.symbolic import exact_quotient, is_symbolic, known_equal, size_max, size_min
from sartor.ops import Coordinates, Interpolation
from sartor.ops.base import require
from sartor.ops.nn.resize import Sampling, Scales, size_ratio

T = TypeVar("T")


def _stretched(size: int, scale: float, rounding: float = 0) -> int:
    """Returns a size times a scale. The product is rounded to float32, so that 10 * 0.7 is 7."""
    if scale == 1:
        return size
    if (
        is_symbolic(size)
        and not rounding
        and (scaled := _stretched_symbol(size, scale)) is not None
    ):
        return scaled
    with np.errstate(over="ignore"):
        product = float(np.float32(int(size)) * np.float32(scale))
    require(math.isfinite(product), f"a size of {size} cannot be scaled by {scale}")
    return math.floor(product + rounding)


def _stretched_symbol(size: int, scale: float) -> int | None:
    """Does what `_stretched` does in integers, unless float32 cannot hold the sizes exactly."""
    numerator, denominator = float(np.float32(scale)).as_integer_ratio()
    product, odd_part = size * numerator, numerator // (numerator & -numerator or 1)
    if odd_part < 2**8 and size * odd_part <= 2**24:  # float32 holds the product exactly
        return product // denominator
    if denominator > 2**48 or size >= 2**24 or product >= denominator * 2**23:
        return None
    # Rounding to 24 bits reaches the next whole number if adding half of the last bit does.
    half = size_max(*(size_min(product // 2 ** (24 + bit), 1) << bit for bit in range(24)))
    return (product + half) // denominator


def _scaled_shape(x: Value, scales: Sequence[float]) -> Shape:
    require(len(scales) == x.type.rank, f"{len(scales)} scales do not fit {x.type}")
    require(all(0 < scale < math.inf for scale in scales), "scales must be positive and finite")
    return tuple(map(_stretched, x.shape, scales))


def _resized(op: ops.Resize, x: Value) -> Value:
    """Applies `op`. Quantized integers are interpolated as floats, and then rounded."""
    dtype = x.type.dtype
    if op.interpolation is not Interpolation.LINEAR or dtype.kind not in "iu" or dtype.itemsize > 2:
        return apply(op, x)
    return cast(unary(ops.UnaryFunction.ROUND, apply(op, cast(x, np.dtype(np.float32)))), dtype)


@operator("Upsample")
@operator("Resize")
def upsample(
    x: Value,
    operand: Value | None = None,
    *,
    mode: Literal["nearest", "linear", "bilinear"] = "nearest",
    scales: tuple[float, ...] = (),
) -> Value:
    """Converts Upsample, and the Resize of opset 10.

    Neither specifies how "nearest" rounds. As in ONNX Runtime, it rounds up on axes that shrink and
    down on those that grow.
    """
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
            x = _resized(ops.Resize(shape, interpolation, Coordinates.ASYMMETRIC, step), x)
    return x


@operator("Resize", since=11)
def resize(
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    antialias: int = 0,
    axes: Integers = (),
    coordinate_transformation_mode: Literal[
        "align_corners",
        "asymmetric",
        "half_pixel",
        "half_pixel_symmetric",
        "pytorch_half_pixel",
        "tf_crop_and_resize",
        "tf_half_pixel_for_nn",
    ] = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Literal[
        "ceil", "floor", "round_prefer_ceil", "round_prefer_floor"
    ] = "round_prefer_floor",
) -> Value:
    axes = resolve_axes(axes or range(x.type.rank), x.type.rank)
    given = [each for each in (scales, sizes) if each is not None and each.type.size > 0]
    require(len(given) == 1, "it needs either scales or sizes")
    require(given[0].shape == (len(axes),), f"it needs {len(axes)} scales or sizes")
    factors: Scales
    if given[0] is scales:
        factors = _by_axis(x, axes, numbers(given[0], "the scales"))
        shape = _scaled_shape(x, factors)
    else:
        shape, factors = _fit(x, axes, integers(given[0], "the sizes"), keep_aspect_ratio_policy)
    crops = _crops(roi, axes) if coordinate_transformation_mode == "tf_crop_and_resize" else {}
    coordinates = Coordinates("align_corners" if crops else coordinate_transformation_mode)
    interpolation = Interpolation(nearest_mode if mode == "nearest" else "linear")
    plain = ops.Resize(shape, interpolation, coordinates, factors)
    if not (crops or mode == "cubic" or (antialias and mode != "nearest")):
        return _resized(plain, x)
    # Filters have tables for one set of sizes.
    factors = ratios = tuple(
        size_ratio(size, count) if scale is None else scale
        for size, count, scale in zip(x.shape, shape, factors, strict=True)
    )
    blurs = bool(antialias) and mode != "nearest" and min(ratios, default=1) < 1
    if not (crops or blurs or mode == "cubic"):
        return _resized(plain, x)
    plain.infer(x.type)
    cubic = cubic_coeff_a if mode == "cubic" else None
    filters = [
        Filter(
            Sampling(axis, int(size), int(count), scale, interpolation, coordinates),
            cubic,
            blurs,
            bool(exclude_outside),
            crops.get(axis),
        )
        for axis, (size, count, scale) in enumerate(zip(x.shape, shape, factors, strict=True))
        if scale != 1 or size != count or crops.get(axis, (0, 1)) != (0, 1)
    ]
    return without_overflow(lambda x: filtered(x, filters, extrapolation_value), x)


def _crops(roi: Value | None, axes: Integers) -> dict[int, tuple[float, float]]:
    ends = () if roi is None else numbers(roi, "the region")
    require(len(ends) == 2 * len(axes), f"the region must be {2 * len(axes)} numbers")
    return {axis: (ends[place], ends[place + len(axes)]) for place, axis in enumerate(axes)}


def _by_axis(x: Value, axes: Integers, scales: Sequence[T]) -> tuple[T | float, ...]:
    given = dict(zip(axes, scales, strict=True))
    return tuple(given.get(axis, 1.0) for axis in range(x.type.rank))


def _fit(x: Value, axes: Integers, sizes: Integers, policy: str) -> tuple[Shape, Scales]:
    """Returns the output shape and the scales for these sizes and this aspect ratio policy."""
    wanted = dict(zip(axes, sizes, strict=True))
    if policy == "stretch":
        ratios = [_scale_between(x.shape[axis], size) for axis, size in wanted.items()]
    else:
        pick = min if policy == "not_larger" else max
        ratio = pick(size_ratio(x.shape[axis], size) for axis, size in wanted.items())
        ratios = [ratio] * len(axes)
        wanted = {axis: _stretched(x.shape[axis], ratio, 0.5) for axis in axes}
    shape = tuple(wanted.get(axis, size) for axis, size in enumerate(x.shape))
    return shape, _by_axis(x, axes, ratios)


def _scale_between(size: int, count: int) -> float | None:
    """Returns the scale that turns `size` into `count`, or None if it varies from run to run."""
    if not is_symbolic(size, count):
        return size_ratio(size, count)
    times = 1 if known_equal(size, count) else exact_quotient(count, size)
    return None if times is None or is_symbolic(times) else float(times or 1)
