"""Opens a session's model file, and raises the exception that ONNX Runtime has for a bad one."""

from __future__ import annotations

from pathlib import Path

from sartor import SartorError
from sartor.compat.onnxruntime import errors
from sartor.frontends import read
from sartor.frontends.onnx.metadata import OnnxMetadata
from sartor.runtime.cache.sources import CachedModelFile
from sartor.support import cache, limits


def open_model(source: Path | bytes) -> tuple[CachedModelFile, OnnxMetadata]:
    """Returns the file and its metadata. If the cache has seen the file, it is not parsed."""
    label = repr(str(source)) if isinstance(source, Path) else "the model's bytes"
    try:
        with limits.enforced():
            file = CachedModelFile(read(source), None, cache.current())
    except SartorError as error:
        raise _file_error(source, label) or errors.translated(error) from None
    if not isinstance(file.metadata, OnnxMetadata):
        raise _not_onnx(label)
    return file, file.metadata


def _file_error(source: Path | bytes, label: str) -> SartorError | None:
    """Finds why a file failed to open, or returns None if the fault is inside an ONNX graph.

    Sartor has one ModelError for all these cases, but programs tell ONNX Runtime's apart.
    """
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

    from sartor.frontends.onnx.messages import proto

    try:
        model = proto.ModelProto.FromString(
            source.read_bytes() if isinstance(source, Path) else source
        )
    except (FileNotFoundError, NotADirectoryError):
        return errors.NoSuchFile(f"cannot load {label}: there is no such file")
    except IsADirectoryError:
        return errors.InvalidProtobuf(f"cannot load {label}: it is a directory")
    except DecodeError:
        return _not_onnx(label)
    except (OSError, ValueError) as error:
        return errors.Fail(f"cannot load {label}: {error}")
    if not model.HasField("graph"):
        return errors.InvalidArgument(f"cannot load {label}: it holds no graph")
    return None


def _not_onnx(label: str) -> SartorError:
    return errors.InvalidProtobuf(f"cannot load {label}: it is no ONNX model, or is damaged")
