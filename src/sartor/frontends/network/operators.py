"""Applies one operator to values that may be quantized."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sartor import ops
from sartor.frontends.importer.compose.quantization import (
    dequantized,
    quantized,
    scale_and_zero_point,
)
from sartor.frontends.importer.scales import checked
from sartor.ir import Array, DType, Op, Quantization, Shape, Value, apply, apply_all, constant
from sartor.ops.base import require
from sartor.ops.core.views import Movement
from sartor.ops.nn.linear import Convolution
from sartor.ops.quantized import accumulation
from sartor.support.errors import SartorError, quoted

_BYTES = (np.dtype(np.uint8), np.dtype(np.int8))


class UntrimmedPool(ops.Pool):
    """`Pool` as the first release saved it: when rounding down, it kept every window that fits."""


def apply_operator(
    op: Op, inputs: Sequence[Value], quantization: Quantization | None = None, name: str = ""
) -> list[Value]:
    """The outputs of `op`, as if it worked on the real numbers that the inputs stand for.

    `quantization` is that of the outputs, which have the type of the first quantized input. It may
    be left out where the results lie among the inputs' values, and is then that input's.
    """
    label = f"{op.name} {quoted(name)}" if name else op.name
    try:
        if isinstance(op, ops.Pool) and len(inputs) == 1:
            op = _trimmed(op, inputs[0].shape[1:-1])
        return _wire(op, inputs, quantization, name)
    except SartorError as error:
        if str(error).startswith(label):
            raise
        raise type(error)(f"{label}: {error}") from None


def _wire(op: Op, inputs: Sequence[Value], wanted: Quantization | None, name: str) -> list[Value]:
    given = [
        checked(each.type.quantization, each.type.dtype, each.shape)
        for each in inputs
        if each.type.quantization is not None
    ]
    if not given or isinstance(op, ops.Cast | ops.Quantize | ops.Dequantize):
        require(wanted is None, "its output is not quantized, so it takes no quantization")
        return apply_all(op, *inputs, name=name)

    own, dtype = given[0], next(each.type.dtype for each in inputs if each.type.quantization)
    if isinstance(op, ops.Softmax) and not op.log and dtype in _BYTES:
        _check_probabilities(wanted, dtype)
    if wanted is None and _keeps_range(op):
        require(own.axis is None, "the input has a scale for each channel, so give a quantization")
        wanted = own
    if wanted is not None:
        require(getattr(wanted, "axis", None) is None, "the output takes one scale, not several")
        wanted = checked(wanted, dtype, ())

    if isinstance(op, ops.Concat | ops.Select) and wanted is not None:
        stored = [quantized(x, wanted, dtype, name) if x.type.quantization else x for x in inputs]
        return apply_all(op, *stored, name=name)
    if _only_picks(op) and own.axis is None:
        results = apply_all(op, *inputs, name=name)
    elif isinstance(op, ops.Pool) and wanted == own and dtype.itemsize <= 2:
        results = apply_all(replace(op, zero_point=own.zero_point[0]), *inputs, name=name)
    elif (
        isinstance(op, Convolution | ops.MatMul)
        and _sums_in_integers(inputs)
        and _room(op, *inputs[:2]) >= 0
    ):
        results = [_products(op, name, *inputs)]
    else:
        results = apply_all(op, *(dequantized(x, name) for x in inputs), name=name)

    if not all(each.type.dtype.kind == "f" or each.type.quantization for each in results):
        require(wanted is None, f"its output is {results[0].type.dtype}, which is not quantized")
        return results
    require(wanted is not None, "its inputs are quantized, so its output needs a quantization")
    assert wanted is not None
    return [quantized(each, wanted, dtype, name) for each in results]


def _trimmed(pool: ops.Pool, sizes: Shape) -> ops.Pool:
    """Drops a last window that starts beyond the input whichever way it rounds, as Arm NN does.

    `Sliding` does that itself only under `ceiling`. Otherwise the padding is cut, so that it ends
    with the window before.
    """
    sliding = pool.sliding
    if isinstance(pool, UntrimmedPool):
        return ops.Pool(pool.pooling, pool.window, sliding, pool.count_padding)
    if sliding.ceiling or not sizes:  # the layer's own check names a rank that is too low
        return pool
    counts, padding = sliding.output_sizes(sizes, pool.window), []
    for slide, count, size, (before, after) in zip(
        sliding.slides(pool.window), counts, sizes, sliding.padding, strict=True
    ):
        if count > 1 and slide.start(count - 1) >= size:
            after = max(slide.start(count - 2) + slide.span - size, 0)
        padding.append((before, after))
    return replace(pool, sliding=replace(sliding, padding=tuple(padding)))


def _check_probabilities(wanted: Quantization | None, dtype: DType) -> None:
    lowest = int(np.iinfo(dtype).min)
    rule = f"its {dtype} output must have scale 1/256 and zero point {lowest}"
    require(wanted is not None, f"{rule}, but has no quantization")
    assert wanted is not None
    given = checked(wanted, dtype, ())
    require(
        given == Quantization((1 / 256,), (lowest,)),
        f"{rule}, not {given.scale[0]} and {given.zero_point[0]}",
    )


def _only_picks(op: Op) -> bool:
    """Whether each output element is a copy, of an input element or of a value as it is stored."""
    nearest = isinstance(op, ops.Resize) and op.interpolation is not ops.Interpolation.LINEAR
    gathers = isinstance(op, ops.Gather | ops.GatherElements | ops.GatherND)
    return nearest or gathers or isinstance(op, Movement | ops.Pad)


def _keeps_range(op: Op) -> bool:
    if isinstance(op, ops.Reduce):
        return op.reduction not in (ops.Reduction.SUM, ops.Reduction.PRODUCT)
    return _only_picks(op) or isinstance(op, ops.Pool | ops.Resize | ops.Clamp | ops.Select)


def _sums_in_integers(inputs: Sequence[Value]) -> bool:
    """Whether one scale for each output channel turns the sums of stored values into real ones."""
    if len(inputs) not in (2, 3):
        return False
    x, weights = inputs[0].type, inputs[1].type
    if x.quantization is None or weights.quantization is None:
        return False
    by_channel = weights.quantization.axis in (None, weights.rank - 1)
    return x.quantization.axis is None and by_channel and {x.dtype, weights.dtype} <= {*_BYTES}


def _room(op: Convolution | ops.MatMul, x: Value, weights: Value) -> int:
    """Returns the largest bias that any sum of these tensors has room for in int32."""
    bounds = []
    for each in (x.type, weights.type):
        assert each.quantization is not None
        bounds.append(accumulation.largest_magnitude(each.dtype, each.quantization.zero_point))
    return accumulation.headroom(op, weights.shape, *bounds)


def _products(
    op: Convolution | ops.MatMul, name: str, x: Value, weights: Value, bias: Value | None = None
) -> Value:
    """In float32. An int32 bias that has no scale of its own has that of the sums."""
    source, filters = x.type.quantization, weights.type.quantization
    assert source is not None and filters is not None
    room = _room(op, x, weights)
    _, zero_points = scale_and_zero_point(filters, weights.type.dtype, weights.type.rank)
    weights = accumulation.subtract_zero_point(weights, zero_points, name)
    scales = (np.ravel(source.scale) * np.ravel(filters.scale)).astype(np.float32)

    summed, added = [], []
    if bias is not None:
        fits = bias.shape == weights.shape[-1:]
        require(fits, f"the bias must have shape {list(weights.shape[-1:])}")
        own = bias.type.quantization
        alike = own is None or (
            not np.any(own.zero_point) and np.allclose(own.scale, scales, rtol=1e-6, atol=0)
        )
        if bias.type.dtype != np.int32 or not alike:
            added.append(dequantized(bias, name))
        elif bias.constant is None or np.all(np.abs(bias.constant.array(), dtype=float) <= room):
            summed.append(bias)
        else:
            added.append(_real(bias, scales, name))
    op = replace(op, zero_point=int(np.ravel(source.zero_point)[0]))
    sums = apply(op, x, weights, *summed, name=name)
    real = _real(sums, scales, name)
    return apply(ops.Binary(ops.BinaryFunction.ADD), real, *added, name=name) if added else real


def _real(sums: Value, scales: Array, name: str) -> Value:
    return apply(ops.Dequantize(), sums, constant(scales), constant(np.zeros((), "i4")), name=name)
