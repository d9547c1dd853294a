"""The disk cache, which maps keys to bytes.

An entry is a file that ends in a checksum of its key and contents. One that is damaged, or that
another user could have written, counts as missing. An entry appears by a rename and is never
modified, so processes need no locks, and a memory mapping stays valid after the file is evicted. No
disk error is raised from here: what cannot be read or written costs only time.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import stat
import sys
import time
import warnings
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from sartor.support import mapped_files
from sartor.support.errors import InputError

DEFAULT_LIMIT = 2 * 2**30
_OFF = ("off", "0", "no", "none", "false")
_UNITS = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}
_ENTRY = re.compile(r"[a-z]+-[0-9a-f]{40}(\.[0-9a-f]+\.part)?")
_CHECKSUM_BYTES = 4
MAPPED_FROM = 2**20  # entries of this many bytes are memory-mapped, and smaller ones are read
_ABANDONED_AFTER = 3600  # seconds, for a partial entry whose writer was killed
# Trimming frees this share of the limit. A process also measures the folder again after it has
# written that much.
_SLACK = 1 / 16

# For each folder, its size when this process last measured it, and the bytes written since.
_sizes: dict[Path, tuple[int, int]] = {}


def key(kind: str, *parts: object) -> str:
    """Returns an entry's key, which hashes the `repr` of `parts` and Sartor's own source code.

    `kind` is one lower-case word, and starts the file's name.
    """
    digest = hashlib.sha256(_own_code())
    digest.update(repr(parts).encode(errors="backslashreplace"))
    return f"{kind}-{digest.hexdigest()[:40]}"


@functools.cache
def _own_code() -> bytes:
    """Hashes Sartor's source by content, so that a cache stays valid when both are copied."""
    digest = hashlib.sha256(f"{sys.implementation.cache_tag} {np.__version__}".encode())
    package = Path(__file__).parents[1]
    for path in sorted(package.rglob("*.py")) or sorted(package.rglob("*.pyc")):
        digest.update(path.read_bytes())
    return digest.digest()


@dataclass(frozen=True)
class Entry:
    """One file of the cache, as `Cache.entries` lists it."""

    path: Path
    kind: str
    nbytes: int
    used: float  # when it was last used, in seconds since the epoch


@dataclass(frozen=True)
class Cache:
    """A folder of entries with a limit in bytes. With no folder, the cache is switched off."""

    folder: Path | None
    limit: int = DEFAULT_LIMIT
    mode: int = 0o755  # of the folder, if it has to be made

    def read(self, key: str) -> memoryview | None:
        """Returns an entry's contents, read-only, or None if it is missing or damaged.

        A large entry is memory-mapped, and takes memory only as it is used.
        """
        if not self.is_usable():
            return None
        assert self.folder is not None
        try:
            with open(self.folder / key, "rb", opener=_open_nonblocking) as file:
                status = os.fstat(file.fileno())
                if not stat.S_ISREG(status.st_mode) or not _is_trusted(status):
                    return None
                is_mapped = status.st_size >= MAPPED_FROM
                whole = mapped_files.mapped(file, status.st_size) if is_mapped else file.read()
        except (OSError, ValueError):
            return None
        contents = memoryview(whole)[:-_CHECKSUM_BYTES]
        if whole[-_CHECKSUM_BYTES:] != _checksum(key, [contents]):
            return None
        if is_mapped:
            mapped_files.page_out(contents)
        with contextlib.suppress(OSError):
            os.utime(self.folder / key)
        return contents

    def write(self, key: str, chunks: Iterable[Any]) -> bool:
        """Writes these buffers, one after the other, as an entry. Returns whether it worked."""
        views = [memoryview(chunk) for chunk in chunks]
        nbytes = sum(view.nbytes for view in views) + _CHECKSUM_BYTES
        if self.folder is None or nbytes > self.limit:
            return False
        partial = self.folder / f"{key}.{os.urandom(6).hex()}.part"
        try:
            self.folder.mkdir(self.mode, parents=True, exist_ok=True)
            if not self.is_usable():
                return False
            if nbytes >= MAPPED_FROM and _free_bytes(self.folder) < nbytes:
                return False  # a write that is bound to fail would first fill the disk
            with open(partial, "xb", opener=functools.partial(os.open, mode=0o644)) as file:
                file.writelines([*views, _checksum(key, views)])
            partial.replace(self.folder / key)
        except OSError:
            return False
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()
        seen, written = _sizes.get(self.folder, (self.limit, 0))
        _sizes[self.folder] = seen, (written := written + nbytes)
        if seen + written > self.limit or written > self.limit * _SLACK:
            self.trim()
        return True

    def is_writable(self) -> bool:
        trial = key("trial")
        if is_written := self.write(trial, []):
            assert self.folder is not None
            (self.folder / trial).unlink(missing_ok=True)
        return is_written

    def is_usable(self) -> bool:
        """Whether the folder is there, and only this user and root can write to it."""
        try:
            if self.folder is None:
                return False
            if _is_trusted(self.folder.stat()):
                return True
        except OSError:
            return False
        message = f"the cache in {self.folder} is not used, because other users can write to it"
        warnings.warn(message, stacklevel=1)
        return False

    def entries(self) -> list[Entry]:
        """Lists the entries, least recently used first. Other files in the folder are left out."""
        if self.folder is None:
            return []
        return [
            Entry(self.folder / name, name.partition("-")[0], nbytes, used)
            for used, name, nbytes in _listed(self.folder)
            if _is_entry(self.folder / name)
        ]

    def trim(self, limit: int | None = None) -> None:
        """Evicts the least recently used entries if the cache is over the limit.

        It also removes abandoned partial files. A limit of 0 empties the cache.
        """
        if self.folder is None:
            return
        listed, room = _listed(self.folder), self.limit if limit is None else limit
        total = sum(nbytes for _, _, nbytes in listed)
        wanted, abandoned = room * (1 - _SLACK * (total > room)), time.time() - _ABANDONED_AFTER
        for used, name, nbytes in listed:
            is_over = total > (room if name == listed[-1][1] else wanted)
            if is_over or not room or (used < abandoned and name.endswith(".part")):
                with contextlib.suppress(OSError):
                    if _is_entry(self.folder / name):
                        (self.folder / name).unlink(missing_ok=True)
                    total -= nbytes
        _sizes[self.folder] = total, 0


def _is_entry(path: Path) -> bool:
    """Whether the cache wrote this file.

    A user's file may be named by a word and a Git commit too, so the checksum decides.
    """
    if path.name.endswith(".part"):
        return True
    try:
        with open(path, "rb", opener=_open_nonblocking) as file:
            sizes = range(os.fstat(file.fileno()).st_size - _CHECKSUM_BYTES, 0, -MAPPED_FROM)
            chunks = (memoryview(file.read(min(left, MAPPED_FROM))) for left in sizes)
            return _checksum(path.name, chunks) == file.read()
    except OSError:
        return False


def _listed(folder: Path) -> list[tuple[float, str, int]]:
    """Returns the time of last use, the name and the size of each file named like an entry."""
    found = []
    with contextlib.suppress(OSError), os.scandir(folder) as files:
        for file in files:
            if _ENTRY.fullmatch(file.name):
                try:
                    status = file.stat(follow_symlinks=False)
                except OSError:
                    continue
                if stat.S_ISREG(status.st_mode):
                    found.append((status.st_mtime, file.name, status.st_size))
    return sorted(found)


def current() -> Cache:
    """Returns the cache that SARTOR_CACHE and SARTOR_CACHE_SIZE select at this moment."""
    place = os.environ.get("SARTOR_CACHE", "").strip()
    if place.lower() in _OFF:
        return Cache(None)
    limit = _size(os.environ.get("SARTOR_CACHE_SIZE", ""))
    if place:
        return Cache(Path(os.path.expanduser(place)).absolute(), limit)  # noqa: PTH111 - no error
    import platformdirs

    return Cache(platformdirs.user_cache_path("sartor", appauthor=False), limit, 0o700)


def _size(text: str) -> int:
    if not text.strip():
        return DEFAULT_LIMIT
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt]?)(?:i?b)?", text.strip().lower())):
        raise InputError(f"SARTOR_CACHE_SIZE must be a size such as 500M or 2G, not {text!r}")
    return int(float(match[1]) * _UNITS[match[2]])


def _free_bytes(folder: Path) -> int:
    import shutil  # imported here, since a warm start does not need it

    return shutil.disk_usage(folder).free


def _open_nonblocking(path: str, flags: int) -> int:
    """Opens a file without blocking, in case it is a named pipe."""
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0))


def _is_trusted(status: os.stat_result) -> bool:
    """Whether this user or root owns the file, and nobody else can write to it."""
    if os.name != "posix":
        return True
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _checksum(key: str, views: Iterable[memoryview]) -> bytes:
    value = zlib.crc32(key.encode())
    for view in views:
        value = zlib.crc32(view, value)
    return value.to_bytes(_CHECKSUM_BYTES, "little")
