"""Writes a model's names in C, so that no name can end the string or the comment that it is in."""

from __future__ import annotations

import re

# These could end a string, begin or end a comment, or make a trigraph.
_SPECIAL = re.compile(r'["\\]|(?<=\*)/|/(?=\*)|(?<=\?)\?')


def c_string(text: str) -> str:
    """Returns a string literal, which is also safe inside a comment."""
    special = {each.start() for each in _SPECIAL.finditer(text)}
    spelt = (
        each if each.isprintable() and at not in special else _octal(each)
        for at, each in enumerate(text)
    )
    return f'"{"".join(spelt)}"'


def in_comment(text: str) -> str:
    """Makes printable text, such as a sentence with quoted names, safe inside a comment."""
    return re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", text)


def _octal(character: str) -> str:
    return "".join(f"\\{byte:03o}" for byte in character.encode(errors="replace"))
