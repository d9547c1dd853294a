"""The arithmetic that each architecture does in a way of its own, such as rounding and widening."""

from __future__ import annotations

from collections.abc import Callable

from sartor.backends.cpu.targets import intrinsics
from sartor.backends.cpu.targets.isa import Isa
from sartor.kernels.expr import (
    Expr,
    Kind,
    bitcast,
    broadcast,
    cast,
    known,
    literal,
    node,
    select,
    shuffle,
    unify,
)
from sartor.kernels.maths import absolute, with_sign_of
from sartor.kernels.scalar import Scalar

I16, I32, I64, F32 = Scalar.INT16, Scalar.INT32, Scalar.INT64, Scalar.FLOAT32
U32, U64 = Scalar.UINT32, Scalar.UINT64
_TIES_UP, _DOWN = 0, 2  # RISC-V's numbers for a fixed-point and for a float rounding mode


def lowered(architecture: str, e: Expr) -> Expr | None:
    """Returns the expression to print in place of `e`, or None if LLVM does well with `e`."""
    if e.kind is Kind.CAST and e.lanes > 1 and architecture in _CASTS:
        return _CASTS[architecture](e.args[0], e.type)
    rule = _FOR_VECTORS[architecture].get(e.kind) if e.lanes > 1 else None
    rule = rule or _FOR_ANY_WIDTH.get(architecture, {}).get(e.kind) or _PORTABLE.get(e.kind)
    return rule(*e.args) if rule else None


def multiply_add_16(isa: Isa, total: Expr, a: Expr, b: Expr) -> Expr:
    """Returns `total + a * b` in each int32 lane, where `a` and `b` fit in 16 bits."""
    match isa.architecture:
        case "x86_64":  # the upper half of each lane of `b` is cleared, to leave only one product
            return isa.int16_dot.accumulate(*unify(total, a, cast(cast(b, Scalar.UINT16), I32)))
        case "aarch64":
            return total + cast(cast(a, I16), I32) * cast(b, I32)
    a, b = (broadcast(_in_16_bits(each), total.lanes) for each in (a, b))
    if isa.architecture == "riscv64":
        return intrinsics.rvv("vwmacc", I32, total, a, b, accumulates=True)
    return total + intrinsics.by_register("arm.neon.vmulls", a, b, result=I32)


def _in_16_bits(x: Expr) -> Expr:
    """Returns the low 16 bits of an integer, and works out any sum that it is in that width."""
    if (constant := known(x)) is not None:
        return broadcast(literal(constant, I16), x.lanes)
    if x.kind in (Kind.ADD, Kind.SUB):
        return node(x.kind, I16, tuple(map(_in_16_bits, x.args)))
    if x.kind is Kind.BROADCAST:
        return broadcast(_in_16_bits(x.args[0]), x.lanes)
    is_widened = x.kind is Kind.CAST and x.args[0].type.size <= 2
    return cast(x.args[0] if is_widened else x, I16)


def _cast_on_armv7(x: Expr, scalar: Scalar) -> Expr | None:
    """Keeps LLVM from merging a load with its widening, for which it would copy via the stack."""
    if x.kind is not Kind.LOAD or x.type is Scalar.BOOL or scalar.size <= x.type.size:
        return None
    if x.lanes * x.type.size == 8:
        return cast(intrinsics.frozen(x), scalar)
    if (x.lanes, x.type.size) == (4, 1):
        twice = bitcast(broadcast(bitcast(x, I32), 2), x.type)
        return cast(shuffle(range(4), cast(twice, I16)), scalar)
    return None


def _cast_on_risc_v(x: Expr, scalar: Scalar) -> Expr | None:
    # LLVM would merge this with a sum, which then needs a `vsetvli` before it and one after it.
    if x.kind is Kind.LOAD and x.type in (Scalar.INT8, Scalar.UINT8) and scalar is I16:
        return intrinsics.rvv("vsext" if x.type.is_signed else "vzext", I16, x)
    if not x.type.is_float or scalar.is_float:
        return None
    # It rounds the magnitude down, since the instruction that truncates crashes QEMU 7.2.
    instruction, unsigned = ("vfwcvt", U64) if scalar in (I64, U64) else ("vfcvt", U32)
    whole = intrinsics.rvv(f"{instruction}.xu.f.v", unsigned, absolute(x), rounding=_DOWN)
    return cast(select(x < 0.0, 0 - whole, whole) if scalar.is_signed else whole, scalar)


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


def _risc_v_rules() -> _Rules:
    return {
        Kind.HIGH_PRODUCT: lambda a, b: intrinsics.rvv("vsmul", I32, a, b, rounding=_TIES_UP),
        Kind.ROUNDING_SHIFT: lambda x, shift, offset, _: (
            intrinsics.rvv("vssra", I32, x, shift, rounding=_TIES_UP) + offset
        ),
    }


def _neon_rules(high_product: str, rounding_shift: str) -> _Rules:
    return {
        Kind.HIGH_PRODUCT: lambda a, b: intrinsics.by_register(high_product, a, b),
        Kind.ROUNDING_SHIFT: lambda x, shift, offset, _: (
            intrinsics.by_register(rounding_shift, x, -shift) + offset
        ),
    }


_CASTS = {"armv7": _cast_on_armv7, "riscv64": _cast_on_risc_v}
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
    "riscv64": _risc_v_rules(),
}
