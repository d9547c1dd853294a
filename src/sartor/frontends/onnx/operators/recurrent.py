"""RNN, GRU and LSTM, and ONNX Runtime's LSTM with quantized weights."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np

from sartor import ops
from sartor.frontends.importer.compose.arithmetic import (
    binary,
    cast,
    scaled,
    select,
    unary,
    with_number,
)
from sartor.frontends.importer.compose.operands import arange, integers, scalar
from sartor.frontends.importer.compose.recurrent import (
    Cell,
    Function,
    GruCell,
    LstmCell,
    add,
    clipped,
    linear,
    rnn_cell,
    scan_cell,
    sigmoid,
    swap_time_and_batch,
    tanh,
    zeros,
)
from sartor.frontends.importer.compose.shapes import (
    broadcast,
    concatenate,
    reshape,
    sliced,
    split_evenly,
    stack,
    transpose,
    transpose_matrices,
    unsqueeze,
)
from sartor.frontends.importer.nodes import Node
from sartor.frontends.onnx.operators.microsoft import dynamic_quantize_matmul
from sartor.frontends.onnx.operators.quantized import checked_scale, checked_zero_point
from sartor.frontends.onnx.table import operator
from sartor.ir import Value, apply, shape_of
from sartor.ir.extents import always_equal
from sartor.ops import BinaryFunction, UnaryFunction
from sartor.ops.base import require
from sartor.support.errors import UnsupportedError

_INT64 = np.dtype(np.int64)


def _affine(x: Value, alpha: float, beta: float) -> Value:
    return with_number(BinaryFunction.ADD, scaled(x, alpha), beta)


def _thresholded(x: Value, alpha: float) -> Value:
    return select(with_number(BinaryFunction.GREATER, x, alpha), x, scalar(0, x.type.dtype))


def _softsign(x: Value) -> Value:
    size = with_number(BinaryFunction.ADD, unary(UnaryFunction.ABS, x), 1)
    return binary(BinaryFunction.DIV, x, size)


# By their names in lower case: each function, and the defaults of the alpha and beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Value], tuple[float, ...]]] = {
    "affine": (_affine, (1, 0)),
    "elu": (lambda x, alpha: apply(ops.Elu(alpha), x), (1,)),
    "hardsigmoid": (lambda x, alpha, beta: apply(ops.HardSigmoid(alpha, beta), x), (0.2, 0.5)),
    "leakyrelu": (lambda x, alpha: apply(ops.LeakyRelu(alpha), x), (0.01,)),
    "relu": (partial(apply, ops.Clamp()), ()),
    "scaledtanh": (lambda x, alpha, beta: scaled(tanh(scaled(x, beta)), alpha), (1, 1)),
    "sigmoid": (sigmoid, ()),
    "softplus": (partial(unary, UnaryFunction.SOFTPLUS), ()),
    "softsign": (_softsign, ()),
    "tanh": (tanh, ()),
    "thresholdedrelu": (_thresholded, (1,)),
}


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> Iterator[Function]:
    """Each takes the next alpha and the next beta, if it has a use for them."""
    supplies = iter(alphas), iter(betas)
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise UnsupportedError(f"there is no activation {name!r}")
        function, defaults = _ACTIVATIONS[name.lower()]
        numbers = map(next, supplies, defaults)
        yield partial(function, **dict(zip(("alpha", "beta"), numbers, strict=False)))


# A gate's matrix of outputs by inputs, and then each output's scale and zero point if it has them.
_Matrix = tuple[Value, ...]


def _linear(gates: Sequence[_Matrix], bias: Value | None = None) -> Function:
    """The products with these matrices, side by side. Quantized ones quantize their input too."""
    matrices, *parameters = zip(*gates, strict=True)
    if not parameters:
        return linear(matrices, bias)
    weights = transpose_matrices(concatenate(matrices, 0))
    scale, zero_point = (concatenate(each, 0) for each in parameters)
    return lambda x: dynamic_quantize_matmul(x, weights, scale, zero_point, bias)


def _by_gate(weights: Value, parameters: Sequence[Value], way: int, gates: int) -> list[_Matrix]:
    """One direction's share of W or R, and of its scales and zero points if it has them."""
    parts = (split_evenly(_part(each, way), 0, gates) for each in (weights, *parameters))
    return list(zip(*parts, strict=True))


def _by_output(weights: Value, scale: Value, zero_point: Value) -> list[Value]:
    """The scales and zero points of W or R, with one for each direction and output."""
    shape, given = (
        weights.shape[:2],
        (checked_scale(scale), checked_zero_point(zero_point, weights)),
    )
    for each in given:
        fits = each.shape in (shape, shape[:1])
        require(fits, f"tensor {each.name!r} must have shape {list(shape[:1])} or {list(shape)}")
    return [broadcast(reshape(each, (shape[0], -1)), shape) for each in given]


@dataclass(frozen=True)
class _Direction:
    """What one direction has of a node's weights, each with a part for each gate."""

    inputs: list[_Matrix]
    recurrent: list[_Matrix]
    input_biases: list[Value]
    recurrent_biases: list[Value]
    peepholes: list[Value]
    activations: Sequence[Function]
    clip: float

    def clipping(self, number: int) -> Function:
        return lambda x: self.activations[number](clipped(x, self.clip))

    def drive(self, x: Value, gates: Sequence[int]) -> Value:
        bias = concatenate([add(self.input_biases[n], self.recurrent_biases[n]) for n in gates], 0)
        return _linear([self.inputs[n] for n in gates], bias)(x)


def _rnn(x: Value, own: _Direction, _: bool) -> tuple[Cell, Value]:
    return rnn_cell(_linear(own.recurrent), own.clipping(0)), own.drive(x, [0])


def _gru(x: Value, own: _Direction, linear_before_reset: bool) -> tuple[Cell, Value]:
    activations = own.clipping(0), own.clipping(1)
    if not linear_before_reset:
        cell = GruCell(_linear(own.recurrent[:2]), _linear(own.recurrent[2:]), *activations)
        return cell, own.drive(x, range(3))
    cell = GruCell(_linear(own.recurrent, concatenate(own.recurrent_biases, 0)), None, *activations)
    return cell, _linear(own.inputs, concatenate(own.input_biases, 0))(x)


def _lstm(x: Value, own: _Direction, input_forget: bool) -> tuple[Cell, Value]:
    gates = "ioc" if input_forget else "iofc"
    numbers = ["iofc".index(each) for each in gates]
    recurrent = _linear([own.recurrent[number] for number in numbers])
    activations = own.clipping(0), own.clipping(1), own.activations[2]
    peepholes = dict(zip("iof", own.peepholes, strict=False))
    return LstmCell(gates, recurrent, *activations, peepholes), own.drive(x, numbers)


@dataclass(frozen=True)
class _Kind:
    build: Callable[[Value, _Direction, bool], tuple[Cell, Value]]
    gates: int
    activations: tuple[str, ...]
    flag: str = ""  # the attribute that only this operator has
    is_quantized: bool = False  # then W and R are transposed, and four more inputs follow


_KINDS = {
    "RNN": _Kind(_rnn, 1, ("Tanh",)),
    "GRU": _Kind(_gru, 3, ("Sigmoid", "Tanh"), "linear_before_reset"),
    "LSTM": _Kind(_lstm, 4, ("Sigmoid", "Tanh", "Tanh"), "input_forget"),
}
_KINDS["com.microsoft.DynamicQuantizeLSTM"] = replace(_KINDS["LSTM"], is_quantized=True)


def _part(x: Value, number: int) -> Value:
    return reshape(sliced(x, {0: slice(number, number + 1)}), x.shape[1:])


def _active(x: Value, lengths: Value | None) -> Value | None:
    """For each step and each sequence of the batch, whether the one belongs to the other."""
    if lengths is None:
        return None
    require(lengths.shape == x.shape[1:2], f"sequence_lens must have shape [{x.shape[1]}]")
    if lengths.constant is not None:
        given = integers(lengths, "sequence_lens")
        require(all(0 <= n <= x.shape[0] for n in given), f"a length is beyond {x.shape[0]} steps")
        if all(always_equal((n,), x.shape[:1]) for n in given):
            return None
    steps = arange(scalar(0, _INT64), _part(shape_of(x), 0), scalar(1, _INT64))
    limits = unsqueeze(cast(lengths, _INT64), [1])
    return binary(BinaryFunction.LESS, unsqueeze(steps, [1, 2]), limits)


def _recurrent(
    x: Value,
    weights: Value,
    recurrent: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    cell: Value | None = None,
    peepholes: Value | None = None,
    *quantization: Value,
    activation_alpha: tuple[float, ...] = (),
    activation_beta: tuple[float, ...] = (),
    activations: tuple[str, ...] = (),
    clip: float = 0.0,
    direction: Literal["forward", "reverse", "bidirectional"] = "forward",
    hidden_size: int | None = None,
    layout: Literal[0, 1] = 0,
    node: Node,
) -> list[Value]:
    kind, count = _KINDS[node.operator], 2 if direction == "bidirectional" else 1
    require(x.type.rank == recurrent.type.rank == 3, "X and R must have rank 3")
    is_lstm = kind.build is _lstm
    require(is_lstm or not (cell or peepholes), "it takes at most 6 inputs")
    if kind.is_quantized:
        require(len(quantization) == 4, "W and R each need a scale and a zero point")
        weights, recurrent = transpose_matrices(weights), transpose_matrices(recurrent)
    else:
        require(not quantization, "it has too many inputs")
    given = [hidden, cell] if is_lstm else [hidden]
    if layout:
        x, given = swap_time_and_batch(x), [each and swap_time_and_batch(each) for each in given]
    (_, batch, depth), size = x.shape, recurrent.shape[2] if hidden_size is None else hidden_size
    rows, state_shape = kind.gates * size, (count, batch, size)
    for name, value, shape in (
        ("W", weights, (count, rows, depth)),
        ("R", recurrent, (count, rows, size)),
        ("B", bias, (count, 2 * rows)),
        ("P", peepholes, (count, 3 * size)),
        *(("a first state", each, state_shape) for each in given),
    ):
        require(value is None or value.shape == shape, f"{name} must have shape {list(shape)}")
    bias, firsts = bias or zeros((count, 2 * rows), x), [s or zeros(state_shape, x) for s in given]
    names, share = activations or kind.activations * count, len(kind.activations)
    require(len(names) >= share * count, f"it needs {share * count} activations")
    functions = list(_activations(names, activation_alpha, activation_beta))
    active = _active(x, lengths)
    of_weights = _by_output(weights, *quantization[:2]) if quantization else []
    of_recurrent = _by_output(recurrent, *quantization[2:]) if quantization else []

    results = []
    for number in range(count):
        biases = split_evenly(_part(bias, number), 0, 2 * kind.gates)
        own = _Direction(
            _by_gate(weights, of_weights, number, kind.gates),
            _by_gate(recurrent, of_recurrent, number, kind.gates),
            biases[: kind.gates],
            biases[kind.gates :],
            split_evenly(_part(peepholes, number), 0, 3) if peepholes else [],
            functions[number * share :],
            clip,
        )
        step = kind.build(x, own, bool(node.attributes.get(kind.flag)))
        states, backward = [_part(s, number) for s in firsts], direction == "reverse" or number > 0
        label = node.operator.removeprefix("com.microsoft.")
        sequence, *lasts = scan_cell(label, *step, states, backward, active)
        if active and lengths:  # as in ONNX Runtime, an empty sequence leaves zeros too
            zero = scalar(0, x.type.dtype)
            any_step = unsqueeze(with_number(BinaryFunction.GREATER, lengths, 0), [1])
            sequence, lasts = (
                select(active, sequence, zero),
                [select(any_step, s, zero) for s in lasts],
            )
        results.append([sequence, *lasts])
    sequences, *states_by_kind = zip(*results, strict=True)
    output = stack(sequences, 1)
    lasts = [stack(each, layout) for each in states_by_kind]
    return [transpose(output, (2, 0, 1, 3)) if layout else output, *lasts]


for _name, _kind in _KINDS.items():
    # The flag is read from the node. `output_sequence` only says whether Y is wanted.
    operator(_name, ignores=[_kind.flag, "output_sequence"])(_recurrent)
