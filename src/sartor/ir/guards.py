"""Guards: the conditions on symbolic sizes under which a graph or a program is right.

Code that branches on a symbolic size follows the size's example value, and the condition that it
relied on is recorded here. A run checks the guards before any kernel uses those sizes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum
from typing import Any


class Relation(Enum):
    """What a guard says about its size."""

    ZERO = "== 0"
    NONZERO = "!= 0"
    NONNEGATIVE = ">= 0"


class Guards:
    """The guards of one graph. Those of a branch or a loop's body hold only where it runs."""

    def __init__(self, parent: Guards | None = None) -> None:
        self._parent = parent
        self._conditions: dict[tuple[Any, Relation], None] = {}
        # The sizes that were turned into plain numbers, and so may have only their example values.
        self.pinned: list[Any] = []
        # The guards of the outermost graph and all its subgraphs, in the order of their recording.
        self.anywhere: dict[tuple[Any, Relation], None] = {} if parent is None else parent.anywhere
        self.chose_branch = False  # whether the examples decided which subgraph was imported

    def __iter__(self) -> Iterator[tuple[Any, Relation]]:
        return iter(self._conditions)

    def __contains__(self, condition: tuple[Any, Relation]) -> bool:
        scope: Guards | None = self
        while scope is not None and condition not in scope._conditions:
            scope = scope._parent
        return scope is not None

    def add(self, size: Any, relation: Relation) -> None:
        if (size, relation) not in self:
            self._conditions[size, relation] = self.anywhere[size, relation] = None

    def update(self, other: Guards) -> None:
        for size, relation in other:
            self.add(size, relation)
        self.pinned += other.pinned


_current: ContextVar[Guards | None] = ContextVar("guards", default=None)


def current() -> Guards | None:
    """Returns the guards that are being recorded, if any are."""
    return _current.get()


@contextmanager
def recording(guards: Guards | None) -> Iterator[None]:
    """Adds to `guards` whatever the code inside assumes. With None, nothing is recorded."""
    token = _current.set(guards)
    try:
        yield
    finally:
        _current.reset(token)


def implied(test: Callable[[], object]) -> bool:
    """Returns whether `test` is true in every run that passes the guards so far. It adds no guard.

    An optimisation asks this, so that it does not follow sizes which are equal only by chance.
    """
    token = _current.set(needed := Guards(current()))
    needed.anywhere = {}
    try:
        return bool(test()) and not needed._conditions
    finally:
        _current.reset(token)
