"""Notes which files beside a model its reader opens, since they are part of its content."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

_opened: ContextVar[set[str] | None] = ContextVar("side_files", default=None)


@contextmanager
def collecting_side_files() -> Iterator[set[str]]:
    found: set[str] = set()
    token = _opened.set(found)
    try:
        yield found
    finally:
        _opened.reset(token)


def within(folder: Path, location: str) -> Path | None:
    """The file's real path, or None if that leads out of the folder."""
    path = Path(os.path.realpath(folder / location))
    return path if path.is_relative_to(os.path.realpath(folder)) else None


def note_side_file(location: str) -> None:
    """`location` is relative to the model's folder."""
    if (found := _opened.get()) is not None:
        found.add(location)
