"""The scales of a node's tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import numpy as np
import numpy.typing as npt

from sartor import ops
from sartor.frontends.importer.converters import F
from sartor.frontends.importer.multipliers import fixed_point as fixed_point
from sartor.frontends.importer.multipliers import rescaling as rescaling
from sartor.frontends.importer.nodes import Node
from sartor.frontends.importer.scales import checked
from sartor.frontends.tflite.table import QUANTIZED, READS_SCALES, operator
from sartor.ir import Array, DType, Quantization, TensorType, Value
from sartor.ops import Rounding
from sartor.ops.base import require
from sartor.ops.quantized.fixed_point import rounded_away
from sartor.support.errors import ModelError, UnsupportedError, quoted

INT8, UINT8, INT16, INT32, INT64 = map(np.dtype, ("int8", "uint8", "int16", "int32", "int64"))
BYTES = (INT8, UINT8)
NARROW = (*BYTES, INT16)

_LEAST_SCALE = float(np.finfo(np.float32).smallest_subnormal)
_RANGES = {
    "NONE": (-math.inf, math.inf),
    "RELU": (0, math.inf),
    "RELU6": (0, 6),
    "RELU_0_TO_1": (0, 1),
    "RELU_N1_TO_1": (-1, 1),
}


def quantized(name: str, ignores: Collection[str] = ()) -> Callable[[F], F]:
    """Registers the form of an operator that has a quantized input or output."""
    READS_SCALES.add(name)
    return operator(QUANTIZED + name, ignores=ignores)


@dataclass(frozen=True)
class Grid:
    """The real numbers that a tensor with one scale can hold."""

    dtype: DType
    quantization: Quantization

    @staticmethod
    def of(value: Value, dtypes: Collection[DType] = NARROW, any_zero_point: bool = False) -> Grid:
        """Unless `any_zero_point` is set, only bytes may have a zero point other than 0."""
        return Grid._checked(value.type, value.name, dtypes, any_zero_point)

    @staticmethod
    def after(node: Node, dtypes: Collection[DType] = NARROW, any_zero_point: bool = False) -> Grid:
        """Of the node's output."""
        return Grid._checked(node.declared[0], node.outputs[0], dtypes, any_zero_point)

    @staticmethod
    def _checked(
        type: TensorType, name: str, dtypes: Collection[DType], any_zero_point: bool
    ) -> Grid:
        if type.dtype not in dtypes:
            raise UnsupportedError(f"it has no form for {type.dtype} here")
        quantization = quantization_of(type, name)
        if quantization.axis is not None:
            raise UnsupportedError("only weights may have a scale for each channel")
        centred = any_zero_point or type.dtype in BYTES or quantization.zero_point == (0,)
        require(centred, f"tensor {quoted(name)} is {type.dtype}, so its zero point must be 0")
        return Grid(type.dtype, quantization)

    @property
    def scale(self) -> float:
        """A float32 value. It widens a ratio to float64, but leaves a float32 array as it is.

        A scale of 0 counts as the least positive one, so that a ratio can have it below the line.
        """
        return self.quantization.scale[0] or _LEAST_SCALE

    @property
    def zero_point(self) -> int:
        return self.quantization.zero_point[0]

    def require(self, scale: float, zero_point: int, node: Node) -> None:
        """For the output of an operator whose arithmetic allows just one grid."""
        require(
            abs(self.scale / scale - 1) <= 1e-3 and self.zero_point == zero_point,
            f"tensor {quoted(node.outputs[0])} must have scale 1/{1 / scale:g} and zero point "
            f"{zero_point}, not {self.scale:g} and {self.zero_point}",
        )

    def steps(self) -> Array:
        """Each value of the type, from the lowest up, less the zero point."""
        limits = np.iinfo(self.dtype)
        return np.arange(limits.min, limits.max + 1) - self.zero_point

    def reals(self) -> Array:
        """What each of those stands for, in float32."""
        return self.steps().astype(np.float32) * self.quantization.scale[0]

    def bounds(self, activation: str = "NONE") -> tuple[int, int]:
        """The stored values that the activation leaves."""
        limits = np.iinfo(self.dtype)
        with np.errstate(over="ignore"):
            steps = np.array(_RANGES[activation], np.float32) / self.scale
        steps = rounded_away(np.clip(steps.astype(np.float64), -(2**33), 2**33))
        low, high = np.clip(steps + self.zero_point, limits.min, limits.max)
        return int(low), int(high)

    def rescaling(
        self,
        ratios: npt.ArrayLike,
        activation: str = "NONE",
        rounding: Rounding = Rounding.TWICE,
        source: Grid | None = None,
    ) -> ops.Requantize:
        """Onto this grid, from integers whose steps are `ratios` of its own."""
        return replace(
            rescaling(ratios, rounding),
            dtype=self.dtype,
            bounds=self.bounds(activation),
            zero_point=self.zero_point,
            source_zero_point=source.zero_point if source else 0,
            quantization=self.quantization,
        )


def quantization_of(type: TensorType, name: str) -> Quantization:
    if type.quantization is None:
        raise ModelError(f"tensor {quoted(name)} needs a scale, but has none or one of 0")
    return checked(type.quantization, type.dtype, type.shape, name, allows_zero=True)


def grids(node: Node, *inputs: Value, dtypes: Collection[DType] = NARROW) -> list[Grid]:
    """Of the inputs and then of the output, which must all have one type."""
    first = Grid.of(inputs[0], dtypes)
    others = [Grid.of(each, [first.dtype]) for each in inputs[1:]]
    return [first, *others, Grid.after(node, [first.dtype])]
