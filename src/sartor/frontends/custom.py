"""Custom operators, which users write as Python functions on NumPy arrays."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sartor.frontends.importer.converters import Converter, ConverterRegistry, Results
from sartor.frontends.importer.nodes import (
    OPAQUE,
    Node,
    Subgraph,
    TensorList,
    Unreadable,
    Weights,
    dtype_named,
)
from sartor.frontends.importer.parsed import ParsedModel
from sartor.ir import Array, Op, TensorInfo, TensorType, Value, apply_all
from sartor.ir.conversion import checked_cast
from sartor.support.errors import InputError, UnsupportedError

Types = Sequence[tuple[Sequence[int], Any]]  # a shape and a NumPy type for each output


@dataclass(frozen=True)
class Operator:
    """A custom operator: `function(*arrays, **attributes)` returns an array, or a list of them.

    A tuple serves as a list. `outputs` lists the shape and type of each result. It may instead be a
    function that returns that list. That function takes the same arguments as `function`, but with
    a `TensorInfo` in place of each array.
    """

    function: Callable[..., Any]
    outputs: Types | Callable[..., Types]


@dataclass(frozen=True, eq=False)
class _PythonOp(Op):
    """The graph operator that calls the user's function. It has no kernel, only a reference."""

    label: str
    call: Callable[[Sequence[Array]], Any]
    types: tuple[TensorType, ...]

    needs_declared_types = True

    @property
    def name(self) -> str:
        return self.label

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return self.types

    def reference(self, *inputs: Array) -> tuple[Array, ...]:
        """Calls the function on copies, which it may change or keep, and checks its results."""
        given = self.call([np.array(each) for each in inputs])
        arrays = tuple(map(np.asarray, given if isinstance(given, list | tuple) else [given]))
        fits = len(arrays) == len(self.types) and all(
            array.shape == type.shape and np.can_cast(array.dtype, type.dtype, "same_kind")
            for array, type in zip(arrays, self.types, strict=True)
        )
        if not fits:
            found = ", ".join(str(TensorType(each.shape, each.dtype)) for each in arrays)
            raise InputError(f"its function gave {found}, not {', '.join(map(str, self.types))}")
        try:
            return tuple(map(checked_cast, arrays, (each.dtype for each in self.types)))
        except OverflowError as error:
            raise InputError(f"among its function's results, {error}") from None


def custom_operator_objections(node: Node) -> Iterator[str]:
    """Yields a description of each attribute that cannot be passed to a user's function."""
    for value in node.attributes.values():
        if isinstance(value, Unreadable | Subgraph):
            yield value.what if isinstance(value, Unreadable) else "a subgraph"


@dataclass(frozen=True)
class _CustomConverter(Converter):
    """Converts a node to a `_PythonOp`, and hands on all its attributes as keywords."""

    label: str
    outputs: Types | Callable[..., Types]

    def objections(self, node: Node) -> Iterator[str]:
        return custom_operator_objections(node)

    def convert(
        self, node: Node, inputs: Sequence[Value | None], new_key: Callable[[], Value]
    ) -> Results:
        if any(isinstance(each, TensorList) for each in inputs):
            raise UnsupportedError("an operator of your own takes no sequence of tensors")
        attributes = {
            name: value.constant.array().copy() if isinstance(value, Weights) else value
            for name, value in node.attributes.items()
        }
        if node.custom_options:
            attributes["options"] = node.custom_options
        infos = [
            None if x is None else TensorInfo(x.name, x.shape, x.type.dtype, x.type.quantization)
            for x in inputs
        ]

        def call(arrays: Sequence[Array]) -> Any:
            remaining = iter(arrays)
            arguments = [None if each is None else next(remaining) for each in infos]
            return self.function(*arguments, **attributes)

        stated = self.outputs(*infos, **attributes) if callable(self.outputs) else self.outputs
        types = _checked_types(stated)
        for number, (type, declared) in enumerate(zip(types, node.declared, strict=False)):
            if type.dtype == declared.dtype:
                types[number] = replace(type, quantization=declared.quantization)
        return apply_all(_PythonOp(self.label, call, tuple(types)), *filter(None, inputs))


def _checked_types(stated: Any) -> list[TensorType]:
    """Validates the output types that the user stated. An int is kept, since it may be open."""
    try:
        types = [
            TensorType(
                tuple(size if isinstance(size, int) else operator.index(size) for size in shape),
                dtype_named(np.dtype(dtype).name),
            )
            for shape, dtype in stated
        ]
    except (TypeError, ValueError):
        types = []
    if not types or any(each.dtype == OPAQUE for each in types):
        raise InputError(f"`outputs` must list a shape and a numeric type for each, not {stated!r}")
    return types


class _WithCustomOperators(ConverterRegistry):
    """A format's converters, with the user's operators taking precedence.

    A name also matches the spellings that the TFLite reader gives custom and quantized operators.
    """

    def __init__(self, inner: ConverterRegistry, operators: Mapping[str, Operator]) -> None:
        super().__init__()
        self._inner = inner
        self._custom = {
            prefix + spelling: _CustomConverter(
                each.function, since=0, ignores=(), label=name, outputs=each.outputs
            )
            for name, each in operators.items()
            for spelling in (name, f"custom operator {name!r}")
            for prefix in ("", "quantized ")
        }

    def find(self, node: Node) -> Converter | None:
        return self._custom.get(node.operator) or self._inner.find(node)


def with_operators(parsed: ParsedModel, operators: Mapping[str, Operator]) -> ParsedModel:
    """Returns the model with the custom operators of `sartor.load` added to its converters."""
    fits = isinstance(operators, Mapping) and all(
        isinstance(name, str) and isinstance(each, Operator) and callable(each.function)
        for name, each in operators.items()
    )
    if not fits:
        raise InputError(f"operators must be a dict of sartor.Operator by name, not {operators!r}")
    from sartor.frontends.importer.file_model import FileModel  # which a warm start does not need

    if not isinstance(parsed, FileModel):
        raise InputError("`operators=` needs a TFLite or ONNX model, not a Network")
    for each in operators.values():
        if not callable(each.outputs):
            _checked_types(each.outputs)
    return replace(parsed, converters=_WithCustomOperators(parsed.converters, operators))
