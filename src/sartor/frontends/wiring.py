"""Builds the typed graph from a file's nodes, and gathers all that is unsupported on the way."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from sartor.frontends.converters import Converter, Converters
from sartor.frontends.nodes import Body, Node, require_possible
from sartor.frontends.parsed import ParsedModel
from sartor.ir import Graph, Shape, TensorInfo, TensorType, Value
from sartor.ops.base import require
from sartor.support.errors import InputError, ModelError, SartorError, UnsupportedError, quoted


@dataclass(frozen=True, eq=False, repr=False)
class FileModel(ParsedModel):
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    body: Body
    converters: Converters
    suggested_shapes: Sequence[Shape] | None = None
    # Inputs for which the file states not even a rank. Until it is given they pose as scalars.
    shapeless: Collection[str] = ()

    def __post_init__(self) -> None:
        require(self.outputs, "it has no outputs")
        names = [info.name for info in self.inputs]
        names += [name for node in self.body.nodes for name in node.outputs if name]
        seen: set[str] = set()
        for name in names:
            require(name not in seen, f"tensor {name!r} has more than one source")
            seen.add(name)

    def default_shapes(self) -> Sequence[Shape] | None:
        return self.suggested_shapes

    def build(self, shapes: Sequence[Shape], outputs: Sequence[str]) -> Graph:
        self._check_names(outputs)
        wiring = _Wiring(self.body, self.converters)
        inputs = []
        for info, shape in zip(self.inputs, shapes, strict=True):
            inputs.append(Value(TensorType(shape, info.dtype, info.quantization), info.name))
            require_possible(inputs[-1].type, f"input {info.name!r}")
            if info.name in self.shapeless and not shape:
                wiring.refuse("an input of unknown rank, unless `shapes=` gives it", info.name)
            elif info.name in self.body.unreadable:
                wiring.refuse(f"an input with {self.body.unreadable[info.name].what}", info.name)
            else:
                wiring.values[info.name] = inputs[-1]
        return Graph(inputs, wiring.wire(outputs))

    def _check_names(self, outputs: Sequence[str]) -> None:
        known = {info.name for info in (*self.inputs, *self.outputs)}
        if all(isinstance(name, str) and name in known for name in outputs):
            return
        known.update(self.body.weights, self.body.unreadable)
        known.update(name for node in self.body.nodes for name in node.outputs if name)
        for name in outputs:
            if not isinstance(name, str) or name not in known:
                close = difflib.get_close_matches(str(name), known)
                hint = "the closest are" if close else "its outputs are"
                listed = ", ".join(map(repr, close or [info.name for info in self.outputs]))
                raise InputError(f"the model has no tensor {name!r}; {hint} {listed}")


class _Wiring:
    """One build. A node that fails leaves its outputs without values, and the rest go on."""

    def __init__(self, body: Body, converters: Converters) -> None:
        self.values: dict[str, Value] = {}
        self._body = body
        self._converters = converters
        self._producers = {
            name: number for number, node in enumerate(body.nodes) for name in node.outputs if name
        }
        self._refusals: dict[str, list[str]] = {}
        self._failure: ModelError | None = None

    def refuse(self, what: str, where: str) -> None:
        self._refusals.setdefault(what, []).append(where)

    def wire(self, wanted: Sequence[str]) -> dict[str, Value]:
        nodes = [self._body.nodes[number] for number in self._order(wanted)]
        needed = {*wanted, *(name for node in nodes for name in node.inputs if name)}
        for node in nodes:
            if (converter := self._converters.find(node)) is None:
                self.refuse(node.operator, node.name)
            elif objections := dict.fromkeys(self._objections(node, converter)):
                self.refuse(f"{node.operator} with {' and '.join(objections)}", node.name)
            elif all(self._find(name) for name in node.inputs if name):
                self._add(node, converter, needed)
        for name in wanted:
            if name in self._body.unreadable and name not in self._producers:
                self.refuse(f"an output with {self._body.unreadable[name].what}", name)
            else:
                self._find(name)
        if self._refusals:
            raise UnsupportedError(_report(self._refusals))
        if self._failure is not None:
            raise self._failure
        return {name: self.values[name] for name in wanted}

    def _order(self, wanted: Sequence[str]) -> list[int]:
        """The nodes that `wanted` needs, in the file's order as far as their inputs allow."""

        def sources(names: Sequence[str]) -> list[int]:
            return [self._producers[name] for name in names if name in self._producers]

        needs: dict[int, list[int]] = {}
        pending = sources(wanted)
        while pending:
            if (number := pending.pop()) not in needs:
                needs[number] = sources(self._body.nodes[number].inputs)
                pending += needs[number]

        order: dict[int, None] = {}
        entered = set()
        pending = sorted(needs, reverse=True)
        while pending:
            number = pending[-1]
            if waiting := [each for each in needs[number] if each not in order]:
                require(number not in entered, f"{self._body.nodes[number]} depends on itself")
                entered.add(number)
                pending += waiting
            else:
                order[pending.pop()] = None
        return list(order)

    def _objections(self, node: Node, converter: Converter) -> Iterator[str]:
        yield from converter.objections(node)
        for name in (*node.inputs, *node.outputs):
            if name in self._body.unreadable:
                yield self._body.unreadable[name].what

    def _find(self, name: str) -> bool:
        """Whether the tensor has a value. A stored one gets it here."""
        if name not in self.values and name not in self._producers:
            if name in self._body.weights:
                self.values[name] = self._body.weights[name].value(name)
            else:
                self._failure = self._failure or ModelError(f"tensor {name!r} has no source")
        return name in self.values

    def _add(self, node: Node, converter: Converter, needed: Collection[str]) -> None:
        inputs = [self.values[name] if name else None for name in node.inputs]
        try:
            results = converter.convert(node, inputs)
            for result in results:
                require_possible(result.type, "the result")
        except UnsupportedError as error:
            self.refuse(f"{node.operator}: {error}", node.name)
            return
        # The others are what Python and NumPy make of operands that no sound file holds.
        except (SartorError, ArithmeticError, LookupError, MemoryError, ValueError) as error:
            self._failure = self._failure or ModelError(f"{node}: {error}")
            return
        name_layers(results, node.name)
        for number, name in enumerate(node.outputs):
            if number < len(results):
                if results[number] not in inputs:
                    results[number].name = name
                self.values[name] = results[number]
            elif name in needed:
                self.refuse(f"{node.operator} with {number + 1} outputs", node.name)


def name_layers(results: Sequence[Value], name: str) -> None:
    pending = list(results)
    while pending:
        layer = pending.pop().producer
        if layer is not None and not layer.name:
            layer.name = name
            for output in layer.outputs:
                output.name = name
            pending += layer.inputs


def _report(refusals: Mapping[str, Sequence[str]]) -> str:
    lines = ["the model needs what Sartor does not support:"]
    for what, (first, *others) in refusals.items():
        more = f" and {len(others)} more" if others else ""
        lines.append(f"  {what} (at {quoted(first)}{more})")
    return "\n".join(lines)
