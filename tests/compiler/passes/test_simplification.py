import math

import numpy as np
import pytest

from sartor import InputError, ops
from sartor.compiler.passes import optimise
from sartor.ir import apply
from sartor.ops import Pooling
from sartor.ops.core.sizes import shape_of
from tests.compiler.passes.checks import left_of, names, optimised
from tests.graphs import (
    F16,
    F32,
    add,
    build,
    evaluate,
    exactly,
    fixed,
    given,
    mul,
    number,
    opened,
    operator,
    relu,
    sigmoid,
    sliding,
    sub,
)

WHOLE = ops.Region((0, 0), (3, 4))


@pytest.mark.parametrize(
    ("op", "left"),
    [
        (ops.Cast(F32), ""),
        (ops.Broadcast((3, 4)), ""),
        (ops.Concat(0), ""),
        (ops.Pad(((0, 0), (0, 0))), ""),
        (ops.Resize((3, 4)), ""),
        (ops.Split((WHOLE,)), ""),
        (ops.Cast(F16), "Cast"),
        (ops.Pad(((0, 0), (0, 1))), "Pad"),
        (ops.Resize((3, 4), scales=(1, 1.2)), "Resize"),
        (ops.Split((ops.Region((2, 0), (3, 4), (-1, 1)),)), "Slice"),
    ],
)
def test_only_identities_go(op, left):
    assert left_of(op, given((3, 4))) == left


def test_a_resize_that_keeps_an_open_size_by_chance_stays():
    assert left_of(ops.Resize((3, 4)), given(opened((3, 4), 0))) == "Resize"


def test_siblings_merge_all_the_way_down():
    def twice(x):
        return sub(*(sigmoid(mul(x, number(2))) for _ in range(2)))

    assert left_of(twice, given((5,))) == "Mul Sigmoid Sub"


def test_siblings_with_other_constants_or_another_order_stay():
    assert left_of(lambda x: [mul(x, number(2)), mul(x, number(3))], given((5,))) == "Mul Mul"
    assert left_of(lambda x, y: [sub(x, y), sub(y, x)], given((5,)), given((5,))) == "Sub Sub"


@pytest.mark.parametrize(
    ("index", "left"),
    [(2, "Slice Reshape"), (-1, "Slice Reshape"), ([1], "Slice"), ([0, 1], "Gather")],
)
def test_gathering_one_known_index_is_a_slice(index, left):
    assert left_of(ops.Gather(1), given((2, 3, 4)), exactly(index, np.int64, True)) == left


def test_gathering_a_known_index_out_of_range_still_fails():
    graph, arrays = build(ops.Gather(0), given((3,)), exactly(3, np.int64, True))
    optimise(graph)
    with pytest.raises(InputError, match="out of range"):
        evaluate(graph, arrays)


@pytest.mark.parametrize(
    ("pool", "operand", "left"),
    [
        (ops.Pool(Pooling.AVERAGE, (3, 5), sliding(2)), given((2, 3, 5, 4)), "ReduceMean"),
        (ops.Pool(Pooling.MAX, (3, 5)), given((2, 3, 5, 4), np.int8), "ReduceMax"),
        (ops.Pool(Pooling.MAX, (1, 2)), exactly([[[[math.nan], [1]]]]), "MaxPool"),
        (ops.Pool(Pooling.AVERAGE, (3, 5), sliding(pad=1)), given((2, 3, 5, 4)), "AveragePool"),
        (ops.Pool(Pooling.AVERAGE, (3, 4), sliding(4)), given((2, 3, 5, 4)), "AveragePool"),
        (ops.Pool(Pooling.AVERAGE, (3, 5)), given(opened((2, 3, 5, 4), 1)), "AveragePool"),
    ],
)
def test_pooling_a_whole_image_is_a_reduction(pool, operand, left):
    assert left_of(pool, operand) == left


def test_a_maximum_and_a_minimum_make_one_clamp():
    def bounded(x):
        return apply(operator("Min"), number(6), apply(operator("Max"), x, number([0])))

    (layer,) = optimised(bounded, exactly([-1, 3, 7, math.nan, math.inf])).layers()
    assert layer.op == ops.Clamp(0, 6)


def test_a_clamp_keeps_every_digit_of_an_integer_bound():
    bound = 2**62 + 1
    values = exactly([bound - 1, bound, bound + 1], np.int64)
    assert left_of(operator("Max"), values, exactly(bound, np.int64, True)) == "Clamp"


@pytest.mark.parametrize(
    "bound", [exactly(math.nan, F32, True), fixed((3,)), fixed((1, 1)), given(())]
)
def test_other_maximums_are_no_clamp(bound):
    assert left_of(operator("Max"), given((3,)), bound) == "Max"


def test_arithmetic_on_sizes_is_folded():
    def wire(x):
        doubled = apply(operator("Add"), shape_of(x), shape_of(x))
        return doubled, apply(operator("Sub"), doubled, doubled)

    assert left_of(wire, given(opened((5, 3), 0))) == "Sizes"


def test_a_bound_that_follows_an_open_size_is_no_clamp():
    graph = optimised(
        lambda x: apply(operator("Min"), x, shape_of(x)), given(opened((5,), 0), np.int64)
    )
    assert names(graph) == "Sizes Min"


@pytest.mark.parametrize("outer", [(-2, 2), (0.5, 9), (3, 4), (2, -2)])
def test_clamps_merge_even_if_their_ranges_do_not_meet(outer):
    def twice(x):
        return apply(ops.Clamp(*outer), apply(ops.Clamp(-1, 1), x))

    assert left_of(twice, given((50,), F32, -5, 5)) == "Clamp"


def test_a_clamp_that_another_layer_reads_stays():
    def wire(x):
        positive = relu(x)
        return add(positive, apply(ops.Clamp(-math.inf, 0.5), positive))

    assert left_of(wire, given((9,))) == "Relu Clamp Add"
