"""Helpers with which converters write subgraphs of their own, for branches and loops.

The nodes of such a subgraph use three internal operators, which work in every format: one runs a
Python function as its converter, one calls a subgraph, and one trims a padded result.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from sartor.frontends.importer.compose.operands import constant_contents, integer
from sartor.frontends.importer.compose.shapes import sliced
from sartor.frontends.importer.converters import ConverterRegistry
from sartor.frontends.importer.nodes import Body, Inline, Node, Subgraph, TensorList
from sartor.ir import Value
from sartor.ops.base import require

STEP, CALL, TRIM = " step", " call", " trim"  # no file's operator starts with a space

internal_operators = ConverterRegistry()


@internal_operators(STEP)
def _step(*values: Value | TensorList, function: Any) -> Any:
    return function(*values)


@internal_operators(CALL)
def _call(*values: Value | TensorList, subgraph: Subgraph) -> Inline:
    return Inline(subgraph, values)


@internal_operators(TRIM)
def _trim(padded: Value, count: Value, *, axis: int) -> Value:
    return sliced(padded, {axis: slice(0, integer(count, "the count"))})


def function_node(
    function: Callable[..., Any], inputs: Sequence[str], outputs: Sequence[str]
) -> Node:
    """Makes a node whose converter is `function`. It inherits the enclosing node's name."""
    return Node(STEP, "", inputs, outputs, {"function": function})


def call_node(subgraph: Subgraph, inputs: Sequence[str], outputs: Sequence[str]) -> Node:
    """Makes a node that is replaced by `subgraph` when it is imported."""
    return Node(CALL, "", inputs, outputs, {"subgraph": subgraph})


def identity_node(source: str, name: str) -> Node:
    return function_node(lambda value: value, [source], [name])


def numbered_names(stem: str, count: int) -> list[str]:
    return [f"{stem} {number}" for number in range(count)]


def make_subgraph(nodes: Sequence[Node], inputs: Sequence[str], outputs: Sequence[str]) -> Subgraph:
    return Subgraph(Body(nodes, {}, {}), inputs, outputs)


def trimmed(count: Value, *results: tuple[Value, int | None]) -> Inline:
    """Trims the padded results of an operator whose output size depends on data, like NonZero.

    Each result comes with the axis to cut down to `count` elements, or with None to leave it whole.
    """
    inputs, outputs = (
        numbered_names("padded", len(results)),
        numbered_names("trimmed", len(results)),
    )
    nodes = [
        identity_node(source, name)
        if axis is None
        else Node(TRIM, "", [source, "count"], [name], {"axis": axis})
        for source, name, (_, axis) in zip(inputs, outputs, results, strict=True)
    ]
    values = [count, *(value for value, _ in results)]
    return Inline(make_subgraph(nodes, ["count", *inputs], outputs), values)


def is_true(condition: Value) -> bool:
    """Reads a branch's condition. If it is not a constant, the graph is cut here."""
    require(condition.type.size == 1, f"the condition must be one value, not {condition.type}")
    return bool(constant_contents(condition, "the condition").array().item())
