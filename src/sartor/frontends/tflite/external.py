"""Weights that a TFLite file keeps in other files.

A tensor names an external buffer by its id. The buffer is a range of bytes in a group, and the
group's name is the path of a file, from the model's folder.
"""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import numpy as np
from flatbuffers.number_types import Uint32Flags, Uint64Flags
from flatbuffers.table import Table

from sartor.frontends.importer.names import text
from sartor.frontends.importer.nodes import Unreadable
from sartor.frontends.importer.side_files import read_side_file
from sartor.ir import Array
from sartor.ops.base import require
from sartor.support import limits
from sartor.support.errors import quoted

# The `tflite` package is older than these fields, so they are read by their places in the vtables.
_TENSOR_BUFFER = 24
_MODEL_GROUPS, _MODEL_BUFFERS = 20, 22
_GROUP_NAME = 4
_ID, _GROUP, _OFFSET, _LENGTH, _PACKING = 4, 6, 8, 10, 12

_PLAIN_PACKINGS = ("", "none", "unpacked")


def external_id(tensor: Any) -> int:
    """The id of the tensor's external buffer, or 0 if it has none."""
    return int(tensor._tab.GetSlot(_TENSOR_BUFFER, 0, Uint32Flags))


class ExternalBuffers:
    """Reads each buffer once, when the first tensor asks for it."""

    def __init__(self, model: Any, folder: Path | None) -> None:
        self._model, self._folder = model._tab, folder
        self._read: dict[int, Array | Unreadable] = {}

    @functools.cached_property
    def _groups(self) -> list[Table]:
        return _tables(self._model, _MODEL_GROUPS)

    @functools.cached_property
    def _buffers(self) -> dict[int, Table]:
        """As in LiteRT, the first of several with one id counts."""
        tables = reversed(_tables(self._model, _MODEL_BUFFERS))
        return {each.GetSlot(_ID, 0, Uint32Flags): each for each in tables}

    def contents(self, id: int) -> Array | Unreadable:
        if id not in self._read:
            self._read[id] = self._resolved(id)
        return self._read[id]

    def _resolved(self, id: int) -> Array | Unreadable:
        require(id in self._buffers, f"it is in external buffer {id}, which the model lacks")
        buffer = self._buffers[id]
        if (packing := _string(buffer, _PACKING)) not in _PLAIN_PACKINGS:
            return Unreadable(f"external buffers that are packed as {quoted(packing)}")
        group = buffer.GetSlot(_GROUP, 0, Uint32Flags)
        name = _string(self._groups[group], _GROUP_NAME) if group < len(self._groups) else ""
        require(name, f"it is in external buffer group {group}, which names no file")
        offset, length = (buffer.GetSlot(field, 0, Uint64Flags) for field in (_OFFSET, _LENGTH))
        limits.check("tensor_bytes", length, "an external buffer has {} bytes")
        data = read_side_file(self._folder, name, offset, length, "its external buffer")
        return np.frombuffer(data, np.uint8)


def _tables(table: Table, field: int) -> list[Table]:
    if not (offset := table.Offset(field)):
        return []
    start, count = table.Vector(offset), table.VectorLen(offset)
    return [Table(table.Bytes, table.Indirect(start + 4 * index)) for index in range(count)]


def _string(table: Table, field: int) -> str:
    offset = table.Offset(field)
    return text(table.String(table.Pos + offset)) if offset else ""
