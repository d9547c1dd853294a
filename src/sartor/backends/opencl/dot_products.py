"""The ways in which devices multiply four pairs of signed bytes and sum them in one instruction."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np

from sartor.backends.opencl.printer import Native
from sartor.ir import Array
from sartor.kernels.expr import Expr, Kind, node, unify
from sartor.kernels.scalar import Scalar


@dataclass(frozen=True)
class DotProduct:
    name: str
    extension: str  # a device that lists it may have the instruction
    body: str  # of a function of the ints `a` and `b`, which hold the bytes, and `total`
    is_enabled_by_pragma: bool = False

    @property
    def _native(self) -> Native:
        function = f"dot_{self.name}"
        pragma = f"#pragma OPENCL EXTENSION {self.extension} : enable\n" * self.is_enabled_by_pragma
        return Native(function, f"{pragma}int {function}(int a, int b, int total) {{{self.body}}}")

    def __call__(self, a: Expr, b: Expr, total: Expr) -> Expr:
        """`total` plus the products of the bytes of `a` and `b`, lane by lane."""
        return node(Kind.NATIVE, Scalar.INT32, unify(a, b, total), self._native)

    @property
    def trial(self) -> str:
        """A kernel, `trial`, in which each work-item answers one question of `known_answers`."""
        return f"""{self._native.definition}
            __kernel void trial(__global const int *questions, __global int *answers) {{
              const int3 each = vload3(get_global_id(0), questions);
              answers[get_global_id(0)] = {self._native.function}(each.x, each.y, each.z);
            }}"""


def known_answers() -> tuple[Array, Array]:
    """Rows of `a`, `b` and `total` that show a wrong sign, order or saturation; and the sums."""
    words = [(-128,) * 4, (127,) * 4, (1, -2, 3, -4), (-128, 127, 0, -1)]
    cases = itertools.product(words, words, (0, -12345, 2**31 - 1))
    a, b, totals = map(np.array, zip(*cases, strict=True))
    packed = (each.astype(np.int8).view(np.int32) for each in (a, b))
    sums = (a * b).sum(axis=1) + totals
    return np.column_stack([*packed, totals]).astype(np.int32), sums.astype(np.int32)


# In order of preference. The forms that saturate are of no use, since sums may wrap on the way.
DOT_PRODUCTS = (
    DotProduct(
        "dp4a",
        "cl_nv_device_attribute_query",
        'asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(total) : "r"(a), "r"(b)); return total;',
    ),
    DotProduct(
        "arm_accumulate",
        "cl_arm_integer_dot_product_accumulate_int8",
        "return arm_dot_acc(as_char4(a), as_char4(b), total);",
        is_enabled_by_pragma=True,
    ),
    DotProduct(
        "arm",
        "cl_arm_integer_dot_product_int8",
        "return (uint)total + arm_dot(as_char4(a), as_char4(b));",
        is_enabled_by_pragma=True,
    ),
    DotProduct(
        "khr",
        "cl_khr_integer_dot_product",
        "return (uint)total + dot_4x8packed_ss_int(as_uint(a), as_uint(b));",
    ),
)
