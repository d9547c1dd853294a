"""A TFLite file's graphs as its schema has them, before they become nodes.

A `.sartor` file stores these, so they hold what the file says and nothing that follows from it.
"""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sartor.frontends.nodes import Unreadable
from sartor.ir import Array, TensorInfo, TensorType

_CUSTOM = "custom operator "


def custom_name(code: str) -> str:
    return f"{_CUSTOM}{code!r}"


@dataclass(frozen=True)
class TensorRecord:
    name: str
    type: TensorType
    signature: tuple[int, ...]  # its shape, with -1 for open dimensions; may be empty
    data: Array
    unreadable: Unreadable | None
    is_complex: bool
    is_variable: bool
    blocks: tuple[int, int] | None  # the index of the tensor of their scales, and their size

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
