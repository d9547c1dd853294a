"""Arm NN's LSTMs, which take one step. A layer's constants follow the order of `lstm_fields`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from sartor import Tensor
from sartor.compat.pyarmnn.descriptors import LstmDescriptor
from sartor.compat.pyarmnn.errors import require

if TYPE_CHECKING:
    from sartor.compat.pyarmnn.layers import Call

FOUR_GATES = LstmDescriptor(m_ActivationFunc=4, m_CifgEnabled=False)
_ACTIVATIONS: dict[int, Any] = {0: "none", 1: "relu", 3: "relu6", 4: "tanh", 6: "sigmoid"}
_BIASES = ("m_InputGateBias", "m_ForgetGateBias", "m_CellBias", "m_OutputGateBias")


def lstm_fields(descriptor: LstmDescriptor) -> dict[str, list[str]]:
    """The parameters that it needs, by what `Network.lstm` calls them."""
    first = int(descriptor.m_CifgEnabled)
    gates = ("Input", "Forget", "Cell", "Output")[first:]
    peeping = [gate for gate in gates if gate != "Cell" and descriptor.m_PeepholeEnabled]
    return {
        "weights": [f"m_InputTo{gate}Weights" for gate in gates],
        "recurrent": [f"m_RecurrentTo{gate}Weights" for gate in gates],
        "biases": list(_BIASES[first:]),
        "peepholes": [f"m_CellTo{gate}Weights" for gate in peeping],
        "layer_norm": [f"m_{gate}LayerNormWeights" for gate in gates]
        * descriptor.m_LayerNormEnabled,
    }


def _step(call: Call, x: Tensor, state: tuple[Tensor, Tensor], *constants: Tensor) -> list[Tensor]:
    """After the gates' constants come the projection's weights and bias, if it has them."""
    d, given = call.descriptor, iter(constants)
    require(len(x.shape) == 2, f"a tensor of shape {list(x.shape)} must have rank 2")
    require(d.m_ActivationFunc in _ACTIVATIONS, f"m_ActivationFunc cannot be {d.m_ActivationFunc}")
    lists: dict[str, Any] = {k: [next(given) for _ in v] for k, v in lstm_fields(d).items()}
    return call.net.lstm(
        x,
        **lists,
        state=state,
        projection=next(given, None),
        projection_bias=next(given, None),
        activation=_ACTIVATIONS[d.m_ActivationFunc],
        cell_clip=d.m_ClippingThresCell,
        projection_clip=d.m_ClippingThresProj,
    )


def lstm(call: Call, x: Tensor, hidden: Tensor, cell: Tensor, *constants: Tensor) -> list[Tensor]:
    """The first output is Arm NN's scratch buffer, which is left at zero."""
    y, hidden, cell = _step(call, x, (hidden, cell), *constants)
    zero = call.net.constant(0, np.float32)
    return [call.net.broadcast(zero, tuple(call.output.GetShape())), hidden, cell, y]


def quantized_lstm(
    call: Call, x: Tensor, cell: Tensor, hidden: Tensor, *constants: Tensor
) -> list[Tensor]:
    y, _, cell = _step(call, x, (hidden, cell), *constants)
    return [cell, y]
