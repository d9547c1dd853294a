"""Running sums and products along an axis."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sartor.ir import Array, TensorType
from sartor.kernels.expr import select
from sartor.kernels.primitives import Combine, Fold, Primitive, Reduce, axes, folded
from sartor.kernels.tensor import Operand, Target
from sartor.ops.base import Lowerable, require_axis, require_kind, widened
from sartor.support.errors import UnsupportedError

# The kernel reduces the whole axis again for each element, so its time is quadratic in this.
_MAX_AXIS_LENGTH = 2048


@dataclass(frozen=True)
class Cumulative(Lowerable):
    """Running sums or products along `axis`. If `exclusive`, each leaves out its own element."""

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
        if x.shape[self.axis] > _MAX_AXIS_LENGTH:
            raise UnsupportedError(f"its kernel is for axes of up to {_MAX_AXIS_LENGTH} elements")
        shape = (*x.shape, x.shape[self.axis])
        *at, other = axes(shape)
        early, late = (at[self.axis], other) if self.reverse else (other, at[self.axis])
        term = x[[*at[: self.axis], other, *at[self.axis + 1 :]]]
        combine = Combine.PRODUCT if self.product else Combine.SUM
        counts = early < late if self.exclusive else early <= late
        fold = Fold(combine, select(counts, term, combine.identity(term.type)))
        reduced = (False,) * len(at) + (True,)
        return [Reduce(shape, reduced, (fold,), output.store(at, folded(term.type)))]
