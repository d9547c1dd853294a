"""Maps files into memory through libc, since Python's `mmap` keeps a descriptor open for each."""

from __future__ import annotations

import ctypes
import functools
import io
import mmap
import os
import weakref
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

_PIECE_BYTES = 4 * 2**20
_FAILED = ctypes.c_void_p(-1).value


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    region: list[Any] = [ctypes.c_void_p, ctypes.c_size_t]
    number = ctypes.c_int
    libc.mmap.argtypes = [*region, number, number, number, ctypes.c_long]
    libc.mmap.restype = ctypes.c_void_p
    libc.munmap.argtypes, libc.madvise.argtypes = region, [*region, number]
    return libc


def mapped(file: BinaryIO | io.FileIO, size: int, offset: int = 0) -> memoryview:
    """Maps a file read-only. The mapping outlives the file, and ends with the last view of it."""
    if os.name != "posix":
        return memoryview(mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ, offset=offset))
    address = _libc().mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), offset)
    if address == _FAILED:
        raise OSError(ctypes.get_errno(), "cannot map the file")
    # Not a ctypes array, since each length of those is a class that only a collection frees.
    region = _Region(address, size)
    weakref.finalize(region, _libc().munmap, address, size).atexit = False
    return np.asarray(region).data


def paged_through(view: memoryview) -> Iterator[memoryview]:
    """Yields the pieces of a view that starts a mapping, and releases each one's pages afterwards.

    So reading all of a large file takes little memory. The pages come back when they are read.
    """
    address = np.frombuffer(view, np.uint8).ctypes.data
    for start in range(0, len(view), _PIECE_BYTES):
        yield (piece := view[start : start + _PIECE_BYTES])
        if os.name == "posix":
            _libc().madvise(address + start, len(piece), mmap.MADV_DONTNEED)


class _Region:
    """Exposes a range of addresses to NumPy as read-only bytes."""

    def __init__(self, address: int, size: int) -> None:
        self.__array_interface__ = {
            "data": (address, True),
            "shape": (size,),
            "typestr": "|u1",
            "version": 3,
        }
