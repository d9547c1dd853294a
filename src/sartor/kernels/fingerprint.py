"""Hashes a kernel's generalised form in a way that is the same in every process."""

from __future__ import annotations

import dataclasses
import hashlib
from typing import Any

from sartor.kernels.expr import Expr


def fingerprint(form: object) -> str:
    """Returns a SHA-256 digest of nested dataclasses, tuples and expressions.

    Fields that `repr` leaves out do not count.
    """
    numbers: dict[Expr, int] = {}
    nodes: list[object] = []

    def visit(part: Any) -> object:
        if isinstance(part, Expr):
            if part not in numbers:
                args = [visit(each) for each in part.args]
                nodes.append((part.kind, part.type, part.lanes, part.mutable, part.payload, args))
                numbers[part] = len(numbers)
            return {"node": numbers[part]}
        if isinstance(part, tuple):
            return [visit(each) for each in part]
        if dataclasses.is_dataclass(part):
            shown = [field.name for field in dataclasses.fields(part) if field.repr]
            return type(part).__name__, [visit(getattr(part, name)) for name in shown]
        return part

    return hashlib.sha256(repr((visit(form), nodes)).encode()).hexdigest()
