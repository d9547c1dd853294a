"""Sums up the entries of the disk cache, and clears it."""

from dataclasses import dataclass

from sartor import InputError
from sartor.support import cache


@dataclass
class Usage:
    """The room that the entries of one kind take."""

    entries: int = 0
    bytes: int = 0


@dataclass(frozen=True)
class CacheReport:
    """What the cache holds. The field names are the keys of `sartor cache --json`."""

    folder: str | None  # None if the cache is turned off
    bytes: int
    limit: int
    kinds: dict[str, Usage]


def clear() -> None:
    """Removes every entry, and raises an error if any is left."""
    disk_cache = cache.current()
    disk_cache.trim(0)
    if left := disk_cache.entries():
        raise InputError(f"{len(left)} entries cannot be removed from {disk_cache.folder}")


def summarise() -> CacheReport:
    disk_cache = cache.current()
    kinds: dict[str, Usage] = {}
    for entry in disk_cache.entries():
        usage = kinds.setdefault(entry.kind, Usage())
        usage.entries += 1
        usage.bytes += entry.nbytes
    disk_cache.is_usable()  # called for its warning about a folder that is not trusted
    folder = None if disk_cache.folder is None else str(disk_cache.folder)
    return CacheReport(folder, sum(each.bytes for each in kinds.values()), disk_cache.limit, kinds)
