"""Makes up runs that differ from a given one in a single size, to try an executable's guards on."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

from sartor.exporter.planning.rehearsal import Rehearsal, Trial
from sartor.ir import SymDim, TensorInfo
from sartor.ir.guards import Relation
from sartor.ir.symbolic import Form, constant_term, value_of
from sartor.runtime.shape_search import Axis, root, with_sizes

# Code goes another way for sizes that are tiny, odd, or on the far side of some bound.
_SIZES = (4099, 1024, 256, 96, 35, 32, 8, 5, 4, 3, 2, 1, 0)
_VALUES = (2, 1, 0, -1)  # for numbers that are read from data
_TRIPS = 4
_MOST_READS_OF_A_SITE = 8


@dataclass(frozen=True)
class Change:
    """A trial, and the symbol to which it gives another value."""

    trial: Trial
    symbol: SymDim
    value: int


class Neighbours:
    """The neighbours of a trial that an executable has passed."""

    def __init__(self, inputs: Sequence[TensorInfo], rehearsal: Rehearsal, trial: Trial) -> None:
        self._inputs, self._rehearsal, self._trial = inputs, rehearsal, trial
        self._shapes = rehearsal.executable.inputs[: len(trial.shapes)]
        self._data = rehearsal.examples | dict(trial.data)
        self._sizes = {
            own: size
            for pair in zip(self._shapes, trial.shapes, strict=True)
            for own, size in zip(*pair, strict=True)
            if isinstance(own, SymDim)
        }
        self._read = {
            symbol: self._data[site][place]
            for site, place, symbol in rehearsal.reads
            if place < len(self._data[site])
        }
        # Counts, such as that of a mask's true elements, are the numbers that cannot be negative.
        self._counts = {symbol: now for symbol, now in self._read.items() if symbol.low == 0}

    def __iter__(self) -> Iterator[Change]:
        for symbol, size in self._sizes.items():
            for value in self._values(symbol, size, _SIZES):
                yield Change(self.with_size(symbol, value), symbol, value)
        for _, place, symbol in self._rehearsal.reads:
            if symbol in self._read and place < _MOST_READS_OF_A_SITE:
                together = self._same_counts(symbol) if symbol in self._counts else {symbol}
                for value in self._values(symbol, self._read[symbol], _VALUES):
                    data = self._data_with(dict.fromkeys(together, value))
                    yield Change(Trial(self._trial.shapes, data, _TRIPS), symbol, value)

    def _same_counts(self, count: SymDim) -> set[SymDim]:
        """Returns a count, and those of its value that guards compare with it or with each other.

        A model that uses one mask many times counts it each time, and no run can change just one.
        """
        equal = {each for each, now in self._counts.items() if now == self._counts[count]}
        guards = (each for relation in Relation for each in self._guards(relation))
        compared = [each.symbols & equal for each in guards if constant_term(each) == 0]
        found = {count}
        while more := {x for each in compared if each & found for x in each} - found:
            found |= more
        return found

    def _data_with(self, changed: Mapping[SymDim, int]) -> dict[str, tuple[int, ...]]:
        data = dict(self._data)
        for site, place, symbol in self._rehearsal.reads:
            if symbol in changed:
                data[site] = (*data[site][:place], changed[symbol], *data[site][place + 1 :])
        return data

    def apart(self) -> Iterator[Change]:
        """Changes sizes without those that are tied to them, as a broadcast allows."""
        yield from self._untied()
        # All the ones come first, because a guard is believed after a few refusals.
        ones = [(symbol, 1) for symbol, size in self._sizes.items() if size != 1]
        for symbol, value in (*ones, *((x, size + 1) for x, size in self._sizes.items())):
            yield Change(self._at({symbol: value}), symbol, value)

    def _untied(self) -> Iterator[Change]:
        """Gives some of the axes that share a name another size, since files are loose with names.

        A decoder's empty cache, say, may be named after the sequence that will fill it. Inputs that
        are declared alike change together, and batches are left alone.
        """
        groups: dict[SymDim, dict[object, set[Axis]]] = {}
        for number, (info, shape) in enumerate(zip(self._inputs, self._shapes, strict=False)):
            for axis, size in enumerate(shape):
                if axis and isinstance(size, SymDim):
                    alike = groups.setdefault(size, {}).setdefault((info.shape, axis), set())
                    alike.add((number, axis))
        for symbol, parts in groups.items():
            for axes in list(parts.values())[1:]:
                for value in {0, self._sizes[symbol] + 1} - {self._sizes[symbol]}:
                    shapes = with_sizes(self._trial.shapes, dict.fromkeys(axes, value))
                    yield Change(Trial(shapes, self._data, _TRIPS), symbol, value)

    def with_size(self, symbol: SymDim, value: int) -> Trial:
        """Changes one size of the inputs, and with it any other that a guard ties to it."""
        changed = {symbol: value}
        for size in self._guards(Relation.ZERO):
            if size.symbols <= self._sizes.keys() and value_of(size, self._sizes | changed):
                changed |= self._mended(size, changed)
        return self._at(changed)

    def _at(self, changed: dict[SymDim, int]) -> Trial:
        sizes = self._sizes | changed
        shapes = [tuple(value_of(size, sizes) for size in shape) for shape in self._shapes]
        # A count of all the elements along an axis must shrink with that axis.
        shrunk = {self._sizes[x]: value for x, value in changed.items() if value < self._sizes[x]}
        counts = {each: shrunk[now] for each, now in self._counts.items() if now in shrunk}
        return Trial(shapes, self._data_with(counts), _TRIPS)

    def _mended(self, size: SymDim, changed: Mapping[SymDim, int]) -> dict[SymDim, int]:
        """Returns a value for one more symbol that makes `size` zero again, if there is one."""
        free = sorted(size.symbols - changed.keys(), key=lambda each: -self._sizes[each])
        for symbol in free:  # the largest is the likeliest to be the sum of the others
            if (
                found := root(size, symbol, self._sizes | dict(changed))
            ) is not None and found >= 0:
                return {symbol: found}
        return {}

    def _values(self, symbol: SymDim, now: int, usual: tuple[int, ...]) -> list[int]:
        """Returns values near `now`, usual ones, and those that a guard or a branch singles out."""
        guards = (each for each in self._guards(Relation.NONZERO) if symbol in each.symbols)
        ruled_out = (root(each, symbol, self._sizes) for each in guards)
        values = dict.fromkeys(
            [2 * now, now + 1, now - 1, *usual, *ruled_out, *self._turning_points(symbol, now)]
        )
        return [x for x in values if x is not None and x != now and symbol.low <= x <= symbol.high]

    def _turning_points(self, symbol: SymDim, now: int) -> Iterator[int]:
        """Yields a value that leads into the other branch, for each `If` that asks for a symbol."""
        for condition in self._rehearsal.executable.branch_conditions:
            if isinstance(condition, SymDim) and symbol in condition.symbols:
                present = value_of(condition, {symbol: now}) > 0
                numbers = sorted(_constants(condition, set()))
                near = (sign * x + step for x in numbers for sign in (1, -1) for step in (0, 1, -1))
                turning = (x for x in near if (value_of(condition, {symbol: x}) > 0) != present)
                yield from islice(turning, 1)

    def _guards(self, relation: Relation) -> list[SymDim]:
        guards = self._rehearsal.executable.guards.values()
        return [x for x, own in guards if own is relation and isinstance(x, SymDim)]


def _constants(size: int, seen: set[SymDim]) -> set[int]:
    """Returns the plain numbers that a size adds or compares."""
    if not isinstance(size, SymDim):
        return {size}
    if size in seen or size.form is Form.SYMBOL:
        return set()
    seen.add(size)
    is_sum = size.form is Form.POLYNOMIAL
    parts = [x for atoms, _ in size.terms for x in atoms] if is_sum else size.operands
    return {constant_term(size)}.union(*(_constants(each, seen) for each in parts))
