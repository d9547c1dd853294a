"""Checks the fields of a descriptor that a caller has filled in."""

from __future__ import annotations

import dataclasses
import numbers
import types
import typing
from typing import Any, TypeVar

import numpy as np

from sartor.support.errors import ModelError

T = TypeVar("T")
_NUMBERS = {int: numbers.Integral, float: numbers.Real, bool: bool | np.bool_}


def normalised(descriptor: T) -> T:
    """Checks each field against its annotation, and returns a copy with plain Python values.

    Lists and arrays become tuples, and NumPy's numbers become Python's.
    """
    hints = typing.get_type_hints(type(descriptor))
    fields = {
        each.name: _field(each.name, getattr(descriptor, each.name), hints[each.name])
        for each in dataclasses.fields(descriptor)  # type: ignore[arg-type]
    }
    return type(descriptor)(**fields)


def _field(name: str, value: Any, hint: Any) -> Any:
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin is types.UnionType and type(None) in parts and len(parts) == 2:
        return None if value is None else _field(name, value, parts[0])
    if origin is tuple:
        items = value.tolist() if isinstance(value, np.ndarray) else value
        if not isinstance(items, tuple | list):
            raise ModelError(f"`{name}` needs a tuple where it has {value!r}")
        parts = parts[:1] * len(items) if parts[-1] is Ellipsis else parts
        if len(parts) != len(items):
            raise ModelError(f"`{name}` needs {len(parts)} numbers where it has {value!r}")
        return tuple(_field(name, item, part) for item, part in zip(items, parts, strict=True))
    if origin is not None or not isinstance(hint, type):
        return value
    if not isinstance(value, _NUMBERS.get(hint, hint)):
        raise ModelError(f"`{name}` needs {hint.__name__} where it has {value!r}")
    if hint in _NUMBERS:
        return hint(value)
    return normalised(value) if dataclasses.is_dataclass(value) else value
