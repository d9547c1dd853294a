"""PyArmNN reports every failure of the library as a RuntimeError."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from sartor import SartorError


class LibraryError(SartorError, RuntimeError):
    pass


def require(condition: object, message: str) -> None:
    if not condition:
        raise LibraryError(message)


def require_type(value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"expected {kind.__name__}, not {type(value).__name__}")


@contextmanager
def reported(where: str = "") -> Iterator[None]:
    try:
        yield
    except SartorError as error:
        raise LibraryError(f"{where}: {error}" if where else str(error)) from None
