import pytest

from sartor.compiler.passes.fusion import fuse
from sartor.ir import apply
from sartor.ops import Concat, Region, Split, Unary, UnaryFunction
from sartor.ops.core.views import Movement
from tests.compiler.passes.checks import left_of, optimised, reshape
from tests.graphs import add, given, mul, sub

X = given((2, 3, 12))


def channels(x, start, count, step=1):
    return apply(Split((Region((0, 0, start), (2, 3, count), (1, 1, step)),)), x)


def members(x, count, interleaved):
    if interleaved:
        return channels(x, 0, count, 2), channels(x, 1, count, 2)
    return channels(x, 0, count), channels(x, count, count)


def join(a, b, interleaved):
    if not interleaved:
        return apply(Concat(2), a, b)
    stacked = apply(Concat(3), reshape(a, *a.shape, 1), reshape(b, *b.shape, 1))
    return reshape(stacked, 2, 3, 2 * a.shape[-1])


def negated(x):
    return apply(Unary(UnaryFunction.NEG), x)


def assert_one_kernel(wire, *operands, concatenations=0):
    graph = optimised(wire, *operands)
    fuse(graph, dict.fromkeys(graph.layers(), "one back end"))
    assert sum(not isinstance(each.op, Movement) for each in graph.layers()) == 1
    assert sum(isinstance(each.op, Concat) for each in graph.layers()) == concatenations


@pytest.mark.parametrize("interleaved", [False, True])
def test_a_rotation_of_whole_rows_is_one_kernel(interleaved):
    def wire(x, cosine, sine):
        a, b = members(x, 6, interleaved)
        return add(mul(x, cosine), mul(sine, join(negated(b), a, interleaved)))

    assert_one_kernel(wire, X, given((3, 12)), given((1, 3, 12)))


@pytest.mark.parametrize("interleaved", [False, True])
def test_a_rotation_by_halves_is_one_kernel(interleaved):
    def wire(x, cosine, sine):
        a, b = members(x, 6, interleaved)
        first, second = sub(mul(a, cosine), mul(sine, b)), add(mul(a, sine), mul(b, cosine))
        return join(first, second, interleaved)

    assert_one_kernel(wire, X, given((3, 6)), given((3, 6)))


def test_channels_after_the_pairs_are_kept():
    def wire(x, cosine, sine):
        a, b = members(x, 4, False)
        first, second = sub(mul(a, cosine), mul(b, sine)), add(mul(b, cosine), mul(a, sine))
        return apply(Concat(2), first, second, channels(x, 8, 4))

    assert_one_kernel(wire, X, given((3, 4)), given((3, 4)), concatenations=1)


@pytest.mark.parametrize("starts", [(6, 0), (0, 5), (1, 6)])
def test_other_slices_are_left_alone(starts):
    def wire(x, cosine, sine):
        a, b = (channels(x, start, 6) for start in starts)
        return add(mul(x, cosine), mul(join(negated(b), a, False), sine))

    assert "Concat" in left_of(wire, X, given((3, 12)), given((3, 12)))


def test_other_arithmetic_on_the_halves_is_left_alone():
    def wire(x, cosine, sine):
        a, b = members(x, 6, False)
        return join(sub(mul(a, cosine), mul(b, sine)), add(mul(a, cosine), mul(b, sine)), False)

    assert "Concat" in left_of(wire, X, given((3, 6)), given((3, 6)))
