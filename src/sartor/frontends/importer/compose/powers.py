"""Powers whose exponent has another type than their base.

The graph's Pow takes one type. Simply casting the exponent to the base's type could wrap it, or
round an odd exponent to an even one, which changes the sign of a negative base's power.
"""

from __future__ import annotations

import numpy as np

from sartor.frontends.importer.compose.arithmetic import as_declared, binary, cast, with_number
from sartor.ir import DType, Value
from sartor.ops import BinaryFunction
from sartor.ops.core.reductions import value_range

_FLOAT32, _FLOAT64, _INT64 = map(np.dtype, ("float32", "float64", "int64"))


def power(base: Value, exponent: Value) -> Value:
    """Raises `base` to an exponent of any numeric type. The result has the base's type."""
    declared, has_float_exponent = base.type.dtype, exponent.type.dtype.kind == "f"
    if declared == np.float16 and exponent.type.dtype != declared:
        base = cast(base, _FLOAT32)
    elif declared.kind != "f" and has_float_exponent:
        base = cast(base, _FLOAT64)

    if _survives_cast(exponent, base.type.dtype):
        result = _raised(base, exponent)
    elif has_float_exponent:
        result = _raised(cast(base, _FLOAT64), exponent)
    elif declared.kind == "f":
        result = _raised_in_two_parts(base, exponent)
    else:
        result = _raised(cast(base, _INT64), _within_int64(exponent))
    return as_declared(result, declared)


def _raised(base: Value, exponent: Value) -> Value:
    return binary(BinaryFunction.POW, base, cast(exponent, base.type.dtype))


def _exact_integers(dtype: DType) -> tuple[float, float]:
    """Returns the range within which this type holds every integer."""
    if dtype.kind != "f":
        return value_range(dtype)
    highest = 2 ** (np.finfo(dtype).nmant + 1)
    return -highest, highest


def _survives_cast(exponent: Value, dtype: DType) -> bool:
    """Whether the exponent can be cast to `dtype`, judged by its values if they are constant.

    A fraction may be rounded, as long as it does not become a whole number.
    """
    own = exponent.type.dtype
    values = exponent.constant.array() if exponent.constant else None
    if own.kind == "f":
        if np.can_cast(own, dtype):
            return True
        if values is None:
            return False
        with np.errstate(over="ignore"):
            rounded = values.astype(dtype)
        return bool(np.all((rounded == values) | (rounded != np.floor(rounded))))
    least, greatest = value_range(own)
    if values is not None:
        least, greatest = int(values.min(initial=0)), int(values.max(initial=0))
    lowest, highest = _exact_integers(dtype)
    return lowest <= least and greatest <= highest


def _raised_in_two_parts(base: Value, exponent: Value) -> Value:
    """Computes x ** (low + high) as x ** low * x ** high, for a float x and an integer exponent.

    The low part fits the base's type exactly, and decides the sign. The high part is even, and is
    rounded only where the result is 0, 1 or infinite anyway. The parts never differ in sign, so 0
    is never multiplied by infinity.
    """
    _, modulus = _exact_integers(base.type.dtype)
    low = with_number(BinaryFunction.REMAINDER, exponent, modulus)
    high = binary(BinaryFunction.SUB, exponent, low)
    return binary(BinaryFunction.MUL, _raised(base, low), _raised(base, high))


def _within_int64(exponent: Value) -> Value:
    """Returns an exponent that fits int64, and gives every integer base the same wrapped power.

    Modulo 2**64, the powers of an odd base repeat every 2**62, and those of an even one stay 0.
    """
    if exponent.type.dtype != np.uint64:
        return exponent
    remainder = with_number(BinaryFunction.REMAINDER, exponent, 2**62)
    return binary(BinaryFunction.MIN, exponent, with_number(BinaryFunction.ADD, remainder, 2**62))
