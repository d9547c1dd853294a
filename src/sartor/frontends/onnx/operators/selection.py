"""Operators whose output sizes depend on the data: NonZero, Compress, Unique and NMS.

Each computes a result that is padded to its largest possible size, and then trims it.
"""

from __future__ import annotations

from typing import Literal

import numpy as np

from sartor import ops
from sartor.frontends.importer.compose import shapes
from sartor.frontends.importer.compose.operands import integer, resolve_axis, scalar
from sartor.frontends.importer.control_flow import trimmed
from sartor.frontends.onnx.registry import operator
from sartor.ir import Value, apply, apply_all
from sartor.ir.symbolic import size_clamp
from sartor.ops.base import require
from sartor.ops.core.selection import NonZero, Unique
from sartor.ops.nn.suppression import NonMaxSuppression


def _along(x: Value, axis: int | None) -> tuple[Value, int]:
    if axis is None:
        return shapes.reshape(x, [x.type.size]), 0
    return x, resolve_axis(axis, x.type.rank)


@operator("NonZero")
def non_zero(x: Value) -> list[Value]:
    rows, count = apply_all(NonZero(), x)
    return trimmed(count, (shapes.transpose(rows, (1, 0)), 1))


@operator("Compress")
def compress(x: Value, condition: Value, *, axis: int | None = None) -> list[Value]:
    require(condition.type.rank == 1, f"the condition cannot be {condition.type}")
    x, axis = _along(x, axis)
    rows, count = apply_all(NonZero(), shapes.sliced(condition, {0: slice(x.shape[axis])}))
    return trimmed(count, (shapes.gather(x, shapes.squeeze(rows, [1]), axis), axis))


@operator("Unique")
def unique(x: Value, *, axis: int | None = None, sorted: Literal[0, 1] = 1) -> list[Value]:
    x, axis = _along(x, axis)
    values, firsts, inverse, counts, count = apply_all(Unique(axis, bool(sorted)), x)
    return trimmed(count, (values, axis), (firsts, 0), (inverse, None), (counts, 0))


def _box_count(most: Value, boxes: int) -> int:
    """Reads the most boxes to keep. Exporters write the greatest int64, which no size can hold."""
    require(most.type.dtype == np.int64, f"the number of boxes cannot be {most.type.dtype}")
    small = apply(ops.Clamp(0, 2**31), most)
    return size_clamp(integer(small, "the number of boxes"), 0, boxes)


@operator("NonMaxSuppression")
def non_max_suppression(
    boxes: Value,
    scores: Value,
    most: Value | None = None,
    most_overlap: Value | None = None,
    score_to_beat: Value | None = None,
    *,
    center_point_box: Literal[0, 1] = 0,
) -> list[Value]:
    require(boxes.type.rank == 3, f"the boxes cannot be {boxes.type}")
    dtype = boxes.type.dtype
    if center_point_box:
        centres, sides = shapes.split(boxes, 2, (2, 2))
        halves = apply(ops.Binary(ops.BinaryFunction.MUL), sides, scalar(0.5, dtype))
        ways = ops.BinaryFunction.SUB, ops.BinaryFunction.ADD
        boxes = shapes.concatenate([apply(ops.Binary(way), centres, halves) for way in ways], 2)
    limit = 0 if most is None else _box_count(most, boxes.shape[1])
    limits = most_overlap or scalar(0, dtype), score_to_beat or scalar(-np.inf, dtype)
    rows, _, count = apply_all(NonMaxSuppression(limit, drops_equal=False), boxes, scores, *limits)
    return trimmed(count, (rows, 0))
