"""Interval analysis: finds the range of a float from its expression alone."""

from __future__ import annotations

import functools
import math

from sartor.kernels.expr import Expr, Kind, known

UNBOUNDED = (-math.inf, math.inf)  # which includes NaN
_LARGEST = 2.0**127
_SLACK = 1 + 2.0**-22  # for the rounding of one operation


def bounds(value: Expr) -> tuple[float, float]:
    """Returns finite numbers between which `value` always lies, or else `UNBOUNDED`."""

    @functools.cache
    def visit(each: Expr) -> tuple[float, float]:
        if (number := known(each)) is not None:
            ends = [number]
        elif not each.type.is_float:
            ends = _integer_ends(each)
        elif each.kind in (Kind.CAST, Kind.SELECT):
            ends = [end for arg in each.args[each.kind is Kind.SELECT :] for end in visit(arg)]
        elif each.kind in (Kind.ADD, Kind.SUB, Kind.MUL, Kind.MIN, Kind.MAX):
            left, right = map(visit, each.args)
            if UNBOUNDED in (left, right):
                return UNBOUNDED
            ends = [_combined(each.kind, a, b) for a in left for b in right]
            ends += [end * slack for end in ends for slack in (_SLACK, 1 / _SLACK)]
        else:
            return UNBOUNDED
        return (min(ends), max(ends)) if all(abs(end) < _LARGEST for end in ends) else UNBOUNDED

    return visit(value)


def _integer_ends(value: Expr) -> list[float]:
    """Returns the lowest and highest values of an integer expression.

    It looks through casts of integers and the subtraction of a constant, such as a zero point,
    where those cannot wrap. Anything else has the whole range of its type.
    """
    whole = [value.type.lowest, value.type.highest]
    if value.kind is Kind.CAST and not value.args[0].type.is_float:
        ends = _integer_ends(value.args[0])
    elif value.kind is Kind.SUB and (number := known(value.args[1])) is not None:
        ends = [end - number for end in _integer_ends(value.args[0])]
    else:
        return whole
    return ends if whole[0] <= ends[0] and ends[1] <= whole[1] else whole


def _combined(kind: Kind, a: float, b: float) -> float:
    results = {Kind.ADD: a + b, Kind.SUB: a - b, Kind.MUL: a * b, Kind.MIN: min(a, b)}
    return results.get(kind, max(a, b))
