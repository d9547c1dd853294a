"""`Tensor`, the handle that the methods of `Network` take and return."""

from __future__ import annotations

from collections.abc import Callable
from typing import NoReturn, Protocol, TypeAlias

import numpy.typing as npt

from sartor.frontends.network.arguments import BinaryName, UnaryName
from sartor.ir import DType, Quantization, TensorInfo
from sartor.support.errors import ModelError

Operand: TypeAlias = "Tensor | npt.ArrayLike"


class TensorOwner(Protocol):
    """The methods of `Network` that a tensor's operators call."""

    def unary(self, function: UnaryName, x: Operand) -> Tensor: ...
    def binary(self, function: BinaryName, a: Operand, b: Operand) -> Tensor: ...
    def matmul(self, a: Operand, b: Operand) -> Tensor: ...
    def slice(self, x: Operand, index: object) -> Tensor: ...


def _operator(function: BinaryName, reflected: bool = False) -> Callable[[Tensor, Operand], Tensor]:
    def method(self: Tensor, other: Operand) -> Tensor:
        a, b = (other, self) if reflected else (self, other)
        return self._network.binary(function, a, b)

    return method


class Tensor:
    """An input, a constant or a layer's output. Its operators add layers to its network.

    `==` compares the objects themselves, so that tensors can be kept in sets and dicts.
    """

    __array_ufunc__ = None  # Makes NumPy leave `array + tensor` to this class's `__radd__`.
    __iter__ = None  # Python would otherwise iterate through `__getitem__`, adding layers.

    def __init__(self, network: TensorOwner, id: int, info: TensorInfo) -> None:
        self._network = network
        self._id = id  # its position among all tensors of the network
        self._info = info

    @property
    def name(self) -> str:
        return self._info.name

    @property
    def shape(self) -> tuple[int | str | None, ...]:
        """The sizes. An open one is the name of the input dimension that it equals, or None."""
        return self._info.shape

    @property
    def dtype(self) -> DType:
        return self._info.dtype

    @property
    def quantization(self) -> Quantization | None:
        return self._info.quantization

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __floordiv__, __rfloordiv__ = _operator("floor_div"), _operator("floor_div", reflected=True)
    __mod__, __rmod__ = _operator("floor_mod"), _operator("floor_mod", reflected=True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", reflected=True)
    __and__ = __rand__ = _operator("and")
    __or__ = __ror__ = _operator("or")
    __xor__ = __rxor__ = _operator("xor")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")

    def __matmul__(self, other: Operand) -> Tensor:
        return self._network.matmul(self, other)

    def __rmatmul__(self, other: Operand) -> Tensor:
        return self._network.matmul(other, self)

    def __neg__(self) -> Tensor:
        return self._network.unary("neg", self)

    def __abs__(self) -> Tensor:
        return self._network.unary("abs", self)

    def __invert__(self) -> Tensor:
        return self._network.unary("not", self)

    def __getitem__(self, index: object) -> Tensor:
        return self._network.slice(self, index)

    def __bool__(self) -> NoReturn:
        raise ModelError(f"tensor {self.name!r} has no value until a run; `select` chooses by one")

    def __repr__(self) -> str:
        return f"<Tensor {self.name!r}: {self.dtype}{list(self.shape)}>"
