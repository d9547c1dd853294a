"""The driver, and all the rules together on random graphs."""

import numpy as np
import pytest

from sartor import ops
from sartor.compiler.passes import RULES, optimise
from sartor.compiler.passes.driver import Driver
from sartor.compiler.passes.float16 import widen_float16
from sartor.ir import apply
from sartor.ir.symbolic import hint
from tests.compiler.passes.checks import conv_first, names, reshape
from tests.compiler.passes.extreme_graphs import ExtremeLayers, assert_as_unoptimised
from tests.compiler.passes.random_graphs import RandomLayers
from tests.graphs import (
    F16,
    F32,
    add,
    assert_close,
    build,
    evaluate,
    exactly,
    fixed,
    given,
    opened,
    relu,
)


def blocks(count):
    def wire(x, weights, vector):
        for _ in range(count):
            x = relu(add(apply(ops.BatchNorm(1), conv_first(x, weights), *[vector] * 4), x))
        return x

    return build(wire, given((1, 4, 3, 5)), fixed((1, 1, 4, 4)), fixed((4,), low=0.5, high=1))


def test_the_graph_is_sound_after_any_number_of_rewrites():
    graph, arrays = blocks(2)
    (expected,) = evaluate(graph, arrays)
    rewrites = optimise(graph)
    assert [each.number for each in rewrites] == list(range(1, len(rewrites) + 1))
    assert {"choose_layouts", "fold_batch_norm"} <= {each.rule for each in rewrites}
    for limit in range(len(rewrites)):
        graph, arrays = blocks(2)
        assert optimise(graph, limit) == rewrites[:limit]
        assert_close(*evaluate(graph, arrays), expected)


def test_a_rule_that_changes_a_type_is_named():
    def flatten(graph, layer):
        return reshape(layer.inputs[0], 6)

    graph, _ = build(relu, given((2, 3)))
    with pytest.raises(AssertionError, match="flatten turned Relu"):
        Driver(graph).run_to_fixpoint([flatten])


def test_the_work_grows_in_step_with_the_graph():
    def work(count):
        offers = []
        Driver(blocks(count)[0]).run_to_fixpoint(
            [lambda graph, layer: offers.append(layer), *RULES]
        )
        return np.array([len(offers), len(optimise(blocks(count)[0]))])

    assert (work(80) <= 4.1 * work(20)).all()


def random_inputs(seed):
    shape = [(2, 4, 3, 6), (1, 4, 4, 4), opened((1, 6, 1, 4), 0, 2, 3)][seed % 3]
    return given(shape), given(shape)


def transposed_elements(graph):
    turns = [layer for layer in graph.layers() if isinstance(layer.op, ops.Transpose)]
    return sum(hint(layer.output.type.size) for layer in turns)


@pytest.mark.parametrize("seed", range(150))
def test_a_random_graph_keeps_its_values(seed):
    graph, arrays = build(RandomLayers(seed), *random_inputs(seed))
    expected, moved = evaluate(graph, arrays), transposed_elements(graph)
    optimise(graph)
    for actual, wanted in zip(evaluate(graph, arrays), expected, strict=True):
        assert_close(actual, wanted)
    assert transposed_elements(graph) <= moved
    assert optimise(graph) == [], names(graph)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("dtype", [F32, F16])
@pytest.mark.parametrize("seed", range(100))
def test_a_graph_with_extreme_constants_keeps_its_values(seed, dtype):
    layers = ExtremeLayers(seed, dtype)
    graph, arrays = build(lambda x: layers(x).values(), exactly(layers.input, dtype))
    widen_float16(graph)
    expected = dict(zip(graph.outputs, evaluate(graph, arrays), strict=True))
    optimise(graph)
    assert_as_unoptimised(dict(zip(graph.outputs, evaluate(graph, arrays), strict=True)), expected)
