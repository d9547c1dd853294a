"""Reads and writes the safetensors container, which holds a graph and its arrays.

The `safetensors` package is not used, because it gives a file's metadata only from a path, and
copies every tensor.
"""

from __future__ import annotations

import hashlib
import importlib
import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from sartor.frontends.serialized.fields import Fields, damaged, unknown
from sartor.ir import Array, DType, TensorType
from sartor.ir.types import require_possible
from sartor.support.errors import ModelError, UnsupportedError, quoted

VERSION = 1
Pieces = list[bytes | memoryview]  # a file's contents, as buffers to write one after another

_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
_ALIGNMENT = 64
_SAFETENSORS_CODES = {
    "bool": "BOOL",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}
_DTYPE_NAMES = {code: name for name, code in _SAFETENSORS_CODES.items()}
# NumPy knows these names once `ml_dtypes` is imported. A file holds them as unsigned integers.
_ML_DTYPES = {
    *("bfloat16", "float4_e2m1fn", "int2", "int4", "uint2", "uint4"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"),
}


def dtype_name(dtype: DType) -> str:
    """Returns the name under which a file holds this element type."""
    if dtype.name not in _SAFETENSORS_CODES and dtype.name not in _ML_DTYPES:
        raise UnsupportedError(f"a .sartor file cannot hold tensors of {dtype}")
    return dtype.name


def named_dtype(name: str, may_be_narrow: bool = False) -> DType:
    """Returns the element type of this name. `may_be_narrow` admits those of `ml_dtypes`."""
    if may_be_narrow and name in _ML_DTYPES:
        importlib.import_module("ml_dtypes")
    elif name not in _SAFETENSORS_CODES:
        raise unknown("element type", name)
    return np.dtype(name)


class ArrayWriter:
    """Collects the arrays of a file that is being written. Equal arrays are written once."""

    def __init__(self) -> None:
        self._arrays: dict[object, tuple[str, Array]] = {}

    def add(self, array: Array) -> str:
        """Adds an array, and returns the key by which the graph refers to it."""
        if dtype_name(array.dtype) in _ML_DTYPES:
            array = array.view(f"u{array.itemsize}")
        array = np.asarray(array, array.dtype.newbyteorder("<"), order="C")
        identity = array.dtype, array.shape, hashlib.sha256(_contents(array)).digest()
        return self._arrays.setdefault(identity, (f"tensor {len(self._arrays)}", array))[0]

    def pieces(self, graph: Mapping[str, Any]) -> Pieces:
        """Returns the whole file, with this graph and the arrays that were added.

        Safetensors allows no gaps between arrays, so those with wider elements come first, which
        keeps all of them aligned.
        """
        metadata = {"format": "sartor", "version": str(VERSION), "graph": _json(graph)}
        header: dict[str, Any] = {"__metadata__": metadata}
        arrays, end = sorted(self._arrays.values(), key=lambda each: -each[1].itemsize), 0
        for key, array in arrays:
            code, offsets = _SAFETENSORS_CODES[array.dtype.name], [end, end := end + array.nbytes]
            header[key] = {"dtype": code, "shape": array.shape, "data_offsets": offsets}
        text = _json(header).encode()
        text += b" " * (-(8 + len(text)) % _ALIGNMENT)
        if len(text) > _MAX_HEADER_BYTES:
            raise UnsupportedError("the graph is more than the 100 MB that safetensors allows")
        return [len(text).to_bytes(8, "little"), text, *(_contents(each) for _, each in arrays)]


def _contents(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


class ArrayReader:
    """The arrays of a file that is being read, by their keys."""

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self._arrays = arrays

    def get(self, key: str, dtype: DType | None = None) -> Array:
        """Returns an array, and checks its type if `dtype` is given."""
        if key not in self._arrays:
            raise damaged(f"it lacks the tensor {quoted(key)}")
        array = self._arrays[key]
        if dtype is None or dtype == array.dtype:
            return array
        if dtype.name not in _ML_DTYPES or array.dtype != np.dtype(f"u{dtype.itemsize}"):
            raise damaged(f"{quoted(key)} is {array.dtype}, not {dtype}")
        return array.view(dtype)


def read(data: bytes) -> tuple[Fields, ArrayReader]:
    """Checks the header of a safetensors file, and returns its graph and its arrays."""
    start = 8 + int.from_bytes(data[:8], "little")
    try:
        header = json.loads(data[8:start]) if start <= len(data) else None
    except ValueError:
        header = None
    if not isinstance(header, dict):
        raise ModelError("it is a safetensors or .sartor file whose header is truncated or damaged")
    metadata = header.pop("__metadata__", None)
    if not isinstance(metadata, dict) or metadata.get("format") != "sartor":
        raise ModelError("it is a safetensors file, which holds weights without a graph")
    fields = Fields(metadata, "the metadata")  # other tools may add entries, so none is refused
    _check_version(fields.take("version", str))
    contents = np.frombuffer(data, np.uint8)[start:]
    arrays = {key: _read_array(key, entry, contents) for key, entry in header.items()}
    end = 0
    for first, after in sorted(entry["data_offsets"] for entry in header.values()):
        if first != end:
            raise damaged("its tensors overlap, or have gaps between them")
        end = after
    if end != len(contents):
        raise damaged(f"{len(contents) - end} byte(s) follow its last tensor")
    return Fields(json.loads(fields.take("graph", str)), "the graph"), ArrayReader(arrays)


def _check_version(version: str) -> None:
    if not re.fullmatch("[1-9][0-9]{0,8}", version):
        raise damaged(f"{quoted(version)} is not a version")
    if int(version) > VERSION:
        raise UnsupportedError(
            f"the .sartor file is of format version {version}, and this release of Sartor reads "
            f"up to version {VERSION}; upgrade Sartor to open it"
        )


def _read_array(key: str, entry: object, contents: Array) -> Array:
    """Checks one entry of the header, and returns its array as a view of `contents`."""
    with Fields(entry, quoted(key)) as fields:
        code, shape = fields.take("dtype", str), fields.list_of("shape", int)
        offsets = fields.list_of("data_offsets", int)
    if code not in _DTYPE_NAMES:
        raise unknown("element type", code)
    if len(offsets) != 2 or not 0 <= offsets[0] <= offsets[1] <= len(contents):
        raise damaged(f"{quoted(key)} lies beyond its end")
    type = TensorType(shape, np.dtype(_DTYPE_NAMES[code]))
    require_possible(type, quoted(key))
    if offsets[1] - offsets[0] != type.nbytes:
        raise damaged(f"{quoted(key)} is {type}, but has {offsets[1] - offsets[0]} bytes")
    on_disk = np.dtype(np.uint8) if type.dtype == bool else type.dtype.newbyteorder("<")
    array = contents[offsets[0] : offsets[1]].view(on_disk).astype(type.dtype, copy=False)
    return array.reshape(shape)
