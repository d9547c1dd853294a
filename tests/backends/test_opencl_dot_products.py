"""Integer dot products on OpenCL. A spelling in plain C stands in for a device's instruction."""

from dataclasses import replace

import numpy as np
import pytest

from sartor.backends.opencl import compiler
from sartor.backends.opencl.contraction import DotSchedule
from sartor.backends.opencl.dot_products import DOT_PRODUCTS, DotProduct
from sartor.ops import Conv
from tests.graphs import fixed, given, opened, sliding
from tests.operators import cases_integer_sums
from tests.operators.cases_integer_sums import conv
from tests.operators.harness import Prepared, Storage, case, check
from tests.targets import start_or_skip

PRODUCTS = "int4 p = convert_int4(as_char4(a)) * convert_int4(as_char4(b));"
PLAIN = DotProduct("plain", "", f"{PRODUCTS} return (uint)total + p.x + p.y + p.z + p.w;")


def _started(*candidates):
    """The back end, on a device that lists the extensions of these."""
    listed = start_or_skip("opencl").memory.device.native.extensions.split()[0]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "DOT_PRODUCTS", [replace(c, extension=listed) for c in candidates])
        return start_or_skip("opencl")


@pytest.fixture(scope="module")
def backend():
    return _started(PLAIN)


def _schedules(backend, each):
    workloads = Prepared(backend, each)._program.workloads
    return [launch.schedule for workload in workloads for launch in workload.launches]


def _meets_fixed_bytes(each):
    source, weights, *_ = each.operands
    is_narrow = source.dtype.itemsize == weights.dtype.itemsize == 1
    return is_narrow and weights.is_constant and weights.shape[-2] >= 3


CASES = [
    *filter(_meets_fixed_bytes, cases_integer_sums.CASES),
    conv("whole-groups", 2, (2, 4, 5, 16), (3, 3), 12, groups=2, pad=1),
    conv("whole-open", 0, opened((2, 4, 5, 8), 0, 1, 2), (3, 3), 9, pad=1),
    # The guards leave a dense tensor off a word's boundary, and these views on one.
    *conv("on-words", 2, (1, 4, 5, 9), (3, 3), 9, pad=1).stored(Storage.CHANNELS),
    *conv("on-words", 3, (1, 4, 5, 13), (3, 3), 33, pad=1).stored(Storage.CHANNELS),
    case(
        "unsigned-with-a-zero-point",
        Conv(sliding(pad=1), zero_point=201),
        given((1, 3, 5, 8), np.uint8, 0, 255),
        fixed((3, 3, 8, 5), np.int8, -128, 127),
    ),
]


@pytest.mark.parametrize("each", CASES, ids=lambda each: each.name)
def test_case(backend, each):
    assert all(isinstance(schedule, DotSchedule) for schedule in _schedules(backend, each))
    check(backend, each)


def test_pixels_that_are_whole_words_apart_are_loaded_as_words(backend):
    for depth, in_words in ((8, True), (9, False)):
        (schedule,) = _schedules(backend, conv("", 0, (1, 4, 5, depth), (1, 1), 8))
        assert (schedule.in_words is not None) == in_words


@pytest.mark.parametrize(
    "body",
    [
        "no C at all",
        PLAIN.body.replace("as_char4(a)", "as_uchar4(a)"),
        PLAIN.body.replace("as_char4(a)", "as_char4(a).wzyx"),
        f"{PRODUCTS} return add_sat(total, p.x + p.y + p.z + p.w);",
    ],
    ids=["unbuildable", "unsigned", "reversed", "saturating"],
)
def test_a_faulty_instruction_is_passed_over(body):
    faulty = DotProduct("faulty", "", body)
    assert _started(faulty).dot_product is None
    assert _started(faulty, PLAIN).dot_product.name == "plain"


def test_an_extension_that_the_device_does_not_list_is_not_tried(monkeypatch):
    monkeypatch.setattr(compiler, "DOT_PRODUCTS", [replace(PLAIN, extension="cl_none_such")])
    assert start_or_skip("opencl").dot_product is None


@pytest.mark.parametrize("each", DOT_PRODUCTS[1:], ids=lambda each: each.name)
def test_each_extension_is_called_as_its_specification_declares(each):
    """Macros stand in for the functions, which convert their arguments to the declared types."""
    macros = """
        #define SUM(p) ((p).x + (p).y + (p).z + (p).w)
        #define arm_dot(a, b) SUM(convert_int4((char4)(a)) * convert_int4((char4)(b)))
        #define arm_dot_acc(a, b, total) (int)((uint)(total) + arm_dot(a, b))
        #define dot_4x8packed_ss_int(a, b) arm_dot(as_char4((uint)(a)), as_char4((uint)(b)))
    """
    stand_in = replace(each, body=macros + each.body, is_enabled_by_pragma=False)
    assert _started(stand_in).dot_product.name == each.name
