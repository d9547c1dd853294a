"""Models that are functions of values, so that the runtime is tested apart from any importer."""

import numpy as np

from sartor import InputError, TensorInfo
from sartor.compiler.passes.float16 import widen_float16
from sartor.frontends.importer.parsed import ParsedModel
from sartor.ir import Graph, TensorType, Value
from tests.graphs import F32, evaluate


class Wired(ParsedModel):
    """`wire` takes the inputs, and gives tensors by name, `outputs` among them."""

    def __init__(self, wire, outputs=("y",), dtype=F32, **shapes):
        self._wire = wire
        self.inputs = tuple(TensorInfo(n, shape, np.dtype(dtype)) for n, shape in shapes.items())
        self.outputs = tuple(TensorInfo(name, (), F32) for name in outputs)
        self.builds = 0

    def build(self, shapes, outputs, seen=None):
        self.builds += 1
        pairs = zip(self.inputs, shapes, strict=True)
        inputs = [Value(TensorType(shape, info.dtype), info.name) for info, shape in pairs]
        tensors = self._wire(*inputs)
        if unknown := set(outputs) - set(tensors):
            raise InputError(f"the model has no tensor {unknown.pop()!r}")
        return Graph(inputs, {name: tensors[name] for name in outputs})

    def expected(self, *arrays):
        names = [info.name for info in self.outputs]
        graph = self.build([array.shape for array in arrays], names)
        widen_float16(graph)
        return evaluate(graph, arrays)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, shape).astype(F32)
