"""Operators that select or draw need no new executable for other sizes, counts or thresholds."""

import numpy as np
import onnx

import sartor
from tests.compiler.test_open_sizes import noise, pins
from tests.frontends.harness import assert_same

F32 = np.float32


def check(backend_name, text, runs):
    """Holds each run to the reference. The first run is the only one that may compile."""
    data = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {text}')
    model, reference = (
        sartor.load(data.SerializeToString(), backends=[name], seed=5)
        for name in (backend_name, "reference")
    )
    counts = set()
    for inputs in runs:
        assert_same(model.run(inputs).values(), reference.run(inputs).values())
        counts.add(len(model._engine.variants.loaded))
    assert counts == {1} and pins(model) == 0


def test_top_k_with_a_count_from_data(backend_name):
    text = "g (float[n, m] x, int64[1] k) => (float[n, a] y, int64[n, a] i) { y, i = TopK(x, k) }"
    sizes = [(2, 40, 5), (1, 1, 1), (3, 700, 700), (2, 16, 0), (0, 9, 3), (2, 0, 0), (1, 33, 2)]
    check(backend_name, text, [[noise(n, m), np.array([k])] for n, m, k in sizes])


def test_suppression_with_limits_from_data(backend_name):
    text = """g (float[n, m, 4] b, float[n, c, m] s, int64[1] most, float[1] iou, float[1] least)
        => (int64[a, 3] y) { y = NonMaxSuppression(b, s, most, iou, least) }"""
    settings = [
        (2, 3, 50, 4, 0.5, 0),
        (1, 1, 1, 1, 0.1, -2),
        (1, 2, 300, 2**63 - 1, 0.3, 0.5),
        (2, 2, 17, 0, 0.5, 0),
        (1, 2, 16, -(2**63), 0.5, 0),
        (1, 2, 0, 5, 0.5, 0),
        (0, 2, 9, 5, 0.5, 0),
        (1, 3, 40, 9, 0, 2),
    ]
    runs = [
        [noise(n, m, 4), noise(n, c, m), np.array([most]), F32([iou]), F32([least])]
        for n, c, m, most, iou, least in settings
    ]
    check(backend_name, text, runs)


def test_random_numbers_of_open_shapes(backend_name):
    text = """g (float[n, m] x) => (float[n, m] y, bool[n, m] b, int32[n, 4] c) {
        y = RandomNormalLike(x)
        b = Bernoulli <dtype = 9> (x)
        c = Multinomial <sample_size = 4> (x)
    }"""
    check(backend_name, text, [[noise(*each)] for each in [(2, 30), (1, 1), (0, 4), (5, 16)]])
