"""The references, which every back end is held to, against values worked out on paper."""

import math

import numpy as np
import pytest

from sartor import ModelError, UnsupportedError, ops
from sartor.ops import Coordinates, Interpolation, PadMode, Pooling
from sartor.ops.core.randomness import threefry
from tests.graphs import build, evaluate, exactly, given, operator, sliding


def result(op, *values, dtype=np.float32):
    return evaluate(*build(op, *(exactly(each, dtype) for each in values)))[0].ravel().tolist()


def row(*values):
    return np.reshape(values, (1, -1, 1))


@pytest.mark.parametrize(
    ("pooling", "count_padding", "expected"),
    [
        (Pooling.MAX, False, [2, 4, 6, 6]),
        (Pooling.AVERAGE, False, [3 / 2, 9 / 3, 15 / 3, 6 / 1]),
        (Pooling.AVERAGE, True, [3 / 3, 9 / 3, 15 / 3, 6 / 2]),
        (Pooling.L2, False, np.sqrt([5 / 2, 29 / 3, 77 / 3, 36 / 1])),
        (Pooling.L2, True, np.sqrt([5 / 3, 29 / 3, 77 / 3, 36 / 2])),
    ],
)
@pytest.mark.parametrize("ceiling", [False, True])
def test_pooling(pooling, count_padding, expected, ceiling):
    pool = ops.Pool(pooling, (3,), sliding(2, pad=1, rank=1, ceiling=ceiling), count_padding)
    assert result(pool, row(1, 2, 3, 4, 5, 6)) == pytest.approx(expected[: 3 + ceiling])


def test_padding_never_wins_a_maximum_and_alone_gives_zero():
    pool = ops.Pool(Pooling.MAX, (2,), sliding(pad=2, rank=1))
    assert result(pool, row(-3, -5)) == [0, -3, -3, -5, 0]


def test_a_convolution_does_not_flip_its_window():
    conv = ops.Conv(sliding(2, dilation=2, pad=((1, 0),), rank=1))
    weights = np.reshape([1, 10], (2, 1, 1))
    assert result(conv, row(1, 2, 3, 4, 5, 6), weights, [0.5]) == [20.5, 42.5, 64.5]


def test_each_group_makes_neighbouring_outputs():
    conv = ops.Conv(sliding(rank=1), groups=2)
    assert result(conv, [[[1, 10]]], [[[1, 2, 3, 4]]]) == [1, 2, 30, 40]


@pytest.mark.parametrize(
    ("interpolation", "coordinates", "expected"),
    [
        (Interpolation.LINEAR, Coordinates.HALF_PIXEL, [0, 3, 9, 12]),
        (Interpolation.LINEAR, Coordinates.ALIGN_CORNERS, [0, 4, 8, 12]),
        (Interpolation.LINEAR, Coordinates.ASYMMETRIC, [0, 6, 12, 12]),
        (Interpolation.HALF_DOWN, Coordinates.ASYMMETRIC, [0, 0, 12, 12]),
        (Interpolation.HALF_UP, Coordinates.ASYMMETRIC, [0, 12, 12, 12]),
    ],
)
def test_resizing(interpolation, coordinates, expected):
    assert result(ops.Resize((4,), interpolation, coordinates), [0, 12]) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("mode", "expected"),
    [(PadMode.REFLECT, [3, 2, 1, 2, 3, 2]), (PadMode.SYMMETRIC, [2, 1, 1, 2, 3, 3])],
)
def test_mirrored_padding(mode, expected):
    assert result(ops.Pad(((2, 1),), mode), [1, 2, 3]) == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [("Div", [3, -3, -3, 0]), ("FloorDiv", [3, -4, -4, 0]), ("FloorMod", [1, 1, -1, 0])],
)
def test_integer_division(name, expected):
    assert result(operator(name), [7, -7, 7, 7], [2, 2, -2, 0], dtype=np.int32) == expected


def test_a_cast_truncates_and_saturates():
    assert result(ops.Cast(np.dtype(np.int8)), [-1.9, 300, -math.inf, math.nan]) == [
        -1,
        127,
        -128,
        0,
    ]


def test_normalization():
    assert result(ops.Softmax(0, beta=2), [0, math.log(3) / 2]) == pytest.approx([0.25, 0.75])
    assert result(ops.BatchNorm(0, epsilon=1), [7], [1], [3], [10], [5]) == [25]


@pytest.mark.parametrize(
    ("op", "operands", "error", "message"),
    [
        (operator("Add"), [given((2, 3)), given((4,))], ModelError, "do not broadcast"),
        (operator("Add"), [given((2,)), given((2,), np.int32)], ModelError, "differ in type"),
        (operator("Add"), [given((2,))], ModelError, "takes 2 inputs, not 1"),
        (operator("Exp"), [given((2,), np.int32)], UnsupportedError, "does not take int32"),
        (ops.Conv(), [given((1, 4, 4, 3)), given((1, 1, 2, 8))], ModelError, "2 input channels"),
        (ops.Conv(), [given((1, 2, 2, 3)), given((3, 3, 3, 8))], ModelError, "does not fit"),
        (ops.MatMul(), [given((2, 3)), given((4, 5))], ModelError, "3 columns meet 4 rows"),
        (ops.Reshape((5,)), [given((2, 3))], ModelError, "6 elements"),
        (ops.Softmax(2), [given((2, 3))], ModelError, "outside rank 2"),
    ],
)
def test_inputs_that_do_not_fit_are_named(op, operands, error, message):
    with pytest.raises(error, match=f"{op.name} on .*{message}"):
        build(op, *operands)


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        (0, [0x531C7E4F, 0x39491EE5, 0x2C855A92, 0x3D6ABF9A]),
        (0xFFFFFFFF, [0xC4189358, 0x1C9CC83A, 0xD5881C67, 0x6A0A89E0]),
    ],
)
def test_the_generator_gives_the_known_answers_of_threefry(word, expected):
    words = list(np.full((4, 1), word, np.uint32))
    assert np.ravel(threefry(words, words)).tolist() == expected
