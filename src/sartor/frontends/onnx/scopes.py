"""Makes explicit inputs of the tensors that an ONNX subgraph reads from its outer scopes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from sartor.frontends.importer.nodes import Node, Subgraph


def _outer_names(subgraph: Subgraph) -> list[str]:
    """Returns the tensors that the subgraph reads but does not define."""
    body = subgraph.body
    own = {"", *subgraph.inputs, *body.weights, *body.unreadable}
    own.update(name for node in body.nodes for name in node.outputs)
    read = [*(name for node in body.nodes for name in node.inputs), *subgraph.outputs]
    return [name for name in dict.fromkeys(read) if name not in own]


def with_subgraphs(node: Node, subgraphs: Mapping[str, Subgraph]) -> Node:
    """Returns the node with these subgraphs as attributes.

    The tensors that any of them reads from outside are appended to the node's inputs, and also to
    the inputs of every subgraph.
    """
    outer = {key: dict.fromkeys(_outer_names(each)) for key, each in subgraphs.items()}
    captured = list(dict.fromkeys(name for names in outer.values() for name in names))
    attributes = dict(node.attributes)
    for key, each in subgraphs.items():
        # A tensor that only another branch reads is renamed, so that it shadows no local one.
        extra = [name if name in outer[key] else f"{name}\0unread" for name in captured]
        attributes[key] = replace(each, inputs=[*each.inputs, *extra], captured=len(extra))
    left_out = [""] * (2 - len(node.inputs)) if node.operator == "Loop" else []
    return replace(node, inputs=[*node.inputs, *left_out, *captured], attributes=attributes)
