import numpy as np
import pytest

from sartor.ir import apply
from sartor.ops import Binary, BinaryFunction, Unary, UnaryFunction
from tests.compiler.passes.checks import left_of
from tests.graphs import add, given, mul, number

X = given((3, 50), low=-6, high=6)


def divide(a, b):
    return apply(Binary(BinaryFunction.DIV), a, b)


def gate(scaled):
    return add(apply(Unary(UnaryFunction.ERF), scaled), number(1, scaled.type.dtype))


@pytest.mark.parametrize(
    "wire",
    [
        lambda x: mul(mul(x, gate(divide(x, number(2**0.5)))), number(0.5)),
        lambda x: mul(mul(number(0.5), x), gate(mul(number(0.5**0.5), x))),
        lambda x: mul(x, mul(gate(divide(x, number(2**0.5))), number(0.5))),
    ],
)
def test_a_spelt_out_gelu_is_recognised(wire):
    assert left_of(wire, X) == "Gelu"


@pytest.mark.parametrize(
    "wire",
    [
        lambda x, y: mul(mul(x, gate(divide(x, number(1.414)))), number(0.5)),
        lambda x, y: mul(mul(x, gate(divide(number(2**0.5), x))), number(0.5)),
        lambda x, y: mul(mul(x, gate(divide(x, number(2**0.5)))), number(0.25)),
        lambda x, y: mul(mul(y, gate(divide(x, number(2**0.5)))), number(0.5)),
        lambda x, y: mul(mul(x, gate(divide(x, number(2**0.5)))), number([[[0.5]]])),
    ],
)
def test_other_arithmetic_is_left_alone(wire):
    assert "Erf" in left_of(wire, X, X)


@pytest.mark.parametrize(("root", "is_gelu"), [(2**0.5, True), (1.4142135, False)])
def test_float64_needs_the_constants_to_its_own_precision(root, is_gelu):
    def wire(x):
        return mul(mul(x, gate(divide(x, number(root, np.float64)))), number(0.5, np.float64))

    assert (left_of(wire, given((3, 50), np.float64)) == "Gelu") == is_gelu
