"""Converters for branches, loops and composite operators, whose attributes hold subgraphs."""

from __future__ import annotations

from sartor.frontends.importer.control_flow import (
    call_node,
    function_node,
    make_subgraph,
    numbered_names,
)
from sartor.frontends.importer.nodes import Choose, Inline, Repeat, Subgraph
from sartor.frontends.tflite.table import QUANTIZED, operator
from sartor.ir import Value

# These attributes only describe a composite. Its decomposition says what it computes.
_DESCRIPTION = ("name", "composite_attributes", "composite_attributes_format", "version")


@operator("IF")
@operator(QUANTIZED + "IF")
def branch(
    condition: Value, *operands: Value, then_subgraph: Subgraph, else_subgraph: Subgraph
) -> Choose:
    return Choose(condition, then_subgraph, else_subgraph, operands)


@operator("STABLEHLO_COMPOSITE", ignores=_DESCRIPTION)
@operator(QUANTIZED + "STABLEHLO_COMPOSITE", ignores=_DESCRIPTION)
def composite(*operands: Value, decomposition_subgraph: Subgraph) -> Inline:
    return Inline(decomposition_subgraph, operands)


@operator("WHILE")
@operator(QUANTIZED + "WHILE")
def loop(*operands: Value, cond_subgraph: Subgraph, body_subgraph: Subgraph) -> Inline:
    """Tests the condition once, and then repeats the body followed by the condition.

    A tensor that the body returns unchanged is shared and not carried, so that weights stay
    constants inside the loop.
    """
    cond_subgraph.check(len(operands), 1)
    body_subgraph.check(len(operands), len(operands))
    before, after = numbered_names("before", len(operands)), numbered_names("after", len(operands))
    pairs = zip(body_subgraph.inputs, body_subgraph.outputs, strict=False)
    changes = [entering != leaving for entering, leaving in pairs]
    carried = [name for name, changed in zip(before, changes, strict=True) if changed]
    shared = [name for name, changed in zip(before, changes, strict=True) if not changed]
    results = [name for name, changed in zip(after, changes, strict=True) if changed]
    iteration = make_subgraph(
        [call_node(body_subgraph, before, after), call_node(cond_subgraph, after, ["again"])],
        ["number", "goes on", *carried, *shared],
        ["again", *results],
    )

    def repeat(condition: Value, *values: Value) -> Repeat:
        return Repeat(iteration, None, condition, values[: len(carried)], values[len(carried) :])

    nodes = [
        call_node(cond_subgraph, before, ["at all"]),
        function_node(repeat, ["at all", *carried, *shared], results),
    ]
    outputs = [(after if changed else before)[slot] for slot, changed in enumerate(changes)]
    return Inline(make_subgraph(nodes, before, outputs), operands)
