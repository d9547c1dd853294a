"""How far one array is from another that is trusted."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from sartor.ir import Array

SINGLE_TOLERANCE, HALF_TOLERANCE = 1e-4, 1e-2
_LEAST_SCALE = 1e-4  # a tensor may be all but zero, as in a saturated sigmoid


@dataclass(frozen=True)
class Allowance:
    tolerance: float | None = None
    steps: int = 0

    def for_floats(self, is_half: bool) -> float:
        usual = HALF_TOLERANCE if is_half else SINGLE_TOLERANCE
        return usual if self.tolerance is None else self.tolerance


@dataclass(frozen=True)
class Difference:
    """`mismatch` says what keeps the values from being compared at all."""

    same: bool
    mismatch: str | None = None
    elements: int = 0
    beyond: int = 0  # how many elements differ by more than is allowed
    error: float = 0  # for floats, relative to the greatest trusted value; for integers, in steps
    allowed: float = 0
    index: tuple[int, ...] | None = None  # of the element that differs most
    value: float | None = None
    trusted: float | None = None


def between(array: Array, trusted: Array, allowance: Allowance, is_half: bool) -> Difference:
    """`is_half` says that float16 has had a part in the values."""
    if array.shape != trusted.shape:
        return Difference(False, f"shape {list(array.shape)}, not {list(trusted.shape)}")
    are_floats = array.dtype.kind == "f", trusted.dtype.kind == "f"
    if are_floats[0] != are_floats[1] or trusted.dtype.kind not in "biuf":
        return Difference(False, f"{array.dtype}, not {trusted.dtype}")
    flat = array.reshape(-1), trusted.reshape(-1)
    errors = _relative_errors(*flat) if are_floats[0] else _steps(*flat)
    allowed = allowance.for_floats(is_half) if are_floats[0] else allowance.steps
    if not errors.any():
        return Difference(True, elements=array.size, allowed=allowed)
    worst, beyond = int(errors.argmax()), int(np.count_nonzero(errors > allowed))
    index = tuple(map(int, np.unravel_index(worst, array.shape)))
    error, value, wanted = (each[worst : worst + 1].tolist()[0] for each in (errors, *flat))
    return Difference(not beyond, None, array.size, beyond, error, allowed, index, value, wanted)


def _relative_errors(array: Array, trusted: Array) -> Array:
    """NaN and infinities must be alike, and are infinitely far from anything else."""
    array, trusted = array.astype(np.float64), trusted.astype(np.float64)
    alike = (array == trusted) | (np.isnan(array) & np.isnan(trusted))
    scale = np.abs(trusted[np.isfinite(trusted)]).max(initial=_LEAST_SCALE)
    with np.errstate(all="ignore"):
        errors = np.abs(array - trusted) / scale
    return np.where(alike, 0, np.where(np.isnan(errors), np.inf, errors))


def _steps(array: Array, trusted: Array) -> Array:
    """Exactly, though no type of NumPy's holds every difference of two 64-bit integers."""
    apart = np.flatnonzero(array != trusted)
    kind = object if 8 in (array.dtype.itemsize, trusted.dtype.itemsize) else np.int64
    steps = np.zeros(array.shape, kind if apart.size else np.int8)
    steps[apart] = abs(array[apart].astype(kind) - trusted[apart].astype(kind))
    return steps
