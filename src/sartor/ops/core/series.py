"""Operators that depend on the order of the elements along an axis."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from sartor.ir import Array, DType, Op, TensorType
from sartor.kernels.expr import select
from sartor.kernels.primitives import Combine, Fold, Primitive, Reduce, axes, folded
from sartor.kernels.tensor import Operand, Target
from sartor.ops.base import Lowerable, require, require_axis, require_kind, widened
from sartor.support.errors import UnsupportedError

_LONGEST = 2048  # a kernel folds afresh for each element, so its time grows with the square


@dataclass(frozen=True)
class Cumulative(Lowerable):
    """Running sums or products. An `exclusive` one leaves out the element at its own place."""

    axis: int
    product: bool = False
    exclusive: bool = False
    reverse: bool = False

    @property
    def name(self) -> str:
        return "CumProd" if self.product else "CumSum"

    def infer(self, x: TensorType) -> TensorType:
        require_kind("fiu", x)
        require_axis(self.axis, x.rank)
        return x

    def reference(self, x: Array) -> Array:
        step = -1 if self.reverse else 1
        rows = np.moveaxis(widened(x), self.axis, -1)[..., ::step]
        if self.exclusive:
            rows = np.insert(rows, 0, int(self.product), -1)[..., :-1]
        running = rows.cumprod(-1, rows.dtype) if self.product else rows.cumsum(-1, rows.dtype)
        return np.moveaxis(running[..., ::step], -1, self.axis)

    def lower(self, outputs: Sequence[Target], inputs: Sequence[Operand]) -> list[Primitive]:
        (output,), (x,) = outputs, inputs
        if x.shape[self.axis] > _LONGEST:
            raise UnsupportedError(f"its kernel is for axes of up to {_LONGEST} elements")
        shape = (*x.shape, x.shape[self.axis])
        *at, other = axes(shape)
        early, late = (at[self.axis], other) if self.reverse else (other, at[self.axis])
        term = x[[*at[: self.axis], other, *at[self.axis + 1 :]]]
        combine = Combine.PRODUCT if self.product else Combine.SUM
        counts = early < late if self.exclusive else early <= late
        fold = Fold(combine, select(counts, term, combine.identity(term.type)))
        reduced = (False,) * len(at) + (True,)
        return [Reduce(shape, reduced, (fold,), output.store(at, folded(term.type)))]


@dataclass(frozen=True)
class TopK(Op):
    """The `count` greatest or least elements in order, and their indices.

    Among equals the lowest index comes first. NaN is greater than any number.
    """

    axis: int
    count: int
    least: bool = False
    dtype: DType = field(default=np.dtype(np.int64))

    def infer(self, x: TensorType) -> tuple[TensorType, TensorType]:
        require_kind("fiu", replace(x, quantization=None))
        require_axis(self.axis, x.rank)
        size = x.shape[self.axis]
        require(0 <= self.count <= size, f"{self.count} elements cannot be taken from {size}")
        shape = (*x.shape[: self.axis], self.count, *x.shape[self.axis + 1 :])
        return x.with_shape(shape), TensorType(shape, np.dtype(self.dtype))

    def reference(self, x: Array) -> tuple[Array, Array]:
        if self.least:
            order = np.argsort(x, self.axis, kind="stable")
        else:
            backward = np.argsort(np.flip(x, self.axis), self.axis, kind="stable")
            order = x.shape[self.axis] - 1 - np.flip(backward, self.axis)
        indices = np.take(order, np.arange(self.count), self.axis)
        return np.take_along_axis(x, indices, self.axis), indices


@dataclass(frozen=True)
class Fourier(Op):
    """The discrete Fourier transform along the last axis but one.

    The last holds the real part and, if it has size 2, the imaginary. The result has both.
    """

    inverse: bool = False

    def infer(self, x: TensorType) -> TensorType:
        require_kind("f", x)
        require(x.rank >= 2 and x.shape[-1] in (1, 2), "the last axis must have size 1 or 2")
        require(x.shape[-2] > 0, "the signal is empty")
        return x.with_shape((*x.shape[:-1], 2))

    def reference(self, x: Array) -> Array:
        """In the input's own precision, whose rounding ONNX's expected results include."""
        signal = x[..., 0] + (x[..., 1] if x.shape[-1] == 2 else 0) * np.complex64(1j)
        result = np.fft.ifft(signal) if self.inverse else np.fft.fft(signal)
        return np.stack([result.real, result.imag], -1)
