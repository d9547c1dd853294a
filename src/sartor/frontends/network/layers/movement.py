"""The methods of `Network` that rearrange elements without computing on them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import numpy.typing as npt

from sartor import ops
from sartor.frontends.importer.compose import shapes
from sartor.frontends.importer.compose.arithmetic import (
    cast,
)
from sartor.frontends.importer.compose.operands import resolve_axis
from sartor.frontends.importer.compose.quantization import quantized
from sartor.frontends.network import arguments
from sartor.frontends.network.arguments import (
    DataLayout,
    PaddingSizes,
    Sizes,
    as_int,
    as_ints,
    as_list,
)
from sartor.frontends.network.operators import apply_operator
from sartor.frontends.network.recorder import Recorder, layer, operator_builder
from sartor.frontends.network.tensor import Operand, Tensor
from sartor.ir import Quantization, Shape, Value, constant
from sartor.ops.base import require
from sartor.ops.core.sizes import shape_of

PadName = Literal["constant", "edge", "reflect", "symmetric", "wrap"]


class MovementLayers(Recorder):
    @layer
    def reshape(self, x: Operand, shape: Sequence[int | str], *, name: str | None = None) -> Tensor:
        """Gives `x` another shape with as many elements.

        One size may be -1, which is inferred. A string names an open dimension of an input.
        """
        return self._record_with_shape(shapes.reshape, x, shape)

    @layer
    def broadcast(
        self, x: Operand, shape: Sequence[int | str], *, name: str | None = None
    ) -> Tensor:
        """Broadcasts `x` to `shape`, in which a string names an open dimension of an input."""
        return self._record_with_shape(shapes.broadcast, x, shape)

    @layer
    def transpose(self, x: Operand, axes: Sequence[int], *, name: str | None = None) -> Tensor:
        """Permutes the axes, so that axis `a` of the output is axis `axes[a]` of the input."""
        order = as_ints(axes, "the axes")
        return self._record(lambda x: shapes.transpose(x, order), x)

    @layer
    def split(
        self, x: Operand, sizes: Sizes, axis: int, *, name: str | None = None
    ) -> list[Tensor]:
        """Splits `x` into parts of the given sizes, or into that many equal parts."""
        axis, parts = as_int(axis, "the axis"), as_ints(sizes, "the sizes")
        evenly = isinstance(sizes, int | np.integer)

        def build(x: Value) -> list[Value]:
            return shapes.split_evenly(x, axis, *parts) if evenly else shapes.split(x, axis, parts)

        return self._record_all(build, self._operand_ids(require_one_scale(x)))

    @layer
    def views(
        self,
        x: Operand,
        origins: Sequence[Sequence[int]],
        sizes: Sequence[Sequence[int]],
        *,
        name: str | None = None,
    ) -> list[Tensor]:
        """Returns one sub-tensor of `x` for each origin and size, like Arm NN's splitter.

        They may overlap, and may be cut along several axes.
        """
        starts = [as_ints(each, "an origin") for each in as_list(origins, "the origins")]
        extents = [as_ints(each, "a size") for each in as_list(sizes, "the sizes")]
        require(len(starts) == len(extents), f"{len(starts)} origins meet {len(extents)} sizes")
        op = ops.Split(tuple(map(ops.Region, starts, extents)))
        return self._record_all(operator_builder(op, None), self._operand_ids(require_one_scale(x)))

    @layer
    def concat(
        self,
        tensors: Sequence[Operand],
        axis: int,
        *,
        quantization: Quantization | None = None,
        name: str | None = None,
    ) -> Tensor:
        parts = _tensor_list(tensors)
        op = ops.Concat(resolve_axis(as_int(axis, "the axis"), self._rank(parts[0])))
        return self._record_operator(op, quantization, *parts)

    @layer
    def stack(
        self,
        tensors: Sequence[Operand],
        axis: int = 0,
        *,
        quantization: Quantization | None = None,
        name: str | None = None,
    ) -> Tensor:
        parts = _tensor_list(tensors)
        axis = resolve_axis(as_int(axis, "the axis"), self._rank(parts[0]) + 1)

        def build(*inputs: Value) -> list[Value]:
            slices = [shapes.unsqueeze(each, [axis]) for each in inputs]
            return apply_operator(ops.Concat(axis), slices, quantization)

        return self._record(build, *parts)

    @layer
    def pad(
        self,
        x: Operand,
        padding: PaddingSizes,
        mode: PadName = "constant",
        *,
        value: float = 0,
        name: str | None = None,
    ) -> Tensor:
        """Pads `x`, with NumPy's modes. `value` is a real number even if `x` is quantized."""
        pairs = arguments.as_padding(padding, self._rank(x))
        how = arguments.as_enum(ops.PadMode, mode, "the mode")
        number = arguments.as_real(value, "the value", finite=False)
        may_overflow = self._floats_may_overflow

        def build(x: Value) -> Value:
            if x.type.quantization is None:
                plain = arguments.as_constant_array(number, x.type.dtype, may_overflow)
                return shapes.pad(x, pairs, how, plain.item())
            fill = quantized(constant(np.array(number, "f4")), x.type.quantization, x.type.dtype)
            assert fill.constant is not None
            return shapes.pad(x, pairs, how, fill.constant.array().item())

        return self._record(build, require_one_scale(x))

    @layer
    def depth_to_space(
        self, x: Operand, block: int, *, layout: DataLayout = "NHWC", name: str | None = None
    ) -> Tensor:
        """Moves channels into square blocks of pixels.

        The input's channels are ordered by the block's row, then its column, then the output
        channel.
        """
        return self._record_block_move(shapes.depth_to_space, x, block, layout)

    @layer
    def space_to_depth(
        self, x: Operand, block: int, *, layout: DataLayout = "NHWC", name: str | None = None
    ) -> Tensor:
        """Moves square blocks of pixels into channels, which undoes `depth_to_space`."""
        return self._record_block_move(shapes.space_to_depth, x, block, layout)

    @layer
    def space_to_batch(
        self,
        x: Operand,
        block: Sizes,
        padding: PaddingSizes = 0,
        *,
        layout: DataLayout = "NHWC",
        name: str | None = None,
    ) -> Tensor:
        """Pads with real zeros, and moves each position within a block to an image of its own.

        The output's batch is ordered by the position in the block, and then by the input's image.
        """
        blocks, pairs = self._block_and_padding(x, block, padding)

        def build(x: Value) -> Value:
            zero = x.type.quantization.zero_point[0] if x.type.quantization else 0
            x = shapes.pad(
                arguments.to_channels_last(x, layout), [(0, 0), *pairs, (0, 0)], value=zero
            )
            return arguments.from_channels_last(shapes.space_to_batch(x, blocks), layout)

        return self._record(build, require_one_scale(x))

    @layer
    def batch_to_space(
        self,
        x: Operand,
        block: Sizes,
        crops: PaddingSizes = 0,
        *,
        layout: DataLayout = "NHWC",
        name: str | None = None,
    ) -> Tensor:
        """Undoes `space_to_batch`, and then cuts `crops` off the spatial axes."""
        blocks, pairs = self._block_and_padding(x, block, crops)

        def build(x: Value) -> Value:
            x = shapes.batch_to_space(arguments.to_channels_last(x, layout), blocks, pairs)
            return arguments.from_channels_last(x, layout)

        return self._record(build, require_one_scale(x))

    @layer
    def channel_shuffle(
        self, x: Operand, groups: int, axis: int = -1, *, name: str | None = None
    ) -> Tensor:
        """Takes the first channel of each group, then the second of each, and so on."""
        count, axis = (
            as_int(groups, "groups"),
            resolve_axis(as_int(axis, "the axis"), self._rank(x)),
        )

        def build(x: Value) -> Value:
            size = x.shape[axis]
            require(count > 0 and size % count == 0, f"{size} channels do not make {count} groups")
            table = shapes.reshape(x, (*x.shape[:axis], count, size // count, *x.shape[axis + 1 :]))
            return shapes.reshape(shapes.move_axis(table, axis, axis + 1), x.shape)

        return self._record(build, require_one_scale(x))

    @layer
    def tile(self, x: Operand, repeats: Sizes, *, name: str | None = None) -> Tensor:
        counts = as_ints(repeats, "the repeats", self._rank(x))
        return self._record(lambda x: shapes.tile(x, counts), require_one_scale(x))

    @layer
    def reverse(self, x: Operand, axes: Sizes, *, name: str | None = None) -> Tensor:
        backward = dict.fromkeys(as_ints(axes, "the axes"), slice(None, None, -1))
        return self._record(lambda x: shapes.sliced(x, backward), require_one_scale(x))

    @layer
    def shape(
        self, x: Operand, dtype: npt.DTypeLike = np.int64, *, name: str | None = None
    ) -> Tensor:
        """Returns the sizes that `x` has at run time, as a vector."""
        element = arguments.as_dtype(dtype)
        return self._record(lambda x: cast(shape_of(x), element), x)

    def _block_and_padding(
        self, x: Operand, block: Sizes, padding: PaddingSizes
    ) -> tuple[Shape, tuple[tuple[int, int], ...]]:
        count = self._rank(x) - 2
        require(count > 0, "its input lacks a batch, a channel or a spatial axis")
        return as_ints(block, "the block", count), arguments.as_padding(padding, count)

    def _record_block_move(
        self, move: Callable[[Value, int], Value], x: Operand, block: int, layout: DataLayout
    ) -> Tensor:
        block = as_int(block, "the block")

        def build(x: Value) -> Value:
            return arguments.from_channels_last(
                move(arguments.to_channels_last(x, layout), block), layout
            )

        return self._record(build, require_one_scale(x))

    def _record_with_shape(
        self, move: Callable[[Value, Shape], Value], x: Operand, shape: Sequence[int | str]
    ) -> Tensor:
        """Records `move(x, shape)`, where the shape may name open dimensions.

        Their sizes are read from the network's inputs, which therefore become operands of the call.
        """
        places = {
            size: (index, axis)
            for index, info in enumerate(self._inputs.values())
            for axis, size in enumerate(info.shape)
        }
        sizes: list[Any] = as_list(shape, "the shape")
        for size in sizes:
            require(not isinstance(size, str) or size in places, f"no input has dimension {size!r}")
        sizes = [places[n] if isinstance(n, str) else as_int(n, "a size") for n in sizes]

        def build(x: Value, *inputs: Value) -> Value:
            known = (n if isinstance(n, int) else inputs[n[0]].shape[n[1]] for n in sizes)
            return move(x, tuple(known))

        return self._record_all(build, [*self._operand_ids(require_one_scale(x)), *self._inputs])[0]


def require_one_scale(x: Operand) -> Operand:
    """Returns `x`, unless it is quantized per channel: moving it would misplace the scales."""
    by_channel = isinstance(x, Tensor) and x.quantization and x.quantization.axis is not None
    require(not by_channel, "its input has a scale for each channel, so dequantize it first")
    return x


def _tensor_list(tensors: Sequence[Operand]) -> list[Operand]:
    require(not isinstance(tensors, Tensor), "it takes a list of tensors, not one tensor")
    parts = [require_one_scale(each) for each in as_list(tensors, "the tensors")]
    require(parts, "it needs at least one tensor")
    return parts
