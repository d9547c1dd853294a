"""Recurrent layers. Sequences run by time, batch and features; states by batch and features.

Whatever depends on the input alone is worked out for all steps at once. That is the *drive*.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from sartor import ops
from sartor.compiler.passes.float16 import widen_float16
from sartor.compiler.passes.fusion import fuse
from sartor.frontends.importer.compose.arithmetic import (
    as_declared,
    binary,
    cast,
    dense,
    reduce,
    select,
    unary,
    with_number,
)
from sartor.frontends.importer.compose.operands import scalar
from sartor.frontends.importer.compose.shapes import (
    broadcast,
    concatenate,
    reshape,
    sliced,
    split_evenly,
    transpose,
    transpose_matrices,
)
from sartor.ir import Graph, Layer, Shape, Value, apply, apply_all
from sartor.ops import BinaryFunction, UnaryFunction
from sartor.ops.base import require
from sartor.ops.nn.recurrence import is_view

Function = Callable[[Value], Value]
# From one element of the drive and the states to the next states.
Cell = Callable[..., Sequence[Value]]

add, subtract, multiply = (partial(binary, BinaryFunction[name]) for name in ("ADD", "SUB", "MUL"))
sigmoid, tanh = partial(unary, UnaryFunction.SIGMOID), partial(unary, UnaryFunction.TANH)


def scan_cell(
    label: str,
    cell: Cell,
    drive: Value,
    states: Sequence[Value],
    backward: bool = False,
    active: Value | None = None,
) -> list[Value]:
    """The first state after each step, and then each state after the last.

    `active` is a sequence of booleans. Where it is false, a step leaves the states as they are.
    """
    require(drive.type.rank == 3, "a sequence must have a time, a batch and a feature axis")
    for each in states:
        fits = each.type.rank == 2 and each.shape[0] == drive.shape[1]
        require(fits, f"a state of {each.type} does not fit a batch of {drive.shape[1]}")
    order = partial(sliced, slices={0: slice(None, None, -1)}) if backward else lambda x: x
    # Float16 states are kept in float32 from step to step, as between any two layers.
    declared = [each.type.dtype for each in (drive, *states)]
    drive, *states = map(_stored_wide, (drive, *states))
    sequences = [order(each) for each in (drive, active) if each]
    elements = [Value(each.type.with_shape(each.shape[1:])) for each in sequences]
    before = [Value(each.type) for each in states]
    start = Layer(ops.Relabel(None), [drive]).position  # the cell's layers come later
    after = list(map(_stored_wide, cell(*map(as_declared, (elements[0], *before), declared))))
    for old, new in zip(before, after, strict=True):
        fits = (old.shape, old.type.dtype) == (new.shape, new.type.dtype)
        require(fits, f"a step turns a state of {old.type} into {new.type}")
    if active:
        after = [select(elements[1], new, old) for new, old in zip(after, before, strict=True)]

    step, shared = _step_graph([*elements, *before], after, start)
    op = ops.Recurrence(label, step, len(sequences))
    histories = apply_all(op, *sequences, *states, *shared)[: len(states)]
    histories = list(map(as_declared, histories, declared[1:]))
    lasts = [
        reshape(sliced(history, {0: slice(-1, None)}), history.shape[1:]) for history in histories
    ]
    return [order(sliced(histories[0], {0: slice(1, None)})), *lasts]


def _stored_wide(x: Value) -> Value:
    return cast(x, np.dtype(np.float32)) if x.type.dtype == np.float16 else x


def _step_graph(
    inputs: Sequence[Value], results: Sequence[Value], start: int
) -> tuple[Graph, list[Value]]:
    """A fused copy of the layers made since `start`, and the earlier variables that they read."""
    copies = {each: each for each in inputs}
    shared: list[Value] = []

    def copy(value: Value) -> Value:
        if value in copies:
            return copies[value]
        if (layer := value.producer) and layer.position > start:
            made = Layer(layer.op, [copy(each) for each in layer.inputs])
            copies.update(zip(layer.outputs, made.outputs, strict=True))
        else:
            copies[value] = Value(value.type, constant=value.constant)
            if value.constant is None:
                shared.append(value)
        return copies[value]

    outputs = {str(number): copy(each) for number, each in enumerate(results)}
    graph = Graph([copies[each] for each in (*inputs, *shared)], outputs)
    widen_float16(graph)
    seen = set()
    for name, value in graph.outputs.items():
        if value.producer is None or is_view(value.producer) or value in seen:
            graph.set_output(name, Layer(ops.Reshape(value.shape), [value]).output)
        seen.add(value)
    fuse(graph, dict.fromkeys(graph.layers(), graph))
    return graph, shared


def linear(matrices: Sequence[Value], bias: Value | None = None) -> Function:
    """The products with matrices of outputs by inputs, side by side."""
    require(all(each.type.rank == 2 for each in matrices), "weights must have rank 2")
    weights = transpose_matrices(concatenate(matrices, 0))
    return lambda x: dense(x, weights, bias)


def clipped(x: Value, limit: float) -> Value:
    """A limit of 0 is none."""
    return apply(ops.Clamp(-limit, limit), x) if limit > 0 else x


def _complement(x: Value) -> Value:
    return subtract(scalar(1, x.type.dtype), x)


def _summed(drive: Value, product: Value) -> Value:
    fits = drive.shape == product.shape
    require(fits, "the weights of the input and of the state differ in their outputs")
    return add(product, drive)


def by_gate(gates: str, drive: Value) -> dict[str, Value]:
    return dict(zip(gates, split_evenly(drive, -1, len(gates)), strict=True))


def rnn_cell(recurrent: Function, activation: Function) -> Cell:
    return lambda drive, hidden: [activation(_summed(drive, recurrent(hidden)))]


@dataclass(frozen=True)
class GruCell:
    """The drive is that of the update gate, the reset gate and the candidate."""

    recurrent: Function  # for both gates, and then for the candidate unless it has its own
    after_reset: Function | None  # the candidate's, if the state is reset before this product
    gate: Function = sigmoid
    candidate: Function = tanh

    def __call__(self, drive: Value, hidden: Value) -> list[Value]:
        drives = by_gate("urc", drive)
        products = by_gate("ur" if self.after_reset else "urc", self.recurrent(hidden))
        update, reset = (self.gate(_summed(drives[each], products[each])) for each in "ur")
        if self.after_reset:
            recalled = self.after_reset(multiply(reset, hidden))
        else:
            recalled = multiply(reset, products["c"])
        candidate = self.candidate(_summed(drives["c"], recalled))
        return [add(multiply(_complement(update), candidate), multiply(update, hidden))]


@dataclass(frozen=True)
class LstmCell:
    """`gates` has a letter for each part of the drive: input, forget, candidate and output.

    Of the input and the forget gate one may be missing, and is then the other's complement.
    """

    gates: str
    recurrent: Function
    gate: Function = sigmoid
    candidate: Function = tanh
    output: Function = tanh  # of the cell's state
    peepholes: Mapping[str, Value] = field(default_factory=dict)
    norms: Mapping[str, tuple[Value, Value]] = field(default_factory=dict)  # gains and biases
    cell_clip: float = 0
    projection: Function | None = None

    def __call__(self, drive: Value, hidden: Value, cell: Value) -> list[Value]:
        sums = by_gate(self.gates, _summed(drive, self.recurrent(hidden)))
        require(cell.shape == sums["c"].shape, f"the weights do not fit a cell of {cell.type}")

        def opened(name: str, cell: Value) -> Value:
            x = sums[name]
            if name in self.peepholes:
                x = add(x, multiply(self.peepholes[name], cell))
            if name in self.norms:
                gain, bias = self.norms[name]
                x = add(multiply(_standardised(x), gain), bias)
            return self.candidate(x) if name == "c" else self.gate(x)

        gates = {name: opened(name, cell) for name in "ifc" if name in sums}
        keeps = gates.get("f") or _complement(gates["i"])
        takes = gates.get("i") or _complement(gates["f"])
        cell = clipped(add(multiply(keeps, cell), multiply(takes, gates["c"])), self.cell_clip)
        hidden = multiply(opened("o", cell), self.output(cell))
        return [self.projection(hidden) if self.projection else hidden, cell]


def _standardised(x: Value) -> Value:
    centred = subtract(x, reduce(ops.Reduction.MEAN, x, [-1]))
    variance = reduce(ops.Reduction.MEAN, multiply(centred, centred), [-1])
    spread = with_number(BinaryFunction.ADD, variance, 1e-8)
    return multiply(centred, unary(UnaryFunction.RSQRT, spread))


@dataclass(frozen=True)
class LstmWeights:
    """As TFLite and Arm NN have them: a tensor for each gate, by `LstmCell`'s letters."""

    inputs: Mapping[str, Value]
    recurrent: Mapping[str, Value]
    biases: Mapping[str, Value]
    peepholes: Mapping[str, Value]
    gains: Mapping[str, Value]  # of a layer norm, after which the biases then come
    projection: Value | None
    projection_bias: Value | None

    @property
    def gates(self) -> str:
        return "".join(self.inputs)

    def __post_init__(self) -> None:
        gates = self.gates
        require(gates in ("ifco", "fco"), "only the input gate may be without weights")
        require(self.inputs["o"].type.rank == 2, "weights must have rank 2")
        cells, depth = self.inputs["o"].shape
        width = self.projection.shape[0] if self.projection and self.projection.shape else cells
        for what, given, names, shape in (
            ("input weights", self.inputs, gates, (cells, depth)),
            ("recurrent weights", self.recurrent, gates, (cells, width)),
            ("biases", self.biases, gates, (cells,)),
            ("peepholes", self.peepholes, gates.replace("c", "") * bool(self.peepholes), (cells,)),
            ("layer norm weights", self.gains, gates * bool(self.gains), (cells,)),
        ):
            require("".join(given) == names, f"it needs {len(names)} {what}, not {len(given)}")
            fits = all(each.shape == shape for each in given.values())
            require(fits, f"the {what} must have shape {list(shape)}")
        if self.projection:
            require(self.projection.shape == (width, cells), f"the projection must take {cells}")
        if self.projection_bias:
            fits = self.projection is not None and self.projection_bias.shape == (width,)
            require(fits, f"the projection's bias needs its weights, and shape [{width}]")


Linear = Callable[[Sequence[Value], Value | None], Function]


def float_lstm(
    x: Value,
    weights: LstmWeights,
    activation: Function,
    clips: tuple[float, float],
    product: Linear = linear,
) -> tuple[Cell, Value]:
    """The cell and the drive. `clips` limit the cell's state and the projection."""
    bias = None if weights.gains else concatenate(list(weights.biases.values()), 0)
    cell = LstmCell(
        weights.gates,
        product(list(weights.recurrent.values()), None),
        candidate=activation,
        output=activation,
        peepholes=weights.peepholes,
        norms={name: (gain, weights.biases[name]) for name, gain in weights.gains.items()},
        cell_clip=clips[0],
    )
    if weights.projection:
        project = product([weights.projection], weights.projection_bias)
        cell = replace(cell, projection=lambda x: clipped(project(x), clips[1]))
    return cell, product(list(weights.inputs.values()), bias)(x)


def swap_time_and_batch(x: Value) -> Value:
    require(x.type.rank == 3, f"{x.type} must have rank 3")
    return transpose(x, (1, 0, 2))


def zeros(shape: Shape, like: Value) -> Value:
    return broadcast(scalar(0, like.type.dtype), shape)
