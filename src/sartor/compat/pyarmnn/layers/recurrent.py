"""Converters for Arm NN's LSTM layers, and the order of their constants.

`INetwork` lists an LSTM's constants in the order of `lstm_fields`, followed by any projection's
weights and bias. The converters here take them apart in the same order.
"""

from __future__ import annotations

from dataclasses import fields
from typing import Any

import numpy as np

from sartor import Quantization, Tensor
from sartor.compat.pyarmnn.descriptors import LstmDescriptor, QLstmDescriptor, _LstmFields
from sartor.compat.pyarmnn.errors import require
from sartor.compat.pyarmnn.layers.context import LayerContext

_TANH = 4  # in the numbering of `m_ActivationFunc`
_GATES = ("Input", "Forget", "Cell", "Output")
# A QuantizedLstm layer takes no descriptor, and always behaves like this one.
QUANTIZED_LSTM_DESCRIPTOR = LstmDescriptor(m_ActivationFunc=_TANH, m_CifgEnabled=False)
_ACTIVATIONS: dict[int, Any] = {0: "none", 1: "relu", 3: "relu6", 4: "tanh", 6: "sigmoid"}
_BIASES = ("m_InputGateBias", "m_ForgetGateBias", "m_CellBias", "m_OutputGateBias")


def lstm_fields(descriptor: LstmDescriptor) -> dict[str, list[str]]:
    """Returns the fields of `LstmInputParams` that must be set, by `Network.lstm`'s keywords."""
    first = int(descriptor.m_CifgEnabled)
    gates = _GATES[first:]
    with_peephole = [gate for gate in gates if gate != "Cell" and descriptor.m_PeepholeEnabled]
    return {
        "weights": [f"m_InputTo{gate}Weights" for gate in gates],
        "recurrent": [f"m_RecurrentTo{gate}Weights" for gate in gates],
        "biases": list(_BIASES[first:]),
        "peepholes": [f"m_CellTo{gate}Weights" for gate in with_peephole],
        "layer_norm": [f"m_{gate}LayerNormWeights" for gate in gates]
        * descriptor.m_LayerNormEnabled,
    }


def as_lstm_descriptor(descriptor: QLstmDescriptor) -> LstmDescriptor:
    """Returns the equivalent `LstmDescriptor`. A QLstm's activation is always tanh."""
    parts = {each.name: getattr(descriptor, each.name) for each in fields(_LstmFields)}
    return LstmDescriptor(
        m_ActivationFunc=_TANH,
        m_ClippingThresCell=descriptor.m_CellClip,
        m_ClippingThresProj=descriptor.m_ProjectionClip,
        **parts,
    )


def lstm_of_rank(
    rank: int, layer: LayerContext, x: Tensor, hidden: Tensor, cell: Tensor, *constants: Tensor
) -> list[Tensor]:
    """Converts an LSTM whose input has rank 2, for one step, or rank 3, for a sequence.

    The results are the hidden state, the cell state and the output.
    """
    d, given = layer.descriptor, iter(constants)
    require(len(x.shape) == rank, f"a tensor of shape {list(x.shape)} must have rank {rank}")
    require(d.m_ActivationFunc in _ACTIVATIONS, f"m_ActivationFunc cannot be {d.m_ActivationFunc}")
    options: dict[str, Any] = {k: [next(given) for _ in v] for k, v in lstm_fields(d).items()}
    if x.dtype == np.int8:
        scales = [getattr(d, f"m_{gate}IntermediateScale") for gate in _GATES[d.m_CifgEnabled :]]
        options["layer_norm_scales"] = scales * d.m_LayerNormEnabled
        if d.m_ProjectionEnabled:
            options["unprojected"] = Quantization(
                (d.m_HiddenStateScale,), (d.m_HiddenStateZeroPoint,)
            )
    y, hidden, cell = layer.net.lstm(
        x,
        **options,
        state=(hidden, cell),
        projection=next(given, None),
        projection_bias=next(given, None),
        activation=_ACTIVATIONS[d.m_ActivationFunc],
        cell_clip=d.m_ClippingThresCell,
        projection_clip=d.m_ClippingThresProj,
        time_major=d.m_TimeMajor,
    )
    return [hidden, cell, y]


def lstm(layer: LayerContext, *inputs: Tensor) -> list[Tensor]:
    """Converts Lstm. Its first output is Arm NN's scratch buffer, which is filled with zeros."""
    scratch = layer.net.broadcast(layer.net.constant(0, np.float32), tuple(layer.output.GetShape()))
    return [scratch, *lstm_of_rank(2, layer, *inputs)]


def quantized_lstm(
    layer: LayerContext, x: Tensor, cell: Tensor, hidden: Tensor, *constants: Tensor
) -> list[Tensor]:
    """Converts QuantizedLstm, whose inputs and outputs have the cell state before the hidden."""
    return lstm_of_rank(2, layer, x, hidden, cell, *constants)[1:]
