"""Operators on sequences of tensors inside a model.

A sequence is a Python list of values during the import, so no sequence exists at run time.
"""

from sartor.frontends.importer.compose import shapes
from sartor.frontends.importer.compose.operands import integer, integers, resolve_axis, scalar
from sartor.frontends.importer.nodes import TensorList
from sartor.frontends.onnx.operators.formulas import I64
from sartor.frontends.onnx.registry import operator
from sartor.ir import Value
from sartor.ops.base import require, require_same_dtype
from sartor.support import limits


@operator("Identity", since=14)
def identity(x: Value | TensorList) -> Value:
    return x


@operator("SequenceEmpty", ignores=["dtype"])
def sequence_empty() -> TensorList:
    return TensorList([])


@operator("SequenceConstruct")
def sequence_construct(first: Value, *rest: Value) -> TensorList:
    require_same_dtype(first.type, *(each.type for each in rest))
    return TensorList([first, *rest])


@operator("SplitToSequence")
def split_to_sequence(
    x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1
) -> TensorList:
    """`split` lists the parts' sizes, or is one size for every part but a shorter last one."""
    whole = x.shape[resolve_axis(axis, x.type.rank)]
    if split is not None and split.type.rank > 0:
        sizes = list(integers(split, "the sizes"))
    else:
        size = 1 if split is None else integer(split, "the size")
        require(size > 0, f"the size of a part is {size}")
        limits.check("layers", whole // size, "it has {} or more parts")
        sizes = [size] * (whole // size) + ([whole % size] if whole % size else [])
    parts = shapes.split(x, axis, sizes) if sizes or whole else []
    drops_axis = split is None and not keepdims
    return TensorList([shapes.squeeze(each, [axis]) for each in parts] if drops_axis else parts)


def _index(position: int, sequence: TensorList, may_be_end: bool = False) -> int:
    """Checks a position that may count from the end, and returns it counted from the start."""
    length = len(sequence.items)
    fits = -length <= position < length + may_be_end
    require(fits, f"position {position} is outside a sequence of {length}")
    return position + length if position < 0 else position


@operator("SequenceAt")
def sequence_at(sequence: TensorList, position: Value) -> Value:
    """Picks an item. If all have one shape, a run-time position is just a gather."""
    if position.constant is None:
        limits.count("layers", len(sequence.items))
        if sequence.items and all(x.shape == sequence.items[0].shape for x in sequence.items):
            return shapes.gather(shapes.stack(sequence.items, 0), shapes.reshape(position, ()), 0)
    item = sequence.items[_index(integer(position, "the position"), sequence)]
    return shapes.reshape(item, item.shape)  # a new value, or else the item would be renamed


@operator("SequenceInsert")
def sequence_insert(sequence: TensorList, x: Value, position: Value | None = None) -> TensorList:
    items = sequence.items
    require_same_dtype(x.type, *(each.type for each in items[:1]))
    given = len(items) if position is None else integer(position, "the position")
    index = _index(given, sequence, may_be_end=True)
    return TensorList([*items[:index], x, *items[index:]])


@operator("SequenceErase")
def sequence_erase(sequence: TensorList, position: Value | None = None) -> TensorList:
    index = _index(-1 if position is None else integer(position, "the position"), sequence)
    return TensorList(sequence.items[:index] + sequence.items[index + 1 :])


@operator("SequenceLength")
def sequence_length(sequence: TensorList) -> Value:
    return scalar(len(sequence.items), I64)


@operator("ConcatFromSequence")
def concat_from_sequence(sequence: TensorList, *, axis: int, new_axis: int = 0) -> Value:
    require(sequence.items, "the sequence is empty")
    limits.count("layers", len(sequence.items))
    return (shapes.stack if new_axis else shapes.concatenate)(sequence.items, axis)
