"""The kernel language, apart from any device."""

import numpy as np
import pytest

from sartor.ir import Layout
from sartor.ir.symbolic import example
from sartor.kernels import expr
from sartor.kernels.builder import Builder, Loop, unravel
from sartor.kernels.expr import TRUE, index, known, lane, linear, literal, symbol
from sartor.kernels.generalise import generalise
from sartor.kernels.primitives import WindowAxis
from sartor.kernels.rewrite import substitute
from sartor.kernels.scalar import Scalar
from sartor.ops import Conv, Reduce, Reduction, Transpose
from sartor.ops.lowering import lower
from tests.graphs import add, build, fixed, given, open_dimension, opened, relu, sliding

i, j = symbol("i"), symbol("j")


class TestExpressions:
    def test_equal_indices_are_one_object(self):
        assert (i + 1) * 4 + j is j + 4 * i + 4
        assert (i + 2) * (j + 3) - i * j is 3 * i + 2 * j + 6
        assert i + j - j is i

    def test_strides_can_be_read_off_an_address(self):
        assert linear((i * 5 + j) * 3 + 2) == ({i: 15, j: 3}, 2)

    def test_comparisons_are_decided_where_the_difference_is_known(self):
        assert (i < i + 1) is TRUE
        assert expr.minimum(i + 2, i) is i
        assert known(i < j) is None

    def test_an_open_size_is_never_folded_away(self):
        assert known(index(open_dimension(4, 0))) is None
        assert i * open_dimension(1, 0) is not i
        assert known(i * open_dimension(0, 0)) is None

    def test_literals_keep_to_their_type(self):
        assert literal(0.0, Scalar.FLOAT32) is not literal(-0.0, Scalar.FLOAT32)
        assert known(literal(200, Scalar.INT8)) == -56
        assert known(literal(0.1, Scalar.FLOAT32)) == float(np.float32(0.1))

    def test_substituting_lanes_makes_a_vector(self):
        pointer = symbol("p", Scalar.POINTER)
        value = expr.load(pointer, Scalar.FLOAT16, 2 * i) + 1
        vector = substitute(value, {i: j + lane(8)})
        assert (value.lanes, vector.lanes, vector.type) == (1, 8, Scalar.FLOAT32)

    def test_python_cannot_branch_on_one(self):
        with pytest.raises(TypeError, match="no truth value"):
            bool(i < j)

    def test_unravel_matches_numpy(self):
        at = unravel(i, (3, 4, 5))
        for flat in (0, 19, 20, 59):
            found = tuple(known(substitute(each, {i: flat})) for each in at)
            assert found == np.unravel_index(flat, (3, 4, 5))

    def test_a_window_finds_its_taps_inside_the_input(self):
        slide = WindowAxis(taps=4, stride=2, dilation=3, padding=7)
        for output in range(9):
            inside = [tap for tap in range(4) if 0 <= slide.start(output) + 3 * tap < 6]
            assert list(range(*map(known, slide.taps_within(output, 6)))) == inside


def test_a_loop_is_written_only_if_it_may_repeat():
    builder = Builder()
    assert list(builder.range(0, 0)) == []
    assert [known(each) for each in builder.range(3, 4)] == [3]
    assert builder.body == []
    list(builder.range(0, open_dimension(1, 0)))
    assert [type(each) for each in builder.body] == [Loop]


def primitive(wire, *operands, source=None):
    (layer,) = build(wire, *operands)[0].layers()
    inputs = [Layout.dense(value.shape) for value in layer.inputs]
    (only,) = lower(layer, [source or inputs[0], *inputs[1:]], [Layout.dense(layer.output.shape)])
    return only


class TestSimplify:
    def test_axes_merge_as_far_as_every_address_allows(self):
        assert primitive(relu, given((2, 1, 3, 4))).shape == (24,)
        assert primitive(add, given((2, 3, 4)), given((4,))).shape == (6, 4)
        assert primitive(relu, given((2, 3, 4)), source=Layout((2, 3, 4), (15, 5, 1))).shape == (
            6,
            4,
        )
        assert primitive(Transpose((2, 0, 1)), given((2, 3, 4))).shape == (4, 6)

    def test_reduced_axes_merge_only_with_each_other(self):
        mean = primitive(Reduce(Reduction.MEAN, (1, 2)), given((2, 3, 4, 5)))
        assert (mean.shape, mean.reduced) == ((2, 12, 5), (False, True, False))

    def test_a_pointwise_convolution_is_one_row_unless_it_skips_pixels(self):
        operands = given((2, 4, 6, 3)), fixed((1, 1, 3, 8))
        assert primitive(Conv(), *operands).shape == (1, 1, 48, 1, 8)
        assert primitive(Conv(sliding(2)), *operands).shape == (2, 2, 3, 1, 8)


class TestGeneralise:
    @staticmethod
    def call(shape):
        return generalise(primitive(Conv(sliding(pad=1)), given(shape), fixed((3, 3, 4, 8))))

    def test_open_sizes_and_weights_are_arguments(self):
        small, large = (self.call(opened((1, *size, 4), 1, 2)) for size in ((1, 1), (9, 20)))
        assert small.form == large.form
        assert small.pointers != large.pointers
        assert {9, 20} <= set(map(example, large.sizes))

    def test_fixed_sizes_are_part_of_the_form(self):
        assert self.call((1, 5, 5, 4)).sizes == ()
        assert self.call((1, 5, 5, 4)).form != self.call((1, 5, 6, 4)).form
