"""Converters for operators whose number of results depends on the data."""

from __future__ import annotations

import numpy as np

from sartor import ops
from sartor.frontends.importer.compose import shapes
from sartor.frontends.importer.compose.operands import integer
from sartor.frontends.importer.control_flow import trimmed
from sartor.frontends.importer.nodes import Node
from sartor.frontends.tflite.table import QUANTIZED, operator
from sartor.ir import Value, apply, apply_all
from sartor.ops.base import require
from sartor.ops.core.selection import NonZero, Unique
from sartor.ops.nn.suppression import NonMaxSuppression

_AS_INT32 = ops.Cast(np.dtype(np.int32))


@operator("WHERE")
def where(condition: Value) -> list[Value]:
    rows, count = apply_all(NonZero(), condition)
    return trimmed(count, (rows, 0))


@operator("UNIQUE", ignores=["idx_out_type"])
@operator(QUANTIZED + "UNIQUE", ignores=["idx_out_type"])
def unique(x: Value, *, node: Node) -> list[Value]:
    require(x.type.rank == 1, f"the input cannot be {x.type}")
    values, _, inverse, _, count = apply_all(Unique(0, sorts=False), x)
    return trimmed(count, (values, 0), (apply(ops.Cast(node.declared[1].dtype), inverse), None))


@operator("NON_MAX_SUPPRESSION_V5")
def soft_suppression(
    boxes: Value,
    scores: Value,
    most: Value,
    most_overlap: Value,
    score_to_beat: Value,
    softness: Value | None = None,
) -> list[Value]:
    """Non-maximum suppression. It keeps up to `most` boxes, and pads its outputs with zeros.

    A box needs a score above `score_to_beat`. `most_overlap` is the IoU threshold, and `softness`
    is Soft-NMS's sigma.
    """
    op = NonMaxSuppression(integer(most, "the number of boxes"), drops_equal=True)
    boxes, scores = shapes.unsqueeze(boxes, [0]), shapes.unsqueeze(scores, [0, 1])
    limits = [most_overlap, score_to_beat, *([softness] if softness else [])]
    rows, scores, count = apply_all(op, boxes, scores, *limits)
    indices = shapes.squeeze(shapes.sliced(rows, {1: slice(2, 3)}), [1])
    return [apply(_AS_INT32, indices), scores, apply(_AS_INT32, count)]


@operator("NON_MAX_SUPPRESSION_V4")
def suppression(
    boxes: Value, scores: Value, most: Value, most_overlap: Value, score_to_beat: Value
) -> list[Value]:
    return soft_suppression(boxes, scores, most, most_overlap, score_to_beat)[::2]
