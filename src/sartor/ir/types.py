"""What a tensor is, apart from its contents."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import numpy.typing as npt

from sartor.ir.extents import Shape

Array = npt.NDArray[Any]
DType = np.dtype[Any]


@dataclass(frozen=True)
class Quantization:
    """real = scale * (stored - zero_point), with one pair or one for each index of `axis`."""

    scale: tuple[float, ...]
    zero_point: tuple[int, ...]
    axis: int | None = None


@dataclass(frozen=True)
class TensorType:
    """A tensor inside a graph. Every size is known."""

    shape: Shape
    dtype: DType
    quantization: Quantization | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def with_shape(self, shape: Shape) -> TensorType:
        return replace(self, shape=shape)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


@dataclass(frozen=True)
class TensorInfo:
    """An input or output of a model. An open dimension is its name, or None if it has none."""

    name: str
    shape: tuple[int | str | None, ...]
    dtype: DType
    quantization: Quantization | None = None
