"""Finds the symbols in operators, types and graphs, and puts numbers in their places."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, TypeVar

from sartor.ir.constant import Constant
from sartor.ir.symbolic import SymDim, value_of
from sartor.ir.types import Quantization

T = TypeVar("T")


@functools.cache
def _field_names(kind: type) -> tuple[str, ...]:
    """Returns the fields of a dataclass that may hold sizes."""
    if not dataclasses.is_dataclass(kind) or kind in (Constant, Quantization):
        return ()
    return tuple(field.name for field in dataclasses.fields(kind) if field.init)


def symbols_in(*things: object) -> set[SymDim]:
    """Returns the symbols of all sizes in nested tuples, lists and dataclasses.

    Any other object that holds sizes has a `symbols` attribute, as a graph does.
    """
    found: set[SymDim] = set()
    pending: list[Any] = list(things)
    while pending:
        kind: Any = type(each := pending.pop())
        if kind is int or kind is float:
            continue
        if isinstance(each, tuple | list):
            pending += each
        elif (own := getattr(each, "symbols", None)) is not None:
            found |= own
        else:
            pending += [getattr(each, name) for name in _field_names(kind)]
    return found


def substituted(thing: T, values: dict[SymDim, int]) -> T:
    """Returns `thing` with each size worked out from the `values` of its symbols.

    It goes through what `symbols_in` does. Another object needs a `substituted` method for that.
    """
    given: Any = thing
    kind: Any = type(given)
    if kind is SymDim:
        given = value_of(given, values)
    elif kind is tuple or kind is list:
        parts = [substituted(each, values) for each in given]
        if any(new is not old for new, old in zip(parts, given, strict=True)):
            given = kind(parts)
    elif hasattr(given, "substituted"):
        given = given.substituted(values)
    elif names := _field_names(kind):
        fields = {name: substituted(getattr(given, name), values) for name in names}
        if any(new is not getattr(given, name) for name, new in fields.items()):
            given = dataclasses.replace(given, **fields)
    return given  # type: ignore[no-any-return]
