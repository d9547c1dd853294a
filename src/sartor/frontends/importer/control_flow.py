"""Helpers with which converters write subgraphs of their own, for branches and loops.

The nodes of such a subgraph use two internal operators, which work in every format: one runs a
Python function as its converter, and one calls a subgraph.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from sartor.frontends.importer.compose.operands import integer
from sartor.frontends.importer.converters import ConverterRegistry
from sartor.frontends.importer.nodes import Body, Inline, Node, Subgraph, TensorList
from sartor.frontends.importer.scope import read_count
from sartor.ir import Value, apply
from sartor.ir.symbolic import size_min
from sartor.ops import Region, Split

STEP, CALL = " step", " call"  # no file's operator starts with a space

internal_operators = ConverterRegistry()


@internal_operators(STEP)
def _step(*values: Value | TensorList, function: Any) -> Any:
    return function(*values)


@internal_operators(CALL)
def _call(*values: Value | TensorList, subgraph: Subgraph) -> Inline:
    return Inline(subgraph, values)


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


def trimmed(count: Value, *results: tuple[Value, int | None]) -> list[Value]:
    """Trims the padded results of an operator whose output size depends on data, like NonZero.

    Each result comes with the axis to cut down to `count` elements, or with None to leave it whole.
    """
    most = size_min(*(value.shape[axis] for value, axis in results if axis is not None))
    size = integer(count, "the count") if count.constant else read_count(count, most)
    return [value if axis is None else _first(value, axis, size) for value, axis in results]


def _first(x: Value, axis: int, count: int) -> Value:
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    return apply(Split((Region((0,) * len(shape), shape),)), x)
