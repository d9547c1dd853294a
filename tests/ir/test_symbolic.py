"""Symbolic sizes, against the same arithmetic on plain ints."""

import itertools
import operator
import random

import numpy as np
import pytest

from sartor.ir import Constant, Layout, SymDim, ceil_div, guards, is_one
from sartor.ir.guards import Guards, Relation
from sartor.ir.symbolic import (
    exact_quotient,
    example,
    highest,
    is_zero_where_empty,
    known_equal,
    lowest,
    never_above,
    new_symbol,
    one_if_less,
    size_max,
    size_min,
    value_of,
)
from sartor.ops import Region

RANGES = [(0, 9), (0, 2**48), (-6, 6)]
POINTS = [*itertools.product((0, 1, 2, 9), (0, 1, 7, 2**48), (-6, -1, 0, 1, 5))]
# Each on sizes, and on ints.
FUNCTIONS = [
    *((each, each) for each in (operator.add, operator.sub, operator.mul) * 2),
    (size_min, min),
    (size_max, max),
    (one_if_less, lambda a, b: int(a < b)),
]
DIVISIONS = [operator.floordiv, operator.mod]


def random_size(pick, symbols, depth):
    """A size, and the function that gives its value from those of the symbols."""
    if not depth:
        number, constant = pick(range(len(symbols) + 1)), pick(range(-4, 9))
        if number == len(symbols):
            return constant, lambda _: constant
        return symbols[number], operator.itemgetter(number)
    a, first = random_size(pick, symbols, depth - 1)
    b, second = random_size(pick, symbols, pick(range(depth)))
    if pick([True, False, False]):
        divide, divisor = pick(DIVISIONS), pick([2, 3, 4, 6, -2, None])
        if divisor is None:
            return divide(a, b * b + 1), lambda at: divide(first(at), second(at) ** 2 + 1)
        return divide(a, divisor), lambda at: divide(first(at), divisor)
    symbolic, plain = pick(FUNCTIONS)
    return symbolic(a, b), lambda at: plain(first(at), second(at))


def random_sizes(seed):
    pick = random.Random(seed).choice
    first = pick(POINTS)
    symbols = [new_symbol(n, first[n], *ends) for n, ends in enumerate(RANGES)]
    return symbols, first, [random_size(pick, symbols, 3) for _ in range(12)]


def passes(recorded, values):
    tests = {Relation.ZERO: operator.eq, Relation.NONZERO: operator.ne}
    return all(tests.get(how, operator.ge)(value_of(size, values), 0) for size, how in recorded)


@pytest.mark.parametrize("seed", range(20))
def test_arithmetic_has_the_right_value_and_range_and_needs_no_guard(seed):
    with guards.recording(recorded := Guards()):
        symbols, first, sizes = random_sizes(seed)
    assert not list(recorded)
    for size, plain in sizes:
        assert example(size) == plain(first)
        for point in POINTS:
            assert value_of(size, dict(zip(symbols, point, strict=True))) == plain(point)
            assert lowest(size) <= plain(point) <= highest(size)


@pytest.mark.parametrize("seed", range(20))
def test_a_comparison_is_right_exactly_where_its_guards_pass(seed):
    symbols, _, sizes = random_sizes(seed)
    comparisons = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]
    for (a, first), (b, second), compare in zip(sizes, sizes[6:], comparisons, strict=False):
        with guards.recording(recorded := Guards()):
            answer = compare(a, b)
        for point in POINTS:
            is_right = compare(first(point), second(point)) == answer
            assert passes(recorded, dict(zip(symbols, point, strict=True))) == is_right
            assert first(point) <= second(point) or not never_above(a, b)


def test_equal_expressions_are_one_object():
    n, m = new_symbol(0, 7), new_symbol(1, 7)
    assert (n + m) * (n - m) is n * n - m * m
    assert ceil_div(ceil_div(n, 2), 2) is ceil_div(n, 4)
    assert (4 * n + 3) // 2 is 2 * n + 1
    assert exact_quotient(n * m + m, n + 1) is m
    assert size_min(n, n + m) is size_max(n, 0) is n
    assert exact_quotient(n + 1, n) is None


def test_a_dependence_that_cancels_leaves_a_plain_int():
    n = new_symbol(0, 7)
    sizes = (n - n, 6 * n // n, (n + 2) - n, 0 * n, 6 * n % 3)
    assert [(type(each), each) for each in sizes] == [(int, k) for k in (0, 6, 2, 0, 0)]


def test_sizes_are_known_to_be_equal_only_under_a_guard():
    n, m = new_symbol(0, 1), new_symbol(1, 1)
    with guards.recording(recorded := Guards()):
        assert isinstance(n - m, SymDim)
        assert not is_one(n)
        assert not known_equal((n, 3), (m, 3))
        assert not list(recorded)
        assert m == n
        assert known_equal((n, 3), (m, 3))
    assert len(list(recorded)) == 1


@pytest.mark.parametrize("first", [(0, 0), (0, 3), (2, 3)])
def test_one_guard_covers_both_sides_of_an_or(first):
    count, size = (new_symbol(n, each) for n, each in enumerate(first))
    with guards.recording(recorded := Guards()):
        assert is_zero_where_empty(count, size)
    for a, b in itertools.product(range(3), repeat=2):
        assert passes(recorded, {count: a, size: b}) == (b > 0 or a == 0)


@pytest.mark.parametrize(
    "use",
    [
        int,
        range,
        np.zeros,
        lambda n: n * 0.5,
        lambda n: np.array([n, 2]),
        lambda n: np.arange(3) + n,
        lambda n: Constant.derived(np.zeros, (n, 2)),
        lambda n: Constant.derived(repr, Region((0,), (n,))),
    ],
)
def test_code_that_needs_a_number_pins_the_size(use):
    n = new_symbol(0, 5)
    with guards.recording(recorded := Guards()):
        use(n)
    assert recorded.pinned
    assert [passes(recorded, {n: each}) for each in (4, 5, 6)] == [False, True, False]


def test_a_layout_is_reshaped_for_all_sizes_or_for_none():
    n, m = new_symbol(0, 1), new_symbol(1, 1)
    with guards.recording(recorded := Guards()):
        swapped = Layout.dense((n, m, 6)).transposed((1, 0, 2))
        split = swapped.reshaped((m, n, 2, 3))
        assert known_equal(split.strides, (6, 6 * m, 3, 1))
        assert swapped.reshaped((m * n, 6)) is None  # though the examples would allow it
    assert not list(recorded)
