"""Operators that rearrange tensors.

Several take a list as an attribute in their older versions and as an operand in newer ones.
"""

from typing import Literal

from sartor.frontends.importer.compose import shapes
from sartor.frontends.importer.compose.operands import integers, number, resolve_axes, resolve_axis
from sartor.frontends.importer.nodes import Integers, Node
from sartor.frontends.onnx.registry import operator
from sartor.ir import Value, apply, ceil_div
from sartor.ir.substitution import symbols_in
from sartor.ir.symbolic import hint, is_zero_where_empty, size_max, value_of
from sartor.ops import PadMode, Region, Split
from sartor.ops.base import broadcast_shape, require

BlockOrder = Literal["DCR", "CRD"]
Border = Literal["constant", "edge", "reflect", "wrap"]


def _listed(operand: Value | None, what: str, attribute: Integers = ()) -> Integers:
    return attribute if operand is None else integers(operand, what)


@operator("Reshape")
def reshape(x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    sizes = list(integers(shape, "the shape"))
    for axis, size in enumerate(sizes):
        if allowzero or size < 0:
            continue
        if axis >= x.type.rank:
            require(size != 0, f"{x.type} has no axis {axis} to take a size from")
        elif not is_zero_where_empty(x.shape[axis], size):  # a 0 copies the input's size
            sizes[axis] = x.shape[axis]
    return shapes.reshape(x, sizes)


@operator("Flatten")
def flatten(x: Value, *, axis: int = 1) -> Value:
    return shapes.flatten(x, axis)


@operator("Squeeze")
def squeeze(x: Value, operand: Value | None = None, *, axes: Integers = ()) -> Value:
    return shapes.squeeze(x, _listed(operand, "the axes", axes) or None)


@operator("Unsqueeze")
def unsqueeze_by_attribute(x: Value, *, axes: Integers) -> Value:
    return shapes.unsqueeze(x, axes)


@operator("Unsqueeze", since=13)
def unsqueeze(x: Value, axes: Value) -> Value:
    return shapes.unsqueeze(x, integers(axes, "the axes"))


@operator("Transpose")
def transpose(x: Value, *, perm: Integers = ()) -> Value:
    return shapes.transpose(x, perm or reversed(range(x.type.rank)))


@operator("Expand")
def expand(x: Value, shape: Value) -> Value:
    return shapes.broadcast(x, broadcast_shape(x.shape, integers(shape, "the shape")))


@operator("Tile")
def tile(x: Value, repeats: Value) -> Value:
    return shapes.tile(x, integers(repeats, "the repeats"))


def _backward_start(start: int, size: int) -> int:
    """Unlike in Python, a backward walk from before the first element still takes that one."""
    return size_max(start + size, 0) if start < -1 else start


def _slice(x: Value, starts: Integers, ends: Integers, axes: Integers, steps: Integers) -> Value:
    axes = resolve_axes(axes or range(len(starts)), x.type.rank)
    steps = steps or (1,) * len(starts)
    same = len(starts) == len(ends) == len(axes) == len(steps)
    require(same, "the starts, ends, axes and steps differ in length")
    slices = {
        axis: slice(_backward_start(start, x.shape[axis]) if step < 0 else start, end, step)
        for axis, start, end, step in zip(axes, starts, ends, steps, strict=True)
    }
    return shapes.sliced(x, slices)


@operator("Slice")
def slice_by_attributes(
    x: Value, *, starts: Integers, ends: Integers, axes: Integers = ()
) -> Value:
    return _slice(x, starts, ends, axes, ())


@operator("Slice", since=10)
def slice_by_operands(
    x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> Value:
    bounds = integers(starts, "the starts"), integers(ends, "the ends")
    return _slice(x, *bounds, _listed(axes, "the axes"), _listed(steps, "the steps"))


@operator("Split")
def split(
    x: Value,
    operand: Value | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    split: Integers = (),
    node: Node,
) -> list[Value]:
    count = len(node.outputs)
    if sizes := _listed(operand, "the sizes", split):
        require(len(sizes) == count, "there must be one size for each output")
        return shapes.split(x, axis, sizes)
    if num_outputs is None:
        return shapes.split_evenly(x, axis, count)
    require(num_outputs == count, f"num_outputs is {num_outputs}, but it has {count}")
    whole = x.shape[resolve_axis(axis, x.type.rank)]
    share = ceil_div(whole, count)
    return shapes.split(x, axis, [share] * (count - 1) + [whole - share * (count - 1)])


@operator("Concat")
def concat(first: Value, *rest: Value, axis: int) -> Value:
    return shapes.concatenate([first, *rest], axis)


@operator("Gather")
def gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return shapes.gather(x, indices, axis)


def _may_change_sign(pad: int) -> bool:
    """Whether a pad such as `length - 5` crops a short input. The sign of any other is guarded."""
    return (value_of(pad, dict.fromkeys(symbols_in(pad), 1)) < 0) != (hint(pad) < 0)


def _pad(x: Value, pads: Integers, axes: Integers, mode: Border, value: float) -> Value:
    """Negative pads crop, and do so before anything is mirrored."""
    axes = resolve_axes(axes or range(x.type.rank), x.type.rank)
    require(len(pads) == 2 * len(axes), f"{len(pads)} pads do not fit {len(axes)} axes")
    given = {axis: (pads[place], pads[place + len(axes)]) for place, axis in enumerate(axes)}
    margins = [given.get(axis, (0, 0)) for axis in range(x.type.rank)]
    if mode == "constant" and any(_may_change_sign(each) for each in pads):
        padded = shapes.pad(x, [(size_max(a, 0), size_max(b, 0)) for a, b in margins], value=value)
        origin = tuple(size_max(-before, 0) for before, _ in margins)
        shape = tuple(size + sum(pair) for size, pair in zip(x.shape, margins, strict=True))
        return apply(Split((Region(origin, shape),)), padded)
    cuts = [(-before * (before < 0), -after * (after < 0)) for before, after in margins]
    padding = [(before * (before >= 0), after * (after >= 0)) for before, after in margins]
    if mode == "constant":  # here a cut may reach into the other side's padding
        return shapes.crop(shapes.pad(x, padding, value=value), cuts)
    return shapes.pad(shapes.crop(x, cuts), padding, PadMode(mode))


@operator("Pad")
def pad_by_attributes(
    x: Value, *, mode: Border = "constant", pads: Integers, value: float = 0.0
) -> Value:
    return _pad(x, pads, (), mode, value)


@operator("Pad", since=11)
def pad(
    x: Value,
    pads: Value,
    value: Value | None = None,
    axes: Value | None = None,
    *,
    mode: Border = "constant",
) -> Value:
    filling = number(value, "the value") if value and value.type.size and mode == "constant" else 0
    return _pad(x, integers(pads, "the pads"), _listed(axes, "the axes"), mode, filling)


@operator("DepthToSpace")
def depth_to_space(x: Value, *, blocksize: int, mode: BlockOrder = "DCR") -> Value:
    result = shapes.depth_to_space(shapes.channels_last(x), blocksize, mode == "CRD")
    return shapes.channels_first(result)


@operator("SpaceToDepth")
def space_to_depth(x: Value, *, blocksize: int, mode: BlockOrder = "DCR") -> Value:
    result = shapes.space_to_depth(shapes.channels_last(x), blocksize, mode == "CRD")
    return shapes.channels_first(result)
