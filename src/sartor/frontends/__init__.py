"""Reads model files. The content decides the format."""

from __future__ import annotations

import os
import stat
from pathlib import Path

from sartor.frontends.foreign import foreign_kind
from sartor.frontends.parsed import ParsedModel
from sartor.support.errors import InputError, ModelError

NO_SIGNATURES = "only a TFLite file has signatures to pick from"


def parse(
    source: str | os.PathLike[str] | bytes | bytearray | memoryview, signature: str | None = None
) -> ParsedModel:
    """Reads a TFLite or ONNX model from a path or from the file's bytes."""
    if isinstance(source, bytes | bytearray | memoryview):
        path, label = None, "the model's bytes"
    elif isinstance(source, str | os.PathLike):
        path, label = Path(os.fsdecode(source)), repr(os.fsdecode(source))
    else:
        raise InputError(f"a model is given as a path or as bytes, not as {type(source).__name__}")
    try:
        # Weights are views of these bytes, so a buffer that its owner could change is copied.
        return _parse(_read(path) if path else bytes(source), path, signature)  # type: ignore[arg-type]
    except ModelError as error:
        raise ModelError(f"cannot load {label}: {error}") from None


def _read(path: Path) -> bytes:
    try:
        if stat.S_ISDIR(path.stat().st_mode):
            raise ModelError("it is a directory, not a model file")
        return path.read_bytes()
    except FileNotFoundError:
        raise ModelError("there is no such file") from None
    except (OSError, ValueError) as error:
        raise ModelError(f"it cannot be read: {getattr(error, 'strerror', error)}") from None


def _parse(data: bytes, path: Path | None, signature: str | None) -> ParsedModel:
    """Each importer is imported only for a file of its own, because that takes up to a second."""
    if not data:
        raise ModelError("it is empty")
    if data[4:8] == b"TFL3":
        from sartor.frontends.tflite import parse_tflite

        return parse_tflite(data, signature)
    if kind := foreign_kind(data):
        raise ModelError(f"it is not a TFLite or ONNX model, but {kind}")
    if signature is not None:
        raise InputError(NO_SIGNATURES)
    from sartor.frontends.onnx.reader import parse_onnx

    return parse_onnx(data, path.parent if path else None)
