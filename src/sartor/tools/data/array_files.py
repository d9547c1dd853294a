"""Reads and writes .npy, .npz and ONNX .pb files. It never unpickles, since that could run code."""

import io
import json
import tokenize
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from sartor import InputError, ModelError
from sartor.ir import Array
from sartor.support.atomic_write import replacing

# What NumPy's reader and zipfile raise for a damaged file. A header can claim any size.
_DECODE_ERRORS = (
    EOFError,
    MemoryError,
    OverflowError,
    RuntimeError,
    SyntaxError,
    TypeError,
    ValueError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


def read_bytes(path: Path) -> bytes:
    """Reads a user's file, and raises InputError if it is unreadable or empty."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except MemoryError:
        raise InputError(f"cannot read {path}: it does not fit in memory") from None
    if not data:
        raise InputError(f"{path} is empty")
    return data


def decoded(origin: str, data: bytes) -> str:
    """Decodes a text file. `origin` names it in the error message."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise InputError(f"{origin} is not text in UTF-8 or UTF-16: {error}") from None


def numpy_arrays(path: Path, data: bytes) -> dict[str, Array] | None:
    """Returns the arrays of a .npz by name, or that of a .npy under "". Other formats give None."""
    if not data.startswith((np.lib.format.MAGIC_PREFIX, b"PK\x03\x04")):
        return None
    try:
        loaded = np.load(io.BytesIO(data), allow_pickle=False)
        arrays = {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except _DECODE_ERRORS as error:
        raise InputError(f"cannot read {path} as NumPy arrays: {error}") from None
    if not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise InputError(f"{path} is a zip archive, but not one of NumPy arrays")
    return arrays


def tensor_proto(path: Path, data: bytes) -> dict[str, Array] | None:
    """Returns the array of an ONNX TensorProto under its name. Other formats give None."""
    from google.protobuf.message import DecodeError

    from sartor.frontends.importer.nodes import Unreadable
    from sartor.frontends.onnx.messages import proto
    from sartor.frontends.onnx.tensors import TYPE_CODES, TensorFiles, read_tensor, text

    try:
        tensor = proto.TensorProto.FromString(data)
    except DecodeError:
        return None
    if not tensor.data_type or tensor.data_type not in TYPE_CODES.values():
        return None  # protobuf has no signature, and reads many foreign files as empty messages
    if tensor.data_location == proto.TensorProto.EXTERNAL:
        raise InputError(f"{path} keeps its values in another file; save them inside it")
    try:
        found = read_tensor(tensor, TensorFiles())
    except ModelError as error:
        raise InputError(f"cannot read {path} as an ONNX tensor: {error}") from None
    if isinstance(found, Unreadable):
        raise InputError(f"cannot read {path}: Sartor has no {found.what}")
    return {text(tensor.name): found.constant.array()}


def check_destination(path: Path, count: int) -> None:
    """Refuses a file name that does not suit `count` arrays, before the model has run."""
    if path.suffix.lower() not in (".npy", ".npz"):
        raise InputError(f"cannot write {path}: its name must end in .npz or .npy")
    if path.suffix.lower() == ".npy" and count != 1:
        raise InputError(f"a .npy file holds one array and the model has {count} outputs; use .npz")


def write_arrays(path: Path, arrays: Mapping[str, Array], comment: bytes = b"") -> None:
    """Writes to a path that `check_destination` allows. A .npz gets `comment` as a zip comment."""
    with replacing(path) as file:
        if path.suffix.lower() == ".npy":
            [array] = arrays.values()
            np.save(file, array, allow_pickle=False)
            return
        # np.savez takes names as keywords, so it cannot store an output that is named "file".
        with zipfile.ZipFile(file, "w") as archive:
            archive.comment = comment
            for name, array in arrays.items():
                # A NUL would end the name, and a lone surrogate has no UTF-8.
                key = name.replace("\0", "\\x00").encode(errors="backslashreplace").decode()
                with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                    np.save(member, array, allow_pickle=False)
