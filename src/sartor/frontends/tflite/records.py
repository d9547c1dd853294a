"""A TFLite file's graphs as its schema has them, before they become nodes.

A `.sartor` file stores these, so they hold what the file says and nothing that follows from it.
"""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from sartor.frontends.importer.nodes import Unreadable
from sartor.ir import Array, TensorInfo, TensorType
from sartor.support.errors import ModelError

T = TypeVar("T")

DAMAGED = "the TFLite file is truncated or damaged"
_CUSTOM = "custom operator "


def at(items: Sequence[T], index: int, what: str) -> T:
    """The item that the file refers to by this index."""
    if not 0 <= index < len(items):
        raise ModelError(f"{DAMAGED}: it refers to {what} {index}, but has {len(items)}")
    return items[index]


def custom_name(code: str) -> str:
    return f"{_CUSTOM}{code!r}"


@dataclass(frozen=True)
class Blocks:
    """A quantization with a scale for each block of a tensor."""

    scales: int  # the index of the tensor that holds them
    zero_points: int  # likewise, or -1 if they are all 0
    size: int  # of a block along the last axis
    shape: tuple[int, ...]  # of a block. If there is one, the size does not count


@dataclass(frozen=True)
class TensorRecord:
    name: str
    type: TensorType
    signature: tuple[int, ...]  # its shape, with -1 for open dimensions; may be empty
    data: Array
    unreadable: Unreadable | None
    is_complex: bool
    is_variable: bool
    blocks: Blocks | None

    def info(self) -> TensorInfo:
        sizes = self.type.shape
        signature = self.signature if len(self.signature) == len(sizes) else sizes
        shape = tuple(
            size if min(size, stated) >= 0 else None
            for size, stated in zip(sizes, signature, strict=True)
        )
        return TensorInfo(self.name, shape, self.type.dtype, self.type.quantization)


@dataclass(frozen=True)
class OperatorRecord:
    """Tensors go by their indices. An input that is left out is -1."""

    name: str
    inputs: Sequence[int]
    outputs: Sequence[int]
    options: Mapping[str, Any]
    intermediates: Sequence[int]
    custom_options: bytes

    @property
    def custom_code(self) -> str | None:
        is_custom = self.name.startswith(_CUSTOM)
        return ast.literal_eval(self.name.removeprefix(_CUSTOM)) if is_custom else None


@dataclass(frozen=True)
class GraphRecord:
    tensors: Sequence[TensorRecord]
    operators: Sequence[OperatorRecord]
    inputs: Sequence[int]
    outputs: Sequence[int]
