"""The ways in which an instruction set multiplies and adds. None of the integer ones saturates."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from sartor.backends.cpu import natives
from sartor.kernels.expr import Expr, bitcast, cast, fma, shuffle
from sartor.kernels.scalar import Scalar

I8, U8, I16, I32 = Scalar.INT8, Scalar.UINT8, Scalar.INT16, Scalar.INT32


@dataclass(frozen=True)
class Product:
    """Each 32-bit lane of either factor holds `depth` numbers, whose products go into one sum."""

    name: str
    source: Scalar
    weight: Scalar
    accumulate: Callable[[Expr, Expr, Expr], Expr] = field(repr=False)  # total, source, weights
    temporaries: int = 0  # registers that it needs beside the factors

    @property
    def depth(self) -> int:
        return 4 // self.source.size

    @property
    def word(self) -> Scalar:
        """The type of a lane."""
        return self.source if self.source.is_float else I32


def _multiply_add(total: Expr, source: Expr, weights: Expr) -> Expr:
    return fma(source, weights, total)


def _x86(intrinsic: str, *args: Expr) -> Expr:
    lanes = args[0].lanes * args[0].type.size // 4
    listed = ", ".join(f"{{{number}}}" for number in range(len(args)))
    return natives.pure(f"call <{lanes} x i32> @llvm.x86.{intrinsic}({listed})", I32, lanes, *args)


def _pmaddwd(total: Expr, source: Expr, weights: Expr) -> Expr:
    name = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}[total.lanes]
    return total + _x86(name, bitcast(source, I16), bitcast(weights, I16))


def _vpdpwssd(total: Expr, source: Expr, weights: Expr) -> Expr:
    name = f"avx512.vpdpwssd.{32 * total.lanes}"
    return _x86(name, total, bitcast(source, I16), bitcast(weights, I16))


def _vpdpbusd(total: Expr, source: Expr, weights: Expr) -> Expr:
    name = f"avx512.vpdpbusd.{32 * total.lanes}"
    return _x86(name, total, bitcast(source, U8), bitcast(weights, I8))


def _halves(total: Expr, source: Expr, weights: Expr) -> Expr:
    low = ((source << 16) >> 16) * ((weights << 16) >> 16)
    return total + low + (source >> 16) * (weights >> 16)


FUSED = Product("float32", Scalar.FLOAT32, Scalar.FLOAT32, _multiply_add)
UNFUSED = Product("float32", Scalar.FLOAT32, Scalar.FLOAT32, _multiply_add, temporaries=1)
PAIRS = Product("int16", I16, I16, _halves, temporaries=4)
PMADDWD = Product("int16", I16, I16, _pmaddwd, temporaries=1)
VNNI_PAIRS = Product("int16", I16, I16, _vpdpwssd)
VNNI_BYTES = Product("int8", U8, I8, _vpdpbusd)


def high_product(a: Expr, b: Expr) -> Expr:
    """`Kind.HIGH_PRODUCT` from 64-bit products, of the even lanes and then of the odd ones."""
    lanes = a.lanes
    if lanes == 1:
        return cast((cast(a, Scalar.INT64) * cast(b, Scalar.INT64) + (1 << 30)) >> 31, I32)

    def low_halves(x: Expr) -> Expr:
        return (bitcast(x, Scalar.INT64) << 32) >> 32

    def rounded(x: Expr, y: Expr) -> Expr:
        return low_halves(x) * low_halves(y) + (1 << 30)

    odd_lanes = [each | 1 for each in range(lanes)]
    even = bitcast(rounded(a, b), Scalar.UINT64) >> 31
    odd = rounded(shuffle(odd_lanes, a), shuffle(odd_lanes, b)) << 1
    picks = (each + lanes * (each & 1) for each in range(lanes))
    return shuffle(picks, bitcast(even, I32), bitcast(odd, I32))
