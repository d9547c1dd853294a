"""Writes a static library, in the `ar` format of System V and GNU."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import BinaryIO

_MAGIC = b"!<arch>\n"
_HEADER_BYTES = 60


@dataclass(frozen=True)
class Member:
    name: str  # of at most 15 characters
    symbols: Sequence[str]  # that it defines for others
    contents: bytes | bytearray


def write_archive(file: BinaryIO, members: Sequence[Member]) -> None:
    """The first member, named "/", is the index in which a linker looks symbols up."""
    names = b"".join(x.encode() + b"\0" for each in members for x in each.symbols)
    count = sum(len(each.symbols) for each in members)
    sizes = [4 * (1 + count) + len(names), *(len(each.contents) for each in members)]
    _, *starts = itertools.accumulate(
        (_HEADER_BYTES + x + x % 2 for x in sizes), initial=len(_MAGIC)
    )
    offsets = (start for each, start in zip(members, starts, strict=False) for _ in each.symbols)
    index = Member("", (), struct.pack(f">{1 + count}I", count, *offsets) + names)

    file.write(_MAGIC)
    for each in (index, *members):
        # The time, the owner and the group are 0, so that the same model gives the same file.
        header = f"{each.name + '/':16}{0:<12}{0:<6}{0:<6}{644:<8}{len(each.contents):<10}`\n"
        file.writelines([header.encode(), each.contents, b"\n" * (len(each.contents) % 2)])
