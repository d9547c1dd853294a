"""Random nests of branches and loops over tensors whose rows come and go, against ONNX Runtime."""

import itertools
import random

import numpy as np
import pytest
from onnx import TensorProto, helper

import sartor
from tests.frontends.harness import run_onnxruntime
from tests.frontends.onnx.writer import onnx_model

WIDTH = 3
CONSTANTS = {
    "zero": np.array([0]),
    "one": np.array([1]),
    "two": np.array(2),
    "five": np.array([5]),
    "threshold": np.array(0.0123, np.float32),
    "w": np.random.default_rng(0).uniform(-1, 1, (WIDTH, WIDTH)).astype(np.float32),
}


class Block:
    """The nodes of one graph. Every name in `tensors` is a float32 matrix with `WIDTH` columns."""

    def __init__(self, rng, names, tensors, counters, depth):
        self.rng, self.names, self.depth = rng, names, depth
        self.tensors, self.counters, self.nodes = list(tensors), list(counters), []

    def emit(self, op, *inputs, **attributes):
        return self.emit_many(op, inputs, 1, **attributes)[0]

    def emit_many(self, op, inputs, count, **attributes):
        outputs = [next(self.names) for _ in range(count)]
        self.nodes.append(helper.make_node(op, inputs, outputs, **attributes))
        return outputs

    def pick(self):
        return self.rng.choice(self.tensors[-4:] if self.rng.random() < 0.7 else self.tensors)

    def row(self):
        return self.emit("ReduceSum", self.pick(), "zero")

    def condition(self):
        return self.emit("Greater", self.emit("ReduceSum", self.pick(), keepdims=0), "threshold")

    def fill(self):
        steps = [self.bend, self.shift, self.append, self.cut, self.filter]
        steps += [self.branch, self.loop, self.loop] if self.depth < 2 else []
        for _ in range(self.rng.randint(1, 3) + 2 * (self.depth == 0)):
            self.tensors += self.rng.choice(steps)()
        return self

    def bend(self):
        return [self.emit("Sin", self.emit("MatMul", self.pick(), "w"))]

    def shift(self):
        return [self.emit("Sin", self.emit("Add", self.pick(), self.row()))]

    def append(self):
        few = self.emit("Slice", self.pick(), "zero", "five", "zero")
        return [self.emit("Concat", self.pick(), self.rng.choice([few, self.row()]), axis=0)]

    def cut(self):
        at = self.emit("Unsqueeze", self.rng.choice(self.counters), "zero")
        ends = self.rng.choice([(at, "five"), ("zero", at), ("one", at)])
        return [self.emit("Slice", self.pick(), *ends, "zero")]

    def filter(self):
        x = self.pick()
        keeps = self.emit("Greater", self.emit("ReduceSum", x, "one", keepdims=0), "threshold")
        rows = self.emit("Squeeze", self.emit("NonZero", keeps), "zero")
        return [self.emit("Gather", x, rows)]

    def inner(self, tensors=(), counters=()):
        pools = [*self.tensors, *tensors], [*self.counters, *counters]
        return Block(self.rng, self.names, *pools, self.depth + 1).fill()

    def results(self, count):
        """They may repeat, and may be the graph's own inputs or tensors from outside it."""
        return [described(self.emit("Identity", self.pick())) for _ in range(count)]

    def branch(self):
        count, branches = self.rng.randint(1, 2), {}
        for key in ("then_branch", "else_branch"):
            inner = self.inner()
            outputs = inner.results(count)
            branches[key] = helper.make_graph(inner.nodes, key, [], outputs)
        return self.emit_many("If", [self.condition()], count, **branches)

    def loop(self):
        first = [self.pick() for _ in range(self.rng.randint(1, 3))]
        trip, go, *carried = itertools.islice(self.names, 2 + len(first))
        inner = self.inner(carried, [trip])
        goes_on = inner.condition() if self.rng.random() < 0.4 else inner.emit("Identity", go)
        outputs = [described(goes_on, TensorProto.BOOL, []), *inner.results(len(first))]
        outputs.append(described(inner.emit("Squeeze", inner.row(), "zero"), shape=[WIDTH]))
        inputs = [described(trip, TensorProto.INT64, []), described(go, TensorProto.BOOL, [])]
        body = helper.make_graph(inner.nodes, "body", [*inputs, *map(described, carried)], outputs)
        start = [self.rng.choice(self.counters), self.rng.choice(["yes", "yes", self.condition()])]
        return self.emit_many("Loop", [*start, *first], len(first) + 1, body=body)


def described(name, kind=TensorProto.FLOAT, shape=(None, WIDTH)):
    return helper.make_tensor_value_info(name, kind, shape)


def random_model(seed):
    names = (f"t{number}" for number in itertools.count())
    block = Block(random.Random(seed), names, ["x"], ["n", "n", "two"], 0).fill()
    outputs = [block.emit("Identity", each) for each in block.tensors[-3:]]
    inputs = {"x": ("rows", WIDTH), "n": np.array(0)}
    weights = CONSTANTS | {"yes": np.array(True)}
    return onnx_model(block.nodes, inputs, outputs, weights).SerializeToString()


@pytest.mark.sampled(6)
@pytest.mark.parametrize("seed", range(24))
def test_one_loaded_model_follows_every_path(seed, backend_name):
    data, rng = random_model(seed), np.random.default_rng(seed)
    model = sartor.load(data, backends=list(dict.fromkeys([backend_name, "reference"])))
    for rows, count in [(4, 3), (1, 1), (2, 0), (7, 4), (3, 3), (0, 2), (4, 2)]:
        arrays = [rng.uniform(-1, 1, (rows, WIDTH)).astype(np.float32), np.array(count)]
        expected = run_onnxruntime(data, arrays)
        for ours, theirs in zip(model.run(arrays).values(), expected, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-3, strict=True)
