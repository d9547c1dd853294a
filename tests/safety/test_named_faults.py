"""Operands and attributes that no sound file holds are refused by a check that says so."""

import numpy as np
import pytest

import sartor
from sartor import ModelError
from tests.frontends.harness import floats, stored
from tests.frontends.onnx.writer import Case as Onnx
from tests.frontends.tflite.indexing_cases import long_lists
from tests.frontends.tflite.test_operators import Case as Tflite
from tests.frontends.tflite.writer import Options

ZERO, SQUARE, STARTS = stored(0), floats(4, 4), np.zeros((2, 1), np.int32)
BOXES = {"offset_dims": [1], "collapsed_slice_dims": [0], "start_index_map": [0]}
BOXES |= {"index_vector_dim": 1, "slice_sizes": [1, 4]}
EDGES = {"edge_padding_low": [1], "edge_padding_high": [1, 1], "interior_padding": [0, 0]}
HEADS = "com.microsoft.MultiHeadAttention"


def gather(**changes):
    options = long_lists("StablehloGather", **BOXES | changes)
    return Tflite("STABLEHLO_GATHER", [SQUARE, STARTS], options)


FAULTS = {
    "cannot be scaled by": Onnx("Resize", SQUARE, None, stored([1, 3e38])),
    "heads that have features": Onnx(HEADS, *[floats(1, 2, 0)] * 3, num_heads=1),
    "no batch of queries": Onnx(HEADS, *[floats()] * 3, num_heads=1),
    "differ in rank": Onnx("TensorScatter", floats(1, 4, 2), floats(), opset=24),
    "'periodic' has the wrong type": Onnx("HannWindow", stored(4, np.int64), periodic=[1]),
    "1 numbers do not fit": Tflite(
        "STABLEHLO_PAD", [SQUARE, ZERO], long_lists("StablehloPad", **EDGES)
    ),
    "3 numbers do not fit": gather(slice_sizes=[1, 4, 1]),
    "offset axes are not": gather(offset_dims=[]),
    "too wide or narrow": Tflite(
        "FAKE_QUANT", [SQUARE], Options("FakeQuant", min=-np.inf, max=1, num_bits=8)
    ),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_the_error_names_the_cause(cause):
    with pytest.raises(ModelError, match=cause):
        sartor.load(FAULTS[cause].write()[0], backends=["reference"])
