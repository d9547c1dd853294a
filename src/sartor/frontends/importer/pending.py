"""The work that is left after a cut, and what is known to it. It refers to no graph."""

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
    """A tensor that an earlier part has dealt with: a constant, or one that the run keeps.

    For a sequence of tensors, `items` says that of each.
    """

    type: TensorType
    kept_as: str = ""
    constant: Constant | None = None
    probe: Array | None = None
    items: Sequence[Known] | None = None

    def value(self, name: str) -> Value:
        return Value(self.type, name, self.constant, probe=self.probe)

    def kept_names(self) -> list[str]:
        """The names of all that the run keeps for it."""
        tensors = [self] if self.items is None else self.items
        return [each.kept_as for each in tensors if each.kept_as]

    def renamed(self, name: str) -> Known:
        """With what the run keeps for it under this name, or under names made from it."""
        if self.items is not None:
            items = [each.renamed(f"{name} item {n}") for n, each in enumerate(self.items)]
            return replace(self, items=items)
        return self if self.constant else replace(self, kept_as=name)

    def answered(self, constants: Mapping[str, tuple[Constant, Array | None]]) -> Known:
        """As a constant, with its probe, if it is kept under one of these names."""
        if self.items is not None:
            return replace(self, items=[each.answered(constants) for each in self.items])
        return Known(self.type, "", *constants[self.kept_as]) if self.kept_as in constants else self


@dataclass(frozen=True)
class PendingNodes:
    nodes: Sequence[Node]
    weights: Mapping[str, Weights]
    known: Mapping[str, Known]
    wanted: Sequence[str]
    serial: int = 0  # how many names have been made up
    ordinal: int = FIRST_ORDINAL  # of the next open size

    def answered(self, answers: Mapping[str, Array]) -> PendingNodes:
        """With these kept tensors as constants. Their sizes are open, since others will come."""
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
        """With these further kept tensors, whose sizes are open where they differ from `before`."""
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
