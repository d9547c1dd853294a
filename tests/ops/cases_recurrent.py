"""Recurrences, and the layer norm of an integer LSTM."""

import numpy as np

from sartor.frontends.importer.compose.recurrent import LstmCell, linear, rnn_cell, scan_cell, tanh
from sartor.ops import QuantizedLayerNorm
from tests.graphs import exactly, fixed, given, opened
from tests.ops.harness import Storage, case


def lstm(drive, hidden, cell, weights):
    return scan_cell("LSTM", LstmCell("ifco", linear([weights])), drive, [hidden, cell])


def masked_rnn(drive, hidden, weights, active):
    return scan_cell("RNN", rnn_cell(linear([weights]), tanh), drive, [hidden], True, active)


def layer_norm(name, x):
    columns = x.shape[1:]
    gains, biases = fixed(columns, np.int16, -9000, 9000), fixed(columns, np.int32, -9000, 9000)
    return case(f"layer-norm-int16-{name}", QuantizedLayerNorm(3), x, gains, biases)


STATE = given((2, 5))
CASES = [
    case("lstm", lstm, given((4, 1, 68)), given((1, 17)), given((1, 17)), fixed((68, 17))),
    *case(
        "rnn", masked_rnn, given(opened((3, 2, 5), 0)), STATE, given((5, 5)), given((3, 2, 1), bool)
    ).stored(Storage.INSET),
    case(
        "rnn-no-steps", masked_rnn, given((0, 2, 5)), STATE, fixed((5, 5)), given((0, 2, 1), bool)
    ),
    layer_norm("wide", given((3, 20), np.int16, -32768, 32767)),
    layer_norm("flat", exactly([[7] * 4, [-3, -3, -3, -4], [0, 2, 4, 1]], np.int16)),
]
