"""Writes the copy of a model that the option `optimized_model_filepath` asks for."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from sartor.compat.onnxruntime import errors
from sartor.frontends import read
from sartor.support.atomic_write import replacing
from sartor.support.errors import InputError, SartorError

_MOST_BYTES = 2**31 - 1  # the largest size of a protobuf message


def write_copy(source: Path | bytes, side_files: Collection[str], target: Path) -> None:
    """Writes a file that loads as the model does, and replaces none of the model's own files.

    `side_files` hold the model's external data. A copy in another folder cannot refer to those,
    so it holds the data itself.
    """
    try:
        data = bytes(read(source).data)
        if isinstance(source, Path):
            if _is_same(target, source):
                return
            if any(_is_same(target, source.parent / each) for each in side_files):
                raise InputError(f"cannot replace {target}: it holds the model's weights")
            if side_files and not _is_same(target.parent, source.parent):
                data = _with_external_data(data, source.parent)
        with replacing(target) as file:
            file.write(data)
    except SartorError as error:
        raise errors.Fail(f"optimized_model_filepath: {error}") from None


def _is_same(path: Path, other: Path) -> bool:
    try:
        return path.samefile(other)
    except (OSError, ValueError):
        return False


def _with_external_data(data: bytes, folder: Path) -> bytes:
    """Returns the model's bytes with all its external data moved into them."""
    from sartor.frontends.onnx.messages import proto
    from sartor.frontends.onnx.tensors import external_bytes

    model, size = proto.ModelProto.FromString(data), len(data)
    for tensor in _messages(model):
        if not isinstance(tensor, proto.TensorProto) or tensor.data_location != tensor.EXTERNAL:
            continue
        tensor.raw_data = raw = external_bytes(tensor, folder)
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
        if (size := size + len(raw)) > _MOST_BYTES:
            raise InputError(
                "the model's external data does not fit into one file; "
                "name a file in the model's own folder"
            )
    whole: bytes = model.SerializeToString()
    return whole


def _messages(message: Any) -> Iterator[Any]:
    """Yields a protobuf message and all the messages inside it."""
    yield message
    for field, value in message.ListFields():
        if field.message_type is not None:
            for each in [value] if hasattr(value, "ListFields") else value:
                yield from _messages(each)
