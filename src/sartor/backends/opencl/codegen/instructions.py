"""Instructions that multiply the bytes or halves in words, and the test that each must pass."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

import numpy as np

from sartor.backends.opencl.codegen.syntax import Native, type_name
from sartor.ir import Array
from sartor.kernels.expr import Expr, Kind, node, unify
from sartor.kernels.scalar import Scalar

WARP = 32  # the work-items that share a matrix instruction


class Form(Enum):
    """What an instruction adds to `total`. `a` and `b` are words of 32 bits.

    For a matrix, member `4 * g + t` of a warp gives word `t` of rows `g` and `g + 8`, and then word
    `t + 4` of both, in `a`; and words `t` and `t + 4` of column `g` in `b`. Its `total` is columns
    `2 * t` and `2 * t + 1` of row `g`, and then of row `g + 8`.
    """

    DOT = "dot"  # the sum of four products of signed bytes
    PAIR = "pair"  # two products of halves, each to its own half of the word
    BYTE_MATRIX = "byte matrix"  # 16 rows of 8 words times 8 columns, in int32
    HALF_MATRIX = "half matrix"  # likewise, in float32

    @property
    def is_matrix(self) -> bool:
        return self in (Form.BYTE_MATRIX, Form.HALF_MATRIX)

    @property
    def element(self) -> Scalar:
        return Scalar.INT8 if self in (Form.DOT, Form.BYTE_MATRIX) else Scalar.FLOAT16

    @property
    def types(self) -> tuple[str, str, str]:
        """Of `a`, `b` and `total`."""
        total = type_name(Scalar.FLOAT32 if self is Form.HALF_MATRIX else Scalar.INT32, 4)
        return ("int4", "int2", total) if self.is_matrix else ("int", "int", "int")


@dataclass(frozen=True)
class Instruction:
    name: str
    form: Form
    extension: str  # a device that lists it may have the instruction
    body: str  # of a function of `a`, `b` and `total`
    pragma: str = ""  # an extension to enable

    @property
    def _native(self) -> Native:
        function, (a, b, total) = f"multiply_{self.name}", self.form.types
        pragma = f"#pragma OPENCL EXTENSION {self.pragma} : enable\n" * bool(self.pragma)
        text = f"{pragma}{total} {function}({a} a, {b} b, {total} total) {{{self.body}}}"
        return Native(function, text, by_lane=not self.form.is_matrix)

    def __call__(self, a: Expr, b: Expr, total: Expr) -> Expr:
        arguments = (a, b, total) if self.form.is_matrix else unify(a, b, total)
        return node(Kind.NATIVE, total.type, arguments, self._native, lanes=total.lanes)

    @property
    def trial(self) -> str:
        """A kernel, `trial`, in which a warp answers the questions of `known_answers`."""
        a, b, total = self.form.types
        return f"""{self._native.definition}
            __kernel void trial(__global {a} *a, __global {b} *b, __global {total} *total) {{
              const int n = get_global_id(0);
              total[n] = {self._native.function}(a[n], b[n], total[n]);
            }}"""


def known_answers(form: Form) -> tuple[list[Array], Array]:
    """Each member's `a`, `b` and `total`, to show a wrong sign, order or saturation; and sums."""
    random, dtype = np.random.default_rng(0), np.dtype(form.element.value)
    limit, in_word = (128 if dtype.kind == "i" else 16), 4 // dtype.itemsize
    shapes = [(16, 8, in_word), (8, 8, in_word)] if form.is_matrix else [(WARP, in_word)] * 2
    a, b = (random.integers(-limit, limit, shape) for shape in shapes)
    if form.is_matrix:
        products = np.einsum("rwe,cwe->rc", a, b).reshape(2, 8, 4, 2).transpose(1, 2, 0, 3)
        a = a.reshape(2, 8, 2, 4, in_word).transpose(1, 3, 2, 0, 4)
        b = b.reshape(8, 2, 4, in_word).transpose(0, 2, 1, 3)
    else:
        products = a * b if form is Form.PAIR else (a * b).sum(axis=1)
    totals = random.integers(-limit, limit, products.shape)
    if form is Form.DOT:
        totals[::2] = 2**31 - 1
    summed = {Form.PAIR: np.float16, Form.HALF_MATRIX: np.float32}.get(form, np.int32)
    questions = [x.astype(kind, "C") for x, kind in ((a, dtype), (b, dtype), (totals, summed))]
    return questions, (products + totals).astype(summed, "C")


def _mma(shape_and_types: str, register: str) -> str:
    totals = ", ".join(f'"+{register}"(t{n})' for n in range(4))
    words = ", ".join(f'"r"({each})' for each in ("a.x", "a.y", "a.z", "a.w", "b.x", "b.y"))
    scalar = "float" if register == "f" else "int"
    return f"""
        {scalar} t0 = total.x, t1 = total.y, t2 = total.z, t3 = total.w;
        asm volatile("mma.sync.aligned.{shape_and_types} "
            "{{%0, %1, %2, %3}}, {{%4, %5, %6, %7}}, {{%8, %9}}, {{%0, %1, %2, %3}};"
            : {totals} : {words});
        return ({scalar}4)(t0, t1, t2, t3);"""


NVIDIA = "cl_nv_device_attribute_query"  # an extension of its driver alone
_ARM, _ARM_ACCUMULATE = (f"cl_arm_integer_dot_product{each}_int8" for each in ("", "_accumulate"))

# In order of preference. The forms that saturate are of no use, since sums may wrap on the way.
INSTRUCTIONS = (
    Instruction("mma", Form.HALF_MATRIX, NVIDIA, _mma("m16n8k16.row.col.f32.f16.f16.f32", "f")),
    Instruction("imma", Form.BYTE_MATRIX, NVIDIA, _mma("m16n8k32.row.col.s32.s8.s8.s32", "r")),
    Instruction(
        "half2",
        Form.PAIR,
        "cl_khr_fp16",
        "return as_int(fma(as_half2(a), as_half2(b), as_half2(total)));",
        pragma="cl_khr_fp16",
    ),
    Instruction(
        "hfma2",
        Form.PAIR,
        NVIDIA,
        'asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(total) : "r"(a), "r"(b)); return total;',
    ),
    Instruction(
        "dp4a",
        Form.DOT,
        NVIDIA,
        'asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(total) : "r"(a), "r"(b)); return total;',
    ),
    Instruction(
        "arm_accumulate",
        Form.DOT,
        _ARM_ACCUMULATE,
        "return arm_dot_acc(as_char4(a), as_char4(b), total);",
        pragma=_ARM_ACCUMULATE,
    ),
    Instruction(
        "arm", Form.DOT, _ARM, "return (uint)total + arm_dot(as_char4(a), as_char4(b));", _ARM
    ),
    Instruction(
        "khr",
        Form.DOT,
        "cl_khr_integer_dot_product",
        "return (uint)total + dot_4x8packed_ss_int(as_uint(a), as_uint(b));",
    ),
)
