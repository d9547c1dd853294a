"""Converts a caller's numbers to another type, and refuses those that the type cannot hold."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt


def is_integer(dtype: np.dtype[Any]) -> bool:
    """Whether this is an integer type, judged by name since `ml_dtypes` types have no kind."""
    return dtype.name.startswith(("int", "uint"))


def checked_cast(values: npt.ArrayLike, dtype: np.dtype[Any]) -> npt.NDArray[Any]:
    """Returns the values as `dtype`, without a copy if they have that type already.

    Integers and booleans must be exact. Floats may round, but not overflow. Any other change is an
    OverflowError, whose message names the first such value.
    """
    array = np.asarray(values)
    if array.dtype == dtype:
        return array
    is_exact = dtype.kind == "b" or is_integer(dtype)
    with np.errstate(all="ignore"):
        if is_exact and array.dtype.kind == "f":
            result, changed = _floats_to_integers(values, array, dtype)
        else:
            result = array.astype(dtype)
            changed = result != array if is_exact else _overflowed(array, result)
    if np.any(changed):
        raise OverflowError(f"{array[changed][0]!s} does not fit {dtype}")
    return result


def _floats_to_integers(
    values: npt.ArrayLike, array: npt.NDArray[Any], dtype: np.dtype[Any]
) -> tuple[npt.NDArray[Any], npt.NDArray[np.bool_]]:
    """Returns the integers, and a mask of those that differ from the floats."""
    result = array.astype(dtype)
    # Arm saturates a cast, and the highest 64-bit integer compares equal to the float above it.
    beyond = 2.0 ** (8 * dtype.itemsize - (dtype.kind == "i"))
    changed = (result != array) | (array >= np.float64(beyond))
    if isinstance(values, list | tuple) and not np.any(changed):
        # NumPy makes floats of a list that mixes kinds of number, which rounds its large integers.
        result = np.array(values, dtype)
    return result, changed


def _overflowed(array: npt.NDArray[Any], result: npt.NDArray[Any]) -> npt.NDArray[np.bool_]:
    """Returns a mask of the values that overflowed in the cast from `array` to `result`.

    Most float types overflow to infinity, but some narrow ones give NaN or their largest value.
    """
    changed = (np.isinf(result) != np.isinf(array)) | (np.isnan(result) != np.isnan(array))
    largest = float(np.array(np.inf).astype(result.dtype))
    if np.isfinite(largest):
        changed |= np.abs(array) > largest
    return np.asarray(changed)
