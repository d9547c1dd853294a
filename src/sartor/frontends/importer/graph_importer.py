"""Builds a typed graph from a file's nodes, by calling each node's converter in turn."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from sartor.frontends.importer import branches, loops
from sartor.frontends.importer.converters import Converter, Results
from sartor.frontends.importer.nodes import Body, Choose, Inline, Node, Repeat, Subgraph, TensorList
from sartor.frontends.importer.parsed import Observations
from sartor.frontends.importer.scope import GUESSES, Guessed, Scope
from sartor.frontends.importer.support_check import Refusal, SupportCheck, needed_nodes, unsupported
from sartor.ir import Graph, Value
from sartor.ir.types import require_possible
from sartor.ops.core.sizes import Sizes, sizes_tensor
from sartor.ops.shape_arithmetic import holds_sizes
from sartor.support import limits
from sartor.support.errors import UNFORESEEN, LimitError, ModelError, SartorError, UnsupportedError

_UNFORESEEN = (ArithmeticError, LookupError, TypeError, ValueError)


def import_graph(
    support: SupportCheck,
    body: Body,
    inputs: Mapping[str, Value],
    wanted: Sequence[str],
    refusals: Sequence[Refusal],
    seen: Observations,
) -> Graph:
    """Imports a model's main graph. `refusals` are those that its inputs and outputs have met."""
    importer, scope = GraphImporter(support, refusals), Scope(seen)
    with limits.counting("layers", "the model comes to {} layers"), scope.entered():
        values = importer.nodes(scope, body, dict(inputs), wanted, checks_support=True)
    for name, value in zip(wanted, values, strict=True):
        if isinstance(value, TensorList):
            importer.refusals.append(("an output that is a sequence", name))
    importer.raise_failures()
    outputs = {name: x for name, x in zip(wanted, values, strict=True) if x is not None}
    graph = scope.graph([*inputs.values()], None if None in values else outputs)
    graph.inputs += [key for key in scope.keys if key.uses]
    return graph


class GraphImporter:
    """Converts the nodes of a model and of its subgraphs.

    A node that fails leaves its outputs without values, and the import goes on with the others.
    That way one error can list everything that is unsupported. A failure is an error only if a run
    is sure to meet it. In a branch that may not run, or after a guess, it leaves its graph
    incomplete.
    """

    def __init__(self, support: SupportCheck, refusals: Sequence[Refusal]) -> None:
        self.refusals = list(refusals)
        self._support = support
        self._failure: ModelError | None = None
        self._node_count = limits.Tally("layers", "the model has {} operators")

    def raise_failures(self) -> None:
        try:
            if self.refusals:
                raise unsupported(self.refusals)
            if self._failure is not None:
                raise self._failure
        finally:
            self._failure = None  # its traceback would hold every caller's frame in a cycle

    def nodes(
        self,
        scope: Scope,
        body: Body,
        values: dict[str, Value],
        wanted: Sequence[str],
        checks_support: bool = False,
        name: str = "",
    ) -> list[Value | None]:
        """Converts the nodes that the `wanted` tensors need, and returns those that have values.

        `values` has the body's inputs. A node without a name takes `name`. Checking the support of
        the main graph's nodes covers their subgraphs too.
        """
        nodes, path = needed_nodes(body.nodes, wanted), scope.path
        self._node_count.add(len(nodes))
        needed = {*wanted, *(name for node in nodes for name in node.inputs)}
        produced = {name for node in nodes for name in node.outputs}

        def find(tensor: str) -> Value | None:
            if tensor not in values and tensor not in produced:
                if tensor in body.weights:
                    values[tensor] = body.weights[tensor].value(tensor)
                elif not self.refusals:
                    self._failure = self._failure or ModelError(f"tensor {tensor!r} has no source")
            return values.get(tensor)

        for number, node in enumerate(nodes):
            if checks_support and (refusals := self._support.refusals(node, body)):
                self.refusals += refusals
            elif all(find(each) for each in node.inputs if each):
                scope.path = f"{path}/{number}"
                node = node if node.name else replace(node, name=name)
                inputs = [values[each] if each else None for each in node.inputs]
                if (results := self._convert(scope, node, inputs, needed)) is not None:
                    self._bind(scope, node, inputs, results, values, needed)
        scope.path = path
        return [*map(find, wanted)]

    def call(
        self,
        scope: Scope,
        subgraph: Subgraph,
        inputs: Sequence[Value],
        wanted: Sequence[bool],
        name: str,
    ) -> list[Value | None]:
        """Converts a subgraph within `scope`. Of its outputs, those not `wanted` are None."""
        values = dict(zip(subgraph.inputs, inputs, strict=True))
        names = [each for each, flag in zip(subgraph.outputs, wanted, strict=False) if flag]
        found = iter(self.nodes(scope, subgraph.body, values, names, name=name))
        return [next(found) if flag else None for flag in wanted]

    def _convert(
        self, scope: Scope, node: Node, inputs: Sequence[Value | None], needed: set[str]
    ) -> Sequence[Value | None] | None:
        """Returns the node's results, or None if it fails."""
        converter = self._support.converter(node)
        assert converter is not None
        try:
            results = _with_guesses(scope, converter, node, inputs)
            if not isinstance(results, Inline | Choose | Repeat):
                return results
            results.check(len(node.outputs))
            return self._expand(scope, node, results, [each in needed for each in node.outputs])
        except UnsupportedError as error:
            if scope.is_reached and scope.guessed < Guessed.VALUES:
                self.refusals.append((f"{node.operator.strip()}: {error}", node.name))
        except LimitError as error:
            if scope.is_sure or error.limit != "tensor_bytes":
                raise LimitError(f"{node}: {error}") from None
        except SartorError as error:
            if scope.is_sure:
                self._failure = self._failure or ModelError(f"{node}: {error}")
        except _UNFORESEEN as error:
            if scope.is_sure and self._failure is None:
                self._failure = ModelError(f"{node}: {UNFORESEEN}: {error!r}")
                self._failure.__cause__ = error
        return None

    def _expand(
        self, scope: Scope, node: Node, given: Inline | Choose | Repeat, wanted: Sequence[bool]
    ) -> Sequence[Value | None] | None:
        def call(
            inner: Scope, subgraph: Subgraph, inputs: Sequence[Value], outputs: Sequence[bool]
        ) -> list[Value | None]:
            with inner.entered():
                return self.call(inner, subgraph, inputs, outputs, node.name)

        if isinstance(given, Repeat):
            operands = (given.count, given.condition, *given.carried, *given.shared)
            name_layers([each for each in operands if each is not None], node.name)
            return loops.import_loop(scope, call, given, node.name)
        name_layers(given.inputs, node.name)
        if isinstance(given, Choose):
            return branches.import_branches(scope, call, given, wanted, node.name)
        return call(scope, given.subgraph, given.inputs, wanted)

    def _bind(
        self,
        scope: Scope,
        node: Node,
        inputs: Sequence[Value | None],
        results: Sequence[Value | None],
        values: dict[str, Value],
        needed: set[str],
    ) -> None:
        """Makes a converter's results the values of the node's output tensors."""
        if any(name and name in needed for name in node.outputs[len(results) :]):
            count = 1 + max(n for n, name in enumerate(node.outputs) if name and name in needed)
            self.refusals.append((f"{node.operator} with {count} outputs", node.name))
        for name, value in zip(node.outputs, results, strict=False):
            if value is None or not name:
                continue
            if value not in inputs:
                value = _as_sizes(scope, value)
                name_layers(value.items if isinstance(value, TensorList) else [value], node.name)
                value.name = name.partition("\0")[0]
            values[name] = value


def _with_guesses(
    scope: Scope, converter: Converter, node: Node, inputs: Sequence[Value | None]
) -> Results:
    """Calls a converter. If it fails on the values guessed for its operands, it gets others."""

    def convert() -> Results:
        return _checked(converter.convert(node, inputs, scope.new_key))

    for guess in GUESSES[:-1]:
        scope.guess, sites = guess, len(scope.sites)
        with scope.attempt() as undo:
            try:
                return convert()
            except (SartorError, *_UNFORESEEN):
                if len(scope.sites) == sites or scope.guessed < Guessed.VALUES:
                    raise
                undo()
    scope.guess = GUESSES[-1]
    return convert()


def _checked(results: Results) -> Results:
    for result in () if isinstance(results, Inline | Choose | Repeat) else results:
        require_possible(result.type, "the result")
    return results


def _as_sizes(scope: Scope, value: Value) -> Value:
    """Puts the result of shape arithmetic in the place of its layers. It is often a constant."""
    layer = value.producer
    if layer is None or isinstance(layer.op, Sizes) or not holds_sizes(value):
        return value
    elements = scope.known_elements(value)
    return value if elements is None else sizes_tensor(elements, value.shape, value.type.dtype)


def name_layers(results: Sequence[Value], name: str) -> None:
    """Gives `name` to the layers behind `results` that have none yet, and to their outputs."""
    pending = list(results)
    while pending:
        layer = pending.pop().producer
        if layer is not None and not layer.name and name:
            layer.name = name
            for output in layer.outputs:
                output.name = name
            pending += layer.inputs
