"""Files that the first release stored. Every release must open them, so they never change."""

import dataclasses
import inspect
import json
import subprocess
import sys

import numpy as np
import pytest

import sartor
from sartor import Network, Quantization, workloads
from sartor.frontends.importer.nodes import Node
from sartor.frontends.network.operators import UntrimmedPool
from sartor.frontends.onnx.converters import CONVERTERS as ONNX_CONVERTERS
from sartor.frontends.serialized.vocabulary import CALLS, DESCRIPTORS
from sartor.frontends.tflite.operators import operator as tflite_operators
from sartor.ir import Op
from tests.frontends.harness import assert_same
from tests.frontends.serialized.helpers import FIRST_VERSION
from tests.frontends.serialized.samples import INPUTS

RESULTS = json.loads((FIRST_VERSION / "results.json").read_text())


@pytest.mark.parametrize("kind", INPUTS)
def test_the_results_are_those_of_the_first_release(kind, backend_name):
    if (kind, backend_name) == ("network", "opencl"):
        pytest.skip("it has a kernel for every method, which take long to build")
    model = sartor.load(FIRST_VERSION / f"{kind}.sartor", backends=[backend_name, "reference"])
    for expected in RESULTS[kind]:  # a second run shows the state
        outputs = model.run(INPUTS[kind])
        assert list(outputs) == list(expected)
        for name, (dtype, values) in expected.items():
            wanted = np.array(values, dtype)
            np.testing.assert_allclose(outputs[name], wanted, 1e-5, 1e-5, err_msg=name, strict=True)
    assert backend_name in {layer.backend for layer in model.placement}


def test_inputs_and_signatures_are_as_they_were():
    network, tflite, onnx = (
        sartor.load(FIRST_VERSION / f"{kind}.sartor", backends=["reference"]) for kind in INPUTS
    )
    assert [each.shape for each in network.inputs] == [("batch", 2, 2, 4), (None, 4)]
    assert network.inputs[1].quantization == Quantization((0.1,), (3,))
    assert [each.shape for each in tflite.inputs] == [(), (3,), (None, 2, 2, 2)]
    assert tflite.outputs[1].quantization == Quantization((0.5,), (-2,))
    assert [each.shape for each in onnx.inputs] == [("n", 3), ()]
    other = sartor.load(FIRST_VERSION / "tflite.sartor", backends=["reference"], signature="negate")
    assert_same(other.run([[1, 2, 3]]).values(), [np.float32([-1, -2, -3])])


def test_a_converted_model_loads_without_onnx():
    """The other outputs need bfloat16, whose rules come from ONNX's schemas."""
    script = (
        "import sys, sartor; "
        "sartor.load(sys.argv[1], backends=['reference'], outputs=['y']).run([[[1, 2, 3]], 2]); "
        "print(*{'onnx', 'google.protobuf'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, FIRST_VERSION / "onnx.sartor"]
    assert subprocess.check_output(command, text=True).split() == []


def test_the_stored_calls_are_the_networks_methods():
    """A new method or parameter joins the table. An old one never leaves it."""
    public = {name: each for name, each in inspect.getmembers(Network) if name[0] != "_"}
    parameters = {name: {*inspect.signature(each).parameters} for name, each in public.items()}
    assert parameters == {name: {"self", "name", *each.split()} for name, each in CALLS.items()}


def test_the_stored_descriptors_are_the_public_ones():
    public = [each for each in map(vars(workloads).get, workloads.__all__) if issubclass(each, Op)]
    stored = {each.kind: set(each.fields) for each in DESCRIPTORS.values()}
    assert stored == {
        kind: {field.name for field in dataclasses.fields(kind)} - {"zero_point"}
        for kind in (*public, workloads.Region, workloads.Sliding, UntrimmedPool)
    }


def options_of(operators, name):
    """The attributes that any version of the operator takes."""
    converters = [operators.find(Node(name, "", (), (), {}, version)) for version in range(40)]
    assert any(converters), f"{name} is gone"
    keys = {key for each in converters if each for key in (*each._keywords, *each.ignores)}
    return keys - {"node", "random_key"}


def test_the_operators_and_attributes_that_files_hold_are_still_known():
    """Readers make up some of these names, so they could be renamed with no other test failing."""
    for line in (FIRST_VERSION / "operators.txt").read_text().splitlines():
        kind, name, *attributes = line.split("\t")
        operators = {"onnx": ONNX_CONVERTERS, "tflite": tflite_operators}[kind]
        assert set(attributes) <= options_of(operators, name), name
