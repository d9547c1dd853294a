"""Names for tensors that a file knows only by their indices."""

from __future__ import annotations

from collections.abc import Sequence


def unique_names(names: Sequence[str], first: Sequence[int]) -> list[str]:
    """A name that is empty or taken gets the tensor's index. Those in `first` have first pick."""
    unique, taken = list(names), {""}
    for index in dict.fromkeys((*first, *range(len(names)))):
        while unique[index] in taken:
            unique[index] += f"#{index}"
        taken.add(unique[index])
    return unique


def text(string: bytes | None) -> str:
    """A flatbuffer's string, which may be absent, or not UTF-8."""
    return (string or b"").decode(errors="replace")
