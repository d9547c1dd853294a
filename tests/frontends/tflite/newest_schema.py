"""TFLite files with what LiteRT's schema has and the `tflite` package, and so our writer, lacks."""

import flatbuffers
import numpy as np
import pytest

import sartor
from tests.targets import start_or_skip

BACKENDS = ["reference", "cpu", "opencl"]
BITS = {"INT2": 2, "INT4": 4, "UINT4": 4}


def schema():
    return pytest.importorskip("ai_edge_litert.schema_py_generated")


def edited(data, edit):
    """The file after `edit(model, graph)` has changed it through LiteRT's object API."""
    model, builder = schema().ModelT.InitFromPackedBuf(data, 0), flatbuffers.Builder()
    edit(model, model.subgraphs[0])
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def pack(model, tensor, kind):
    """Gives a tensor of bytes a type of fewer bits, which its values must fit."""
    tensor.type, bits = getattr(schema().TensorType, kind), BITS[kind]
    if tensor.buffer:
        buffer = model.buffers[tensor.buffer]
        fields = np.unpackbits(np.asarray(buffer.data)[:, None], 1, bits, bitorder="little")
        buffer.data = np.packbits(fields, bitorder="little")


def run_on(backend, source, arrays, *fallbacks):
    start_or_skip(backend)
    return list(sartor.load(source, backends=[backend, *fallbacks], threads=1).run(arrays).values())
