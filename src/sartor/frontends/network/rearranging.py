"""A network's layers that move elements and compute nothing."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import numpy.typing as npt

from sartor import ops
from sartor.frontends.importer.compose import shapes
from sartor.frontends.importer.compose.arithmetic import cast
from sartor.frontends.importer.compose.operands import resolve_axis
from sartor.frontends.importer.compose.quantization import quantized
from sartor.frontends.network import arguments
from sartor.frontends.network.arguments import DataLayout, Margins, Sizes, listed, whole, wholes
from sartor.frontends.network.operators import apply_operator
from sartor.frontends.network.recorder import Recorder, layer, wired
from sartor.frontends.network.tensor import Operand, Tensor
from sartor.ir import Op, Quantization, Shape, Value, constant, shape_of
from sartor.ops.base import require
from sartor.support.errors import ModelError

PadName = Literal["constant", "edge", "reflect", "symmetric", "wrap"]


class Rearranging(Recorder):
    @layer
    def reshape(self, x: Operand, shape: Sequence[int | str], *, name: str | None = None) -> Tensor:
        """One size may be -1, for what is left. A string is an open dimension of an input."""
        return self._shaped(shapes.reshape, x, shape)

    @layer
    def broadcast(
        self, x: Operand, shape: Sequence[int | str], *, name: str | None = None
    ) -> Tensor:
        return self._shaped(shapes.broadcast, x, shape)

    @layer
    def transpose(self, x: Operand, axes: Sequence[int], *, name: str | None = None) -> Tensor:
        """Axis `a` of the output is axis `axes[a]` of the input."""
        order = wholes(axes, "the axes")
        return self._record(lambda x: shapes.transpose(x, order), x)

    @layer
    def slice(self, x: Operand, index: object, *, name: str | None = None) -> Tensor:
        """`x[index]`, with NumPy's integers, slices, None and `...`."""
        parts = _index_parts(index, self._rank(x))
        return self._record(lambda x: _indexed(x, parts), _movable(x))

    @layer
    def split(
        self, x: Operand, sizes: Sizes, axis: int, *, name: str | None = None
    ) -> list[Tensor]:
        """Into parts of these sizes, or into this many equal parts."""
        axis, parts = whole(axis, "the axis"), wholes(sizes, "the sizes")
        evenly = isinstance(sizes, int | np.integer)

        def action(x: Value) -> list[Value]:
            return shapes.split_evenly(x, axis, *parts) if evenly else shapes.split(x, axis, parts)

        return self._record_all(action, self._operands(_movable(x)))

    @layer
    def views(
        self,
        x: Operand,
        origins: Sequence[Sequence[int]],
        sizes: Sequence[Sequence[int]],
        *,
        name: str | None = None,
    ) -> list[Tensor]:
        """One box for each origin and size. They may overlap, and may cut several axes."""
        starts = [wholes(each, "an origin") for each in listed(origins, "the origins")]
        extents = [wholes(each, "a size") for each in listed(sizes, "the sizes")]
        require(len(starts) == len(extents), f"{len(starts)} origins meet {len(extents)} sizes")
        op = ops.Split(tuple(map(ops.Region, starts, extents)))
        return self._record_all(wired(op, None), self._operands(_movable(x)))

    @layer
    def concat(
        self,
        tensors: Sequence[Operand],
        axis: int,
        *,
        quantization: Quantization | None = None,
        name: str | None = None,
    ) -> Tensor:
        parts = _some(tensors)
        op = ops.Concat(resolve_axis(whole(axis, "the axis"), self._rank(parts[0])))
        return self._wire(op, quantization, *parts)

    @layer
    def stack(
        self,
        tensors: Sequence[Operand],
        axis: int = 0,
        *,
        quantization: Quantization | None = None,
        name: str | None = None,
    ) -> Tensor:
        parts = _some(tensors)
        axis = resolve_axis(whole(axis, "the axis"), self._rank(parts[0]) + 1)

        def action(*inputs: Value) -> list[Value]:
            slices = [shapes.unsqueeze(each, [axis]) for each in inputs]
            return apply_operator(ops.Concat(axis), slices, quantization)

        return self._record(action, *parts)

    @layer
    def gather(
        self, x: Operand, indices: Operand, axis: int = 0, *, name: str | None = None
    ) -> Tensor:
        """Negative indices count from the end. Others that are out of range fail the run."""
        op = ops.Gather(resolve_axis(whole(axis, "the axis"), self._rank(x)))
        return self._gathered(op, x, indices)

    @layer
    def gather_nd(self, x: Operand, indices: Operand, *, name: str | None = None) -> Tensor:
        """Each row of `indices` picks along the first axes of `x`."""
        return self._gathered(ops.GatherND(), x, indices)

    @layer
    def pad(
        self,
        x: Operand,
        padding: Margins,
        mode: PadName = "constant",
        *,
        value: float = 0,
        name: str | None = None,
    ) -> Tensor:
        """Modes are as in NumPy. `value` is a real number, also where `x` is quantized."""
        pairs = arguments.margins(padding, self._rank(x))
        how = arguments.member(ops.PadMode, mode, "the mode")
        number = arguments.real(value, "the value", finite=False)
        may_overflow = self._floats_may_overflow

        def action(x: Value) -> Value:
            if x.type.quantization is None:
                plain = arguments.copied(number, x.type.dtype, may_overflow)
                return shapes.pad(x, pairs, how, plain.item())
            fill = quantized(constant(np.array(number, "f4")), x.type.quantization, x.type.dtype)
            assert fill.constant is not None
            return shapes.pad(x, pairs, how, fill.constant.array().item())

        return self._record(action, _movable(x))

    @layer
    def depth_to_space(
        self, x: Operand, block: int, *, layout: DataLayout = "NHWC", name: str | None = None
    ) -> Tensor:
        """The input's channels run by row of the block, then column, then output channel."""
        return self._blocked(shapes.depth_to_space, x, block, layout)

    @layer
    def space_to_depth(
        self, x: Operand, block: int, *, layout: DataLayout = "NHWC", name: str | None = None
    ) -> Tensor:
        return self._blocked(shapes.space_to_depth, x, block, layout)

    @layer
    def space_to_batch(
        self,
        x: Operand,
        block: Sizes,
        padding: Margins = 0,
        *,
        layout: DataLayout = "NHWC",
        name: str | None = None,
    ) -> Tensor:
        """Pads with real zeros. The batch then runs by place in the block, and then by item."""
        blocks, pairs = self._spatial(x, block, padding)

        def action(x: Value) -> Value:
            zero = x.type.quantization.zero_point[0] if x.type.quantization else 0
            x = shapes.pad(arguments.from_layout(x, layout), [(0, 0), *pairs, (0, 0)], value=zero)
            return arguments.to_layout(shapes.space_to_batch(x, blocks), layout)

        return self._record(action, _movable(x))

    @layer
    def batch_to_space(
        self,
        x: Operand,
        block: Sizes,
        crops: Margins = 0,
        *,
        layout: DataLayout = "NHWC",
        name: str | None = None,
    ) -> Tensor:
        blocks, pairs = self._spatial(x, block, crops)

        def action(x: Value) -> Value:
            x = shapes.batch_to_space(arguments.from_layout(x, layout), blocks, pairs)
            return arguments.to_layout(x, layout)

        return self._record(action, _movable(x))

    @layer
    def channel_shuffle(
        self, x: Operand, groups: int, axis: int = -1, *, name: str | None = None
    ) -> Tensor:
        """Takes the first channel of each group, then the second of each, and so on."""
        count, axis = whole(groups, "groups"), resolve_axis(whole(axis, "the axis"), self._rank(x))

        def action(x: Value) -> Value:
            size = x.shape[axis]
            require(count > 0 and size % count == 0, f"{size} channels do not make {count} groups")
            table = shapes.reshape(x, (*x.shape[:axis], count, size // count, *x.shape[axis + 1 :]))
            return shapes.reshape(shapes.move_axis(table, axis, axis + 1), x.shape)

        return self._record(action, _movable(x))

    @layer
    def tile(self, x: Operand, repeats: Sizes, *, name: str | None = None) -> Tensor:
        counts = wholes(repeats, "the repeats", self._rank(x))
        return self._record(lambda x: shapes.tile(x, counts), _movable(x))

    @layer
    def reverse(self, x: Operand, axes: Sizes, *, name: str | None = None) -> Tensor:
        backward = dict.fromkeys(wholes(axes, "the axes"), slice(None, None, -1))
        return self._record(lambda x: shapes.sliced(x, backward), _movable(x))

    @layer
    def shape(
        self, x: Operand, dtype: npt.DTypeLike = np.int64, *, name: str | None = None
    ) -> Tensor:
        """The sizes that `x` has in a run, as a vector."""
        element = arguments.element_type(dtype)
        return self._record(lambda x: cast(shape_of(x), element), x)

    def _spatial(
        self, x: Operand, block: Sizes, margins: Margins
    ) -> tuple[Shape, tuple[tuple[int, int], ...]]:
        count = self._rank(x) - 2
        require(count > 0, "its input lacks a batch, a channel or a spatial axis")
        return wholes(block, "the block", count), arguments.margins(margins, count)

    def _gathered(self, op: Op, x: Operand, indices: Operand) -> Tensor:
        operands = self._operands(_movable(x)) + self._operands(indices)
        return self._record_all(wired(op, None), operands)[0]

    def _blocked(
        self, move: Callable[[Value, int], Value], x: Operand, block: int, layout: DataLayout
    ) -> Tensor:
        block = whole(block, "the block")

        def action(x: Value) -> Value:
            return arguments.to_layout(move(arguments.from_layout(x, layout), block), layout)

        return self._record(action, _movable(x))

    def _shaped(
        self, move: Callable[[Value, Shape], Value], x: Operand, shape: Sequence[int | str]
    ) -> Tensor:
        """The network's inputs are operands too, for the sizes of their open dimensions."""
        places = {
            size: (index, axis)
            for index, info in enumerate(self._inputs.values())
            for axis, size in enumerate(info.shape)
        }
        sizes: list[Any] = listed(shape, "the shape")
        for size in sizes:
            require(not isinstance(size, str) or size in places, f"no input has dimension {size!r}")
        sizes = [places[n] if isinstance(n, str) else whole(n, "a size") for n in sizes]

        def action(x: Value, *inputs: Value) -> Value:
            known = (n if isinstance(n, int) else inputs[n[0]].shape[n[1]] for n in sizes)
            return move(x, tuple(known))

        return self._record_all(action, [*self._operands(_movable(x)), *self._inputs])[0]


def _movable(x: Operand) -> Operand:
    by_channel = isinstance(x, Tensor) and x.quantization and x.quantization.axis is not None
    require(not by_channel, "its input has a scale for each channel, so dequantize it first")
    return x


def _some(tensors: Sequence[Operand]) -> list[Operand]:
    require(not isinstance(tensors, Tensor), "it takes a list of tensors, not one tensor")
    parts = [_movable(each) for each in listed(tensors, "the tensors")]
    require(parts, "it needs at least one tensor")
    return parts


def _index_parts(index: object, rank: int) -> list[int | builtins.slice | None]:
    """An entry for each axis, and a None for each new one."""
    given = list(index) if isinstance(index, tuple) else [index]
    dots = [position for position, part in enumerate(given) if part is ...]
    used = sum(part is not None for part in given) - len(dots)
    require(len(dots) <= 1, "an index can have only one `...`")
    require(used <= rank, f"{used} indices are too many for rank {rank}")
    at = dots[0] if dots else len(given)
    given[at : at + 1] = [slice(None)] * (rank - used)

    def checked(part: object) -> int | builtins.slice | None:
        if isinstance(part, slice):
            bounds = (part.start, part.stop, part.step)
            return slice(*(None if each is None else whole(each, "a bound") for each in bounds))
        if isinstance(part, bool) or not isinstance(part, int | np.integer | None):
            raise ModelError(f"{part!r} is no integer, slice, None or `...`; see `gather`")
        return None if part is None else int(part)

    return [checked(part) for part in given]


def _indexed(x: Value, parts: Sequence[int | slice | None]) -> Value:
    slices = {}
    for axis, part in enumerate(part for part in parts if part is not None):
        if isinstance(part, int):
            size = x.shape[axis]
            require(-size <= part < size, f"index {part} is outside an axis of {size}")
            start = part + size if part < 0 else part
            part = slice(start, start + 1)
        slices[axis] = part
    picked = shapes.sliced(x, slices)
    sizes = iter(picked.shape)
    every = [1 if part is None else next(sizes) for part in parts]
    shape = [n for n, part in zip(every, parts, strict=True) if not isinstance(part, int)]
    return picked if all(isinstance(p, slice) for p in parts) else shapes.reshape(picked, shape)
