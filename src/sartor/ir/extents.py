"""Sizes that follow an open dimension of a model's inputs.

A specialised graph has concrete shapes, yet its kernels should serve the next shapes too. So a
size that depends on an open dimension is an `Open`: an int that also carries a *probe*, the value
that it would have for another, arbitrary size of that dimension. Arithmetic works on both. Where
the two come out equal the dependence has cancelled, and the result is a plain int again.

Kernels take open sizes as arguments and plain ones as constants. Results never depend on probes:
a size that loses its probe only costs a compilation when it changes.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

Shape = tuple[int, ...]


def _on_both(function: Callable[[int, int], int], reflected: bool = False) -> Any:
    def method(self: Open, other: object) -> Any:
        if not isinstance(other, int):
            return NotImplemented
        left, right = (other, self) if reflected else (self, other)
        value = function(int(left), int(right))
        try:
            return extent(value, function(probe(left), probe(right)))
        except ZeroDivisionError:
            return value

    return method


class Open(int):
    """A size that may differ in the next run."""

    probe: int

    def __new__(cls, value: int, probe: int) -> Open:
        self = super().__new__(cls, value)
        self.probe = probe
        return self

    def __getnewargs__(self) -> Any:
        return int(self), self.probe

    def __neg__(self) -> int:
        return Open(-int(self), -self.probe)

    __add__ = __radd__ = _on_both(operator.add)
    __mul__ = __rmul__ = _on_both(operator.mul)
    __sub__, __rsub__ = _on_both(operator.sub), _on_both(operator.sub, reflected=True)
    __mod__, __rmod__ = _on_both(operator.mod), _on_both(operator.mod, reflected=True)
    __floordiv__ = _on_both(operator.floordiv)
    __rfloordiv__ = _on_both(operator.floordiv, reflected=True)


def extent(value: int, probe: int) -> int:
    """Returns an open size, or a plain int if the value equals the probe."""
    return value if value == probe else Open(value, probe)


def probe(size: int) -> int:
    """Returns an open size's probe. A plain size is its own probe."""
    return size.probe if isinstance(size, Open) else size


def open_dimension(size: int, ordinal: int) -> int:
    """The model's `ordinal`-th distinct open dimension, at this size.

    Probes are multiples of 64, so that the halvings and doublings of an image pyramid stay exact.
    """
    return Open(size, 64 * (101 + 6 * ordinal))


def is_one(size: object) -> bool:
    """Whether `size` is 1 in this run and in every other."""
    return type(size) is int and size == 1


def always_equal(a: Shape, b: Shape) -> bool:
    """Whether these sizes are equal for every size of the open dimensions, and not by chance.

    A choice that holds for some sizes only makes a model compile again when it meets the others.
    """
    return a == b and tuple(map(probe, a)) == tuple(map(probe, b))


def ceil_div(numerator: int, denominator: int) -> int:
    return (numerator + denominator - 1) // denominator
