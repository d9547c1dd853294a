"""Wraps LLVM instructions that the expression language lacks, such as atomics, as expressions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from sartor.backends.cpu.targets.architectures import ARCHITECTURES
from sartor.kernels.expr import Expr, Kind, Size, index, node, shuffle
from sartor.kernels.scalar import Scalar


@dataclass(frozen=True)
class LlvmTemplate:
    """Lines of LLVM IR with placeholders, which the printer fills in.

    {0} is the first argument with its type, and {v0} is the same without its type. {r} is a fresh
    name for the result, and {t} is the result's type.
    """

    lines: tuple[str, ...]


def pure(line: str, scalar: Scalar, lanes: int, *args: Expr) -> Expr:
    """Returns an expression for one instruction, which the printer may compute once and reuse."""
    return node(Kind.NATIVE, scalar, args, LlvmTemplate(("{r} = " + line,)), lanes=lanes)


def by_register(intrinsic: str, *args: Expr) -> Expr:
    """Calls a NEON intrinsic on vectors of one 32-bit type, one register at a time.

    LLVM does not split an intrinsic's wider vectors into registers by itself.
    """
    lanes = args[0].lanes
    if lanes > 4:
        halves = (range(lanes // 2), range(lanes // 2, lanes))
        parts = (by_register(intrinsic, *(shuffle(half, each) for each in args)) for half in halves)
        return shuffle(range(lanes), *parts)
    listed = ", ".join(f"{{{number}}}" for number in range(len(args)))
    return pure(f"call {{t}} @llvm.{intrinsic}({listed})", args[0].type, lanes, *args)


def rvv_fixed_point(instruction: str, a: Expr, b: Expr) -> Expr:
    """Applies a RISC-V fixed-point instruction to two vectors of int32, and rounds ties up.

    Such intrinsics take scalable vectors, whose length is counted in units of 64 bits of a
    register. A register has at least two, so half as many lanes for each unit hold the vector.
    """
    group = f"<vscale x {a.lanes // 2} x i32>"
    operands = f"{group} poison, {group} {{r}}.0, {group} {{r}}.1, i64 0, i64 {a.lanes}"
    lines = (
        *(
            f"{{r}}.{n} = call {group} @llvm.vector.insert({group} poison, {{{n}}}, i64 0)"
            for n in range(2)
        ),
        f"{{r}}.all = call {group} @llvm.riscv.{instruction}({operands})",
        f"{{r}} = call {{t}} @llvm.vector.extract({group} {{r}}.all, i64 0)",
    )
    return node(Kind.NATIVE, Scalar.INT32, (a, b), LlvmTemplate(lines))


def any_lane(condition: Expr) -> Expr:
    """Returns whether the condition holds in at least one lane."""
    return pure("call i1 @llvm.vector.reduce.or({0})", Scalar.BOOL, 1, condition)


def effect(scalar: Scalar, lines: tuple[str, ...], *args: Size) -> Expr:
    """Returns an expression that is never reused: each statement that evaluates it runs it."""
    return node(Kind.NATIVE, scalar, tuple(map(index, args)), LlvmTemplate(lines), mutable=True)


def atomic_load(address: Expr) -> Expr:
    return effect(Scalar.INDEX, ("{r} = load atomic i64, {0} seq_cst, align 8",), address)


def atomic_store(address: Expr, value: Size) -> Expr:
    """Stores with release order, so another thread that sees it also sees earlier writes.

    Later reads may still happen before it, unless a `fence` lies between.
    """
    return effect(Scalar.INDEX, ("store atomic {1}, {0} release, align 8",), address, value)


def fence() -> Expr:
    return effect(Scalar.INDEX, ("fence seq_cst",))


def atomic_add(address: Expr, value: Size) -> Expr:
    return effect(Scalar.INDEX, ("{r} = atomicrmw add {0}, {1} seq_cst",), address, value)


def atomic_swap(address: Expr, value: Size) -> Expr:
    return effect(Scalar.INDEX, ("{r} = atomicrmw xchg {0}, {1} seq_cst",), address, value)


def atomic_compare_swap(address: Expr, old: Size, new: Size) -> Expr:
    """Stores `new` if the word holds `old`, and returns whether it did."""
    lines = (
        "{r}.pair = cmpxchg {0}, {1}, {2} seq_cst seq_cst",
        "{r} = extractvalue {{i64, i1}} {r}.pair, 1",
    )
    return effect(Scalar.BOOL, lines, address, old, new)


def overflows(operation: str, a: Size, b: Size) -> Expr:
    """Returns whether "add" or "mul" of two signed 64-bit integers has no such result."""
    lines = (
        f"{{r}}.pair = call {{{{i64, i1}}}} @llvm.s{operation}.with.overflow({{0}}, {{1}})",
        "{r} = extractvalue {{i64, i1}} {r}.pair, 1",
    )
    return effect(Scalar.BOOL, lines, a, b)


def call(function: Expr, *args: Size) -> Expr:
    """Calls through a pointer, and drops any result."""
    return effect(Scalar.INDEX, (f"call void {{v0}}({c_arguments(args, 1)})",), function, *args)


def c_arguments(args: Sequence[Size], first: int = 0) -> str:
    """Returns a template for the arguments of a C function, numbered from `first`.

    C on RISC-V expects a 32-bit integer, even an unsigned one, to be sign-extended.
    """
    ints = (Scalar.INT32, Scalar.UINT32)
    return ", ".join(
        f"i32 signext {{v{number}}}" if index(each).type in ints else f"{{{number}}}"
        for number, each in enumerate(args, first)
    )


def stack_words(count: int) -> Expr:
    """Allocates 64-bit words on the stack. Evaluate it outside any loop, or the stack grows."""
    return effect(Scalar.POINTER, (f"{{r}} = alloca [{count} x i64], align 64",))


def spin_hint(architecture: str) -> Expr:
    """Tells the core that this is a spin loop."""
    return effect(Scalar.INDEX, (f"call void @llvm.{ARCHITECTURES[architecture].spin_hint}",))


def opaque(pointer: Expr) -> Expr:
    """Returns the same pointer, but hides that from LLVM, so that it cannot merge loads."""
    return effect(
        Scalar.POINTER, ('{r} = call ptr asm "", "=r,0"({0}) nounwind memory(none)',), pointer
    )


def prefetch(address: Expr) -> Expr:
    """Prefetches a line into the second-level cache. The address need not be valid."""
    return effect(Scalar.INDEX, ("call void @llvm.prefetch({0}, i32 0, i32 2, i32 1)",), address)
