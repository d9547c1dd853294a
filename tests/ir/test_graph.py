import itertools
import math

import numpy as np
import pytest

from sartor.ir import (
    Constant,
    Graph,
    Layout,
    TensorType,
    Value,
    apply,
    constant,
)
from sartor.ops import Reshape
from tests.graphs import F32, add, opened, relu, sigmoid


def variable(*shape):
    return Value(TensorType(shape, F32))


def addresses(layout):
    steps = np.indices(layout.shape).T @ np.array(layout.strides)
    return layout.offset + steps.T


class TestLayout:
    def test_views_match_numpy(self):
        layout, array = Layout.dense((3, 4, 5), 7), 7 + np.arange(60).reshape(3, 4, 5)
        assert np.array_equal(addresses(layout.transposed((2, 0, 1))), array.transpose(2, 0, 1))
        region = layout.region((1, 3, 0), (2, 2, 1), (1, -2, 1))
        assert np.array_equal(addresses(region), array[1:, ::-2, :1])
        stretched = np.broadcast_to(array[1:, ::-2, :1], (3, 2, 2, 6))
        assert np.array_equal(addresses(region.broadcast((3, 2, 2, 6))), stretched)

    @pytest.mark.parametrize("permutation", list(itertools.permutations(range(4)))[::2])
    @pytest.mark.parametrize("step", [1, 2])
    def test_it_reshapes_exactly_when_numpy_needs_no_copy(self, permutation, step):
        whole = np.arange(2 * 1 * 4 * 6).reshape(2, 1, 4, 6)
        array = whole[:, :, :3, ::step].transpose(permutation)
        layout = Layout(array.shape, tuple(each // array.itemsize for each in array.strides))
        shapes = itertools.product([n for n in range(1, 37) if array.size % n == 0], repeat=3)
        for shape in (each for each in shapes if math.prod(each) == array.size):
            view, expected = layout.reshaped(shape), array.reshape(shape)
            assert (view is not None) == np.shares_memory(expected, whole)
            assert view is None or np.array_equal(addresses(view), expected)

    def test_open_sizes_of_one_do_not_make_it_dense(self):
        layout = Layout.dense(opened((1, 3, 1, 1), 2, 3)).transposed((0, 2, 3, 1))
        assert not layout.is_dense
        assert layout.inner_stride > 1
        assert layout.reshaped(layout.shape).inner_stride == layout.inner_stride


class TestConstant:
    def test_small_ones_are_equal_by_content_and_large_ones_by_identity(self):
        assert Constant.of(np.ones(4)) == Constant.of(np.ones(4)) != Constant.of(np.ones(4, int))
        assert Constant.of(np.ones(100)) != Constant.of(np.ones(100))

    def test_folding_large_constants_gives_equal_recipes(self):
        weights = constant(np.arange(100, dtype=F32))
        first, second = (apply(Reshape((4, 25)), weights).constant for _ in range(2))
        assert first == second != apply(Reshape((25, 4)), weights).constant
        assert first.array()[1, 0] == 25


def order(graph):
    return [layer.op.name for layer in graph.layers()]


class TestGraph:
    def test_it_holds_only_what_its_outputs_need(self):
        x = variable(3)
        sigmoid(x)
        graph = Graph([x], {"y": relu(x)})
        assert order(graph) == ["Relu"]
        assert graph.sole_use(x) is graph.layers()[0]

    def test_replacing_a_value_rewires_every_reader_and_drops_what_is_dead(self):
        x = variable(3)
        old = relu(relu(x))
        graph = Graph([x], {"y": add(old, old), "z": old})
        new = sigmoid(x)
        assert graph.replace(old, new) == [new.producer]
        assert order(graph) == ["Sigmoid", "Add"]
        assert graph.outputs["y"].producer.inputs == [new, new]
        assert (graph.outputs["z"], x.uses, graph.sole_use(new)) == (new, [new.producer], None)

    def test_a_replacement_runs_where_the_old_layer_did(self):
        x = variable(3)
        old = relu(x)
        graph = Graph([x], {"y": old, "z": add(x, x)})
        graph.replace(old, sigmoid(x))
        assert order(graph) == ["Sigmoid", "Add"]

    def test_one_input_or_output_can_change_alone(self):
        x = variable(3)
        total = add(x, x)
        graph = Graph([x], {"y": total})
        graph.set_input(total.producer, 1, relu(x))
        graph.set_output("y", sigmoid(total))
        assert order(graph) == ["Relu", "Add", "Sigmoid"]
        assert len(x.uses) == 2
