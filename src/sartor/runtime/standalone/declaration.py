"""Checks what a standalone workload is asked to compute, and builds the graph for it."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from sartor import ops
from sartor.frontends.importer.compose.quantization import quantized
from sartor.frontends.importer.scales import checked_quantization
from sartor.frontends.network.operators import apply_operator
from sartor.ir import Array, Constant, Graph, Op, Quantization, TensorInfo, TensorType, Value, apply
from sartor.ops.base import Pointwise, require
from sartor.ops.core.views import Movement
from sartor.runtime.standalone.descriptors import normalised
from sartor.support.errors import SartorError

# A tensor that comes with each run, or a constant, which may be quantized.
Input = TensorInfo | Array | tuple[Array, Quantization]
_WITH_LAYOUT = (ops.Pool, ops.Conv)
_WITH_AXIS = (ops.BatchNorm, ops.Softmax, ops.Concat)


class Declaration:
    """A workload's operator, inputs and outputs, checked against each other.

    It keeps its own copy of the constants, since handles with other strides may need them packed
    again after the caller has changed the arrays.
    """

    def __init__(
        self,
        descriptor: Op,
        inputs: Sequence[Input],
        outputs: Sequence[TensorInfo],
        name: str,
        layout: str,
        activation: Op | None,
    ) -> None:
        self._name, self._layout = name, layout
        self.label = self._labelled(type(descriptor).__name__)
        with self.labelling_errors():
            self.descriptor = _checked_descriptor(descriptor)
            self.label = self._labelled(self.descriptor.name)
            self.activation = None if activation is None else _checked_descriptor(activation)
            for what, each in (("inputs", inputs), ("outputs", outputs)):
                require(isinstance(each, list | tuple), f"its {what} must be a list")
            given = [_checked_input(slot, each) for slot, each in enumerate(inputs)]
            self.inputs = tuple(info for info, _ in given)
            self.constants = tuple(constant for _, constant in given)
            self.outputs = tuple(checked_info(f"output {n}", x) for n, x in enumerate(outputs))
            self._check_options()
            self.op = self._with_positive_axis(self.descriptor)
            self._check_outputs(self.graph(None))

    @property
    def only_moves(self) -> bool:
        """Whether each output element is a copy of an input element, with the same quantization."""
        alike = len({info.quantization for info in (*self.inputs, *self.outputs)}) == 1
        return alike and isinstance(self.op, Movement) and self.activation is None

    @contextmanager
    def labelling_errors(self) -> Iterator[None]:
        """Puts the layer's operator and name in front of the message of any error in the block."""
        try:
            yield
        except SartorError as error:
            if str(error).startswith(self.label):
                raise
            raise type(error)(f"{self.label}: {error}") from None

    def graph(self, outputs: Collection[int] | None) -> Graph:
        """Builds a graph for the outputs with these numbers, or for all if None is given."""
        values = [
            Value(_type(info), info.name, constant)
            for info, constant in zip(self.inputs, self.constants, strict=True)
        ]
        results = enumerate(self._add_layers(list(values)))
        kept = {str(slot): each for slot, each in results if outputs is None or slot in outputs}
        return Graph([each for each in values if each.constant is None], kept)

    def _add_layers(self, values: list[Value]) -> list[Value]:
        name, to_nhwc = self._name, None
        if self._layout == "NCHW" and values and values[0].type.rank >= 3:
            to_nhwc = ops.Transpose((0, *range(2, values[0].type.rank), 1))
            values[0] = apply(to_nhwc, values[0], name=name)
        wanted = [info.quantization for info in self.outputs]
        results = list(
            apply_operator(self.op, values, wanted[0] if len(set(wanted)) == 1 else None, name)
        )
        require(len(results) == len(wanted), f"it has {len(results)} output(s), not {len(wanted)}")
        for slot, quantization in enumerate(wanted):
            result = results[slot]
            if quantization is not None and result.type.quantization is not None:
                result = quantized(result, quantization, result.type.dtype, name)
            if self.activation is not None:
                (result,) = apply_operator(
                    self.activation, [result], result.type.quantization, name
                )
            results[slot] = result if to_nhwc is None else apply(to_nhwc.inverse, result, name=name)
        return results

    def _check_options(self) -> None:
        require(isinstance(self._name, str), "its name must be a string")
        require(
            self._layout in ("NHWC", "NCHW"), f'layout is "NHWC" or "NCHW", not {self._layout!r}'
        )
        has_layout = isinstance(self.descriptor, _WITH_LAYOUT)
        require(has_layout or self._layout == "NHWC", "only Pool and Conv take a layout")
        require(isinstance(self.activation, Pointwise | None), "the activation is not elementwise")
        # The result is quantized before the activation, which changes nothing only for a clamp.
        is_quantized = any(info.quantization for info in self.outputs)
        fits = not is_quantized or isinstance(self.activation, ops.Clamp | None)
        require(fits, "the activation of a quantized output must be a Clamp")

    def _with_positive_axis(self, op: Op) -> Op:
        if isinstance(op, _WITH_AXIS) and self.inputs and -len(self.inputs[0].shape) <= op.axis < 0:
            return dataclasses.replace(op, axis=op.axis + len(self.inputs[0].shape))
        return op

    def _check_outputs(self, graph: Graph) -> None:
        for slot, (value, info) in enumerate(
            zip(graph.outputs.values(), self.outputs, strict=True)
        ):
            made, declared = value.type, _type(info)
            fits = (made.shape, made.dtype) == (declared.shape, declared.dtype)
            require(fits, f"output {slot} must be {made}, not {declared}")
            require(made == declared, f"output {slot} must have quantization {made.quantization}")

    def _labelled(self, op: str) -> str:
        return f"{op} {self._name!r}" if self._name else op


def _type(info: TensorInfo) -> TensorType:
    return TensorType(info.shape, info.dtype, info.quantization)  # type: ignore[arg-type]


def _checked_descriptor(descriptor: Op) -> Op:
    fits = isinstance(descriptor, Op) and dataclasses.is_dataclass(descriptor)
    require(fits, f"{descriptor!r} is not a descriptor")
    return normalised(descriptor)


def _checked_input(slot: int, given: Any) -> tuple[TensorInfo, Constant | None]:
    what = f"input {slot}"
    if isinstance(given, TensorInfo):
        return checked_info(what, given), None
    array, quantization = given if isinstance(given, tuple) and len(given) == 2 else (given, None)
    require(isinstance(array, np.ndarray | np.generic), f"{what} is no TensorInfo and no array")
    array = np.array(array, array.dtype.newbyteorder("="), order="C")
    info = checked_info(what, TensorInfo("", array.shape, array.dtype, quantization))
    return info, Constant.of(array)


def checked_info(what: str, info: TensorInfo) -> TensorInfo:
    """Checks a caller's `TensorInfo`, and returns it with a tuple of ints and a NumPy dtype."""
    require(isinstance(info, TensorInfo), f"{what} must be a TensorInfo")
    sizes: Any = info.shape
    known = isinstance(sizes, tuple | list) and all(
        isinstance(size, int | np.integer) and size >= 0 for size in sizes
    )
    require(known, f"{what} needs a shape of whole numbers, not {info.shape!r}")
    shape = tuple(map(int, sizes))
    try:
        dtype = np.dtype(info.dtype)
    except TypeError:
        dtype = np.dtype(object)
    require(dtype.kind in "biuf" and dtype.isnative, f"{what} cannot have type {info.dtype!r}")
    if info.quantization is None:
        return TensorInfo(info.name, shape, dtype)
    require(isinstance(info.quantization, Quantization), f"{what} has no real Quantization")
    return TensorInfo(
        info.name, shape, dtype, checked_quantization(info.quantization, dtype, shape)
    )
