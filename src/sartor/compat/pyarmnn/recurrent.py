"""Arm NN's LSTMs. A layer's constants follow the order of `lstm_fields`."""

from __future__ import annotations

from dataclasses import fields
from typing import TYPE_CHECKING, Any

import numpy as np

from sartor import Quantization, Tensor
from sartor.compat.pyarmnn.descriptors import LstmDescriptor, _LstmParts
from sartor.compat.pyarmnn.errors import require
from sartor.compat.pyarmnn.later_descriptors import QLstmDescriptor

if TYPE_CHECKING:
    from sartor.compat.pyarmnn.layers import Call

_TANH = 4
_GATES = ("Input", "Forget", "Cell", "Output")
FOUR_GATES = LstmDescriptor(m_ActivationFunc=_TANH, m_CifgEnabled=False)
_ACTIVATIONS: dict[int, Any] = {0: "none", 1: "relu", 3: "relu6", 4: "tanh", 6: "sigmoid"}
_BIASES = ("m_InputGateBias", "m_ForgetGateBias", "m_CellBias", "m_OutputGateBias")


def lstm_fields(descriptor: LstmDescriptor) -> dict[str, list[str]]:
    """The parameters that it needs, by what `Network.lstm` calls them."""
    first = int(descriptor.m_CifgEnabled)
    gates = _GATES[first:]
    peeping = [gate for gate in gates if gate != "Cell" and descriptor.m_PeepholeEnabled]
    return {
        "weights": [f"m_InputTo{gate}Weights" for gate in gates],
        "recurrent": [f"m_RecurrentTo{gate}Weights" for gate in gates],
        "biases": list(_BIASES[first:]),
        "peepholes": [f"m_CellTo{gate}Weights" for gate in peeping],
        "layer_norm": [f"m_{gate}LayerNormWeights" for gate in gates]
        * descriptor.m_LayerNormEnabled,
    }


def with_tanh(descriptor: QLstmDescriptor) -> LstmDescriptor:
    parts = {each.name: getattr(descriptor, each.name) for each in fields(_LstmParts)}
    return LstmDescriptor(
        m_ActivationFunc=_TANH,
        m_ClippingThresCell=descriptor.m_CellClip,
        m_ClippingThresProj=descriptor.m_ProjectionClip,
        **parts,
    )


def lstm_of_rank(
    rank: int, call: Call, x: Tensor, hidden: Tensor, cell: Tensor, *constants: Tensor
) -> list[Tensor]:
    """Both states, then the output. Any projection's weights and bias are the last constants."""
    d, given = call.descriptor, iter(constants)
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
    y, hidden, cell = call.net.lstm(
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


def lstm(call: Call, *inputs: Tensor) -> list[Tensor]:
    """The first output is Arm NN's scratch buffer, which is left at zero."""
    scratch = call.net.broadcast(call.net.constant(0, np.float32), tuple(call.output.GetShape()))
    return [scratch, *lstm_of_rank(2, call, *inputs)]


def quantized_lstm(
    call: Call, x: Tensor, cell: Tensor, hidden: Tensor, *constants: Tensor
) -> list[Tensor]:
    return lstm_of_rank(2, call, x, hidden, cell, *constants)[1:]
