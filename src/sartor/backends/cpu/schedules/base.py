"""What the schedules share: units of work, the regions that they stand for, and vector loops."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sartor.backends.cpu.runner.abi import BEGIN, END
from sartor.backends.cpu.schedules.row_flow import Flow
from sartor.backends.cpu.targets.isa import Isa
from sartor.ir import Open, ceil_div
from sartor.kernels.builder import Builder, unravel
from sartor.kernels.expr import Expr, Kind, Size, clamp, index, known, lane, minimum
from sartor.kernels.primitives import Contract, Sizes, Window, WindowAxis
from sartor.kernels.rewrite import walk

CACHE_LINE = 64  # bytes


class Span(NamedTuple):
    """Part of an axis of `size`. Only the part that ends the axis may be ragged."""

    start: Expr
    stop: Expr
    size: Size

    @staticmethod
    def whole(size: Size) -> Span:
        return Span(index(0), index(size), size)


Region = Sequence[Span]


@dataclass(frozen=True)
class Partition:
    """Cuts `shape` into units of `chunks`, numbered with the last axis fastest."""

    shape: Sizes
    chunks: Sizes

    @property
    def counts(self) -> list[Any]:
        return [
            1 if chunk is size else size if known(chunk) == 1 else ceil_div(size, chunk)
            for size, chunk in zip(self.shape, self.chunks, strict=True)
        ]

    @property
    def units(self) -> int:
        return 0 if 0 in self.shape else int(math.prod(self.counts))

    def region(self, k: Builder, unit: Expr) -> Region:
        counts = [k.let(count) for count in self.counts]
        spans = []
        for at, count, size, chunk in zip(
            unravel(unit, counts), counts, self.shape, self.chunks, strict=True
        ):
            if known(count) == 1:
                spans.append(Span.whole(size))
                continue
            start = k.let(at * chunk)
            exact = known(chunk) == 1 or known(size % chunk) == 0
            spans.append(
                Span(start, start + chunk if exact else minimum(start + chunk, size), size)
            )
        return spans


def partition_evenly(shape: Sizes, elements: int, multiple: int) -> Partition:
    """Units of about this many elements. Chunks of the last axis are a multiple of `multiple`.

    Open sizes count as large, so that the cut does not change with them.
    """
    chunks = [1] * len(shape)
    for number in reversed(range(len(shape))):
        size, step = shape[number], multiple if number == len(shape) - 1 else 1
        chunks[number] = max(elements // step, 1) * step
        if isinstance(size, Open) or size > chunks[number]:
            break
        chunks[number], elements = max(size, 1), elements // max(size, 1)
    return Partition(shape, tuple(chunks))


def argument(value: int, tag: int) -> int:
    """Makes a choice an argument of the kernel, so that changing it compiles nothing."""
    return Open(int(value), -1 - tag)


@dataclass(frozen=True)
class Schedule(ABC):
    """A primitive and every choice about it: all that its kernel depends on."""

    isa: Isa
    partition: Partition

    @property
    @abstractmethod
    def name(self) -> str:
        """Says the primitive, type and tile, so that a profile reads itself."""

    @abstractmethod
    def emit_region(self, k: Builder, region: Region) -> None:
        """Writes the loops that compute one region of the partition's shape."""

    def emit(self, k: Builder) -> None:
        for unit in k.range(BEGIN, END):
            self.emit_region(k, self.partition.region(k, unit))


class Cost(NamedTuple):
    units: int
    cycles: int
    scratch_bytes: int
    flow: Flow | None


@dataclass(frozen=True)
class SchedulePlan:
    schedule: Schedule
    cycles: float  # a rough guess, for one thread
    scratch_bytes: int = 0
    flow: Flow | None = None

    def split(self) -> tuple[Schedule, Cost]:
        units = self.schedule.partition.units
        return self.schedule, Cost(units, int(self.cycles), int(self.scratch_bytes), self.flow)


def flow_of(
    primitive: Contract | Window, partition: Partition, along: int | None, cell: Sizes = ()
) -> Flow:
    """The partition's first axis is of images, and axis `along` counts cells, if any does."""
    images, height, width = map(int, primitive.shape[:3])
    source_height, source_width = map(int, primitive.source.shape[1:3])
    counts = [int(each) for each in partition.counts]
    if along is None or math.prod(counts[1:along]) > 1:
        cell, cells, units = (height, width), 1, math.prod(counts[1:])
    else:
        cells, units = int(partition.chunks[along]), math.prod(counts[along + 1 :])
    sizes = (height, width), (source_height, source_width), (int(cell[0]), int(cell[1]))
    is_pointwise = primitive.rows == primitive.columns == WindowAxis() and sizes[0] == sizes[1]
    in_one_row = is_pointwise and height == 1  # of several, a stage copies each one whole
    return Flow(images, *sizes, cells, units, None if in_one_row else primitive.rows)


def blocks(k: Builder, span: Span, width: int) -> Iterator[tuple[Expr, Size]]:
    """The start and length of each block of `width` in the span, then of a shorter last one.

    The span starts at a multiple of `width`. The short length is an int if the axis's size is.
    """
    rest = span.size % width
    whole = span.size - rest
    if known(whole) != 0:
        stop = span.stop if known(rest) == 0 else minimum(span.stop, whole)
        for start in k.range(span.start, stop, width):
            yield start, width
    if known(rest) != 0:
        with k.when(span.stop > whole):
            yield k.let(whole), known(rest) or k.let(rest)


def vectors(start: Size, length: Size, lanes: int, most: int = 1) -> list[Expr]:
    """Vector indices that cover a block. If its length is open, there are `most` of them."""
    count = most if known(length) is None else ceil_div(known(length), lanes)
    return [
        lane(lanes, clamp(length - number * lanes, 0, lanes)) + start + number * lanes
        for number in range(count)
    ]


def vector_blocks(k: Builder, span: Span, lanes: int, unroll: int = 1) -> Iterator[list[Expr]]:
    """Vector indices over the span, `unroll` at a time."""
    for start, length in blocks(k, span, lanes * unroll):
        if known(length) is not None or unroll == 1:
            yield vectors(start, length, lanes)
        else:
            for first in k.range(start, start + length, lanes, most_trips=unroll):
                yield vectors(first, start + length - first, lanes)


def operations(*values: Expr) -> int:
    """About how many instructions a vector of these takes."""
    free = (Kind.SUM, Kind.CONSTANT, Kind.SYMBOL, Kind.ORIGIN)
    return sum(each.kind not in free for each in walk(*values))
