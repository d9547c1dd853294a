"""Nothing that a model calls anything reaches the source of its kernels."""

import llvmlite.binding
import numpy as np
import onnx
import pytest

import sartor
from tests.frontends.harness import floats
from tests.frontends.network.helpers import F32
from tests.frontends.tflite.writer import Options, Writer
from tests.safety.models import onnx_text
from tests.targets import start_or_skip

MARK = "zqx"
NAME = MARK + '*/ "}\n#error %0 @'


def onnx_file(size):
    model = onnx.ModelProto.FromString(
        onnx_text(f"""g(float[n, {size}] x, int64[2] i) => (float[] y) {{
            a = Gather<axis = 1>(x, i)  y = Einsum<equation = "zq,xq->zqx">(a, a) }}""")
    )
    graph = model.graph
    graph.name = graph.doc_string = graph.input[0].type.tensor_type.shape.dim[0].dim_param = NAME
    for each in (*graph.input, *graph.output, *graph.node):
        each.name = NAME + each.name
    for node in graph.node:
        node.input[:], node.output[:] = ([NAME + n for n in x] for x in (node.input, node.output))
    return model.SerializeToString(), [floats(3, size), np.array([0, 1])]


def tflite_file(size):
    writer = Writer()
    operands = [writer.input("x", (2, size)), writer.constant(floats(3, size))]
    results = writer.operator("FULLY_CONNECTED", operands, [F32], Options("FullyConnected"))
    for each in writer.tensors:
        each.name = NAME + each.name
    return writer.finish(results, {NAME: 0}), [floats(2, size)]


def built(size):
    net = sartor.Network()
    net.output(net.softmax(net.input(NAME, (NAME, size)), name=NAME + "s"), NAME + "y")
    return net, [floats(2, size)]


@pytest.mark.parametrize(("make", "size"), [(onnx_file, 211), (tflite_file, 223), (built, 227)])
@pytest.mark.parametrize("backend", ["cpu", "opencl"])
def test_no_name_reaches_a_compiler(monkeypatch, backend, make, size):
    """The sizes are those of no other test, so that the kernels are new."""
    start_or_skip(backend)
    monkeypatch.setenv("SARTOR_CACHE", "off")
    is_llvm = backend == "cpu"
    owner = llvmlite.binding if is_llvm else pytest.importorskip("pyopencl")
    entry = "parse_assembly" if is_llvm else "Program"
    sources, real = [], getattr(owner, entry)
    monkeypatch.setattr(owner, entry, lambda *a, **k: sources.append(repr(a)) or real(*a, **k))
    source, arrays = make(size)
    model = sartor.load(source, backends=[backend])
    model.run(arrays)
    assert all(MARK in each.name for each in model.placement)
    assert any(("define" if is_llvm else "__kernel") in each for each in sources)
    assert not any(MARK in each for each in sources)
