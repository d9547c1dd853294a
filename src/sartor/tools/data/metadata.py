"""What a TFLite file says about the scaling of its inputs and the names of its classes.

The metadata is a flatbuffer of its own, for whose schema the `tflite` package has no classes, so
its fields go by their numbers. So do the model's, since that package is slow to import. The files
that it names are in a zip archive at the model's end.
A `.sartor` file that was converted from TFLite has both too.
"""

from __future__ import annotations

import io
import math
import struct
import zipfile
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from flatbuffers import number_types
from flatbuffers.table import Table

from sartor import Model, SartorError
from sartor.frontends.foreign import is_safetensors
from sartor.tools import terminal
from sartor.tools.data.labels import LabelFile
from sartor.tools.data.scaling import Scaling

_BUFFERS, _ENTRIES = 4, 6  # of the file's Model
_BUFFER = 1  # of its Metadata, whose name comes first
_DATA, _START, _SIZE = 0, 1, 2  # of its Buffer
_SUBGRAPHS = 3  # of ModelMetadata
_INPUTS, _OUTPUTS = 2, 3  # of SubGraphMetadata
_PROCESS_UNITS, _FILES = 4, 6  # of TensorMetadata
_NAME, _FILE_TYPE = 0, 2  # of AssociatedFile
_OPTIONS_TYPE, _OPTIONS = 0, 1  # of ProcessUnit
_MEAN, _STD = 0, 1  # of NormalizationOptions
_NORMALIZATION, _AXIS_LABELS, _VALUE_LABELS = 1, 2, 3
_LARGEST_FILE = 2**26
_KEY = "TFLITE_METADATA"
_HEAD = 512  # bytes, which tell the format

_Files = Callable[[str], bytes]  # gives the file of a name

_DAMAGE = (
    *(struct.error, LookupError, OverflowError, TypeError, ValueError),
    *(zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, SartorError),
)


@dataclass(frozen=True)
class Metadata:
    """By the names of the inputs and outputs."""

    scalings: Mapping[str, Scaling] = field(default_factory=dict)
    labels: Mapping[str, LabelFile] = field(default_factory=dict)


def read(source: Path | bytes, model: Model) -> Metadata:
    """A model runs without its metadata, so damage is only remarked on.

    A model that came through a pipe must be given as its bytes.
    """
    try:
        if isinstance(source, Path) and not source.is_file():
            return Metadata()
        with source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as file:
            head = file.read(_HEAD)
            file.seek(0)
            if head[4:8] == b"TFL3":
                return _read(*_in_tflite(file.read()), model)
            if is_safetensors(head):
                return _read(*_in_stored(file.read()), model)
        return Metadata()
    except _DAMAGE as error:
        terminal.warn(f"the model's metadata is damaged, and is not used: {error}")
        return Metadata()


def _read(own: bytes | None, files: _Files, model: Model) -> Metadata:
    if own is None:
        return Metadata()
    if own[4:8] != b"M001":
        raise ValueError("it is not of version M001")
    graphs = _tables(Table(own, struct.unpack_from("<I", own)[0]), _SUBGRAPHS)
    if not graphs:
        return Metadata()
    inputs = zip(model.inputs, _tables(graphs[0], _INPUTS), strict=False)
    outputs = zip(model.outputs, _tables(graphs[0], _OUTPUTS), strict=False)
    return Metadata(
        {info.name: scaling for info, each in inputs if (scaling := _scaling(each))},
        {info.name: labels for info, each in outputs if (labels := _labels(each, files))},
    )


def _in_tflite(data: bytes) -> tuple[bytes | None, _Files]:
    def archived(name: str) -> bytes:
        with zipfile.ZipFile(io.BytesIO(data)) as archive, archive.open(name) as member:
            return member.read(_LARGEST_FILE + 1)

    model = Table(data, struct.unpack_from("<I", data)[0])
    for entry in _tables(model, _ENTRIES):
        if (name := _offset(entry, _NAME)) and entry.String(entry.Pos + name) == _KEY.encode():
            buffer = _tables(model, _BUFFERS)[_number(entry, _BUFFER, "<I")]
            start, size = _number(buffer, _START, "<Q"), _number(buffer, _SIZE, "<Q")
            if start <= 1:  # it lies inside the flatbuffer
                inside = _offset(buffer, _DATA)
                start, size = (
                    (buffer.Vector(inside), buffer.VectorLen(inside)) if inside else (0, 0)
                )
            return data[start : start + size], archived
    return None, archived


def _in_stored(data: bytes) -> tuple[bytes | None, _Files]:
    from sartor.frontends.serialized import attachments

    metadata, files = attachments(data)
    return metadata.get(_KEY), files.__getitem__


def _scaling(tensor: Any) -> Scaling | None:
    for unit in _tables(tensor, _PROCESS_UNITS):
        if _number(unit, _OPTIONS_TYPE) == _NORMALIZATION:
            options = Table(unit.Bytes, unit.Indirect(unit.Pos + _offset(unit, _OPTIONS)))
            mean, std = _floats(options, _MEAN), _floats(options, _STD)
            if not (mean and std and all(std) and all(map(math.isfinite, mean + std))):
                raise ValueError(f"pixels cannot be scaled by the mean {mean} and the std {std}")
            return Scaling(mean, std, is_from_model=True)
    return None


def _labels(tensor: Any, files: _Files) -> LabelFile | None:
    """Of several languages, the first."""
    for file in _tables(tensor, _FILES):
        if (kind := _number(file, _FILE_TYPE)) in (_AXIS_LABELS, _VALUE_LABELS):
            name = file.String(file.Pos + _offset(file, _NAME)).decode()
            if len(content := files(name)) > _LARGEST_FILE:
                raise ValueError(f"{name} is too large for a list of labels")
            origin = f"{name} in the model's metadata"
            return LabelFile(origin, content, kind == _VALUE_LABELS, is_embedded=True)
    return None


def _offset(table: Any, number: int) -> int:
    """Of a field within its table, or 0 if it is absent."""
    return int(table.Offset(4 + 2 * number))


def _number(table: Any, number: int, form: str = "B") -> int:
    offset = _offset(table, number)
    return offset and int(struct.unpack_from(form, table.Bytes, table.Pos + offset)[0])


def _floats(table: Any, number: int) -> tuple[float, ...]:
    offset = _offset(table, number)
    values = table.GetVectorAsNumpy(number_types.Float32Flags, offset) if offset else ()
    return tuple(map(float, values))


def _tables(table: Any, number: int) -> list[Any]:
    if not (offset := _offset(table, number)):
        return []
    places = range(start := table.Vector(offset), start + 4 * table.VectorLen(offset), 4)
    return [Table(table.Bytes, table.Indirect(each)) for each in places]
