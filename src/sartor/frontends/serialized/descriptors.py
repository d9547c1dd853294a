"""Converts the operator descriptors that `Network.apply` takes to JSON and back."""

from __future__ import annotations

import dataclasses
import typing
from enum import Enum
from typing import Any

from sartor.frontends.network.arguments import as_enum, as_int, as_list, as_real
from sartor.frontends.serialized import values
from sartor.frontends.serialized.fields import Fields, of_kind, unexpected, unknown
from sartor.frontends.serialized.vocabulary import DESCRIPTORS
from sartor.support.errors import UnsupportedError

_NAMES = {entry.kind: name for name, entry in DESCRIPTORS.items()}


def write(descriptor: Any) -> dict[str, Any]:
    """Returns a descriptor as JSON. A field that the format lacks must have its default."""
    kind = type(descriptor)
    if kind not in _NAMES:
        raise UnsupportedError(f"{kind.__name__} is not among the descriptors of sartor.workloads")
    schema = DESCRIPTORS[_NAMES[kind]].fields
    for field in dataclasses.fields(descriptor):
        if field.name not in schema and getattr(descriptor, field.name) != field.default:
            raise UnsupportedError(f"a .sartor file cannot hold {kind.__name__}.{field.name}")
    fields = {name: _write_field(getattr(descriptor, name), each) for name, each in schema.items()}
    return {"descriptor": _NAMES[kind], **fields}


def _write_field(value: Any, kind: Any) -> Any:
    """`kind` is the type that `vocabulary.py` lists for the field."""
    if typing.get_origin(kind) is tuple:
        return [_write_field(each, typing.get_args(kind)[0]) for each in as_list(value, "a field")]
    if kind in _NAMES:
        return write(value)
    if issubclass(kind, Enum):
        return kind(value).name.lower()
    if kind is float:
        return values.to_json(as_real(value, "a field", finite=False))
    return bool(value) if kind is bool else as_int(value, "a field")


def read(value: object) -> Any:
    with Fields(value, "a descriptor") as fields:
        if (name := fields.take("descriptor", str)) not in DESCRIPTORS:
            raise unknown("descriptor", name)
        entry = DESCRIPTORS[name]
        given = {
            key: _read_field(fields.take(key, object), k, key) for key, k in entry.fields.items()
        }
    return entry.kind(**given)


def _read_field(value: object, kind: Any, what: str) -> Any:
    if typing.get_origin(kind) is tuple:
        items, parts = of_kind(value, list, what), typing.get_args(kind)
        if ... not in parts and len(items) != len(parts):
            raise unexpected(value, f"{len(parts)} numbers, for {what}")
        return tuple(_read_field(each, parts[0], what) for each in items)
    if kind in _NAMES:
        if not isinstance(inner := read(value), kind):
            raise unexpected(value, f"a {_NAMES[kind]}")
        return inner
    if issubclass(kind, Enum):
        return as_enum(kind, value, what)
    if kind is float:
        return as_real(values.from_json(value), what, finite=False)
    return of_kind(value, kind, what)
