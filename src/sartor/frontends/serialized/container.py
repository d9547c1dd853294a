"""The safetensors file around a graph.

The `safetensors` package gives a file's metadata only by its path, and copies every tensor.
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
Pieces = list[bytes | memoryview]  # a file, in order

_LARGEST_HEADER = 100_000_000  # safetensors' own limit
_ALIGNMENT = 64
_CODES = {
    "bool": "BOOL",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}
_NAMES = {code: name for name, code in _CODES.items()}
# NumPy knows these names once `ml_dtypes` is imported. They are stored as unsigned integers.
_NARROW = {
    *("bfloat16", "float4_e2m1fn", "int2", "int4", "uint2", "uint4"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"),
}


def dtype_name(dtype: DType) -> str:
    if dtype.name not in _CODES and dtype.name not in _NARROW:
        raise UnsupportedError(f"a .sartor file cannot hold tensors of {dtype}")
    return dtype.name


def named_dtype(name: str, may_be_narrow: bool = False) -> DType:
    if may_be_narrow and name in _NARROW:
        importlib.import_module("ml_dtypes")
    elif name not in _CODES:
        raise unknown("element type", name)
    return np.dtype(name)


class Shelf:
    """The arrays of a file that is being written. Equal ones are stored once."""

    def __init__(self) -> None:
        self._stored: dict[object, tuple[str, Array]] = {}

    def put(self, array: Array) -> str:
        """Gives the array's key."""
        if dtype_name(array.dtype) in _NARROW:
            array = array.view(f"u{array.itemsize}")
        array = np.asarray(array, array.dtype.newbyteorder("<"), order="C")
        identity = array.dtype, array.shape, hashlib.sha256(_contents(array)).digest()
        return self._stored.setdefault(identity, (f"tensor {len(self._stored)}", array))[0]

    def pieces(self, graph: Mapping[str, Any]) -> Pieces:
        """Safetensors allows no gaps, so wider elements come first, which keeps all aligned."""
        metadata = {"format": "sartor", "version": str(VERSION), "graph": _json(graph)}
        header: dict[str, Any] = {"__metadata__": metadata}
        stored, end = sorted(self._stored.values(), key=lambda each: -each[1].itemsize), 0
        for key, array in stored:
            code, offsets = _CODES[array.dtype.name], [end, end := end + array.nbytes]
            header[key] = {"dtype": code, "shape": array.shape, "data_offsets": offsets}
        text = _json(header).encode()
        text += b" " * (-(8 + len(text)) % _ALIGNMENT)
        if len(text) > _LARGEST_HEADER:
            raise UnsupportedError("the graph is more than the 100 MB that safetensors allows")
        return [len(text).to_bytes(8, "little"), text, *(_contents(each) for _, each in stored)]


def _contents(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


class Arrays:
    """The arrays of a file that is being read."""

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self._arrays = arrays

    def get(self, key: str, dtype: DType | None = None) -> Array:
        """With a `dtype`, the array must be of that type."""
        if key not in self._arrays:
            raise damaged(f"it lacks the tensor {quoted(key)}")
        array = self._arrays[key]
        if dtype is None or dtype == array.dtype:
            return array
        if dtype.name not in _NARROW or array.dtype != np.dtype(f"u{dtype.itemsize}"):
            raise damaged(f"{quoted(key)} is {array.dtype}, not {dtype}")
        return array.view(dtype)


def read(data: bytes) -> tuple[Fields, Arrays]:
    """The graph and its arrays, from a file that starts as safetensors does."""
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
    fields = Fields(metadata, "the metadata")  # others may add entries of their own
    _check_version(fields.take("version", str))
    contents = np.frombuffer(data, np.uint8)[start:]
    arrays = {key: _array(key, entry, contents) for key, entry in header.items()}
    end = 0
    for first, after in sorted(entry["data_offsets"] for entry in header.values()):
        if first != end:
            raise damaged("its tensors overlap, or have gaps between them")
        end = after
    if end != len(contents):
        raise damaged(f"{len(contents) - end} byte(s) follow its last tensor")
    return Fields(json.loads(fields.take("graph", str)), "the graph"), Arrays(arrays)


def _check_version(version: str) -> None:
    if not re.fullmatch("[1-9][0-9]{0,8}", version):
        raise damaged(f"{quoted(version)} is not a version")
    if int(version) > VERSION:
        raise UnsupportedError(
            f"the .sartor file is of format version {version}, and this release of Sartor reads "
            f"up to version {VERSION}; upgrade Sartor to open it"
        )


def _array(key: str, entry: object, contents: Array) -> Array:
    with Fields(entry, quoted(key)) as fields:
        code, shape = fields.take("dtype", str), fields.each("shape", int)
        offsets = fields.each("data_offsets", int)
    if code not in _NAMES:
        raise unknown("element type", code)
    if len(offsets) != 2 or not 0 <= offsets[0] <= offsets[1] <= len(contents):
        raise damaged(f"{quoted(key)} lies beyond its end")
    type = TensorType(shape, np.dtype(_NAMES[code]))
    require_possible(type, quoted(key))
    if offsets[1] - offsets[0] != type.nbytes:
        raise damaged(f"{quoted(key)} is {type}, but has {offsets[1] - offsets[0]} bytes")
    stored = np.dtype(np.uint8) if type.dtype == bool else type.dtype.newbyteorder("<")
    array = contents[offsets[0] : offsets[1]].view(stored).astype(type.dtype, copy=False)
    return array.reshape(shape)
