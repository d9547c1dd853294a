import numpy as np
import pytest
from onnx import helper

import sartor
from tests.frontends.onnx.writer import onnx_model


@pytest.mark.parametrize("backend_name", ["reference", "cpu"])
@pytest.mark.parametrize("size", [1e30, 1e-30])
def test_alpha_scales_the_product_and_not_a_factor(backend_name, size):
    x, weights = np.float32([[1 / size]]), np.float32([[size]])
    node = helper.make_node("Gemm", ["x", "w"], ["y"], alpha=size)
    model = onnx_model([node], {"x": x}, weights={"w": weights}).SerializeToString()
    y = sartor.load(model, backends=[backend_name]).run(x)["y"]
    np.testing.assert_allclose(y, [[size]], rtol=1e-6)
