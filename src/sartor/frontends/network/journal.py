"""The public calls that built a network, which are what a `.sartor` file stores."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence, Set, ValuesView
from dataclasses import dataclass
from typing import Any

import numpy as np

from sartor.frontends.network.arguments import cannot_change
from sartor.frontends.network.tensor import Tensor
from sartor.ir import Op, Quantization


@dataclass(frozen=True)
class Numbered:
    """Stands for a `Tensor`, which would tie a network to itself and so delay its release."""

    number: int


@dataclass(frozen=True, eq=False)
class Call:
    method: str
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    results: Sequence[int]  # their numbers

    @staticmethod
    def of(method: str, operands: Sequence[Any], options: Mapping[str, Any], made: Any) -> Call:
        """From arguments that are `frozen`."""
        results = [made] if isinstance(made, Tensor) else made or []
        named = {key: _numbered(each) for key, each in options.items()}
        return Call(method, _numbered(operands), named, [each._number for each in results])


def frozen(value: Any) -> Any:
    """An argument that means the same, and that its owner can no longer change or use up."""
    if isinstance(value, int | float | str | bytes | type | np.generic | None):
        return value
    if isinstance(value, tuple):
        return tuple(map(frozen, value))
    if isinstance(value, list | Iterator | Set | Mapping | ValuesView):
        return list(map(frozen, value))
    if isinstance(value, Op | Quantization):
        return copy.deepcopy(value)
    if not (isinstance(value, Sequence) or hasattr(value, "__array__")):
        return value
    try:
        array = np.asarray(value)
    except ValueError:  # rows of different lengths
        return list(map(frozen, value))
    if array.dtype.kind not in "biuf":
        return array.copy() if array is value else frozen(array.tolist())
    return array if cannot_change(array) else np.ndarray(array.shape, array.dtype, array.tobytes())


def _numbered(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_numbered(each) for each in value]
    return Numbered(value._number) if isinstance(value, Tensor) else value
