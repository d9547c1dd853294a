"""TFLite's operators that index, scatter or come from StableHLO, held against LiteRT."""

import numpy as np
import pytest

import sartor
from sartor import UnsupportedError
from tests.frontends.harness import assert_same, floats, run_litert, run_sartor
from tests.frontends.tflite.helpers import run
from tests.frontends.tflite.indexing_cases import CASES, long_lists
from tests.frontends.tflite.quantized_writer import (
    F32,
    I32,
)
from tests.frontends.tflite.writer import Writer

# The operators that this file tests, for the check that each has a test.
PLAIN_NAMES = {case.name for case in CASES} | {"STABLEHLO_REDUCE_WINDOW", "STABLEHLO_SCATTER"}
QUANTIZED_NAMES = {case.name for case in CASES if any(x.quantization for x in case.operands)}


@pytest.mark.parametrize("case", CASES, ids=str)
def test_agrees_with_litert(case):
    data, arrays = case.write()
    expected = run_litert(data, arrays)
    assert_same(run_sartor(data, arrays), expected)
    assert_same(run(data, arrays, "cpu"), expected)


def with_body(name, function, operands, rank, options):
    """The operator's subgraph is one function of two scalars, or else gives the second."""
    writer = Writer()
    body = writer.subgraph()
    pair = [body.input(each, ()) for each in "ab"]
    body.outputs = body.operator(function, pair, [F32]) if function else pair[1:]
    inputs = [writer.input("x", operands[0].shape), *map(writer.constant, operands[1:])]
    outputs = [writer.tensor(F32, (1,) * rank)]
    return writer.finish(writer.operator(name, inputs, outputs, options)), operands[:1]


@pytest.mark.parametrize("function", [None, "ADD", "MULTIPLY", "MAXIMUM", "MINIMUM"])
def test_stablehlo_s_scatter(function):
    options = long_lists(
        "StablehloScatter",
        update_window_dims=[0, 2],
        inserted_window_dims=[0],
        scatter_dims_to_operand_dims=[1, 0],
        index_vector_dim=1,
        update_computation_subgraph_index=1,
    )
    operands = [floats(3, 4, 2), I32([[0, 2], [2, 1], [1, 0], [0, 9]]), floats(2, 4, 2)]
    data, arrays = with_body(
        "STABLEHLO_SCATTER", function and f"STABLEHLO_{function}", operands, 3, options
    )
    assert_same(run_sartor(data, arrays), run_litert(data, arrays))


@pytest.mark.parametrize("function", ["STABLEHLO_ADD", "STABLEHLO_MAXIMUM", "MINIMUM", "SUB"])
def test_stablehlo_s_reduce_window(function):
    options = long_lists(
        "StablehloReduceWindow",
        window_dimensions=[2, 3],
        window_strides=[2, 1],
        base_dilations=[2, 1],
        window_dilations=[1, 2],
        padding=[1, 2, -1, 1],
        body_subgraph_index=1,
    )
    operands = [floats(4, 8), np.array(0.5, F32)]
    data, arrays = with_body("STABLEHLO_REDUCE_WINDOW", function, operands, 2, options)
    if function == "SUB":
        with pytest.raises(UnsupportedError, match="its subgraph must be one sum"):
            sartor.load(data)
    else:
        assert_same(run(data, arrays, "cpu"), run_litert(data, arrays))


OPEN = [case for case in CASES if case.name in ("MATRIX_DIAG", "BUCKETIZE", "ONE_HOT", "DILATE")]


@pytest.mark.parametrize("case", OPEN, ids=str)
def test_open_sizes_may_change(case):
    def opened(writer):
        writer.tensors[0].signature = (-1,) * len(writer.tensors[0].shape)

    data, (x,) = case.write(opened)
    model = sartor.load(data, backends=["cpu"], threads=1)
    for array in (x, np.tile(x, (2,) * x.ndim)):
        assert_same(model.run(array).values(), run_litert(data, [array]))
