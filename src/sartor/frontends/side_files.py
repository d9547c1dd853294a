"""Reads the files beside a model, and notes which, since they are part of its content."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from sartor.ops.base import require
from sartor.support.errors import ModelError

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


def read_side_file(
    folder: Path | None, location: str, offset: int, length: int, what: str
) -> bytes:
    """A range of a file's bytes. `folder` is the model's, or None if the model came as bytes."""
    where = f"{what} is stored in {location!r}"
    if folder is None:
        raise ModelError(f"{where}, so the model must be loaded by its path")
    try:
        if (path := within(folder, location)) is None:
            raise ModelError(f"{where}, which lies outside the model's folder")
        require(path.is_file(), f"{where}, but there is no such file beside the model")
        require(0 <= offset <= path.stat().st_size - length, f"{where}, which is too short for it")
        if (found := _opened.get()) is not None:
            found.add(location)
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(length)
    except (OSError, ValueError) as error:
        raise ModelError(f"{where}, which cannot be read: {error}") from None
