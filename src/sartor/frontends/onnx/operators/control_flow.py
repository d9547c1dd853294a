"""If, Loop and Scan.

A node's inputs end with the tensors that its subgraphs read from outer scopes: see `scopes`.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from sartor.frontends.importer.compose import shapes
from sartor.frontends.importer.compose.operands import resolve_axis
from sartor.frontends.importer.control_flow import (
    call_node,
    function_node,
    make_subgraph,
    numbered_names,
)
from sartor.frontends.importer.nodes import Choose, Inline, Integers, Repeat, Subgraph, TensorList
from sartor.frontends.onnx.registry import operator
from sartor.ir import Value
from sartor.ops.base import require
from sartor.ops.core.sizes import sizes_tensor
from sartor.support.errors import UnsupportedError


@operator("If")
def branch(
    condition: Value, *captured: Value | TensorList, then_branch: Subgraph, else_branch: Subgraph
) -> Choose:
    return Choose(condition, then_branch, else_branch, captured)


@operator("Loop")
def loop(
    count: Value | None = None,
    condition: Value | None = None,
    *rest: Value | TensorList,
    body: Subgraph,
) -> Repeat:
    carried = len(rest) - body.captured
    _refuse_carried_sequences(rest[:carried])
    return Repeat(_taking_scalars(body), count, condition, rest[:carried], rest[carried:])


def _refuse_carried_sequences(carried: Sequence[Value]) -> None:
    """Refuses a loop-carried sequence, whose length is not known. A loop may only read one."""
    if any(isinstance(each, TensorList) for each in carried):
        raise UnsupportedError("it carries a sequence, whose length is then not known")


def _taking_scalars(body: Subgraph) -> Subgraph:
    """Adapts a body that declares the iteration number or the condition with the shape [1]."""
    inputs, nodes = list(body.inputs), list(body.body.nodes)
    for slot, name in enumerate(body.inputs[:2]):
        if name in body.declared and body.declared[name].shape == (1,):
            inputs[slot] = f"{name}\0scalar"
            nodes.insert(
                0, function_node(lambda x: shapes.reshape(x, (1,)), [inputs[slot]], [name])
            )
    return replace(body, body=replace(body.body, nodes=nodes), inputs=inputs)


@operator("Scan", since=9)
def scan(
    *operands: Value | TensorList,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Integers = (),
    scan_input_directions: Integers = (),
    scan_output_axes: Integers = (),
    scan_output_directions: Integers = (),
) -> Inline:
    """Converts Scan to a loop whose body first gathers the current row of each scanned input."""
    states = len(operands) - body.captured - num_scan_inputs
    require(num_scan_inputs > 0 and states >= 0, f"it cannot scan {num_scan_inputs} input(s)")
    body.check(len(operands), states)
    _refuse_carried_sequences(operands[: states + num_scan_inputs])
    input_layouts = _axes_and_directions(num_scan_inputs, scan_input_axes, scan_input_directions)
    output_layouts = _axes_and_directions(
        len(body.outputs) - states, scan_output_axes, scan_output_directions
    )
    scanned = [
        _scan_axis_first(x, *layout)
        for x, layout in zip(operands[states:], input_layouts, strict=False)
    ]
    same = all(each.shape[0] == scanned[0].shape[0] for each in scanned)
    require(same, "the scanned inputs differ in length")
    count = sizes_tensor(scanned[0].shape[:1], ())

    inputs, outputs = (
        numbered_names("input", len(operands)),
        numbered_names("output", len(body.outputs)),
    )
    rows, sequences = (
        numbered_names("row", num_scan_inputs),
        inputs[states : states + num_scan_inputs],
    )
    nodes = [
        function_node(
            lambda whole, number: shapes.gather(whole, number, 0), [whole, "number"], [row]
        )
        for whole, row in zip(sequences, rows, strict=True)
    ]
    nodes.append(call_node(body, [*inputs[:states], *rows, *inputs[states + len(rows) :]], outputs))
    iteration = make_subgraph(nodes, ["number", "goes on", *inputs], ["goes on", *outputs])
    pairs = zip(outputs, body.outputs, strict=True)
    declared = {name: body.declared[own] for name, own in pairs if own in body.declared}
    iteration = replace(iteration, declared=declared)

    def repeat(count: Value, *values: Value) -> Repeat:
        return Repeat(iteration, count, None, values[:states], values[states:])

    def arranged(*values: Value) -> list[Value]:
        pairs = zip(values[states:], output_layouts, strict=True)
        return [*values[:states], *(_scan_axis_restored(x, *layout) for x, layout in pairs)]

    stacks = numbered_names("stack", len(outputs))
    nodes = [
        function_node(repeat, ["count", *inputs], stacks),
        function_node(arranged, stacks, outputs),
    ]
    values = [count, *operands[:states], *scanned, *operands[states + num_scan_inputs :]]
    return Inline(make_subgraph(nodes, ["count", *inputs], outputs), values)


@operator("Scan", since=8)
def batched_scan(
    lengths: Value | None,
    *operands: Value,
    body: Subgraph,
    num_scan_inputs: int,
    directions: Integers = (),
) -> Inline:
    """Converts the Scan of opset 8 to an outer scan over the batch and an inner one over time."""
    if lengths is not None:
        raise UnsupportedError("it takes no sequence lengths")
    inputs, outputs = (
        numbered_names("input", len(operands)),
        numbered_names("output", len(body.outputs)),
    )
    over_time = functools.partial(
        scan, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions
    )
    one = replace(
        make_subgraph([function_node(over_time, inputs, outputs)], inputs, outputs),
        captured=body.captured,
    )
    return scan(*operands, body=one, num_scan_inputs=len(operands) - body.captured)


def _axes_and_directions(
    count: int, axes: Sequence[int], directions: Sequence[int]
) -> list[tuple[int, int]]:
    axes, directions = axes or [0] * count, directions or [0] * count
    require(len(axes) == len(directions) == count, "each scanned tensor needs an axis and a way")
    require(set(directions) <= {0, 1}, "a direction is 0 or 1")
    return list(zip(axes, directions, strict=True))


def _reversed_if(x: Value, backwards: int) -> Value:
    return shapes.sliced(x, {0: slice(None, None, -1)}) if backwards else x


def _scan_axis_first(x: Value, axis: int, backwards: int) -> Value:
    axis = resolve_axis(axis, x.type.rank)
    others = [each for each in range(x.type.rank) if each != axis]
    return _reversed_if(shapes.transpose(x, [axis, *others]), backwards)


def _scan_axis_restored(x: Value, axis: int, backwards: int) -> Value:
    order = list(range(1, x.type.rank))
    order.insert(resolve_axis(axis, x.type.rank), 0)
    return shapes.transpose(_reversed_if(x, backwards), order)
