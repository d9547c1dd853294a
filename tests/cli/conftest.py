import json
from dataclasses import dataclass

import numpy as np
import onnx
import pytest
from onnx import helper

from sartor.cli import main


@dataclass(frozen=True)
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        """Strictly: Python would also read NaN, which is no JSON."""
        return json.loads(self.out, parse_constant=pytest.fail)

    def is_refusal(self, *words):
        return self.status == 1 and self.err.count("\n") <= 3 and all(w in self.err for w in words)


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def sartor(capsys):
    """Runs the command in this process. An exception that would be a traceback fails the test."""

    def command(*arguments):
        with pytest.raises(SystemExit) as ending:
            main([str(each) for each in arguments])
        return Outcome(ending.value.code, *capsys.readouterr())

    return command


@pytest.fixture
def write_model():
    """Writes an ONNX model of one operator, whose inputs all have this shape."""

    def write(shape, op="Identity", inputs=("x",), outputs=("y",), **attributes):
        def infos(names, sizes):
            return [helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, sizes) for n in names]

        nodes = [helper.make_node(op, inputs, [name], **attributes) for name in outputs]
        graph = helper.make_graph(nodes, "test", infos(inputs, shape), infos(outputs, None))
        onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), "m.onnx")
        return "m.onnx"

    return write


@pytest.fixture
def write_array():
    def write(name, values, dtype=np.float32):
        np.save(name, np.array(values, dtype))
        return name

    return write
