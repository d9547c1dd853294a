"""A file that is damaged, foreign or from a later release gets an error that says so."""

import numpy as np
import pytest
import safetensors.numpy

import sartor
from sartor import InputError, ModelError, SartorError, UnsupportedError
from tests.frontends.serialized.helpers import FIRST_VERSION, edited
from tests.frontends.serialized.samples import INPUTS


def load(source, **options):
    return sartor.load(source, backends=["reference"], **options)


def test_the_safetensors_package_may_write_the_file_anew():
    assert load(edited("onnx", licence="MIT")).inputs == load(FIRST_VERSION / "onnx.sartor").inputs


def test_a_later_version_asks_for_an_upgrade():
    with pytest.raises(UnsupportedError, match=r"format version 2.* up to version 1; upgrade"):
        load(edited("onnx", version="2", graph="whatever that has"))


def test_weights_without_a_graph():
    with pytest.raises(ModelError, match="weights without a graph"):
        load(safetensors.numpy.save({"w": np.ones(2)}, {"format": "pt"}))


def test_only_tflite_has_signatures():
    with pytest.raises(InputError, match="only a TFLite file"):
        load(FIRST_VERSION / "onnx.sartor", signature="main")
    with pytest.raises(InputError, match="it has 'main', 'negate'"):
        load(FIRST_VERSION / "tflite.sartor", signature="other")


def test_a_file_of_another_length():
    data = (FIRST_VERSION / "tflite.sartor").read_bytes()
    for other in (data[:100], data[:-1], data + b"\0"):
        with pytest.raises(ModelError, match="truncated or damaged"):
            load(other)


def setting(*path, to):
    def change(graph):
        for key in path[:-1]:
            graph = graph[key]
        graph[path[-1]] = to

    return change


TENSOR, OPERATOR = ("subgraphs", 0, "tensors", 0), ("subgraphs", 0, "operators", 0)
FAULTS = [
    ("network", setting("kind", to="torch"), "no kind of graph 'torch'"),
    ("network", setting("calls", 2, "call", to="_stored"), "no call '_stored'"),
    ("network", setting("calls", 2, "faster", to=True), "no field of a call named 'faster'"),
    ("network", setting("calls", 2, "x", to={"tensor": 2}), "an earlier call"),
    ("network", setting("calls", 2, "x", to={"array": "absent"}), "lacks the tensor 'absent'"),
    ("network", setting("calls", 0, "dtype", to="O"), "no element type 'O'"),
    ("network", setting("calls", 0, "shape", to=5), "shape must be a sequence"),
    ("tflite", setting(*TENSOR, "shape", to=[2**40]), "beyond 32 bits"),
    ("tflite", setting(*TENSOR, "complex", to=True), "has no pairs"),
    ("tflite", setting(*OPERATOR, "inputs", to=[999]), "tensor 999"),
    ("tflite", setting(*OPERATOR, "operator", to="quantized ADD"), "name of an operator"),
    ("tflite", setting(*OPERATOR, "options", "init_subgraph_index", to=0), "call themselves"),
    ("onnx", setting("nodes", 0, "operator", to=" step"), "no operator ' step'"),
    ("onnx", setting("nodes", 0, "attributes", "value", to=[[1]]), "flat list"),
    ("onnx", setting("inputs", 0, "shape", to=[1.5]), "1.5 in place of a whole number"),
    ("onnx", setting("initializers", "pads", "dtype", to="int4"), "is int64, not int4"),
]


@pytest.mark.parametrize(("kind", "change", "cause"), FAULTS, ids=[each[2] for each in FAULTS])
def test_the_error_names_the_fault(kind, change, cause):
    with pytest.raises(ModelError, match=cause):
        load(edited(kind, change))


@pytest.mark.parametrize("kind", ["tflite", "onnx"])
def test_any_value_in_any_place_runs_or_is_refused(kind):
    random, refused = np.random.default_rng(0), 0
    others = [None, True, -1, 0, 3, 2**70, 0.5, "", "x", [], [0], [[]], {}, {"float": "nan"}]

    def places(value):
        if isinstance(value, dict | list):
            for key in list(value) if isinstance(value, dict) else range(len(value)):
                yield value, key
                yield from places(value[key])

    def change(graph):
        found = list(places(graph))
        owner, key = found[random.integers(len(found))]
        owner[key] = others[random.integers(len(others))]

    for _ in range(60):
        try:
            load(edited(kind, change)).run(INPUTS[kind])
        except SartorError:
            refused += 1
    assert 30 < refused < 60
