"""Errors that are both `SartorError`s and the built-in exceptions that LiteRT's callers catch."""

from sartor import SartorError


class BadValueError(SartorError, ValueError):
    """An argument or the model file is wrong."""


class InterpreterError(SartorError, RuntimeError):
    """The model cannot be prepared or run."""


class DelegateError(SartorError, OSError, ValueError):
    """LiteRT raises OSError for a missing library, and ValueError for a missing device."""
