"""What an operator offers beyond its shape rule and its reference, and checks that all share."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np

from sartor.ir import Array, Layout, Op, Shape, TensorType, is_one
from sartor.kernels.expr import Expr
from sartor.kernels.primitives import Map, Primitive, axes
from sartor.kernels.tensor import Index, Operand, Target, Tensor, stretched
from sartor.support.errors import ModelError, UnsupportedError

T = TypeVar("T")


class Lowerable(Op):
    """An operator that back ends can generate kernels for."""

    # Whether it reads each input element so few times that an expression may stand in for one.
    inlines_inputs: ClassVar[bool] = False

    @abstractmethod
    def lower(self, outputs: Sequence[Target], inputs: Sequence[Operand]) -> list[Primitive]:
        """The primitives that compute it, for any strides. May raise UnsupportedError."""

    def reads_well(self, slot: int, layout: Layout) -> bool:
        """Whether reading this input where it lies beats copying it first."""
        return layout.inner_stride == 1

    def writes_well(self, layout: Layout) -> bool:
        """Whether writing its output there beats writing it densely and copying it."""
        return layout.inner_stride == 1


class Permutable(Op):
    """An operator that keeps its inputs' axes, so that a transpose can move past it."""

    @abstractmethod
    def permuted(self, permutation: Sequence[int]) -> Op:
        """The same work on tensors in which this one's axis `a` is axis `permutation[a]`."""


class Mapped(Lowerable):
    """Each element of the output is an expression of its own index."""

    @abstractmethod
    def element(self, at: Index, shape: Shape, *inputs: Any, **named: Any) -> Expr:
        """The element at `at` of an output of this shape."""

    def lower(self, outputs: Sequence[Target], inputs: Sequence[Operand]) -> list[Primitive]:
        (output,) = outputs
        at = axes(output.shape)
        return [Map(output.shape, output.store(at, self.element(at, output.shape, *inputs)))]


class IndexPreserving(Mapped):
    """Reads an input of the output's shape at the output's index only, so it can be an epilogue."""

    inlines_inputs = True


class Pointwise(IndexPreserving, Permutable):
    """Arithmetic on inputs that broadcast against each other."""

    # Inputs that differ from layer to layer. They never become literals, so layers share kernels.
    loaded_inputs: ClassVar[tuple[int, ...]] = ()

    @abstractmethod
    def compute(self, *inputs: Any, **named: Any) -> Expr:
        """One element from one element of each input."""

    def element(self, at: Index, shape: Shape, *inputs: Operand) -> Expr:
        return self.compute(*(stretched(each, at, shape) for each in inputs))

    def permuted(self, permutation: Sequence[int]) -> Op:
        return self


def in_memory(operand: Operand | Target) -> Tensor:
    assert isinstance(operand, Tensor), "fusion gave an expression to an operator that takes none"
    return operand


def require(condition: object, message: str) -> None:
    if not condition:
        raise ModelError(message)


def require_axis(axis: int, rank: int) -> None:
    require(0 <= axis < rank, f"axis {axis} is outside rank {rank}")


def require_same_dtype(*types: TensorType) -> None:
    require(len({each.dtype for each in types}) == 1, "the inputs differ in type")


def require_kind(kinds: str, *types: TensorType) -> None:
    """`kinds` are NumPy's letters. Quantized values are of no kind."""
    for each in types:
        if each.quantization is not None or each.dtype.kind not in kinds:
            quantized = "quantized " if each.quantization else ""
            raise UnsupportedError(f"it does not take {quantized}{each.dtype}")


def broadcast_shape(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    result = []
    for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        larger = [size for size in sizes if size != 1] or [s for s in sizes if not is_one(s)] or [1]
        require(len(set(larger)) == 1, "the shapes do not broadcast")
        result.append(larger[0])
    return tuple(result)


def moved(by_axis: Sequence[T], permutation: Sequence[int]) -> tuple[T, ...]:
    """An attribute that has one entry for each axis, for `Permutable.permuted`."""
    return tuple(by_axis[list(permutation).index(axis)] for axis in range(len(permutation)))


def widened(array: Array) -> Array:
    """Floats as float64, so that the reference's own rounding is out of the picture."""
    return array.astype(np.float64) if array.dtype.kind == "f" else array
