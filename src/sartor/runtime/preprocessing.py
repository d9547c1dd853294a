"""Adds layers in front of a model, so that it takes a camera's uint8 frames as they are."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from sartor import ops
from sartor.frontends.importer.parsed import Observations, ParsedModel
from sartor.ir import Graph, Shape, TensorInfo, TensorType, Value, apply, constant
from sartor.runtime.signature import Shapes, check_names, shapes_by_name
from sartor.support.errors import InputError

_BYTE, _FLOAT = np.dtype(np.uint8), np.dtype(np.float32)
# The permutation from a frame's axes, which are NHWC, to each layout that a model may have.
_AXES = {"NHWC": (0, 1, 2, 3), "NCHW": (0, 3, 1, 2)}
_USUAL_CHANNELS = (1, 3, 4)


@dataclass(frozen=True, kw_only=True)
class Preprocess:
    """How a uint8 frame with its channels last becomes an input: (pixel - mean) / std.

    `frame_order` and `model_order` have a letter for each channel, such as "BGRA" and "RGB".
    `mean` and `std` are for pixels from 0 to 255, and follow `model_order`. `layout` is the
    model's, and is needed only where its shape leaves that in doubt.
    """

    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None
    frame_order: str | None = None
    model_order: str = "RGB"
    layout: Literal["NHWC", "NCHW"] | None = None


class Preprocessed(ParsedModel):
    """Wraps a parsed model, so that some of its inputs take batches of uint8 frames."""

    def __init__(self, inner: ParsedModel, given: Preprocess | Mapping[str, Preprocess]) -> None:
        if isinstance(given, Preprocess):
            images = [info for info in inner.inputs if len(info.shape) in (3, 4)]
            if len(inner.inputs) > 1 and len(images) != 1:
                raise InputError("the model has several inputs, so preprocess must name them")
            given = {info.name: given for info in images or inner.inputs}
        if not isinstance(given, Mapping):
            raise InputError(f"preprocess must be a Preprocess, or a dict of them, not {given!r}")
        check_names(inner.inputs, given)
        self.model = inner
        self.frames = {
            number: _FrameInput(info, given[info.name])
            for number, info in enumerate(inner.inputs)
            if info.name in given
        }
        self.inputs = tuple(
            self.frames[n].info if n in self.frames else info for n, info in enumerate(inner.inputs)
        )
        self.outputs, self.variables = inner.outputs, inner.variables

    @property
    def identity(self) -> object:
        """All that the added layers depend on. Its `repr` is part of the disk cache's key."""
        return {number: each.identity for number, each in self.frames.items()}

    def default_shapes(self) -> Sequence[Shape] | None:
        shapes = self.model.default_shapes()
        return shapes and [
            self.frames[n].frame_shape(shape) if n in self.frames else shape
            for n, shape in enumerate(shapes)
        ]

    def build(
        self, shapes: Sequence[Shape], outputs: Sequence[str], seen: Observations | None = None
    ) -> Graph:
        graph = self.model.build(self._model_shapes(shapes), outputs, seen)
        return self._with_conversions(graph, shapes)

    def _model_shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        return [
            self.frames[n].model_shape(s) if n in self.frames else s for n, s in enumerate(shapes)
        ]

    def _with_conversions(self, graph: Graph, shapes: Sequence[Shape]) -> Graph:
        for number, frame in self.frames.items():
            pixels = Value(TensorType(shapes[number], _BYTE), frame.info.name)
            model_input, graph.inputs[number] = graph.inputs[number], pixels
            graph.replace(model_input, frame.converted(pixels, model_input.type))
        return graph


def with_frame_axes(frames: Iterable[int], shapes: Sequence[Any]) -> tuple[Any, ...]:
    """Adds the axes that a frame may lack: the batch, and for a grey frame the channels.

    `frames` are the numbers of the inputs that take frames. A shape may be None.
    """
    whole = list(shapes)
    for number in (each for each in frames if whole[each] is not None):
        if len(whole[number]) == 2:
            whole[number] = (*whole[number], 1)
        if len(whole[number]) == 3:
            whole[number] = (1, *whole[number])
    return tuple(whole)


def frame_inputs(parsed: ParsedModel) -> list[int]:
    """Returns the numbers of the inputs that take frames."""
    return list(parsed.frames) if isinstance(parsed, Preprocessed) else []


def declared_inputs(parsed: ParsedModel, shapes: Shapes) -> tuple[TensorInfo, ...]:
    """Returns a model's inputs, with the caller's `shapes` in place of its own."""
    overrides = shapes_by_name(parsed.inputs, shapes)
    given = [overrides.get(info.name, info.shape) for info in parsed.inputs]
    pairs = zip(parsed.inputs, with_frame_axes(frame_inputs(parsed), given), strict=True)
    return tuple(replace(info, shape=shape) for info, shape in pairs)


class _FrameInput:
    """One input that takes frames. It checks the options, and builds the converting layers."""

    def __init__(self, model_input: TensorInfo, options: Preprocess) -> None:
        self._name = model_input.name
        self._require(isinstance(options, Preprocess), f"{options!r} is not a Preprocess")
        self._require(
            len(model_input.shape) in (3, 4), f"shape {list(model_input.shape)} is no image"
        )
        self._has_batch = len(model_input.shape) == 4
        self._axes = _AXES[self._checked_layout(options.layout, model_input.shape[-3:])]
        channels = model_input.shape[self._axes.index(3) - 4]

        self._channel_order, self._channels = None, channels
        if options.frame_order is not None:
            self._channel_order = self._checked_order(options.frame_order, options.model_order)
            fits = not isinstance(channels, int) or channels == len(self._channel_order)
            self._require(fits, f"it has {channels} channel(s), unlike {options.model_order!r}")
            channels, self._channels = len(self._channel_order), len(options.frame_order)
        self._mean = self._checked_numbers("mean", options.mean, channels)
        self._std = self._checked_numbers("std", options.std, channels)
        self._require(self._std is None or self._std.min() > 0, "std must be above zero")
        self._normalizes = self._mean is not None or self._std is not None
        is_real = model_input.dtype.kind == "f" or model_input.quantization is not None
        self._require(model_input.dtype.kind in "fiu", f"{model_input.dtype} cannot hold pixels")
        self._require(
            is_real or not self._normalizes, f"plain {model_input.dtype} takes no mean or std"
        )
        by_channel = (
            model_input.quantization is not None and model_input.quantization.axis is not None
        )
        self._require(not by_channel, "it is quantized by channel")
        self.info = replace(
            model_input, shape=self.frame_shape(model_input.shape), dtype=_BYTE, quantization=None
        )

    @property
    def identity(self) -> object:
        numbers = [None if x is None else x.tolist() for x in (self._mean, self._std)]
        return self._axes, self._channel_order, self._channels, numbers

    def frame_shape(self, shape: tuple[Any, ...]) -> tuple[Any, ...]:
        """Returns the shape of the frames for this shape of the model's input."""
        shape = shape if self._has_batch else (1, *shape)
        batch, height, width, channels = (shape[self._axes.index(axis)] for axis in range(4))
        return batch, height, width, channels if self._channel_order is None else self._channels

    def model_shape(self, shape: Shape) -> Shape:
        """Returns the shape of the model's input for frames of this shape."""
        self._require(len(shape) == 4, "frames have batch, height, width and channels")
        self._require(self._has_batch or shape[0] == 1, "it takes one frame at a time")
        if self._channel_order is not None:
            self._require(shape[3] == self._channels, f"frames have {self._channels} channels")
            shape = (*shape[:3], len(self._channel_order))
        return tuple(shape[axis] for axis in self._axes)[not self._has_batch :]

    def converted(self, x: Value, wanted: TensorType) -> Value:
        """Adds the layers that turn the frames `x` into the tensor that the model takes."""
        name = self._name

        def arithmetic(function: ops.BinaryFunction, x: Value, operand: Any) -> Value:
            if operand is None:
                return x
            return apply(ops.Binary(function), x, constant(np.asarray(operand)), name=name)

        if self._channel_order is not None and self._channel_order != list(range(x.shape[3])):
            x = apply(
                ops.Gather(3), x, constant(np.array(self._channel_order, np.int32)), name=name
            )
        if self._normalizes or wanted.dtype.kind == "f" or wanted.dtype.itemsize > 1:
            x = apply(ops.Cast(_FLOAT), x, name=name)
            x = arithmetic(ops.BinaryFunction.SUB, x, self._mean)
            x = arithmetic(ops.BinaryFunction.DIV, x, self._std)
        elif wanted.dtype == np.int8:
            x = apply(ops.Cast(np.dtype(np.int16)), x, name=name)
            x = arithmetic(ops.BinaryFunction.SUB, x, np.int16(128))
        quantization = wanted.quantization
        if quantization is not None and x.type.dtype.kind == "f":
            from sartor.frontends.importer.compose.quantization import quantized  # slow to import

            x = quantized(x, quantization, wanted.dtype, name)
        else:
            x = apply(ops.Cast(wanted.dtype), x, name=name)
            x = apply(ops.Relabel(quantization), x, name=name)
        x = apply(ops.Transpose(self._axes), x, name=name)
        return apply(ops.Reshape(wanted.shape), x, name=name)

    def _checked_layout(self, given: str | None, shape: Sequence[object]) -> str:
        first, last = shape[0] in _USUAL_CHANNELS, shape[-1] in _USUAL_CHANNELS
        if given is None:
            self._require(first != last, 'its shape does not tell; give layout="NHWC" or "NCHW"')
            return "NCHW" if first else "NHWC"
        self._require(given in list(_AXES), f'layout is "NHWC" or "NCHW", not {given!r}')
        return given

    def _checked_order(self, frame: str, model: str) -> list[int]:
        fits = all(isinstance(each, str) and each for each in (frame, model))
        fits = fits and len(set(frame)) == len(frame) and set(model) <= set(frame)
        self._require(fits, f"channels {model!r} cannot be picked from {frame!r}")
        return [frame.index(letter) for letter in model]

    def _checked_numbers(self, what: str, given: Any, channels: object) -> Any:
        if given is None:
            return None
        try:
            numbers = np.array(given, _FLOAT)
        except (TypeError, ValueError):
            numbers = np.array(math.nan)
        fits = numbers.ndim <= 1 and numbers.size > 0 and bool(np.isfinite(numbers).all())
        fits = fits and (numbers.size in (1, channels) or not isinstance(channels, int))
        self._require(fits, f"{what} is one finite number or one for each channel, not {given!r}")
        return numbers

    def _require(self, condition: object, message: str) -> None:
        if not condition:
            raise InputError(f"cannot preprocess input {self._name!r}: {message}")
