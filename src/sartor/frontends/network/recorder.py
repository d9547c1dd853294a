"""What every method of a network rests on: inputs, constants, outputs, and recording a call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np
import numpy.typing as npt

from sartor.frontends.importer.nodes import Weights
from sartor.frontends.importer.scales import checked
from sartor.frontends.network import arguments
from sartor.frontends.network.journal import Call, frozen
from sartor.frontends.network.operators import apply_operator
from sartor.frontends.network.recording import Action, Recording, Step
from sartor.frontends.network.tensor import Operand, Tensor
from sartor.ir import DType, Op, Open, Quantization, Shape, TensorInfo, TensorType, Value
from sartor.ir.extents import open_dimension
from sartor.ir.types import at_example_sizes, require_possible
from sartor.ops.base import require
from sartor.support.errors import ModelError, SartorError

if TYPE_CHECKING:
    from sartor.frontends.network.builder import Network

Method = TypeVar("Method", bound=Callable[..., object])

EXAMPLE_SIZE = 1920  # of an open dimension. It divides by most strides and block sizes


def _journalled(method: Method) -> Method:
    """Notes each call that succeeds. The method gets arguments that nobody can change."""

    @functools.wraps(method)
    def noted(self: Recorder, *operands: Any, **options: Any) -> object:
        operands, options = frozen(operands), {key: frozen(x) for key, x in options.items()}
        made = method(self, *operands, **options)
        self._calls.append(Call.of(method.__name__, operands, options, made))
        return made

    return cast(Method, noted)


def layer(method: Method) -> Method:
    """Gives the call a name if it has none, and puts that name in its errors."""
    noted = _journalled(method)

    @functools.wraps(method)
    def named(self: Recorder, *operands: Any, name: str | None = None, **options: Any) -> object:
        kind = method.__name__
        require(name is None or isinstance(name, str), f"{kind}: {name!r} is not a name")
        self._name = name or self._default_name(kind)
        self._label = f"{kind} {self._name!r}"
        try:
            return noted(self, *operands, name=self._name, **options)
        except SartorError as error:
            raise type(error)(f"{self._label}: {error}") from None

    return cast(Method, named)


class Recorder:
    def __init__(self) -> None:
        self._values: dict[int, Value] = {}  # by number, at the example shapes
        self._steps: list[Step] = []
        self._calls: list[Call] = []
        self._inputs: dict[int, TensorInfo] = {}
        self._outputs: dict[str, tuple[int, TensorInfo]] = {}
        self._numbers: dict[str, int] = {}
        self._dimensions: dict[object, Open] = {}
        self._name = self._label = ""  # of the call in progress
        self._floats_may_overflow = False  # only while a saved network's calls are made again

    @_journalled
    def input(
        self,
        name: str,
        shape: Sequence[int | str | None],
        dtype: npt.DTypeLike = np.float32,
        *,
        quantization: Quantization | None = None,
        example: Sequence[int] | None = None,
    ) -> Tensor:
        """A string or None in `shape` is an open dimension. Calls are checked at `example`."""
        try:
            require(isinstance(name, str) and name, "its name must be a string that is not empty")
            require(all(name != each.name for each in self._inputs.values()), "it exists already")
            sizes = [
                size if isinstance(size, str | None) else arguments.whole(size, "a size")
                for size in arguments.listed(shape, "the shape")
            ]
            element, opened = arguments.element_type(dtype), self._opened(sizes, example)
            if quantization is not None:
                quantization = checked(quantization, element, opened)
            value = Value(TensorType(opened, element, quantization), name)
            with at_example_sizes():
                require_possible(value.type, "it")
        except SartorError as error:
            raise type(error)(f"input {name!r}: {error}") from None
        tensor = self._tensor(len(self._values), value, name)
        self._inputs[tensor._number] = tensor._info
        return tensor

    @layer
    def constant(
        self,
        values: npt.ArrayLike,
        dtype: npt.DTypeLike | None = None,
        *,
        quantization: Quantization | None = None,
        name: str | None = None,
    ) -> Tensor:
        """A copy of `values`. With a `quantization` they are the integers as they are stored."""
        element = None if dtype is None else arguments.element_type(dtype)
        return self._tensor(self._stored(values, element, quantization), None, self._name)

    @layer
    def apply(
        self,
        descriptor: Op,
        *inputs: Operand,
        quantization: Quantization | None = None,
        name: str | None = None,
    ) -> list[Tensor]:
        """The outputs of the layer that a workload's descriptor stands for."""
        require(isinstance(descriptor, Op), f"{descriptor!r} is not a descriptor")
        action = wired(descriptor, quantization)
        return self._record_all(action, self._operands(*inputs))

    @_journalled
    def output(self, x: Tensor, name: str | None = None) -> None:
        """Makes `x` the model's next output, under its own name unless another is given."""
        require(isinstance(x, Tensor), f"an output must be a tensor, not {type(x).__name__}")
        require(x._network is self, f"output {x.name!r} is a tensor of another network")
        name = x.name if name is None else name
        require(isinstance(name, str) and name, f"{name!r} is not a name for an output")
        require(name not in self._outputs, f"there is an output {name!r} already")
        self._outputs[name] = (x._number, replace(x._info, name=name))

    def _recording(self, needs_outputs: bool) -> Recording:
        """The network as it is now. Later calls do not change it."""
        require(self._outputs or not needs_outputs, "the network has no outputs; see its `output`")
        return Recording(
            tuple(self._inputs.values()),
            tuple(info for _, info in self._outputs.values()),
            {number: tuple(map(int, self._values[number].shape)) for number in self._inputs},
            tuple(self._steps),
            self._numbers | {name: number for name, (number, _) in self._outputs.items()},
        )

    def _default_name(self, kind: str) -> str:
        return f"{kind}_{len(self._values)}"

    def _opened(self, sizes: Sequence[int | str | None], example: Sequence[int] | None) -> Shape:
        given = None if example is None else arguments.wholes(example, "the example", len(sizes))
        dimensions, shape = dict(self._dimensions), []
        for axis, size in enumerate(sizes):
            if not isinstance(size, int):
                trial = EXAMPLE_SIZE if given is None else given[axis]
                new = cast(Open, open_dimension(trial, len(dimensions)))
                size = dimensions.setdefault(size or object(), new)
            require(size >= 0, f"a size cannot be {size}; a name or None leaves it open")
            fits = given is None or given[axis] == size
            require(fits, f"the example must have size {size} on axis {axis}")
            shape.append(size)
        self._dimensions = dimensions
        return tuple(shape)

    def _tensor(self, number: int, value: Value | None, name: str) -> Tensor:
        value = self._values[number] = value or self._values[number]
        names = {size.probe: key for key, size in self._dimensions.items() if isinstance(key, str)}
        shape = tuple(names.get(n.probe) if isinstance(n, Open) else n for n in value.shape)
        self._numbers[name] = number
        info = TensorInfo(name, shape, value.type.dtype, value.type.quantization)
        return Tensor(cast("Network", self), number, info)

    def _stored(
        self, values: object, dtype: DType | None, quantization: Quantization | None = None
    ) -> int:
        array = arguments.copied(values, dtype, self._floats_may_overflow)
        if quantization is not None:
            quantization = checked(quantization, array.dtype, array.shape)
        (number,) = self._play(Weights.of(array, quantization).value, ())
        return number

    def _operands(self, *operands: Operand) -> list[int]:
        """Python numbers and lists take the type that the first tensor among these computes in."""
        first = next((each for each in operands if isinstance(each, Tensor)), None)
        dtype = None if first is None else np.dtype("f4") if first.quantization else first.dtype
        numbers = []
        for each in operands:
            if isinstance(each, Tensor):
                require(each._network is self, f"{each.name!r} is a tensor of another network")
                numbers.append(each._number)
            else:
                numbers.append(self._stored(each, dtype if arguments.is_untyped(each) else None))
        return numbers

    def _play(self, action: Action, operands: Sequence[int]) -> list[int]:
        step = Step(self._label, self._name, action, tuple(operands), len(self._values))
        try:
            with at_example_sizes():
                results = step.play(self._values)
        except ModelError as error:
            if not any(isinstance(n, Open) for each in operands for n in self._values[each].shape):
                raise
            raise ModelError(f"{error} (open sizes follow the inputs' `example`)") from None
        self._values |= results
        self._steps.append(step)
        return list(results)

    def _record_all(self, action: Action, operands: Sequence[int]) -> list[Tensor]:
        """`action` is played again later, so it must hold nothing that the caller can change."""
        numbers = self._play(action, operands)
        if len(numbers) == 1:
            return [self._tensor(numbers[0], None, self._name)]
        return [self._tensor(each, None, f"{self._name}:{n}") for n, each in enumerate(numbers)]

    def _record(self, action: Action, *operands: Operand) -> Tensor:
        (result,) = self._record_all(action, self._operands(*operands))
        return result

    def _wire(self, op: Op, quantization: Quantization | None, *operands: Operand) -> Tensor:
        return self._record(wired(op, quantization), *operands)

    def _rank(self, x: Operand) -> int:
        shaped = x if isinstance(x, Tensor) else arguments.copied(x, None, may_overflow=True)
        return len(shaped.shape)


def wired(op: Op, quantization: Quantization | None) -> Action:
    return lambda *inputs: apply_operator(op, inputs, quantization)
