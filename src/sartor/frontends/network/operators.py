"""Applies one operator to values that may be quantized, for `Network` and standalone workloads.

The result is as if the operator worked on real numbers. Operators that only copy elements, pooling,
convolutions and matrix products stay on the integers where they can. Everything else is
dequantized, computed in float and quantized again.
"""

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
from sartor.frontends.importer.scales import checked_quantization
from sartor.ir import Array, DType, Op, Quantization, Shape, Value, apply, apply_all, constant
from sartor.ops.base import require
from sartor.ops.core.views import Movement
from sartor.ops.nn.linear import Convolution
from sartor.ops.quantized import accumulation
from sartor.support.errors import SartorError, quoted

_BYTES = (np.dtype(np.uint8), np.dtype(np.int8))


class UntrimmedPool(ops.Pool):
    """A `Pool` from a file of the first release, which keeps every window when it rounds down.

    Its last window may start beyond the input, and such a file must keep its output's size.
    """


def apply_operator(
    op: Op, inputs: Sequence[Value], quantization: Quantization | None = None, name: str = ""
) -> list[Value]:
    """Returns the outputs of `op`, as if it worked on the real values of its inputs.

    `quantization` is that of the outputs, whose type is that of the first quantized input. For an
    operator whose results stay within its input's range, it defaults to that input's.
    """
    label = f"{op.name} {quoted(name)}" if name else op.name
    try:
        if isinstance(op, ops.Pool) and len(inputs) == 1:
            op = _drop_window_beyond_input(op, inputs[0].shape[1:-1])
        return _apply(op, inputs, quantization, name)
    except SartorError as error:
        if str(error).startswith(label):
            raise
        raise type(error)(f"{label}: {error}") from None


def _apply(op: Op, inputs: Sequence[Value], target: Quantization | None, name: str) -> list[Value]:
    given = [
        checked_quantization(each.type.quantization, each.type.dtype, each.shape)
        for each in inputs
        if each.type.quantization is not None
    ]
    if not given or isinstance(op, ops.Cast | ops.Quantize | ops.Dequantize):
        require(target is None, "its output is not quantized, so it takes no quantization")
        return apply_all(op, *inputs, name=name)

    # `source` and `dtype` are those of the first quantized input.
    source, dtype = given[0], next(each.type.dtype for each in inputs if each.type.quantization)
    if isinstance(op, ops.Softmax) and not op.log and dtype in _BYTES:
        _check_softmax_quantization(target, dtype)
    if target is None and _keeps_range(op):
        require(
            source.axis is None, "the input has a scale for each channel, so give a quantization"
        )
        target = source
    if target is not None:
        require(getattr(target, "axis", None) is None, "the output takes one scale, not several")
        target = checked_quantization(target, dtype, ())

    if isinstance(op, ops.Concat | ops.Select) and target is not None:
        requantized = [
            quantized(x, target, dtype, name) if x.type.quantization else x for x in inputs
        ]
        return apply_all(op, *requantized, name=name)
    if _only_copies(op) and source.axis is None:
        results = apply_all(op, *inputs, name=name)
    elif isinstance(op, ops.Pool) and target == source and dtype.itemsize <= 2:
        results = apply_all(replace(op, zero_point=source.zero_point[0]), *inputs, name=name)
    elif (
        isinstance(op, Convolution | ops.MatMul)
        and _suits_integer_kernels(inputs)
        and _headroom(op, *inputs[:2]) >= 0
    ):
        results = [_integer_product(op, name, *inputs)]
    else:
        results = apply_all(op, *(dequantized(x, name) for x in inputs), name=name)

    if not all(each.type.dtype.kind == "f" or each.type.quantization for each in results):
        require(target is None, f"its output is {results[0].type.dtype}, which is not quantized")
        return results
    require(target is not None, "its inputs are quantized, so its output needs a quantization")
    assert target is not None
    return [quantized(each, target, dtype, name) for each in results]


def _drop_window_beyond_input(pool: ops.Pool, sizes: Shape) -> ops.Pool:
    """Drops a pool's last window if it starts beyond the input, as Arm NN does.

    `Sliding` does so itself only when it rounds up. When it rounds down, this function cuts the
    padding so that it ends with the window before.
    """
    sliding = pool.sliding
    if isinstance(pool, UntrimmedPool):
        return ops.Pool(pool.pooling, pool.window, sliding, pool.count_padding)
    if sliding.ceiling or not sizes:  # the layer's own check names a rank that is too low
        return pool
    counts, padding = sliding.output_sizes(sizes, pool.window), []
    for axis, count, size, (before, after) in zip(
        sliding.window_axes(pool.window), counts, sizes, sliding.padding, strict=True
    ):
        if count > 1 and axis.start(count - 1) >= size:
            after = max(axis.start(count - 2) + axis.span - size, 0)
        padding.append((before, after))
    return replace(pool, sliding=replace(sliding, padding=tuple(padding)))


def _check_softmax_quantization(target: Quantization | None, dtype: DType) -> None:
    lowest = int(np.iinfo(dtype).min)
    rule = f"its {dtype} output must have scale 1/256 and zero point {lowest}"
    require(target is not None, f"{rule}, but has no quantization")
    assert target is not None
    given = checked_quantization(target, dtype, ())
    require(
        given == Quantization((1 / 256,), (lowest,)),
        f"{rule}, not {given.scale[0]} and {given.zero_point[0]}",
    )


def _only_copies(op: Op) -> bool:
    """Tells whether each output element is a copy of an input element or of a padding value."""
    nearest = isinstance(op, ops.Resize) and op.interpolation is not ops.Interpolation.LINEAR
    gathers = isinstance(op, ops.Gather | ops.GatherElements | ops.GatherND)
    return nearest or gathers or isinstance(op, Movement | ops.Pad)


def _keeps_range(op: Op) -> bool:
    """Tells whether the input's quantization can serve the output too."""
    if isinstance(op, ops.Reduce):
        return op.reduction not in (ops.Reduction.SUM, ops.Reduction.PRODUCT)
    return _only_copies(op) or isinstance(op, ops.Pool | ops.Resize | ops.Clamp | ops.Select)


def _suits_integer_kernels(inputs: Sequence[Value]) -> bool:
    """Tells whether a product's sums can be taken on the 8-bit integers and scaled afterwards.

    For that the input needs one scale, and the weights one or one for each output channel.
    """
    if len(inputs) not in (2, 3):
        return False
    x, weights = inputs[0].type, inputs[1].type
    if x.quantization is None or weights.quantization is None:
        return False
    by_channel = weights.quantization.axis in (None, weights.rank - 1)
    return x.quantization.axis is None and by_channel and {x.dtype, weights.dtype} <= {*_BYTES}


def _headroom(op: Convolution | ops.MatMul, x: Value, weights: Value) -> int:
    """Returns the largest bias that any sum of these tensors has room for in int32."""
    bounds = []
    for each in (x.type, weights.type):
        assert each.quantization is not None
        bounds.append(accumulation.largest_magnitude(each.dtype, each.quantization.zero_point))
    return accumulation.headroom(op, weights.shape, *bounds)


def _integer_product(
    op: Convolution | ops.MatMul, name: str, x: Value, weights: Value, bias: Value | None = None
) -> Value:
    """Sums a convolution or matrix product in int32, and returns the real result as float32.

    An int32 bias without a scale is taken to have the scale of the sums. Such a bias joins the
    integer sums, unless it is a constant that could make them overflow. Any other is added in
    float.
    """
    source, filters = x.type.quantization, weights.type.quantization
    assert source is not None and filters is not None
    headroom = _headroom(op, x, weights)
    _, zero_points = scale_and_zero_point(filters, weights.type.dtype, weights.type.rank)
    weights = accumulation.subtract_zero_point(weights, zero_points, name)
    scales = (np.ravel(source.scale) * np.ravel(filters.scale)).astype(np.float32)

    integer_bias, float_bias = [], []
    if bias is not None:
        fits = bias.shape == weights.shape[-1:]
        require(fits, f"the bias must have shape {list(weights.shape[-1:])}")
        bias_quantization = bias.type.quantization
        has_scale_of_sums = bias_quantization is None or (
            not np.any(bias_quantization.zero_point)
            and np.allclose(bias_quantization.scale, scales, rtol=1e-6, atol=0)
        )
        if bias.type.dtype != np.int32 or not has_scale_of_sums:
            float_bias.append(dequantized(bias, name))
        elif bias.constant is None or np.all(
            np.abs(bias.constant.array(), dtype=float) <= headroom
        ):
            integer_bias.append(bias)
        else:
            float_bias.append(_dequantize_sums(bias, scales, name))
    op = replace(op, zero_point=int(np.ravel(source.zero_point)[0]))
    sums = apply(op, x, weights, *integer_bias, name=name)
    real = _dequantize_sums(sums, scales, name)
    return (
        apply(ops.Binary(ops.BinaryFunction.ADD), real, *float_bias, name=name)
        if float_bias
        else real
    )


def _dequantize_sums(sums: Value, scales: Array, name: str) -> Value:
    return apply(ops.Dequantize(), sums, constant(scales), constant(np.zeros((), "i4")), name=name)
