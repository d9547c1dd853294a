"""The errors of this package. PyArmNN reports every failure of Arm NN as a RuntimeError."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from sartor import SartorError


class LibraryError(SartorError, RuntimeError):
    """An error that a script can catch either as a RuntimeError or as a SartorError."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise LibraryError(message)


def require_type(value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"expected {kind.__name__}, not {type(value).__name__}")


@contextmanager
def as_library_error(where: str = "") -> Iterator[None]:
    """Raises any SartorError again as a LibraryError, with `where` before its message."""
    try:
        yield
    except SartorError as error:
        raise LibraryError(f"{where}: {error}" if where else str(error)) from None
