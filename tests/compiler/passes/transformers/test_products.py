import numpy as np
import pytest

from sartor.compiler.passes.transformers import products
from sartor.ir import Constant, TensorType, apply
from sartor.ops import Clamp, Concat, MatMul
from tests.compiler.passes.checks import left_of, names, optimised, reshape, transpose
from tests.graphs import add, fixed, given, mul, number
from tests.ops.cases_blocked import matrix

X, WIDE, NARROW = given((5, 12)), fixed((12, 16)), fixed((12, 8))


def product(*operands):
    return apply(MatMul(), *operands)


def turned(*values):
    return [transpose(each, 1, 0) for each in values]


def projections(x, q, k, v):
    return turned(product(x, q), product(x, k), product(x, v))


def test_products_of_one_source_become_one():
    left = left_of(projections, X, WIDE, NARROW, fixed((12, 9)))
    assert left == "MatMul Split Transpose Transpose Transpose"


@pytest.mark.parametrize(("channels", "count"), [(16, 1), (17, 2)])
def test_whole_panels_of_weights_in_blocks_are_merged(channels, count):
    def wire(x):
        return turned(matrix(channels, 64).rounded_product(x), matrix(32, 64).rounded_product(x))

    left = left_of(wire, given((5, 64))).split()
    assert (left.count("QuantizeBlocks"), left.count("BlockedMatMul")) == (1, count)


def test_each_product_keeps_its_own_biases_and_scales():
    def wire(x, q, k, v, q_bias, v_bias):
        query = mul(mul(add(q_bias, product(x, q)), number(0.5)), number(3))
        return turned(query, mul(product(x, k), number(7)), add(product(x, v), v_bias))

    left = left_of(wire, X, WIDE, NARROW, fixed((12, 9)), fixed((16,)), fixed((1, 9)))
    assert left == "MatMul Add Mul Mul Split Transpose Transpose Transpose"


def test_biases_inside_the_products_are_merged():
    def wire(x, q, k, q_bias, k_bias):
        return turned(product(x, q, q_bias), product(x, k, k_bias))

    left = left_of(wire, X, WIDE, NARROW, fixed((16,)), fixed((8,)))
    assert left == "MatMul Split Transpose Transpose"


@pytest.mark.parametrize(
    "finish",
    [
        lambda k, other: k,
        lambda k, other: apply(Clamp(), k),
        lambda k, other: add(k, other),
        lambda k, other: apply(Concat(0), reshape(k, 40), reshape(other, 40)),
    ],
    ids=["output", "activation", "residual", "concatenated"],
)
def test_a_product_stays_apart_if_merging_would_add_a_kernel(finish):
    def wire(x, q, k, other):
        return [*turned(product(x, q)), finish(product(x, k), other)]

    assert left_of(wire, X, WIDE, NARROW, given((5, 8))).count("MatMul") == 2


def test_weights_that_another_layer_reads_are_not_copied():
    def wire(x, y, q, k):
        return turned(product(x, q), product(x, k), product(y, k))

    assert left_of(wire, X, X, WIDE, NARROW).count("MatMul") == 3


def test_merged_weights_are_no_larger_than_the_largest_tensor(monkeypatch):
    monkeypatch.setattr(products, "SMALL_WEIGHTS_BYTES", 0)
    assert left_of(projections, X, WIDE, NARROW, fixed((12, 9))).count("MatMul") == 3

    def wire(x, q, k, large):
        return [*turned(product(x, q), product(x, k)), product(x, large)]

    assert names(optimised(wire, X, WIDE, NARROW, fixed((12, 24)))).count("MatMul") == 2


def test_a_second_compilation_finds_the_same_merged_weights():
    parts = [Constant.of(np.full((40, 2), each, np.float32)) for each in (1, 2)]
    type = TensorType((40, 4), np.dtype(np.float32))
    assert Constant.joined(parts, type, 1) == Constant.joined(parts, type, 1)
    assert Constant.joined(parts, type, 1) != Constant.joined(parts[::-1], type, 1)
    assert Constant.joined(parts, type, 1).array()[7].tolist() == [1, 1, 2, 2]
