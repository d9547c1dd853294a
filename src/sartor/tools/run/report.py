"""Says what a model's outputs hold. The fields' names are those of `sartor run`'s JSON."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sartor import TensorInfo
from sartor.ir import Array
from sartor.tools import terminal

_MOST_VALUES = 10  # a larger output is shown by its range and mean


@dataclass(frozen=True)
class Summary:
    """Of one output. The numbers are real ones where it is quantized."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    dequantized: bool
    values: Sequence[Any] | None = None
    min: float | None = None
    max: float | None = None
    mean: float | None = None


def summaries(infos: Sequence[TensorInfo], outputs: Mapping[str, Array]) -> list[Summary]:
    return [_summary(info, outputs[info.name]) for info in infos]


def _summary(info: TensorInfo, stored: Array) -> Summary:
    head = info.name, str(stored.dtype), stored.shape, info.quantization is not None
    array = stored if info.quantization is None else info.dequantize(stored)
    if array.size <= _MOST_VALUES or array.dtype.kind not in "biuf":
        return Summary(*head, array.ravel()[:_MOST_VALUES].tolist())
    with np.errstate(invalid="ignore"):
        mean = array.mean(dtype=np.float64)
    return Summary(*head, None, float(array.min()), float(array.max()), float(mean))


def show_outputs(found: Sequence[Summary]) -> None:
    for each in found:
        if each.values is None:
            text = f"from {each.min:.6g} to {each.max:.6g}, mean {each.mean:.6g}"
        else:
            words = (f"{v:.6g}" if isinstance(v, float) else str(v) for v in each.values)
            text = f"values {' '.join(words)}"
        kind = f"{each.dtype}{list(each.shape)}"
        terminal.say(f"Output {each.name}: {kind}, {'dequantized ' * each.dequantized}{text}")
