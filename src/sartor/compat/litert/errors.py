"""LiteRT raises Python's own exceptions. These are `SartorError`s too."""

from sartor import SartorError


class BadValueError(SartorError, ValueError):
    pass


class InterpreterError(SartorError, RuntimeError):
    pass


class DelegateError(SartorError, OSError, ValueError):
    """LiteRT raises the one for a missing library, and the other for a missing device."""
