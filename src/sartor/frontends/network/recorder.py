"""The base class of `Network`: its inputs, constants and outputs, and the recording of calls."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar, cast

import numpy as np
import numpy.typing as npt

from sartor.frontends.importer.compose.operands import resolve_axis
from sartor.frontends.importer.nodes import Weights
from sartor.frontends.importer.scales import checked_quantization
from sartor.frontends.network import arguments
from sartor.frontends.network.operators import apply_operator
from sartor.frontends.network.recording import (
    LayerBuilder,
    NetworkCall,
    Recording,
    TensorRef,
    constant_value,
)
from sartor.frontends.network.tensor import Operand, Tensor, TensorOwner
from sartor.ir import DType, Op, Quantization, Shape, SymDim, TensorInfo, TensorType, Value
from sartor.ir.symbolic import new_symbol
from sartor.ir.types import at_example_sizes, require_possible
from sartor.ops.base import require
from sartor.support.errors import ModelError, SartorError

Method = TypeVar("Method", bound=Callable[..., object])

# The size at which an open dimension is checked by default. Most strides and blocks divide it.
EXAMPLE_SIZE = 1920


def layer(method: Method) -> Method:
    """Decorates a method that adds a layer, so that its calls are named and recorded.

    A call without a name gets a default one, and its errors are prefixed with the name.
    """

    @functools.wraps(method)
    def wrapper(self: Recorder, *args: Any, name: str | None = None, **kwargs: Any) -> object:
        kind = method.__name__
        require(name is None or isinstance(name, str), f"{kind}: {name!r} is not a name")
        name = name or self._default_name(kind)
        try:
            return self._run_and_record(method, args, {"name": name, **kwargs}, name)
        except SartorError as error:
            raise type(error)(f"{kind} {name!r}: {error}") from None

    return cast(Method, wrapper)


def _boundary(method: Method) -> Method:
    """Decorates `input` and `output`, which are recorded too but word their own errors."""

    @functools.wraps(method)
    def wrapper(self: Recorder, *args: Any, **kwargs: Any) -> object:
        return self._run_and_record(method, args, kwargs)

    return cast(Method, wrapper)


class Recorder:
    """Holds a network's state, and gives the mixins in `layers/` the means to add to it."""

    _current_call: NetworkCall  # the call in progress, which the `_record` methods fill in

    def __init__(self) -> None:
        self._calls: list[NetworkCall] = []
        self._values: dict[int, Value] = {}  # every tensor by id, at the example shapes
        self._ids_by_name: dict[str, int] = {}
        self._inputs: dict[int, TensorInfo] = {}  # by id
        self._outputs: dict[str, tuple[int, TensorInfo]] = {}  # the id and info for each name
        self._dimensions: dict[object, SymDim] = {}  # the inputs' open dimensions, by name
        # Set while a `.sartor` file is read, whose constants may overflow their float type.
        self._floats_may_overflow = False

    @_boundary
    def input(
        self,
        name: str,
        shape: Sequence[int | str | None],
        dtype: npt.DTypeLike = np.float32,
        *,
        quantization: Quantization | None = None,
        example: Sequence[int] | None = None,
    ) -> Tensor:
        """Adds an input. A string or None in `shape` is an open dimension.

        Later calls are checked at the shape `example`, or else with `EXAMPLE_SIZE` for each open
        dimension.
        """
        try:
            require(isinstance(name, str) and name, "its name must be a string that is not empty")
            require(all(name != each.name for each in self._inputs.values()), "it exists already")
            sizes = [
                size if isinstance(size, str | None) else arguments.as_int(size, "a size")
                for size in arguments.as_list(shape, "the shape")
            ]
            element, example_shape = arguments.as_dtype(dtype), self._example_shape(sizes, example)
            if quantization is not None:
                quantization = checked_quantization(quantization, element, example_shape)
            value = Value(TensorType(example_shape, element, quantization), name)
            with at_example_sizes():
                require_possible(value.type, "it")
        except SartorError as error:
            raise type(error)(f"input {name!r}: {error}") from None
        tensor = self._tensor(self._add_value(value), name)
        self._inputs[tensor._id] = tensor._info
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
        """Adds a copy of `values`. With a `quantization`, they are the quantized integers."""
        element = None if dtype is None else arguments.as_dtype(dtype)
        id = self._add_constant(values, element, quantization)
        return self._tensor(id, self._current_call.name)

    @layer
    def apply(
        self,
        descriptor: Op,
        *inputs: Operand,
        quantization: Quantization | None = None,
        name: str | None = None,
    ) -> list[Tensor]:
        """Adds the layer for a descriptor of `sartor.workloads`, and returns its outputs."""
        require(isinstance(descriptor, Op), f"{descriptor!r} is not a descriptor")
        build = operator_builder(descriptor, quantization)
        return self._record_all(build, self._operand_ids(*inputs))

    @_boundary
    def output(self, x: Tensor, name: str | None = None) -> None:
        """Makes `x` the model's next output, under its own name unless another is given."""
        require(isinstance(x, Tensor), f"an output must be a tensor, not {type(x).__name__}")
        require(self._owns(x), f"output {x.name!r} is a tensor of another network")
        name = x.name if name is None else name
        require(isinstance(name, str) and name, f"{name!r} is not a name for an output")
        require(name not in self._outputs, f"there is an output {name!r} already")
        self._outputs[name] = (x._id, replace(x._info, name=name))

    def _recording(self, needs_outputs: bool) -> Recording:
        """Returns the network as it is now, in a form that later calls do not change."""
        require(self._outputs or not needs_outputs, "the network has no outputs; see its `output`")
        return Recording(
            tuple(self._inputs.values()),
            tuple(info for _, info in self._outputs.values()),
            {id: tuple(map(int, self._values[id].shape)) for id in self._inputs},
            # Replay needs no arguments, and they may hold a second copy of converted weights.
            tuple(replace(call, args=(), kwargs={}) for call in self._calls),
            self._ids_by_name | {name: id for name, (id, _) in self._outputs.items()},
        )

    def _run_and_record(
        self,
        method: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        name: str = "",
    ) -> object:
        """Runs a public method on immutable copies of its arguments, and records it on success."""
        args = arguments.immutable_copy(args)
        kwargs = {key: arguments.immutable_copy(each) for key, each in kwargs.items()}
        recorded_kwargs = {key: _with_references(each) for key, each in kwargs.items()}
        call = NetworkCall(method.__name__, _with_references(args), recorded_kwargs, name)
        self._current_call = call
        returned = method(self, *args, **kwargs)
        call.results = [each._id for each in returned_tensors(returned)]
        self._calls.append(call)
        return returned

    def _default_name(self, kind: str) -> str:
        return f"{kind}_{len(self._values)}"

    def _example_shape(
        self, sizes: Sequence[int | str | None], example: Sequence[int] | None
    ) -> Shape:
        """Returns the shape at which a new input is checked, and registers its open dimensions.

        Dimensions of one name are the same dimension, and each None is a new one.
        """
        given = None if example is None else arguments.as_ints(example, "the example", len(sizes))
        dimensions, shape = dict(self._dimensions), []
        for axis, size in enumerate(sizes):
            if not isinstance(size, int):
                trial = EXAMPLE_SIZE if given is None else given[axis]
                new = new_symbol(len(dimensions), trial)
                size = dimensions.setdefault(size or object(), new)
            require(size >= 0, f"a size cannot be {size}; a name or None leaves it open")
            fits = given is None or given[axis] == size
            require(fits, f"the example must have size {size} on axis {axis}")
            shape.append(size)
        self._dimensions = dimensions
        return tuple(shape)

    def _add_value(self, value: Value) -> int:
        id = len(self._values)
        self._values[id] = value
        return id

    def _tensor(self, id: int, name: str) -> Tensor:
        """Returns the caller's handle for a value, and lets `load(outputs=)` find it by `name`."""
        value = self._values[id]
        names = {size: key for key, size in self._dimensions.items() if isinstance(key, str)}
        shape = tuple(names.get(n) if isinstance(n, SymDim) else n for n in value.shape)
        self._ids_by_name[name] = id
        info = TensorInfo(name, shape, value.type.dtype, value.type.quantization)
        return Tensor(cast(TensorOwner, self), id, info)

    def _add_constant(
        self, values: object, dtype: DType | None, quantization: Quantization | None = None
    ) -> int:
        """Converts `values` to a constant of the current call, and returns its id."""
        array = arguments.as_constant_array(values, dtype, self._floats_may_overflow)
        if quantization is not None:
            quantization = checked_quantization(quantization, array.dtype, array.shape)
        weights = Weights.of(array, quantization)
        with at_example_sizes():
            id = self._add_value(constant_value(weights))
        self._current_call.constants[id] = weights
        return id

    def _operand_ids(self, *operands: Operand) -> list[int]:
        """Returns the operands' ids, after making constants of those that are not tensors.

        Python numbers and lists take the type of the first tensor among these operands, or float32
        if that is quantized. Operands of another type, such as indices, therefore need a separate
        call.
        """
        first = next((each for each in operands if isinstance(each, Tensor)), None)
        dtype = None if first is None else np.dtype("f4") if first.quantization else first.dtype
        ids = []
        for each in operands:
            if isinstance(each, Tensor):
                require(self._owns(each), f"{each.name!r} is a tensor of another network")
                ids.append(each._id)
            else:
                wanted = dtype if arguments.is_python_data(each) else None
                ids.append(self._add_constant(each, wanted))
        return ids

    def _record_all(self, build: LayerBuilder, operands: Sequence[int]) -> list[Tensor]:
        """Makes `build` the current call's layers, runs it, and returns a tensor for each result.

        It runs again for other shapes, so it must not refer to anything that the caller can change.
        It must not refer to the network either, which would then outlive its last use.
        """
        call = self._current_call
        call.build, call.operands = build, operands
        try:
            with at_example_sizes():
                results = call.build_layers(self._values)
        except ModelError as error:
            if not any(
                isinstance(n, SymDim) for each in operands for n in self._values[each].shape
            ):
                raise
            raise ModelError(f"{error} (open sizes follow the inputs' `example`)") from None
        ids = [self._add_value(each) for each in results]
        if len(ids) == 1:
            return [self._tensor(ids[0], call.name)]
        return [self._tensor(id, f"{call.name}:{index}") for index, id in enumerate(ids)]

    def _record(self, build: LayerBuilder, *operands: Operand) -> Tensor:
        """Works like `_record_all` for a single result, and takes operands in place of ids."""
        (result,) = self._record_all(build, self._operand_ids(*operands))
        return result

    def _record_operator(
        self, op: Op, quantization: Quantization | None, *operands: Operand
    ) -> Tensor:
        """Records a call that is one operator, whose output has this quantization."""
        return self._record(operator_builder(op, quantization), *operands)

    def _owns(self, tensor: Tensor) -> bool:
        return tensor._network is cast(TensorOwner, self)

    def _rank(self, x: Operand) -> int:
        if isinstance(x, Tensor):
            return len(x.shape)
        return arguments.as_constant_array(x, None, may_overflow=True).ndim

    def _axis(self, x: Operand, axis: int) -> int:
        return resolve_axis(arguments.as_int(axis, "the axis"), self._rank(x))


def operator_builder(op: Op, quantization: Quantization | None) -> LayerBuilder:
    """Returns the `build` function for a call that is one operator."""
    return lambda *inputs: apply_operator(op, inputs, quantization)


def returned_tensors(returned: Tensor | list[Tensor] | None) -> list[Tensor]:
    """Returns what a method of `Network` returned, as a list."""
    return [returned] if isinstance(returned, Tensor) else returned or []


def _with_references(argument: Any) -> Any:
    """Replaces each `Tensor` in an argument, at any depth, by a `TensorRef`."""
    if isinstance(argument, list | tuple):
        return [_with_references(each) for each in argument]
    return TensorRef(argument._id) if isinstance(argument, Tensor) else argument
