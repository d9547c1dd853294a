"""What a warm start reads of a TFLite file needs none of the front end's slow imports."""

import subprocess
import sys

import numpy as np

from tests.frontends.tflite.writer import Writer

CONVERTERS = "sartor.frontends.tflite.operators"


def imported_by(script, tmp_path):
    """The modules that a script imports. It finds a model at `path`."""
    writer = Writer()
    outputs = writer.operator("NEG", [writer.input("x", (3,))], [np.float32])
    (path := tmp_path / "model.tflite").write_bytes(writer.finish(outputs))
    script = f"import sys; path = {str(path)!r}\n{script}\nprint(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", script], text=True).split())


def test_metadata_needs_neither_the_converters_nor_the_tflite_package(tmp_path):
    script = """
from sartor.frontends.metadata import read_metadata
assert not read_metadata(open(path, "rb"), ["x"], ["y"]).labels"""
    assert not imported_by(script, tmp_path) & {"tflite", CONVERTERS}


def test_litert_s_details_need_neither_the_converters_nor_the_reader(tmp_path):
    script = """
from sartor.compat.litert import Interpreter
assert Interpreter(path).get_input_details()[0]["name"] == "x" """
    assert not imported_by(script, tmp_path) & {"sartor.frontends.tflite.reader", CONVERTERS}
