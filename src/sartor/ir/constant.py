"""Tensors that are known before a run."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np

from sartor.ir.types import Array

SMALL = 64  # elements
_DEEPEST = 24  # recipes within recipes, which are evaluated and compared by recursion


@dataclass(frozen=True)
class Constant:
    """An array, or a recipe for one. Constants that compare equal hold the same array.

    Folding and packing make recipes. A back end stores the final arrays under their recipes, so a
    second specialisation finds them without touching a weight, and the steps between are not kept.
    """

    key: Hashable
    _make: Callable[..., Array] = field(compare=False, repr=False)
    _arguments: tuple[Hashable, ...] = field(default=(), compare=False, repr=False)
    _depth: int = field(default=0, compare=False, repr=False)
    _has_placeholder: bool = field(default=False, compare=False, repr=False)

    @staticmethod
    def of(array: Array) -> Constant:
        """A small array is known by its contents, a large one by this very object."""
        small = array.size <= SMALL
        key = (array.dtype, array.shape, array.tobytes()) if small else object()
        return Constant(key, lambda: array)

    @staticmethod
    def derived(function: Callable[..., Array], *arguments: Hashable) -> Constant:
        """`function(*arguments)`, with each Constant among them replaced by its array.

        `function` must be pure and the same object every time: no lambda and no closure. The end of
        a long chain of recipes is worked out at once.
        """
        keys = tuple(each.key if isinstance(each, Constant) else each for each in arguments)
        parts = [each for each in arguments if isinstance(each, Constant)]
        depth = 1 + max([each._depth for each in parts], default=0)
        waits = any(each._has_placeholder for each in parts)
        made = Constant(_Recipe(function, keys), function, arguments, depth, waits)
        return made if waits or depth <= _DEEPEST else Constant.of(made.array())

    @staticmethod
    def placeholder(number: int) -> Constant:
        """Has no contents. Recipes can be made of it, and `filled` with a real constant later."""
        return Constant(number, _no_contents, _has_placeholder=True)

    def filled(self, constants: Sequence[Constant | None]) -> Constant:
        """With each placeholder in it replaced by the constant of that number."""
        if self._make is _no_contents:
            found = constants[cast(int, self.key)]
            assert found is not None
            return found
        if not self._has_placeholder:
            return self
        arguments = (x.filled(constants) if isinstance(x, Constant) else x for x in self._arguments)
        return Constant.derived(self._make, *arguments)

    def __reduce__(self) -> Any:
        return Constant.of, (self.array(),)

    def array(self) -> Array:
        """The contents, which a recipe works out anew at each call. Do not write to them."""
        return self._evaluate({})

    def _evaluate(self, done: dict[Constant, Array]) -> Array:
        if self not in done:
            arguments = [
                each._evaluate(done) if isinstance(each, Constant) else each
                for each in self._arguments
            ]
            with np.errstate(all="ignore"):
                done[self] = np.asarray(self._make(*arguments))
        return done[self]


def _no_contents() -> Array:
    raise AssertionError("a placeholder was read")


class _Recipe:
    """A key that hashes once, however deep its ingredients go."""

    def __init__(self, function: Callable[..., Array], keys: tuple[Hashable, ...]) -> None:
        self._parts = (function, keys)
        self._hash = hash(self._parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        """Equal ones share their parts from then on, or one that is used twice would cost twice."""
        if not isinstance(other, _Recipe):
            return False
        if self._parts is not other._parts:
            if self._hash != other._hash or self._parts != other._parts:
                return False
            other._parts = self._parts
        return True
