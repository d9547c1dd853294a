"""Reads external data: weights that a model keeps in files beside its own ("side files").

Those files are part of the model's content, so this module also records which were read, and
computes the digests by which the program cache and pickles notice a change.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from sartor.ops.base import require
from sartor.support.errors import ModelError

# A file's inode, size and time. It changes when the file is written, replaced or removed.
Stamp = tuple[int, int, int] | None

_SHARED_BLOBS_MARKER = ".huggingface-shared-blobs"

_opened: ContextVar[dict[str, Stamp] | None] = ContextVar("side_files", default=None)


@contextmanager
def collecting_side_files() -> Iterator[dict[str, Stamp]]:
    """Collects each side file that is read within the block, with its stamp at the first read."""
    found: dict[str, Stamp] = {}
    token = _opened.set(found)
    try:
        yield found
    finally:
        _opened.reset(token)


def within(folder: Path, location: str) -> Path | None:
    """Resolves a side file's path, or returns None if it leads out of the model's folder.

    The one exception is a link in a snapshot of the Hugging Face cache, which may lead to its blob.
    """
    folder = Path(os.path.realpath(folder))
    entry = folder / location
    path = Path(os.path.realpath(entry))
    if path.is_relative_to(folder):
        return path
    is_link_in_folder = (
        Path(os.path.realpath(entry.parent)).is_relative_to(folder) and entry.is_symlink()
    )
    return path if is_link_in_folder and _is_blob_of_snapshot(path, folder) else None


def _is_blob_of_snapshot(path: Path, folder: Path) -> bool:
    """Whether `folder` is in a snapshot of the Hugging Face cache that may link to `path`.

    The files of CACHE/REPOSITORY/snapshots/REVISION are links into CACHE/REPOSITORY/blobs. Those
    may in turn be links into CACHE/blobs/PREFIX, a marked store that the repositories share.
    """
    for repository in (each.parent for each in folder.parents if each.name == "snapshots"):
        shared = repository.parent / "blobs"
        if path.parent == repository / "blobs":
            return True
        if path.parent.parent == shared and (shared / _SHARED_BLOBS_MARKER).is_file():
            return True
    return False


def stamp(path: Path) -> Stamp:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def digests(folder: Path | None, locations: Iterable[str]) -> dict[str, str | None]:
    """Returns the SHA-256 of each side file, or None for one that a model could not read."""
    return {each: _digest(folder, each) if folder else None for each in sorted(locations)}


def _digest(folder: Path, location: str) -> str | None:
    try:
        if (path := within(folder, location)) is None or not path.is_file():
            return None
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return None


def read_side_file(
    folder: Path | None, location: str, offset: int, length: int, what: str
) -> bytes:
    """Reads `length` bytes at `offset` of a side file. `what` names the tensor in errors.

    `folder` is the model's folder, or None if the model was given as bytes.
    """
    where = f"{what} is stored in {location!r}"
    if folder is None:
        raise ModelError(f"{where}, so the model must be loaded by its path")
    try:
        if (path := within(folder, location)) is None:
            raise ModelError(f"{where}, which lies outside the model's folder")
        require(path.is_file(), f"{where}, but there is no such file beside the model")
        require(0 <= offset <= path.stat().st_size - length, f"{where}, which is too short for it")
        if (found := _opened.get()) is not None and location not in found:
            found[location] = stamp(path)
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(length)
    except (OSError, ValueError) as error:
        raise ModelError(f"{where}, which cannot be read: {error}") from None
