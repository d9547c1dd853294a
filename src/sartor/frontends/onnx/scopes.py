"""An ONNX subgraph may read any tensor around it. Here those become its inputs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from sartor.frontends.importer.nodes import Node, Subgraph


def _outer_names(subgraph: Subgraph) -> list[str]:
    body = subgraph.body
    own = {"", *subgraph.inputs, *body.weights, *body.unreadable}
    own.update(name for node in body.nodes for name in node.outputs)
    read = [*(name for node in body.nodes for name in node.inputs), *subgraph.outputs]
    return [name for name in dict.fromkeys(read) if name not in own]


def with_subgraphs(node: Node, subgraphs: Mapping[str, Subgraph]) -> Node:
    """All that they read from outside follows the node's own inputs, and those of each."""
    outer = {key: dict.fromkeys(_outer_names(each)) for key, each in subgraphs.items()}
    captured = list(dict.fromkeys(name for names in outer.values() for name in names))
    attributes = dict(node.attributes)
    for key, each in subgraphs.items():
        # What only another branch reads must not hide a tensor of this one's own.
        further = [name if name in outer[key] else f"{name}\0unread" for name in captured]
        attributes[key] = replace(each, inputs=[*each.inputs, *further], captured=len(further))
    left_out = [""] * (2 - len(node.inputs)) if node.operator == "Loop" else []
    return replace(node, inputs=[*node.inputs, *left_out, *captured], attributes=attributes)
