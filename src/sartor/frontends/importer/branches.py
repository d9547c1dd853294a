"""Imports a node that runs one of two subgraphs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from sartor.frontends.importer.compose.operands import flag
from sartor.frontends.importer.nodes import Choose, Subgraph, TensorList
from sartor.frontends.importer.scope import Guessed, Scope, depends_on_data
from sartor.ir import Layer, TensorType, Value
from sartor.ir.substitution import symbols_in
from sartor.ir.symbolic import example, is_symbolic, same_size
from sartor.ops.core.control_flow import Branch, If

# Converts a subgraph on these inputs within a scope, and returns the outputs that are wanted.
Call = Callable[[Scope, Subgraph, Sequence[Value], Sequence[bool]], list[Value | None]]


def import_branches(
    scope: Scope, call: Call, node: Choose, wanted: Sequence[bool], name: str
) -> list[Value | None] | None:
    """Makes an `If` of both subgraphs where it can, and otherwise inlines one under a guard.

    It inlines if the inputs' shapes decide the condition, since layers then fuse across it, and if
    the branches differ in the rank or the type of a result.
    """
    condition, path = flag(node.condition, "the condition"), scope.path
    if depends_on_data(condition):
        branches = []
        for subgraph, holds in ((node.then, True), (node.otherwise, False)):
            inner = Scope(scope.seen, scope, is_entered=bool(example(condition)) == holds)
            inner.path = f"{path}/{holds}"
            with inner.entered():
                inputs = [inner.capture(each) for each in node.inputs]
            results = call(inner, subgraph, inputs, wanted)
            given = [each for each, is_wanted in zip(results, wanted, strict=True) if is_wanted]
            branches.append((inner, None if None in given else [*filter(None, given)]))
        if _are_alike([given for _, given in branches if given is not None]):
            outputs = _joined(scope, condition, branches, name)
            if outputs is None:
                return None
            return [outputs.pop(0) if is_wanted else None for is_wanted in wanted]
        scope.guessed = Guessed.VALUES if scope.guessed else scope.guessed
    scope.guards.chose_branch |= is_symbolic(condition)
    scope.path = f"{path}/{bool(condition)}"
    return call(scope, node.then if condition else node.otherwise, node.inputs, wanted)


def _are_alike(results: Sequence[Sequence[Value]]) -> bool:
    def kind(value: Value) -> object:
        return value.type.rank, value.type.dtype, value.type.quantization

    if any(isinstance(each, TensorList) for given in results for each in given):
        return False
    return len({tuple(map(kind, given)) for given in results}) <= 1


def _joined(
    scope: Scope, condition: int, branches: Sequence[tuple[Scope, list[Value] | None]], name: str
) -> list[Value] | None:
    """Adds the `If`. It has no results if neither branch is complete."""
    complete = [(inner, given) for inner, given in branches if given is not None]
    if not example(condition):
        complete.reverse()  # the likelier comes first, and gives the examples
    columns = list(zip(*(given for _, given in complete), strict=True))
    inside = set().union(*(inner.defined_symbols for inner, _ in complete))
    differing = [
        (number, axis)
        for number, (first, *others) in enumerate(columns)
        for axis, size in enumerate(first.shape)
        if symbols_in(size) & inside or not all(same_size(size, x.shape[axis]) for x in others)
    ]
    examples = [example(columns[number][0].shape[axis]) for number, axis in differing]
    merged = scope.new_sizes(f"{scope.path} sizes", examples, Guessed.SIZES)
    sizes = dict(zip(differing, merged, strict=True))
    types: list[TensorType] = [
        replace(
            x.type, shape=tuple(sizes.get((n, axis), size) for axis, size in enumerate(x.shape))
        )
        for n, (x, *_) in enumerate(columns)
    ]
    if any(inner.guessed is Guessed.VALUES for inner, _ in complete) and len(complete) < 2:
        scope.guessed = Guessed.VALUES

    graphs = [
        inner.graph([], None if given is None else {str(n): x for n, x in enumerate(given)})
        for inner, given in branches
    ]
    used = [inner.used_captures(graph) for (inner, _), graph in zip(branches, graphs, strict=True)]
    inputs = list(dict.fromkeys([*used[0], *used[1]]))
    made = []
    for (inner, given), graph in zip(branches, graphs, strict=True):
        graph.inputs = [inner.captured[each] for each in inputs]
        made.append(Branch(graph, tuple(given[n].shape[axis] for n, axis in differing if given)))
    layer = Layer(If(condition, made[0], made[1], merged, tuple(types)), inputs, name)
    scope.control.append(layer)
    return list(layer.outputs) if complete else None
