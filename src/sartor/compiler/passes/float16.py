"""Keeps float32 between the layers of a float16 graph.

This decides what a graph computes, so it is no optimisation: it runs before the rewrites, and also
where they are switched off. Afterwards a result is rounded to float16 only by a Cast of the model's
own, or on its way to an output. No result then depends on which layers a back end fuses.
"""

from __future__ import annotations

import numpy as np

from sartor.ir import Graph, Layer, Value, apply, apply_all
from sartor.ops import Cast, Gather, GatherElements, GatherND, NarrowToFloat16, Pad, Select
from sartor.ops.core.views import Movement

_FLOAT16, _FLOAT32 = np.dtype(np.float16), np.dtype(np.float32)
# These only pass elements on, so float16 holds their results if it holds their inputs.
_COPYING = (Movement, Gather, GatherElements, GatherND, Pad, Select)


def widen_float16(graph: Graph) -> None:
    """Rebuilds in float32 each layer that hands a computed float16 result on, or that takes one.

    The others stay as they are, such as a graph's only operator or a lookup in a float16 table.
    """
    layers = [layer for layer in graph.layers() if _may_widen(layer)]
    wanted = _read_by_arithmetic(layers)
    unrounded = _Unrounded(layers)
    for layer in layers:
        reads_unrounded = any(unrounded.of(value) for value in layer.inputs)
        feeds_arithmetic = not wanted.isdisjoint(layer.outputs)
        if isinstance(layer.op, _COPYING):
            widens = reads_unrounded and feeds_arithmetic
        else:
            widens = reads_unrounded or (feeds_arithmetic and not isinstance(layer.op, Cast))
        if not widens:
            continue
        results = apply_all(layer.op, *map(unrounded.widened, layer.inputs), name=layer.name)
        for old, new in zip(layer.outputs, results, strict=True):
            new.name = old.name
            declared = new if new.type == old.type else apply(NarrowToFloat16(), new)
            declared.name = old.name
            graph.replace(old, declared)


def _is_float16(value: Value) -> bool:
    return bool(value.type.dtype == _FLOAT16)


def _may_widen(layer: Layer) -> bool:
    return any(map(_is_float16, layer.inputs)) and not layer.op.needs_declared_types


def _read_by_arithmetic(layers: list[Layer]) -> set[Value]:
    """Returns the float16 tensors that a layer computes with, directly or after copies."""
    wanted: set[Value] = set()
    for layer in reversed(layers):
        if not isinstance(layer.op, _COPYING) or not wanted.isdisjoint(layer.outputs):
            wanted.update(filter(_is_float16, layer.inputs))
    return wanted


class _Unrounded:
    """Finds the wider values that float16 ones were rounded from."""

    def __init__(self, layers: list[Layer]) -> None:
        """Folds again, in float32, the float16 constants that were folded from other constants."""
        self._constants: dict[Value, Value] = {}
        for value, layer in _folded_constants(layers):
            if isinstance(layer.op, NarrowToFloat16):
                self._constants[value] = layer.inputs[0]
            elif self._was_rounded(layer):
                self._constants[value] = apply(layer.op, *map(self.widened, layer.inputs))

    def _was_rounded(self, folded: Layer) -> bool:
        if len(folded.outputs) > 1 or not _may_widen(folded) or isinstance(folded.op, Cast):
            return False
        return not isinstance(folded.op, _COPYING) or any(map(self.of, folded.inputs))

    def of(self, value: Value) -> Value | None:
        """Returns the value that this one was rounded from, or None if float16 holds it exactly."""
        if value.producer is not None and isinstance(value.producer.op, NarrowToFloat16):
            return value.producer.inputs[0]
        return self._constants.get(value)

    def widened(self, value: Value) -> Value:
        """Returns a float16 value as float32, unrounded if possible, and any other as it is."""
        if not _is_float16(value):
            return value
        source = self.of(value) or value
        return source if source.type.dtype == _FLOAT32 else apply(Cast(_FLOAT32), source)


def _folded_constants(layers: list[Layer]) -> list[tuple[Value, Layer]]:
    """Returns the folded float16 constants that the layers depend on, each with its layer.

    Each comes after those that it was folded from.
    """
    found: dict[Value, Layer] = {}
    pending = [value for layer in layers for value in layer.inputs]
    while pending:
        value = pending.pop()
        if value.folded_from is not None and _is_float16(value) and value not in found:
            found[value] = value.folded_from
            pending += value.folded_from.inputs
    return sorted(found.items(), key=lambda pair: pair[1].position)
