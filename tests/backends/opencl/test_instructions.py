"""The trial of OpenCL's instructions. Spellings in plain C stand in for a device's own."""

from dataclasses import replace

import pytest

from sartor.backends.opencl import compiler
from sartor.backends.opencl.codegen.instructions import INSTRUCTIONS, InstructionForm
from sartor.backends.opencl.device import binaries
from tests.backends.opencl.variants import DOT, STAND_INS, stand_in, with_exchange
from tests.targets import start_or_skip

PLAIN = stand_in(InstructionForm.DOT)


@pytest.fixture
def taken(monkeypatch):
    """Gives the name of the one that a device takes if it lists the extensions of these."""
    backend, build = start_or_skip("opencl"), binaries.ProgramBuilder._program
    listed = backend.memory.device.native.extensions.split()[0]
    monkeypatch.setattr(
        binaries.ProgramBuilder, "_program", lambda s, text: build(s, with_exchange(text))
    )

    def among(*candidates):
        offered = [replace(each, extension=each.extension or listed) for each in candidates]
        monkeypatch.setattr(compiler, "INSTRUCTIONS", offered)
        found = backend.compiler.instruction(candidates[0].form)
        return found and found.name

    return among


@pytest.mark.parametrize("form", InstructionForm)
def test_a_sound_instruction_passes(taken, form):
    assert taken(stand_in(form)) == stand_in(form).name


@pytest.mark.parametrize(
    "body",
    [
        "no C at all",
        PLAIN.body.replace("as_char4(a)", "as_uchar4(a)"),
        PLAIN.body.replace("as_char4(a)", "as_char4(a).wzyx"),
        f"{DOT} return add_sat(total, p.x + p.y + p.z + p.w);",
    ],
    ids=["unbuildable", "unsigned", "reversed", "saturating"],
)
def test_a_faulty_instruction_is_passed_over(taken, body):
    faulty = replace(PLAIN, name="faulty", body=body)
    assert taken(faulty) is None
    assert taken(faulty, PLAIN) == PLAIN.name


def test_a_matrix_instruction_with_another_layout_is_passed_over(taken):
    body = STAND_INS[InstructionForm.BYTE_MATRIX].replace(
        "= a.y, upper[t + 4] = a.z", "= a.z, upper[t + 4] = a.y"
    )
    assert taken(replace(stand_in(InstructionForm.BYTE_MATRIX), body=body)) is None


def test_an_extension_that_the_device_does_not_list_is_not_tried(taken):
    assert taken(replace(PLAIN, extension="cl_none_such")) is None


@pytest.mark.parametrize(
    "each",
    [each for each in INSTRUCTIONS if each.form is InstructionForm.DOT and "asm" not in each.body],
    ids=lambda each: each.name,
)
def test_each_extension_is_called_as_its_specification_declares(taken, each):
    """Macros stand in for the functions, which convert their arguments to the declared types."""
    macros = """
        #define SUM(p) ((p).x + (p).y + (p).z + (p).w)
        #define arm_dot(a, b) SUM(convert_int4((char4)(a)) * convert_int4((char4)(b)))
        #define arm_dot_acc(a, b, total) (int)((uint)(total) + arm_dot(a, b))
        #define dot_4x8packed_ss_int(a, b) arm_dot(as_char4((uint)(a)), as_char4((uint)(b)))
    """
    assert taken(replace(each, body=macros + each.body, pragma="", extension="")) == each.name
