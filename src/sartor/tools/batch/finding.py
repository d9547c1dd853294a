"""Finds the files of a batch."""

import hashlib
import os
import stat
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sartor import InputError
from sartor.tools.data import array_files

_CLUTTER = {"thumbs.db", "desktop.ini", "__macosx"}  # which file managers leave


@dataclass(frozen=True)
class Item:
    name: str  # its path within the folder
    path: Path
    stamp: Sequence[int] = ()  # its size and when it was modified, to tell whether it has changed
    inode: Sequence[int] = ()  # its inode and ctime, which copies and archives do not keep
    fault: str | None = None  # why it cannot be read

    def read(self) -> bytes:
        if self.fault is not None:
            raise InputError(f"cannot read {self.path}: {self.fault}")
        return array_files.read_bytes(self.path)

    def digest(self) -> str | None:
        """The SHA-256 of its content, or None if it cannot be read."""
        try:
            with self.path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        except OSError:
            return None


def find(folder: Path, leaving: Sequence[Path]) -> list[Item]:
    """In the order of their names, at any depth. Hidden files and those in `leaving` are left out.

    Links are followed, except to a folder that they lie in.
    """
    left_out = {_identity(each) for each in leaving} - {None}
    if not os.path.isdir(folder):  # noqa: PTH112 - Path.is_dir raises for some names
        raise InputError(f"{folder} is not a folder; `sartor run` takes single files")
    if _identity(folder) in left_out:
        raise InputError(f"the results need a folder of their own, such as {folder / 'results'}")
    items, pending = [], [(folder, left_out)]
    while pending:
        path, barred = pending.pop()
        name = path.relative_to(folder).as_posix()
        try:
            facts = path.stat()
            if (identity := (facts.st_dev, facts.st_ino)) in barred:
                continue
            if stat.S_ISDIR(facts.st_mode):
                within = barred | {identity}
                pending += [(each, within) for each in path.iterdir() if _is_shown(each.name)]
            elif stat.S_ISREG(facts.st_mode):
                stamp, inode = [facts.st_size, facts.st_mtime_ns], [facts.st_ino, facts.st_ctime_ns]
                items.append(Item(name, path, stamp, inode))
            else:  # to read a pipe might never end
                items.append(Item(name, path, fault="it is not a regular file"))
        except OSError as error:
            if path == folder:
                raise InputError(f"cannot read {folder}: {error.strerror}") from None
            items.append(Item(name, path, fault=error.strerror))
    if not items:
        raise InputError(f"{folder} has no files")
    return sorted(items, key=lambda each: each.name)


def _is_shown(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _CLUTTER


def _identity(path: Path) -> tuple[int, int] | None:
    try:
        facts = path.stat()
    except OSError:
        return None
    return facts.st_dev, facts.st_ino
