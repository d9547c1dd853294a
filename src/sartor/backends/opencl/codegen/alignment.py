"""Works out the alignment of a kernel's addresses, so that the printer can use wide loads."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable

from sartor.ir.symbolic import Form, SymDim
from sartor.kernels.expr import Expr, Kind, linear
from sartor.kernels.scalar import Scalar

MAX_LOAD_BYTES = 16  # the widest load that a GPU's work-item can make


def is_aligned(offset: int) -> bool:
    """Returns whether an offset in bytes is a multiple of `MAX_LOAD_BYTES` in every run."""
    return _known_factor(offset) % MAX_LOAD_BYTES == 0


@functools.lru_cache(maxsize=4096, typed=True)  # an arena's offsets are built on one another
def _known_factor(size: int) -> int:
    """Returns a number that divides `size`, whatever values its symbols have."""
    if not isinstance(size, SymDim):
        return size
    if size.form is Form.POLYNOMIAL:
        return math.gcd(*(math.prod(map(_known_factor, atoms), start=n) for atoms, n in size.terms))
    if size.form in (Form.MINIMUM, Form.MAXIMUM, Form.REMAINDER):
        return math.gcd(*map(_known_factor, size.operands))
    if size.form is Form.QUOTIENT and not isinstance(divisor := size.operands[1], SymDim):
        whole, rest = divmod(_known_factor(size.operands[0]), divisor)
        return 1 if rest else int(whole)
    return 1


class Alignments:
    """Tracks a power of two that is known to divide each pointer and index of one kernel."""

    def __init__(self, aligned_pointers: Iterable[Expr]) -> None:
        self._known = dict.fromkeys(aligned_pointers, MAX_LOAD_BYTES)

    def define(self, name: Expr, *values: Expr) -> None:
        """Records that `name` is always a sum of multiples of these values."""
        if name.type is Scalar.INDEX and not name.mutable:
            self._known[name] = math.gcd(*map(self._divisor, values))

    def of(self, pointer: Expr, element: Scalar, at: Expr) -> int:
        """Returns the known alignment of element `at`, in bytes and at most `MAX_LOAD_BYTES`."""
        return math.gcd(self._divisor(pointer), self._divisor(at) * element.size)

    def _divisor(self, value: Expr) -> int:
        if value not in self._known:
            self._known[value] = math.gcd(self._derived(value), MAX_LOAD_BYTES)
        return self._known[value]

    def _derived(self, value: Expr) -> int:
        match value.kind:
            case Kind.SUM:
                terms, constant = linear(value)
                return math.gcd(constant, *(self._divisor(t) * n for t, n in terms.items()))
            case Kind.MUL:
                return math.prod(map(self._divisor, value.args))
            case Kind.MIN | Kind.MAX | Kind.ADVANCE | Kind.REM | Kind.SELECT:
                return math.gcd(*map(self._divisor, value.args[-2:]))
        return 1
