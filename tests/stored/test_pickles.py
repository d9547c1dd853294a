"""Models that the first release pickled. Every release must open them, so they never change."""

import pickle

import numpy as np
import pytest

import sartor
from tests.frontends.harness import assert_same
from tests.frontends.serialized.helpers import FIRST_VERSION
from tests.frontends.serialized.samples import INPUTS

PICKLES = FIRST_VERSION / "pickles"
ROW = np.float32([[1, 10]])
PRODUCT = np.float32([[41, 52, 63]])  # of ROW and the weights that most of these models have


def opened(name):
    return pickle.loads((PICKLES / f"{name}.pickle").read_bytes())


def test_variables_are_as_the_last_run_left_them():
    model = opened("state")
    assert_same([model.run(INPUTS["tflite"])["t6"]], [np.float32([-8, 10, 2])])


@pytest.mark.parametrize("name", ["preprocess", "preprocess-by-name"])
def test_preprocessing_is_kept(name):
    blue_green_red = np.uint8([[[5, 6, 7], [13, 12, 11]]])
    expected = np.float32([[[[-3, -5]], [[-2, -5]], [[-1, -5]]]])
    assert_same(opened(name).run(blue_green_red).values(), [expected])


def test_limits_are_kept():
    model = opened("limits")
    assert_same(model.run(np.float32([2])).values(), [np.float32([-2])])
    with pytest.raises(sartor.LimitError, match="tensor_bytes"):
        model.run(np.zeros(257, np.float32))


def test_operators_of_the_users_own_are_kept():
    assert_same(opened("operators").run(ROW).values(), [2 * ROW])


def test_a_device_and_tuning_without_opencl_are_passed_over():
    assert_same(opened("idle-device").run(ROW).values(), [PRODUCT])


def test_back_ends_shapes_and_outputs_are_kept():
    model = opened("options")
    assert model.inputs[0].shape == (1, 2)
    assert {layer.backend for layer in model.placement} == {"reference"}
    assert_same([model.run(ROW)["t"]], [PRODUCT])


def test_a_network_is_kept():
    assert_same(opened("network").run(ROW).values(), [PRODUCT])


class MovedHere(pickle.Unpickler):
    """Leads the one path in a pickle to the file of that name among the fixtures."""

    def find_class(self, module, name):
        if name == "PosixPath":
            return lambda *parts: PICKLES / parts[-1]
        return super().find_class(module, name)


def test_external_data_is_found_by_the_models_path():
    with (PICKLES / "external-data.pickle").open("rb") as file:
        model = MovedHere(file).load()
    assert_same(model.run(ROW).values(), [PRODUCT])
