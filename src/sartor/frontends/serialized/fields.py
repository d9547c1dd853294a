"""Takes values out of JSON that nothing has checked."""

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
    return ModelError(
        f"this release of Sartor knows no {what} {quoted(name)}; "
        "the file is damaged, or needs a later release"
    )


def misplaced(value: object, wanted: str) -> ModelError:
    return damaged(f"it has {json.dumps(value)[:60]} in place of {wanted}")


@contextmanager
def checking() -> Iterator[None]:
    """For what Python and NumPy make of values that no sound file holds."""
    try:
        yield
    except RecursionError:
        raise damaged("it nests too deeply") from None
    except json.JSONDecodeError as error:
        raise damaged(f"its graph is no JSON: {error}") from None
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise damaged(f"{UNFORESEEN}: {error}") from error


def of_kind(value: Any, kind: type[T], what: str) -> T:
    """A whole number must fit 64 bits, as those of the file formats do."""
    if kind is not object and type(value) is not kind:
        raise misplaced(value, f"{_KINDS[kind]}, for {what}")
    if kind is int and not -(2**63) <= value < 2**64:
        raise misplaced(value, f"a number of 64 bits, for {what}")
    return value  # type: ignore[no-any-return]


class Fields:
    """A JSON object. It is read in a `with` block, after which a field that is left is an error.

    A field that was passed over could change the results.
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
        if key not in self._left:
            raise damaged(f"{self._what} lacks {key!r}")
        return of_kind(self._left.pop(key), kind, f"{key!r} of {self._what}")

    def optional(self, key: str, kind: type[T]) -> T | None:
        return self.take(key, kind) if key in self._left else None

    def each(self, key: str, kind: type[T]) -> tuple[T, ...]:
        """A list, which is left out where it is empty."""
        what = f"each of {key!r} of {self._what}"
        return tuple(of_kind(item, kind, what) for item in self.optional(key, list) or ())

    def named(self, key: str, kind: type[T]) -> dict[str, T]:
        """Likewise an object."""
        what, items = f"each of {key!r} of {self._what}", self.optional(key, dict) or {}
        return {name: of_kind(item, kind, what) for name, item in items.items()}


def filled(fields: Mapping[str, Any]) -> dict[str, Any]:
    """For writing: without the fields that are None, false or empty lists and objects."""
    return {
        key: value
        for key, value in fields.items()
        if value is not False and value not in (None, [], (), {})
    }
