"""Between real values and what a model's inputs and outputs store."""

import numpy as np
import pytest

from sartor import InputError, Quantization, TensorInfo

BYTES = TensorInfo("x", (None,), np.dtype(np.uint8), Quantization((0.5,), (3,)))
ROWS = TensorInfo("x", (2, 3), np.dtype(np.int8), Quantization((0.5, 2.0), (0, -1), axis=0))


def test_quantize_rounds_ties_to_even_and_saturates():
    stored = BYTES.quantize([0.25, 0.75, -0.75, 1.1, -9, 1e308, np.inf, -np.inf, np.nan])
    expected = np.array([3, 5, 1, 5, 0, 255, 255, 0, 3], np.uint8)
    np.testing.assert_array_equal(stored, expected, strict=True)


def test_dequantize_gives_float32_and_is_undone_by_quantize():
    stored = np.arange(256, dtype=np.uint8)
    reals = BYTES.dequantize(stored)
    np.testing.assert_array_equal(reals, (np.arange(256, dtype=np.float32) - 3) / 2, strict=True)
    np.testing.assert_array_equal(BYTES.quantize(reals), stored, strict=True)


def test_each_channel_has_its_own_scale():
    assert ROWS.quantize(np.full((2, 3), 4)).tolist() == [[8] * 3, [1] * 3]
    assert ROWS.dequantize([[8], [1]]).tolist() == [[4], [4]]
    for shape in ((3, 2), (2,), ()):
        with pytest.raises(InputError, match="'x' has 2 scales along axis 0"):
            ROWS.quantize(np.zeros(shape))


def test_a_callers_own_info_may_have_a_scalar_type_and_a_negative_axis():
    columns = TensorInfo("x", (1, 2), np.int8, Quantization((0.5, 2.0), (0, -1), axis=-1))
    np.testing.assert_array_equal(columns.quantize([[4, 4]]), np.int8([[8, 1]]), strict=True)
    assert columns.dequantize([[8, 1]]).tolist() == [[4, 4]]


def test_tensors_without_a_quantization():
    floats, integers = (TensorInfo("x", (2,), np.dtype(each)) for each in ("float16", "int64"))
    assert floats.quantize([1.5, 2]).dtype == np.float16
    assert integers.quantize([1.5, 1e30, -1e30]).tolist() == [2, 2**63 - 1, -(2**63)]
    assert integers.dequantize([2**62 + 1]).tolist() == [2**62 + 1]


@pytest.mark.parametrize("values", ["text", [1j], [[1], [1, 2]], None])
def test_only_real_numbers_are_taken(values):
    for convert in (BYTES.quantize, BYTES.dequantize):
        with pytest.raises(InputError, match="real numbers"):
            convert(values)
