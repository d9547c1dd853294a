"""The schedule for `Attend`, with the running softmax of `kernels/attention/softmax.py`.

A *row* is one query of one head. A work-group takes a few rows that share their keys, and goes
through those in blocks of one key for each work-item. Each work-item scores its key for all the
rows. The weights pass through local memory, and each work-item then sums some features of the
values. With fewer features than work-items, several *parts* of the block are summed at once.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace

from sartor.backends.opencl.codegen.grid import (
    GROUP_ID,
    LOCAL_ID,
    LOCAL_MEMORY,
    GroupBuilder,
    Kernel,
    count,
    tile_count,
    within,
)
from sartor.backends.opencl.device.traits import SAFE_GROUP, Family, Traits, power_of_two
from sartor.backends.opencl.schedules.candidates import Candidates, KernelProblem
from sartor.ir import Layer, ceil_div
from sartor.ir.symbolic import example, is_symbolic
from sartor.kernels.attention import Attend
from sartor.kernels.attention.softmax import FIRST_PEAK, Weigher, decay
from sartor.kernels.expr import Expr, advance, fma, lane, literal, maximum, minimum, select, shuffle
from sartor.kernels.maths import F32
from sartor.kernels.rewrite import guarded
from sartor.kernels.routines.base import ScratchArray, across_lanes
from sartor.kernels.summation import compensated_sum
from sartor.ops.mac_counts import mac_counts_of

_MOST_SCORE_BYTES = 256 << 20  # that the spelled-out form may keep in memory
_MOST_SHORT_KEYS = 512  # a work-group takes its keys in turn, so more take longer than launches
_MACS_IN_A_LAUNCH = 500_000  # for each compute unit
_LANES = 4
_LARGEST_GROUP = 256
_MOST_SUMS = 16  # that one work-item keeps in registers
_ITEMS_PER_UNIT = 512  # the work-items that a compute unit runs at once
_LOAD = 8  # the time of a load from global memory, in multiply-adds
_ZERO = literal(0, F32)


@dataclass(frozen=True)
class AttendTile:
    rows: int
    group: int  # the work-items, and so the keys in a block

    def local_floats(self, depth: int) -> int:
        """The weights, the queries, and each row's new peak."""
        return self.rows * (self.group + ceil_div(depth, _LANES) * _LANES + 1)


def suits_one_kernel(layer: Layer, traits: Traits, largest_buffer: float) -> bool:
    """Returns whether an `Attention` layer should stay whole, and not become products.

    The products multiply about twice as fast. So the kernel is for scores that would take too much
    memory, and for layers so small that a desktop GPU spends longer on launches than on them.
    """
    queries, keys = layer.inputs[:2]
    scores = math.prod(queries.shape[:3]) * keys.shape[2]
    if example(scores) * F32.size > min(_MOST_SCORE_BYTES, largest_buffer // 4):
        return True
    work = sum(each.count for each in mac_counts_of(layer))
    if traits.family is not Family.DESKTOP or is_symbolic(work):
        return False
    return keys.shape[2] <= _MOST_SHORT_KEYS and work <= traits.units * _MACS_IN_A_LAUNCH


def attend_candidates(attend: Attend, traits: Traits) -> Candidates:
    batch, groups, keys, _ = attend.keys.shape
    rows = attend.queries.shape[2] * attend.group_size
    problem = AttendProblem(batch * groups, rows, keys, attend.depth, attend.width)
    simplest = AttendTile(1, min(SAFE_GROUP, traits.group_limit))
    return Candidates(
        problem,
        lambda tile: [AttendSchedule(attend, tile)],
        lambda: [AttendSchedule(attend, simplest)],
    )


@dataclass(frozen=True)
class AttendProblem(KernelProblem):
    heads: int  # of keys, in the whole batch
    rows: int  # for each of those
    keys: int
    depth: int
    width: int

    def choices(self, traits: Traits) -> Iterator[AttendTile]:
        for group in sorted({min(x, traits.group_limit) for x in (SAFE_GROUP, _LARGEST_GROUP)}):
            yield AttendTile(1, group)
            for tile in (AttendTile(4, group), AttendTile(8, group)) if traits.is_gpu else ():
                fits = tile.local_floats(self.depth) * F32.size <= traits.local_bytes
                if (
                    fits
                    and tile.rows <= group
                    and tile.rows * ceil_div(self.width, group) <= _MOST_SUMS
                ):
                    yield tile

    def cost(self, choice: AttendTile, traits: Traits) -> float:
        items = self.heads * ceil_div(self.rows, choice.rows) * choice.group
        at_once = traits.units * (_ITEMS_PER_UNIT if traits.is_gpu else 1)
        in_a_block = (self.depth + self.width) * (_LOAD + choice.rows) + choice.group
        return max(items / at_once, 1) * ceil_div(self.keys, choice.group) * in_a_block


@dataclass(frozen=True)
class AttendSchedule:
    attend: Attend
    tile: AttendTile

    def kernel(self) -> Kernel:
        attend, tile, b = self.attend, self.tile, GroupBuilder()
        rows = attend.queries.shape[2] * attend.group_size
        shape = *attend.keys.shape[:2], tile_count(rows, tile.rows)
        _WorkGroup(b, attend, tile, b.unravel(GROUP_ID, shape)).emit()
        name, nbytes = (
            f"attend_{tile.rows}x{tile.group}",
            tile.local_floats(attend.depth) * F32.size,
        )
        return Kernel(name, b.body, count(shape) * tile.group, 0, tile.group, nbytes)

    def halved(self) -> AttendSchedule:
        group = self.tile.group // 2
        return replace(self, tile=AttendTile(min(self.tile.rows, group), group))


class _Sum:
    """A running sum in one work-item, with what its additions have rounded off."""

    def __init__(self, b: GroupBuilder) -> None:
        self._b, self.value, self._lost = b, b.variable(_ZERO), b.variable(_ZERO)

    def take(self, factor: Expr, term: Expr) -> None:
        b = self._b
        scaled, carried = b.let(self.value * factor), b.let(fma(self._lost, factor, term))
        both, lost = map(b.let, compensated_sum(scaled, carried))
        b.assign(self.value, both)
        b.assign(self._lost, lost)


class _WorkGroup:
    """Emits the kernel's body."""

    def __init__(self, b: GroupBuilder, attend: Attend, tile: AttendTile, at: list[Expr]) -> None:
        self._b, self._attend, self._tile = b, attend, tile
        self._batch, self._head, number = at
        size = attend.group_size
        self._row_count = attend.queries.shape[2] * size
        self._numbers = [number * tile.rows + row for row in range(tile.rows)]
        # Rows beyond the last repeat it, and are not stored.
        flat = [b.let(minimum(each, self._row_count - 1)) for each in self._numbers]
        self._rows = [
            (self._batch, b.let(self._head * size + each % size), b.let(each // size))
            for each in flat
        ]
        self._depth = ceil_div(attend.depth, _LANES) * _LANES
        self._weights, self._queries, self._new_peaks = (
            ScratchArray(b, advance(LOCAL_MEMORY, tile.rows * before * F32.size), F32)
            for before in (0, tile.group, tile.group + self._depth)
        )
        self._columns = min(power_of_two(2 * max(attend.width, _LANES) - 1), tile.group)
        self._part, self._column = b.unravel(LOCAL_ID, (tile.group // self._columns, self._columns))
        self._features = [self._column + x for x in range(0, attend.width, self._columns)]

    def emit(self) -> None:
        b, attend, tile = self._b, self._attend, self._tile
        for row, query in enumerate(self._rows):
            for feature in b.range(LOCAL_ID, attend.depth, tile.group):
                scaled = attend.queries[(*query, feature)] * attend.scale
                self._queries[row * self._depth + feature] = scaled
        spans = [attend.span(b, self._batch, token) for _, _, token in self._rows]
        first = b.let(functools.reduce(minimum, (each for each, _ in spans)))
        stop = b.let(functools.reduce(maximum, (each for _, each in spans)))
        weigh = Weigher(b, attend.keys.shape[2])
        peaks = [b.variable(literal(FIRST_PEAK, F32)) for _ in self._rows]
        totals = [_Sum(b) for _ in self._rows]
        sums = [[_Sum(b) for _ in self._features] for _ in self._rows]
        voids = [b.variable(_ZERO) for _ in self._features]  # the sums with weights of 0
        for start in b.range(first, stop, tile.group):
            b.barrier()
            scores = self._scores(start + LOCAL_ID, stop, spans)
            factors = []
            for row, (peak, highest) in enumerate(zip(peaks, self._highest(scores), strict=True)):
                raised = b.let(maximum(peak, highest))
                factors.append(b.let(decay(peak, raised)))
                b.assign(peak, raised)
                self._weights[row * tile.group + LOCAL_ID] = weigh(scores[row], raised)
            b.barrier()
            for factor, total, own, (weight, *terms) in zip(
                factors, totals, sums, self._weighted_values(start, stop, voids), strict=True
            ):
                for each, term in zip((total, *own), (weight, *terms), strict=True):
                    each.take(factor, term)
        self._store_results(totals, sums, voids)

    def _store_results(self, totals: list[_Sum], sums: list[list[_Sum]], voids: list[Expr]) -> None:
        b, attend = self._b, self._attend
        joined = self._joined([each.value for each in totals])
        voids = [self._joined([each])[0] for each in voids] if attend.may_zero_weights else voids
        for number, (feature, void) in enumerate(zip(self._features, voids, strict=True)):
            results = self._joined([own[number].value for own in sums])
            for row, query, result, total in zip(
                self._numbers, self._rows, results, joined, strict=True
            ):
                value = result / attend.divisor(total)
                value = select(attend.has_zero_weights(query, total), void, value)
                is_own = (self._part < 1) & within(feature, attend.width, self._columns)
                with b.when(is_own & (row < self._row_count)):
                    b.store(attend.output.store((*query, feature), value))

    def _scores(self, own: Expr, stop: Expr, spans: list[tuple[Expr, Expr]]) -> list[Expr]:
        """Returns the masked score of this work-item's key, for each row."""
        b, attend = self._b, self._attend
        key, lanes = b.let(minimum(own, stop - 1)), _LANES if attend.depth % _LANES == 0 else 1
        dots = [b.variable(_ZERO, lanes) for _ in self._rows]
        for first in b.range(0, attend.depth, lanes):
            at = first + lane(lanes)
            loaded = b.let(attend.keys[self._batch, self._head, key, at])
            for row, dot in enumerate(dots):
                b.assign(dot, fma(loaded, self._queries[row * self._depth + at], dot))
        scores = []
        for query, dot, (first, last) in zip(self._rows, dots, spans, strict=True):
            score = attend.capped(b.let(across_lanes(operator.add, dot)))
            score = attend.masked(score, [mask[(*query, key)] for mask in attend.masks])
            scores.append(b.let(select((first <= own) & (own < last), score, -math.inf)))
        return scores

    def _highest(self, scores: list[Expr]) -> list[Expr]:
        """Returns each row's greatest score in the block. One work-item looks for each."""
        b, tile = self._b, self._tile
        self._share(scores)
        with b.when(tile.rows > LOCAL_ID):
            lanes = min(_LANES, tile.group)
            highest = b.variable(literal(-math.inf, F32), lanes)
            for first in b.range(0, tile.group, lanes):
                loaded = self._weights[LOCAL_ID * tile.group + first + lane(lanes)]
                b.assign(highest, maximum(highest, loaded))
            self._new_peaks[LOCAL_ID] = across_lanes(maximum, highest)
        b.barrier()
        return [self._new_peaks[row] for row in range(tile.rows)]

    def _share(self, values: list[Expr]) -> None:
        """Puts each work-item's values, one for each row, where the others can read them."""
        for row, each in enumerate(values):
            self._weights[row * self._tile.group + LOCAL_ID] = each
        self._b.barrier()

    def _weighted_values(self, start: Expr, stop: Expr, voids: list[Expr]) -> list[list[Expr]]:
        """Returns, for each row, the total of this part's weights and then its weighted sums."""
        b, attend, group = self._b, self._attend, self._tile.group
        lanes = min(_LANES, self._columns)
        totals = [b.variable(_ZERO, lanes) for _ in self._rows]
        terms = [[b.variable(_ZERO) for _ in self._features] for _ in self._rows]
        own = b.let(self._part * self._columns)
        for first in b.range(own, minimum(own + self._columns, stop - start), lanes):
            weights = [
                self._weights[row * group + first + lane(lanes)] for row in range(len(totals))
            ]
            for total, each in zip(totals, weights, strict=True):
                b.assign(total, total + each)
            for number, (feature, void) in enumerate(zip(self._features, voids, strict=True)):
                for step in range(lanes):
                    key = start + first + step
                    exists = (key < stop) & within(feature, attend.width, self._columns)
                    value = b.let(
                        guarded(exists, attend.values[self._batch, self._head, key, feature])
                    )
                    if attend.may_zero_weights:
                        b.assign(void, fma(value, 0.0, void))
                    for sums, each in zip(terms, weights, strict=True):
                        weight = shuffle([step], each) if lanes > 1 else each
                        b.assign(sums[number], fma(weight, value, sums[number]))
        return [
            [b.let(across_lanes(operator.add, total)), *sums]
            for total, sums in zip(totals, terms, strict=True)
        ]

    def _joined(self, values: list[Expr]) -> list[Expr]:
        """Adds up each of these over the parts."""
        b, group = self._b, self._tile.group
        if self._columns == group:
            return values
        b.barrier()
        self._share(values)
        places = range(0, group, self._columns)
        return [
            b.let(sum((self._weights[row * group + self._column + x] for x in places), _ZERO))
            for row in range(len(values))
        ]
