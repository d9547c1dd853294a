"""The fixed-point and rounding operations that each architecture computes in a way of its own."""

from __future__ import annotations

from collections.abc import Callable

from sartor.backends.cpu.targets import intrinsics
from sartor.kernels.expr import Expr, Kind, bitcast, cast, select, shuffle
from sartor.kernels.maths import absolute, with_sign_of
from sartor.kernels.scalar import Scalar

I32, I64, F32 = Scalar.INT32, Scalar.INT64, Scalar.FLOAT32


def lowered(architecture: str, e: Expr) -> Expr | None:
    """Returns the expression to print in place of `e`, or None if LLVM does well with `e`."""
    rule = _FOR_VECTORS[architecture].get(e.kind) if e.lanes > 1 else None
    rule = rule or _FOR_ANY_WIDTH.get(architecture, {}).get(e.kind) or _PORTABLE.get(e.kind)
    return rule(*e.args) if rule else None


def _high_product_in_64_bits(a: Expr, b: Expr) -> Expr:
    return cast((cast(a, I64) * cast(b, I64) + (1 << 30)) >> 31, I32)


def _high_product_on_x86(a: Expr, b: Expr) -> Expr:
    """Takes 64-bit products of the even lanes, and then of the odd."""
    lanes = a.lanes

    def low_halves(x: Expr) -> Expr:
        return (bitcast(x, I64) << 32) >> 32

    def rounded(x: Expr, y: Expr) -> Expr:
        return low_halves(x) * low_halves(y) + (1 << 30)

    odd_lanes = [each | 1 for each in range(lanes)]
    even = bitcast(rounded(a, b), Scalar.UINT64) >> 31
    odd = rounded(shuffle(odd_lanes, a), shuffle(odd_lanes, b)) << 1
    picks = (each + lanes * (each & 1) for each in range(lanes))
    return shuffle(picks, bitcast(even, I32), bitcast(odd, I32))


def _round_by_adding(x: Expr) -> Expr:
    """Rounds to even. Floats from 2**23 on are whole, so adding that much drops the fraction."""
    magnitude = absolute(x)
    return select(magnitude < 2.0**23, with_sign_of(x, (magnitude + 2.0**23) - 2.0**23), x)


def _floor_by_adding(x: Expr) -> Expr:
    """It compares bits, since a subnormal number would count as 0 in a comparison of floats."""
    nearest, sign = _round_by_adding(x), bitcast(x, I32) >> 31
    is_too_high = (bitcast(x, I32) ^ sign) < (bitcast(nearest, I32) ^ sign)
    return select(is_too_high, nearest - 1.0, nearest)


def _quotient_by_reciprocal(a: Expr, b: Expr) -> Expr:
    """Refines NEON's estimate of 1 / b twice, and then corrects the quotient by its remainder."""
    inverse = intrinsics.by_register("arm.neon.vrecpe", b)
    for _ in range(2):
        inverse *= intrinsics.by_register("arm.neon.vrecps", b, inverse)
    quotient = a * inverse
    remainder = intrinsics.by_register("fma", quotient, b, -a)
    return quotient - remainder * inverse


def _neon_rules(high_product: str, rounding_shift: str) -> _Rules:
    return {
        Kind.HIGH_PRODUCT: lambda a, b: intrinsics.by_register(high_product, a, b),
        Kind.ROUNDING_SHIFT: lambda x, shift, offset, _: (
            intrinsics.by_register(rounding_shift, x, -shift) + offset
        ),
    }


# Each rule takes the arguments of an expression of its kind.
_Rules = dict[Kind, Callable[..., Expr]]
_PORTABLE: _Rules = {
    Kind.HIGH_PRODUCT: _high_product_in_64_bits,
    Kind.ROUNDING_SHIFT: lambda x, shift, offset, spelt_out: spelt_out,
}
# 32-bit Arm has no instruction that rounds a float, so LLVM would call the C library for each lane.
_FOR_ANY_WIDTH: dict[str, _Rules] = {
    "armv7": {Kind.ROUND: _round_by_adding, Kind.FLOOR: _floor_by_adding}
}
_FOR_VECTORS: dict[str, _Rules] = {
    "x86_64": {Kind.HIGH_PRODUCT: _high_product_on_x86},
    "aarch64": _neon_rules("aarch64.neon.sqrdmulh", "aarch64.neon.srshl"),
    # Exact quotients and square roots are left to its scalar unit, one lane at a time.
    "armv7": {
        **_neon_rules("arm.neon.vqrdmulh", "arm.neon.vrshifts"),
        Kind.BOUNDED_DIV: _quotient_by_reciprocal,
    },
    "riscv64": {
        Kind.HIGH_PRODUCT: lambda a, b: intrinsics.rvv_fixed_point("vsmul", a, b),
        Kind.ROUNDING_SHIFT: lambda x, shift, offset, _: (
            intrinsics.rvv_fixed_point("vssra", x, shift) + offset
        ),
    },
}
