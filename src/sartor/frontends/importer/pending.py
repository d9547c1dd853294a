"""The nodes that remain to be imported after a cut, and what is known about their inputs.

Nothing here refers to a graph, so the same record serves every run that reaches the cut.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from sartor.frontends.importer.nodes import Node, Weights
from sartor.ir import Array, Constant, Shape, TensorType, Value
from sartor.ir.constant import SMALL
from sartor.ir.extents import open_dimension, probe

FIRST_ORDINAL = 16  # of the open sizes that come from data; lower ones are the inputs'


@dataclass(frozen=True)
class Known:
    """A tensor that comes from an earlier part: a constant, or one that the run keeps by name.

    For a sequence of tensors, `items` describes each of them.
    """

    type: TensorType
    kept_as: str = ""
    constant: Constant | None = None
    probe: Array | None = None
    items: Sequence[Known] | None = None

    def value(self, name: str) -> Value:
        return Value(self.type, name, self.constant, probe=self.probe)

    def kept_names(self) -> list[str]:
        """Returns the names under which the run keeps this tensor, or this sequence's items."""
        tensors = [self] if self.items is None else self.items
        return [each.kept_as for each in tensors if each.kept_as]

    def renamed(self, name: str) -> Known:
        """Returns a copy that the run keeps under `name`. Items get names derived from it."""
        if self.items is not None:
            items = [each.renamed(f"{name} item {n}") for n, each in enumerate(self.items)]
            return replace(self, items=items)
        return self if self.constant else replace(self, kept_as=name)

    def answered(self, constants: Mapping[str, tuple[Constant, Array | None]]) -> Known:
        """Returns a copy that is a constant, if `constants` has the name that it is kept under."""
        if self.items is not None:
            return replace(self, items=[each.answered(constants) for each in self.items])
        return Known(self.type, "", *constants[self.kept_as]) if self.kept_as in constants else self


@dataclass(frozen=True)
class PendingNodes:
    """The input of a `GraphImporter`: nodes, the tensors that they read, and the wanted ones."""

    nodes: Sequence[Node]
    weights: Mapping[str, Weights]
    known: Mapping[str, Known]
    wanted: Sequence[str]
    serial: int = 0  # how many names have been made up
    ordinal: int = FIRST_ORDINAL  # of the next open size

    def answered(self, answers: Mapping[str, Array]) -> PendingNodes:
        """Turns the tensors that a cut asked for into constants with these contents.

        Integers among them become open sizes, because later runs will bring other values.
        """
        ordinal, constants = self.ordinal, {}
        for name, array in answers.items():
            array, probes = np.array(array), None
            if array.dtype in (np.int32, np.int64) and array.size <= SMALL:
                sizes = [open_dimension(1, ordinal + number) for number in range(array.size)]
                others = np.array([probe(each) for each in sizes], array.dtype)
                probes = np.where(array >= 0, others.reshape(array.shape), array)
                ordinal += array.size
            constants[name] = Constant.of(array), probes
        known = {name: each.answered(constants) for name, each in self.known.items()}
        return replace(self, known=known, ordinal=ordinal)

    def given(self, types: Mapping[str, TensorType], before: Sequence[Shape]) -> PendingNodes:
        """Adds tensors that the run keeps. A size that differs from `before` becomes open."""
        known, ordinal = dict(self.known), self.ordinal
        for (name, type), old in zip(types.items(), before, strict=True):
            shape = tuple(
                old[axis]
                if len(old) == type.rank and old[axis] == size
                else open_dimension(int(size), ordinal + axis)
                for axis, size in enumerate(type.shape)
            )
            known[name] = Known(type.with_shape(shape), name)
            ordinal += type.rank
        return replace(self, known=known, ordinal=ordinal)
