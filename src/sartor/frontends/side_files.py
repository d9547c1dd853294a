"""Notes which files beside a model its reader opens, since they are part of its content."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_opened: ContextVar[set[str] | None] = ContextVar("side_files", default=None)


@contextmanager
def collecting_side_files() -> Iterator[set[str]]:
    found: set[str] = set()
    token = _opened.set(found)
    try:
        yield found
    finally:
        _opened.reset(token)


def note_side_file(location: str) -> None:
    """`location` is relative to the model's folder."""
    if (found := _opened.get()) is not None:
        found.add(location)
