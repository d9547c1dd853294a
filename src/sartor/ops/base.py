"""The base classes of operators, and the helpers that their shape rules share.

Each of these specialises the one before it, and lets fusion do more: `Op` runs only on the
reference back end, `Lowerable` has kernels, `Mapped` can be inlined into its readers,
`IndexPreserving` can be another layer's epilogue, and `Pointwise` is plain arithmetic.
"""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np

from sartor.ir import Array, Layout, Op, Shape, TensorType, is_one
from sartor.ir.symbolic import complexity, example, same_size
from sartor.kernels.expr import Expr
from sartor.kernels.primitives import Map, Primitive, axes
from sartor.kernels.tensor import Index, Operand, Target, Tensor, stretched
from sartor.support.errors import ModelError, UnsupportedError

T = TypeVar("T")


class Lowerable(Op):
    """An operator that back ends can generate kernels for."""

    # Whether fusion may compute its inputs inside its own kernel, instead of in memory. That pays
    # only if it reads each input element just a few times.
    inlines_inputs: ClassVar[bool] = False
    # Whether it may share a kernel with other layers at all.
    is_fusable: ClassVar[bool] = True

    @property
    def result_count(self) -> int | None:
        """How many of its outputs are results, or None if all are. The rest are working memory."""
        return None

    @abstractmethod
    def lower(self, outputs: Sequence[Target], inputs: Sequence[Operand]) -> list[Primitive]:
        """Returns the primitives that compute it, for any strides. May raise UnsupportedError."""

    def reads_well(self, slot: int, layout: Layout) -> bool:
        """Whether reading input `slot` in this layout is faster than copying it densely first."""
        return layout.inner_stride == 1

    def writes_well(self, layout: Layout) -> bool:
        """Whether writing its output in this layout is faster than writing densely and copying."""
        return layout.inner_stride == 1


class Permutable(Op):
    """An operator that keeps its inputs' axes, so that a transpose can move past it."""

    @abstractmethod
    def permuted(self, permutation: Sequence[int]) -> Op:
        """Returns the same operator for tensors whose axis `a` has moved to `permutation[a]`."""


class Mapped(Lowerable):
    """An operator that lowers to a `Map`: each output element is an expression of its index."""

    @abstractmethod
    def element(self, at: Index, shape: Shape, *inputs: Any, **named: Any) -> Expr:
        """Returns the expression for the element at index `at` of an output of this shape."""

    def lower(self, outputs: Sequence[Target], inputs: Sequence[Operand]) -> list[Primitive]:
        (output,) = outputs
        at = axes(output.shape)
        return [Map(output.shape, output.store(at, self.element(at, output.shape, *inputs)))]


class IndexPreserving(Mapped):
    """A `Mapped` operator that reads any input of the output's shape only at the output's index.

    So it can be fused as the epilogue of the layer that produces such an input.
    """

    inlines_inputs = True


class Pointwise(IndexPreserving, Permutable):
    """Element-wise arithmetic on inputs that broadcast against each other."""

    # The inputs that are loaded from memory even if they are scalar constants. They differ from
    # layer to layer, so as literals they would stop those layers from sharing a kernel.
    loaded_inputs: ClassVar[tuple[int, ...]] = ()

    @abstractmethod
    def compute(self, *inputs: Any, **named: Any) -> Expr:
        """Returns the expression for one output element, given one element of each input."""

    def element(self, at: Index, shape: Shape, *inputs: Operand) -> Expr:
        return self.compute(*(stretched(each, at, shape) for each in inputs))

    def reads_well(self, slot: int, layout: Layout) -> bool:
        # Swapped pairs, as in a rotary embedding, are read as slowly by a copy as by this layer.
        swaps_pairs = layout.inner_stride == -1 and same_size(layout.shape[-1], 2)
        return swaps_pairs or super().reads_well(slot, layout)

    def permuted(self, permutation: Sequence[int]) -> Op:
        return self


def result_count(op: Op) -> int | None:
    """Returns how many of any operator's outputs are results, or None if all are."""
    return op.result_count if isinstance(op, Lowerable) else None


def in_memory(operand: Operand | Target) -> Tensor:
    """Returns an operand as a `Tensor`, for a lowering that needs its address and strides."""
    assert isinstance(operand, Tensor), "fusion gave an expression to an operator that takes none"
    return operand


def require(condition: object, message: str) -> None:
    """Raises ModelError with this message unless the condition holds."""
    if not condition:
        raise ModelError(message)


def require_axis(axis: int, rank: int) -> None:
    require(0 <= axis < rank, f"axis {axis} is outside rank {rank}")


def require_same_dtype(*types: TensorType) -> None:
    require(len({each.dtype for each in types}) == 1, "the inputs differ in type")


def require_kind(kinds: str, *types: TensorType) -> None:
    """Refuses quantized types, and those whose NumPy kind is not among the letters `kinds`."""
    for each in types:
        if each.quantization is not None or each.dtype.kind not in kinds:
            quantized = "quantized " if each.quantization else ""
            raise UnsupportedError(f"it does not take {quantized}{each.dtype}")


def broadcast_shape(*shapes: Shape) -> Shape:
    """Returns the shape to which NumPy's rules stretch all of these."""
    rank = max(map(len, shapes))
    padded = ((1,) * (rank - len(shape)) + shape for shape in shapes)
    return tuple(functools.reduce(_broadcast_size, sizes) for sizes in zip(*padded, strict=True))


def _broadcast_size(a: int, b: int) -> int:
    """Of two different symbolic sizes, guards hold either that they are equal or that one is 1.

    So afterwards an axis is stretched exactly where its example differs from the result's.
    """
    if is_one(a) or is_one(b) or a is b:
        return b if is_one(a) else a
    if example(a) == example(b) or 1 not in (example(a), example(b)):
        require(a == b, "the shapes do not broadcast")
        return min(a, b, key=complexity)
    small, large = (a, b) if example(a) == 1 else (b, a)
    require(small == 1, "the shapes do not broadcast")
    return large


def moved(by_axis: Sequence[T], permutation: Sequence[int]) -> tuple[T, ...]:
    """Reorders an attribute that has an entry for each axis, for `Permutable.permuted`."""
    return tuple(by_axis[list(permutation).index(axis)] for axis in range(len(permutation)))


def widened(array: Array) -> Array:
    """Returns floats as float64, so that a reference's own rounding error is negligible."""
    return array.astype(np.float64) if array.dtype.kind == "f" else array
