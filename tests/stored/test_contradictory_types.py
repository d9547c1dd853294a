"""TFLite models with contradictory types, which the first release ran, saved and pickled."""

import pickle

import numpy as np
import pytest
import tflite

import sartor
from sartor.frontends import read
from sartor.frontends.serialized.conversion import unchecked_from_tflite
from sartor.runtime.pickling import Recipe
from tests.frontends.harness import assert_same, run_litert
from tests.frontends.tflite.quantized_cases import bias, filters, window
from tests.frontends.tflite.quantized_writer import I16, I32, I64, Case, on_grid, plain, reals

X, WEIGHTS, Y = on_grid(I16, 8, 0, (1, 6, 6, 4)), filters((5, 3, 3, 4), 0), on_grid(I16, 37)
OPTIONS = {"backends": ["reference"]}


def from_sartor_file(data):
    return sartor.load(b"".join(unchecked_from_tflite(read(data))), **OPTIONS)


def from_first_release_pickle(data):
    recipe = object.__new__(Recipe)
    vars(recipe).update(source=data, options=OPTIONS, digest=None)  # all that it had then
    return pickle.loads(pickle.dumps(recipe)).load()


STORES = pytest.mark.parametrize("opened", [from_sartor_file, from_first_release_pickle])


@STORES
def test_a_result_has_the_type_that_follows_from_its_inputs(opened):
    data, arrays = Case("RELU", [reals(6)], [plain(0, np.float16)]).write()
    model = opened(data)
    for each in (model, pickle.loads(pickle.dumps(model))):
        assert_same(each.run(arrays).values(), [np.maximum(arrays[0], 0)])
    with pytest.raises(sartor.ModelError, match="it gives float32"):
        Recipe(data, OPTIONS).load()


@STORES
@pytest.mark.parametrize(("stated", "dtype"), [("INT32", I64), ("INT64", I32), ("INT16", I32)])
def test_a_bias_overrules_the_bias_type(opened, stated, dtype):
    operands = [X, WEIGHTS, bias(X, WEIGHTS, 5, dtype)]
    options = window("Conv2D", quantized_bias_type=getattr(tflite.TensorType, stated))
    data, arrays = Case("CONV_2D", operands, [Y], options).write()
    expected = run_litert(*Case("CONV_2D", operands, [Y], window("Conv2D")).write())
    assert_same(opened(data).run(arrays).values(), expected)


def test_the_bias_type_still_counts_where_there_is_no_bias():
    options = window("TransposeConv", padding="VALID", quantized_bias_type=tflite.TensorType.INT32)
    data, arrays = Case("TRANSPOSE_CONV", [plain([1, 8, 8, 5]), WEIGHTS, X], [Y], options).write()
    assert_same(from_sartor_file(data).run(arrays).values(), run_litert(data, arrays))
