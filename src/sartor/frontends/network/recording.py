"""A network's calls, which can be played again for any input shapes."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from sartor.frontends.importer.graph_importer import name_layers
from sartor.frontends.importer.parsed import ParsedModel
from sartor.ir import Graph, Shape, TensorInfo, TensorType, Value
from sartor.ir.types import require_possible
from sartor.support import limits
from sartor.support.errors import InputError, SartorError

Action = Callable[..., Value | Sequence[Value]]


@dataclass(frozen=True)
class Step:
    """One call. Tensors are known by number, so a recording keeps no graph alive."""

    label: str  # for errors
    name: str
    action: Action
    operands: tuple[int, ...]
    first: int  # the number of its first result

    def play(self, values: Mapping[int, Value]) -> dict[int, Value]:
        made = self.action(*(values[number] for number in self.operands))
        results = [made] if isinstance(made, Value) else made
        for result in results:
            require_possible(result.type, "the result")
        name_layers(results, self.name)
        return dict(enumerate(results, self.first))


@dataclass(frozen=True, eq=False, repr=False)
class Recording(ParsedModel):
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    examples: Mapping[int, Shape]  # for each input, by its number
    steps: Sequence[Step]
    numbers: Mapping[str, int]

    def default_shapes(self) -> Sequence[Shape] | None:
        return list(self.examples.values())

    def build(self, shapes: Sequence[Shape], outputs: Sequence[str]) -> Graph:
        if not outputs:
            raise InputError("the network has no outputs; `outputs=` can name some")
        wanted = {name: self._number(name) for name in outputs}
        inputs = [
            Value(TensorType(shape, info.dtype, info.quantization), info.name)
            for info, shape in zip(self.inputs, shapes, strict=True)
        ]
        for each in inputs:
            require_possible(each.type, f"input {each.name!r}")
        values = dict(zip(self.examples, inputs, strict=True))
        with limits.counting("layers", "the network comes to {} layers"):
            for step in self._needed(set(wanted.values())):
                try:
                    values |= step.play(values)
                except SartorError as error:
                    raise type(error)(f"{step.label}: {error}") from None
        return Graph(inputs, {name: values[number] for name, number in wanted.items()})

    def _number(self, name: str) -> int:
        if name not in self.numbers:
            close = ", ".join(map(repr, difflib.get_close_matches(str(name), self.numbers)))
            hint = f"; the closest are {close}" if close else ""
            raise InputError(f"the network has no tensor {name!r}{hint}")
        return self.numbers[name]

    def _needed(self, pending: set[int]) -> list[Step]:
        needed, stop = [], max(pending, default=0) + 1
        pending -= self.examples.keys()
        for step in reversed(self.steps):
            if not pending.isdisjoint(range(step.first, stop)):
                needed.append(step)
                pending |= set(step.operands) - self.examples.keys()
            stop = min(stop, step.first)
        return needed[::-1]
