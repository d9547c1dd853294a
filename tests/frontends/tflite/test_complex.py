"""TFLite's Fourier transforms and complex tensors, and the Flex operators that go with them."""

import math

import numpy as np
import pytest

import sartor
from sartor import UnsupportedError
from sartor.frontends.tflite.operators import operator
from sartor.frontends.tflite.table import COMPLEX
from tests.frontends.harness import assert_same, floats, run_litert, run_sartor
from tests.frontends.tflite.helpers import BACKENDS, run
from tests.frontends.tflite.quantized_writer import (
    F32,
    I32,
)
from tests.frontends.tflite.writer import Options, Writer
from tests.targets import start_or_skip

C64 = np.complex64


def spectrum(writer, x, lengths, name="RFFT2D"):
    source = writer.input("x", x.shape)
    return writer.operator(name, [source, writer.constant(I32(lengths))], [C64])[0]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("lengths", [(1, 16), (4, 8), (8, 32)])
def test_a_spectrum_and_its_parts(lengths, backend):
    start_or_skip(backend)
    writer, x = Writer(), floats(2, 5, 16)
    z = spectrum(writer, x, lengths)
    outputs = [writer.operator(name, [z], [F32])[0] for name in ("REAL", "IMAG", "COMPLEX_ABS")]
    data = writer.finish([*outputs, z])
    *parts, whole = run_litert(data, [x])
    assert_same(run(data, [x], backend), [*parts, whole[..., None].view(F32)])


COMPLEX_USES = {
    "BROADCAST_TO": ([[2, 3, 1, 4]], None),
    "CAST": ([], None),
    "CONCATENATION": (["z"], Options("Concatenation", axis=-1)),
    "EXPAND_DIMS": ([-1], None),
    "GATHER": ([[3, 0]], Options("Gather", axis=-1)),
    "MUL": (["z"], Options("Mul")),
    "PACK": (["z"], Options("Pack", values_count=2, axis=-1)),
    "RESHAPE": ([[-1, 3]], None),
    "SHAPE": ([], Options("Shape", out_type=2)),
    "SLICE": ([[1, 0, 1], [2, 1, -1]], None),
    "SQUEEZE": ([], Options("Squeeze", squeeze_dims=[-2])),
    "STRIDED_SLICE": ([[0, 0, 3], [3, 1, 0], [2, 1, -1]], Options("StridedSlice")),
    "TILE": ([[1, 2, 2]], None),
    "TRANSPOSE": ([[2, 0, 1]], None),
}


@pytest.mark.parametrize("name", COMPLEX_USES)
def test_complex_tensors_are_pairs(name):
    """LiteRT takes complex tensors for few of these, so it is given each part in turn."""
    operands, options = COMPLEX_USES[name]
    pairs = floats(3, 1, 4, 2)
    z = pairs.view(C64)[..., 0]

    def file(dtype):
        writer = Writer()
        x = writer.input("z", z.shape, dtype)
        further = [x if each == "z" else writer.constant(I32(each)) for each in operands]
        result = {"CAST": F32, "SHAPE": I32}.get(name, dtype)
        version = 2 if name == "BROADCAST_TO" else 1
        return writer.finish(writer.operator(name, [x, *further], [result], options, version))

    if name in ("CAST", "MUL", "SHAPE"):
        (expected,) = run_litert(file(C64), [z])
        expected = expected[..., None].view(F32) if name == "MUL" else expected
    else:
        expected = np.stack([run_litert(file(F32), [p.copy()])[0] for p in (z.real, z.imag)], -1)
    assert_same(run_sartor(file(C64), [pairs]), [expected])


def test_every_complex_operator_has_a_case():
    names = {name.removeprefix(COMPLEX) for name in operator if name.startswith(COMPLEX)}
    built_in = {name for name in names if not name.startswith("custom")}
    assert built_in == {*COMPLEX_USES, "RFFT2D", "REAL", "IMAG", "COMPLEX_ABS"}


def test_a_cast_to_complex_and_an_operator_that_has_no_complex_form():
    writer, x = Writer(), floats(2, 3)
    (z,) = writer.operator("CAST", [writer.input("x", x.shape)], [C64])
    assert_same(run_sartor(writer.finish([z]), [x]), [np.stack([x, np.zeros_like(x)], -1)])
    with pytest.raises(UnsupportedError, match="complex EXP"):
        sartor.load(writer.finish(writer.operator("EXP", [z], [C64])))


@pytest.mark.parametrize(("name", "lengths"), [("RFFT", [10]), ("RFFT", [24]), ("RFFT2D", [3, 7])])
def test_operators_left_to_tensorflow(name, lengths):
    """LiteRT's package cannot run these."""
    writer, x = Writer(), floats(2, 5, 16)
    z = spectrum(writer, x, lengths, f"Flex{name}")
    outputs = [writer.operator(f"Flex{n}", [z], [F32])[0] for n in ("Real", "Imag", "ComplexAbs")]
    outputs += writer.operator("FlexErf", writer.inputs, [F32])
    wanted = np.fft.rfftn(x.astype(float), lengths, range(-len(lengths), 0))
    expected = [wanted.real, wanted.imag, abs(wanted), np.vectorize(math.erf)(x)]
    assert_same(run(writer.finish(outputs), [x], "cpu"), map(F32, expected))
