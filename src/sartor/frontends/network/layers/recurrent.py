"""The methods of `Network` for recurrent layers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Literal

import numpy as np

from sartor import ops
from sartor.frontends.importer.compose.arithmetic import (
    cast,
)
from sartor.frontends.importer.compose.integer_lstm import (
    UINT8,
    IntegerLstm,
    raw_integers,
    uint8_gate_sums,
    uint8_lstm,
)
from sartor.frontends.importer.compose.quantization import dequantized
from sartor.frontends.importer.compose.recurrent import (
    Cell,
    Function,
    LstmWeights,
    float_lstm,
    scan_cell,
    sigmoid,
    swap_time_and_batch,
    tanh,
    zeros,
)
from sartor.frontends.importer.compose.shapes import concatenate, squeeze, unsqueeze
from sartor.frontends.importer.scales import checked_quantization
from sartor.frontends.network.arguments import (
    as_list,
    as_real,
)
from sartor.frontends.network.recorder import Recorder, layer
from sartor.frontends.network.tensor import Operand, Tensor
from sartor.ir import Quantization, Value, apply
from sartor.ops.base import require

ActivationName = Literal["tanh", "sigmoid", "relu", "relu6", "none"]
_ACTIVATIONS: dict[str, Function] = {
    "tanh": tanh,
    "sigmoid": sigmoid,
    "relu": partial(apply, ops.Clamp()),
    "relu6": partial(apply, ops.Clamp(0, 6)),
    "none": lambda x: x,
}


class RecurrentLayers(Recorder):
    @layer
    def lstm(
        self,
        x: Operand,
        weights: Sequence[Operand],
        recurrent: Sequence[Operand],
        biases: Sequence[Operand],
        *,
        state: tuple[Operand, Operand] | None = None,
        peepholes: Sequence[Operand] = (),
        layer_norm: Sequence[Operand] = (),
        projection: Operand | None = None,
        projection_bias: Operand | None = None,
        activation: ActivationName = "tanh",
        cell_clip: float = 0,
        projection_clip: float = 0,
        time_major: bool = False,
        layer_norm_scales: Sequence[float] = (),
        unprojected: Quantization | None = None,
        name: str | None = None,
    ) -> list[Tensor]:
        """Runs an LSTM, and returns every step's output, the last hidden state and cell state.

        Each list has a tensor for the input, forget, cell and output gate, in that order. If the
        first is left out, the input gate is one minus the forget gate (CIFG). The cell gate has no
        peephole. `state` is the initial hidden state and cell state. An `x` of rank 2 is a single
        step.
        """
        for each in (weights, recurrent, biases, peepholes, layer_norm):
            as_list(each, "the gates' tensors")
        require(len(weights) in (3, 4), f"it takes weights for 3 or 4 gates, not {len(weights)}")
        require(activation in _ACTIVATIONS, f"the activation must be one of {list(_ACTIVATIONS)}")
        require(
            state is None or len(as_list(state, "the state")) == 2,
            "the state must be a hidden and a cell state",
        )
        require(self._rank(x) in (2, 3), "its input must have rank 2 or 3")
        gates = "ifco"[-len(weights) :]
        clips = as_real(cell_clip, "cell_clip"), as_real(projection_clip, "projection_clip")
        require(min(clips) >= 0, "a clip must not be negative")
        scales = [as_real(each, "a scale") for each in as_list(layer_norm_scales, "the scales")]
        require(min(scales, default=1) > 0, "layer_norm_scales must be positive")
        inner = unprojected and checked_quantization(unprojected, np.dtype(np.int8), ())

        # The tensors are recorded as one flat list of operands, which `build` regroups by `keys`.
        lists = {"weights": weights, "recurrent": recurrent, "biases": biases}
        lists |= {"peepholes": peepholes, "layer_norm": layer_norm}
        given: dict[tuple[str, str], Operand | None] = {}
        for what, operands in lists.items():
            names = gates.replace("c", "") if what == "peepholes" else gates
            require(len(operands) in (0, len(names)), f"{what} must have {len(names)} tensors")
            given |= {(what, gate): each for gate, each in zip(names, operands, strict=False)}
        given |= {("projection", "weights"): projection, ("projection", "bias"): projection_bias}
        present = {key: each for key, each in given.items() if each is not None}
        keys, kinds, state_count = list(present), list(lists), len(state or ())

        def build(x: Value, *operands: Value) -> list[Value]:
            states, values = list(operands[:state_count]), operands[state_count:]
            if x.type.quantization is None:
                values = tuple(cast(dequantized(each), x.type.dtype) for each in values)
            found = dict(zip(keys, values, strict=True))
            inputs, recurrent_weights, gate_biases, peephole_weights, norm_weights = (
                {gate: value for (kind, gate), value in found.items() if kind == what}
                for what in kinds
            )
            projected = (found.get(("projection", part)) for part in ("weights", "bias"))
            parts = LstmWeights(
                inputs, recurrent_weights, gate_biases, peephole_weights, norm_weights, *projected
            )
            is_step = x.type.rank == 2
            x = unsqueeze(x, [0]) if is_step else x if time_major else swap_time_and_batch(x)
            if x.type.quantization is None:
                step = float_lstm(x, parts, _ACTIVATIONS[activation], clips)
                states = states or [
                    zeros((x.shape[1], n), x) for n in recurrent_weights["o"].shape[::-1]
                ]
            else:
                require(states, "a quantized LSTM takes its scales from `state`, so it needs one")
                require(activation == "tanh", "the activation of a quantized LSTM is tanh")
                step = _quantized_cell(x, parts, states, inner, scales, clips)
            results = scan_cell("LSTM", *step, list(map(raw_integers, states)))
            quantizations = [each.type.quantization for each in (states[0], *states)]
            y, *last_states = (
                apply(ops.Relabel(q), v) for q, v in zip(quantizations, results, strict=True)
            )
            y = squeeze(y, [0]) if is_step else y if time_major else swap_time_and_batch(y)
            return [y, *last_states]

        return self._record_all(build, self._operand_ids(x, *(state or ()), *present.values()))


def _quantized_cell(
    x: Value,
    parts: LstmWeights,
    states: Sequence[Value],
    unprojected: Quantization | None,
    scales: Sequence[float],
    clips: tuple[float, float],
) -> tuple[Cell, Value]:
    """Returns the function of one time step of a uint8 or int8 LSTM, and what it scans over."""
    hidden, cell = (each.type for each in states)
    if x.type.dtype == UINT8:
        extras = parts.peepholes or parts.gains or parts.projection or any(clips)
        require(parts.gates == "ifco" and not extras, "on uint8 it has four gates and nothing else")
        matrices = concatenate([_stack_gates(parts.inputs), _stack_gates(parts.recurrent)], 1)
        return uint8_lstm(
            parts.gates, x, uint8_gate_sums(matrices, _stack_gates(parts.biases)), hidden, cell
        )
    require(len(scales) == len(parts.gains), "layer_norm_scales must have one for each layer norm")
    require(unprojected or not parts.projection, "a quantized projection needs `unprojected`")
    inner = unprojected or hidden.quantization
    require(inner, "the state must be quantized")
    assert inner is not None
    by_gate = dict(zip(parts.gains, scales, strict=True))
    return IntegerLstm(parts, hidden, cell, inner, by_gate, clips).prepared(x)


def _stack_gates(by_gate: Mapping[str, Value]) -> Value:
    return concatenate(list(by_gate.values()), 0)
