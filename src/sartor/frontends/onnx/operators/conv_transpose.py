"""Transposed convolution."""

from dataclasses import replace

from sartor import ops
from sartor.frontends.importer.compose.shapes import (
    channels_first,
    channels_last,
    reshape,
    transpose,
)
from sartor.frontends.importer.nodes import Integers
from sartor.frontends.onnx.operators.layers import AutoPad, sliding
from sartor.frontends.onnx.registry import operator
from sartor.ir import Value, apply
from sartor.ir.symbolic import size_max
from sartor.ops.base import require


@operator("ConvTranspose")
def conv_transpose(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Integers = (),
    group: int = 1,
    kernel_shape: Integers = (),
    output_padding: Integers = (),
    output_shape: Integers = (),
    pads: Integers = (),
    strides: Integers = (),
) -> Value:
    sizes, taps = x.shape[2:], weights.shape[2:]
    require(kernel_shape in ((), taps), f"kernel_shape does not fit weights of {weights.type}")
    is_same = auto_pad.startswith("SAME")
    is_derived = is_same or bool(output_shape)
    geometry = sliding(x, taps, "VALID" if is_derived else auto_pad, pads, strides, dilations)
    added = output_padding or (0,) * len(sizes)
    require(len(added) == len(sizes), f"output_padding does not fit {x.type}")
    require(min(*added, *pads, 0) >= 0, "padding must not be negative")
    margins = zip(geometry.padding, added, strict=True)
    geometry = replace(geometry, padding=tuple((a, b - more) for (a, b), more in margins))
    if is_derived:
        lengths = (len(sizes), x.type.rank) if output_shape else (0,)
        require(len(output_shape) in lengths, f"output_shape does not fit {x.type}")
        scaled = tuple(n * stride for n, stride in zip(sizes, geometry.strides, strict=True))
        wanted = output_shape[-len(sizes) :] or scaled
        whole = geometry.covered_sizes(sizes, taps)
        cuts = [size_max(full - size, 0) for full, size in zip(whole, wanted, strict=True)]
        starts = [cut // 2 if auto_pad == "SAME_UPPER" else cut - cut // 2 for cut in cuts]
        geometry = replace(geometry, padding=tuple((start, 0) for start in starts))
        geometry = geometry.covering(sizes, taps, wanted)

    # ONNX's weights have the shape (inputs, outputs of one group, *kernel).
    inputs, group_outputs = weights.shape[:2]
    require(group > 0 and inputs % group == 0, f"{inputs} inputs do not make {group} groups")
    if group > 1:
        grouped = transpose(
            reshape(weights, (group, inputs // group, group_outputs, -1)), (1, 0, 2, 3)
        )
        weights = reshape(grouped, (inputs // group, group * group_outputs, *taps))
    filters = transpose(weights, (*range(2, weights.type.rank), 0, 1))
    op = ops.ConvTranspose(geometry, group)
    return channels_first(apply(op, channels_last(x), filters, *([bias] if bias else [])))
