"""LLVM instructions that the expression language has no word for."""

from __future__ import annotations

from dataclasses import dataclass

from sartor.kernels.expr import Expr, Kind, Size, index, node, shuffle
from sartor.kernels.scalar import Scalar


@dataclass(frozen=True)
class Native:
    """In `lines`, {0} is an argument with its type, {v0} without it, and {r} a fresh name.

    The result is {r}, if a line defines it.
    """

    lines: tuple[str, ...]


def pure(line: str, scalar: Scalar, lanes: int, *args: Expr) -> Expr:
    return node(Kind.NATIVE, scalar, args, Native(("{r} = " + line,)), lanes=lanes)


def by_register(intrinsic: str, *args: Expr) -> Expr:
    """A NEON intrinsic on vectors of int32, which LLVM does not split into registers by itself."""
    lanes = args[0].lanes
    if lanes > 4:
        halves = (range(lanes // 2), range(lanes // 2, lanes))
        parts = (by_register(intrinsic, *(shuffle(half, each) for each in args)) for half in halves)
        return shuffle(range(lanes), *parts)
    line = f"call <{lanes} x i32> @llvm.aarch64.neon.{intrinsic}({{0}}, {{1}})"
    return pure(line, Scalar.INT32, lanes, *args)


def any_lane(condition: Expr) -> Expr:
    return pure("call i1 @llvm.vector.reduce.or({0})", Scalar.BOOL, 1, condition)


def _effect(scalar: Scalar, lines: tuple[str, ...], *args: Size) -> Expr:
    """It happens each time that a statement evaluates it."""
    return node(Kind.NATIVE, scalar, tuple(map(index, args)), Native(lines), mutable=True)


def atomic_load(address: Expr) -> Expr:
    return _effect(Scalar.INDEX, ("{r} = load atomic i64, {0} seq_cst, align 8",), address)


def atomic_store(address: Expr, value: Size) -> Expr:
    """Earlier writes are seen before it. Later reads may pass it, up to a `fence`."""
    return _effect(Scalar.INDEX, ("store atomic {1}, {0} release, align 8",), address, value)


def fence() -> Expr:
    return _effect(Scalar.INDEX, ("fence seq_cst",))


def atomic_add(address: Expr, value: Size) -> Expr:
    return _effect(Scalar.INDEX, ("{r} = atomicrmw add {0}, {1} seq_cst",), address, value)


def atomic_swap(address: Expr, value: Size) -> Expr:
    return _effect(Scalar.INDEX, ("{r} = atomicrmw xchg {0}, {1} seq_cst",), address, value)


def atomic_replace(address: Expr, old: Size, new: Size) -> Expr:
    """Whether the word held `old`, and so now holds `new`."""
    lines = (
        "{r}.pair = cmpxchg {0}, {1}, {2} seq_cst seq_cst",
        "{r} = extractvalue {{i64, i1}} {r}.pair, 1",
    )
    return _effect(Scalar.BOOL, lines, address, old, new)


def call(function: Expr, *args: Size) -> Expr:
    """Calls through a pointer, and drops any result."""
    listed = ", ".join(f"{{{number + 1}}}" for number in range(len(args)))
    return _effect(Scalar.INDEX, (f"call void {{v0}}({listed})",), function, *args)


def stack_words(count: int) -> Expr:
    """Evaluate it outside any loop."""
    return _effect(Scalar.POINTER, (f"{{r}} = alloca [{count} x i64], align 64",))


def relax(architecture: str) -> Expr:
    """Tells the core that this is a spin loop."""
    hint = "x86.sse2.pause()" if architecture == "x86_64" else "aarch64.isb(i32 15)"
    return _effect(Scalar.INDEX, (f"call void @llvm.{hint}",))


def opaque(pointer: Expr) -> Expr:
    """The same pointer, though LLVM can no longer tell."""
    return _effect(
        Scalar.POINTER, ('{r} = call ptr asm "", "=r,0"({0}) nounwind memory(none)',), pointer
    )


def prefetch(address: Expr) -> Expr:
    """Into the second-level cache. The address need not be valid."""
    return _effect(Scalar.INDEX, ("call void @llvm.prefetch({0}, i32 0, i32 2, i32 1)",), address)
