"""Takes typed values out of untrusted JSON, with errors that say what is wrong with the file."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from sartor.support.errors import UNFORESEEN, ModelError, quoted

T = TypeVar("T")

_KINDS = {
    bool: "true or false",
    dict: "an object",
    int: "a whole number",
    list: "a list",
    str: "a string",
}


def damaged(cause: str) -> ModelError:
    return ModelError(f"the .sartor file is truncated or damaged: {cause}")


def unknown(what: str, name: str) -> ModelError:
    """Makes the error for a name that this release does not know, but a later one might."""
    return ModelError(
        f"this release of Sartor knows no {what} {quoted(name)}; "
        "the file is damaged, or needs a later release"
    )


def unexpected(value: object, wanted: str) -> ModelError:
    """Makes the error for a value that is not what the format has in that place."""
    return damaged(f"it has {json.dumps(value)[:60]} in place of {wanted}")


@contextmanager
def reporting_damage() -> Iterator[None]:
    """Turns whatever Python or NumPy raises on a damaged file's values into a ModelError."""
    try:
        yield
    except RecursionError:
        raise damaged("it nests too deeply") from None
    except json.JSONDecodeError as error:
        raise damaged(f"its graph is no JSON: {error}") from None
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise damaged(f"{UNFORESEEN}: {error}") from error


def of_kind(value: Any, kind: type[T], what: str) -> T:
    """Returns the value if it has exactly this type. An int must also fit in 64 bits."""
    if kind is not object and type(value) is not kind:
        raise unexpected(value, f"{_KINDS[kind]}, for {what}")
    if kind is int and not -(2**63) <= value < 2**64:
        raise unexpected(value, f"a number of 64 bits, for {what}")
    return value  # type: ignore[no-any-return]


class Fields:
    """A JSON object whose fields are taken out one by one.

    When it is used in a `with` block, any field that is left at the end is an error, because a
    field that was ignored could have changed the results.
    """

    def __init__(self, value: object, what: str) -> None:
        self._left: dict[str, Any] = dict(of_kind(value, dict, what))
        self._what = what

    def __enter__(self) -> Fields:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if failure is None and self._left:
            raise unknown(f"field of {self._what} named", next(iter(self._left)))

    def take(self, key: str, kind: type[T]) -> T:
        """Takes out a field that must be present."""
        if key not in self._left:
            raise damaged(f"{self._what} lacks {key!r}")
        return of_kind(self._left.pop(key), kind, f"{key!r} of {self._what}")

    def optional(self, key: str, kind: type[T]) -> T | None:
        return self.take(key, kind) if key in self._left else None

    def list_of(self, key: str, kind: type[T]) -> tuple[T, ...]:
        """Takes out a list with items of this type. An absent field is an empty list."""
        what = f"each of {key!r} of {self._what}"
        return tuple(of_kind(item, kind, what) for item in self.optional(key, list) or ())

    def dict_of(self, key: str, kind: type[T]) -> dict[str, T]:
        """Takes out an object with values of this type. An absent field is an empty object."""
        what, items = f"each of {key!r} of {self._what}", self.optional(key, dict) or {}
        return {name: of_kind(item, kind, what) for name, item in items.items()}


def without_empty(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Drops the fields that a file leaves out: None, false, and empty lists and objects."""
    return {
        key: value
        for key, value in fields.items()
        if value is not False and value not in (None, [], (), {})
    }
