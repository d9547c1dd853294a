"""Numbers reach a model as they were given, or are refused. They never wrap or overflow."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper

import sartor
from sartor import InputError, ModelError, Network, TensorInfo
from sartor.compat import onnxruntime as ort
from tests.frontends.onnx.writer import onnx_model

MISFITS = [
    ("uint8", [np.int64(300), np.int64(1)]),
    ("uint8", list(np.array([1, -1]))),
    ("int8", [np.array(200), np.array(1)]),
    ("int32", [np.int64(2**31), 0]),
    ("int64", [np.uint64(2**63), np.uint64(0)]),
    ("uint64", [np.int64(-1), 0]),
    ("int32", [0.5, 1]),
    ("int64", [2.0**63, 0]),
    ("int32", [np.nan, 1]),
    ("float32", [1e39, 0]),
    ("float16", [0, -70_000]),
]
FITS = [
    ("uint8", [np.int64(255), 0]),
    ("int64", [2**63 - 1, -(2**63)]),
    ("float32", [0.1, 1e-60]),
    ("float16", [65_504, -np.inf]),
    ("float32", [np.nan, True]),
]


def identity(dtype):
    nodes = [helper.make_node("Identity", ["x"], ["y"])]
    return onnx_model(nodes, {"x": np.zeros(2, dtype)}).SerializeToString()


def loaded(dtype):
    return sartor.load(identity(dtype), backends=["reference"])


@pytest.mark.parametrize(("dtype", "values"), MISFITS)
def test_numbers_that_do_not_fit_are_refused_everywhere(dtype, values, monkeypatch):
    model = loaded(dtype)
    with pytest.raises(InputError, match=f"'x'.*{dtype}"):
        model.run({"x": values})
    with pytest.raises(InputError, match=f"'x'.*{dtype}"):
        model.stream(carry={"y": "x"}).set_state({"x": values})
    with pytest.raises(ModelError, match=f"does not fit {dtype}"):
        Network().constant(values, dtype)
    with pytest.raises(ModelError, match=f"does not fit {dtype}"):
        _ = Network().input("x", [2], dtype) + values
    monkeypatch.setenv("SARTOR_BACKENDS", "reference")
    with pytest.raises(sartor.SartorError, match=f"INVALID_ARGUMENT.*does not fit {dtype}"):
        ort.InferenceSession(identity(dtype)).run(None, {"x": values})


@pytest.mark.parametrize(("dtype", "values"), FITS)
def test_numbers_that_fit_arrive(dtype, values):
    result = loaded(dtype).run({"x": values})["y"]
    np.testing.assert_array_equal(result, np.array(values, dtype), strict=True)


@pytest.mark.parametrize(
    ("name", "fits", "too_large"),
    [("int4", 7, 8), ("uint4", 15, 16), ("float8_e5m2", 57_344.0, 1e6)],
)
def test_narrow_types_have_their_own_range(name, fits, too_large):
    model = loaded(getattr(ml_dtypes, name))
    assert model.run({"x": [fits, 0]})["y"].tolist() == [fits, 0]
    with pytest.raises(InputError, match="does not fit"):
        model.run({"x": [too_large, 0]})


@pytest.mark.parametrize(
    "dtype",
    [np.float16, np.float32, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn],
)
def test_quantize_does_not_overflow_floats(dtype):
    info = TensorInfo("x", (2,), dtype)
    assert info.quantize([1.5, -2]).tolist() == [1.5, -2]
    with pytest.raises(InputError, match=r"'x'.*1e\+39 does not fit"):
        info.quantize([1, 1e39])


def test_quantize_keeps_large_integers_exact_and_saturates():
    large = [2**53 + 1, -(2**62) - 1]
    assert TensorInfo("x", (2,), np.int64).quantize(large).tolist() == large
    assert TensorInfo("x", (2,), np.uint64).quantize(large).tolist() == [large[0], 0]
    assert TensorInfo("x", (2,), np.int8).quantize(np.uint8([200, 3])).tolist() == [127, 3]
    for values in ([9, -20], [9.0, -20.0]):
        assert TensorInfo("x", (2,), ml_dtypes.int4).quantize(values).tolist() == [7, -8]


def test_a_constant_keeps_large_integers_beside_floats():
    network = Network()
    network.output(
        network.input("x", [2], np.int64) + np.zeros(2, np.int64) + [2**53 + 1, 1.0], "y"
    )
    result = sartor.load(network, backends=["reference"]).run({"x": [0, 0]})["y"]
    assert result.tolist() == [2**53 + 1, 1]


def test_a_padding_value_must_fit():
    network = Network()
    with pytest.raises(ModelError, match="does not fit float16"):
        network.pad(network.input("x", [2], np.float16), 1, value=-1e9)


def test_a_saved_network_whose_numbers_overflow_still_opens(tmp_path):
    """The first release built and saved such networks."""
    network = Network()
    network._floats_may_overflow = True
    network.output(network.pad(network.input("x", [1], np.float16) + 1e9, 1, value=-1e9), "y")
    sartor.save(network, path := tmp_path / "network.sartor")
    result = sartor.load(path, backends=["reference"]).run({"x": [1]})["y"]
    assert result.tolist() == [-np.inf, np.inf, -np.inf]
