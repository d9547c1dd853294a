"""What the importer knows about the run-time contents of one graph's tensors.

A converter may need the contents of a tensor that a run computes. If those follow from shapes, they
are symbolic sizes already. Otherwise the step table reads them into new symbols, at a *site*. Such
a symbol needs an example value. That is the value that a run has observed there, or else a guess.
If the graph cannot be typed with the guess, it stays incomplete, and its first run observes.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from enum import IntEnum
from typing import Any, TypeVar, cast

import numpy as np

from sartor.frontends.importer.nodes import TensorList
from sartor.frontends.importer.parsed import Observations
from sartor.ir import Array, Graph, Layer, SymDim, Value, guards
from sartor.ir.constant import SMALL
from sartor.ir.graph import copy_constant
from sartor.ir.guards import Guards, Relation
from sartor.ir.substitution import substituted, symbols_in
from sartor.ir.symbolic import LARGEST_SYMBOL, example, new_symbol
from sartor.ops import shape_arithmetic
from sartor.ops.core.randomness import KEY
from sartor.ops.core.reductions import value_range
from sartor.ops.core.sizes import ReadSizes, sizes_tensor
from sartor.ops.shape_arithmetic import Elements, holds_sizes
from sartor.support.errors import SartorError

T = TypeVar("T")

TYPICAL_SIZE = 64
_FIRST_NUMBER = 1 << 20  # of a site's symbol. Lower ones are the inputs'
_DEEPEST = 32  # layers through which a tensor's contents are followed

# Guesses for a site of so many elements, in the order in which a converter is tried on them: sizes,
# a list of axes or a count of 1, ones, and a shape that any tensor can take.
GUESSES: Sequence[Callable[[int], list[int]]] = (
    lambda count: [TYPICAL_SIZE] * count,
    lambda count: [*range(count)] if count > 1 else [1] * count,
    lambda count: [1] * count,
    lambda count: [-1, *[1] * (count - 1)][:count],
)


class Guessed(IntEnum):
    """How much of what a scope has built so far rests on guesses."""

    NOTHING = 0
    SIZES = 1  # only sizes, on which no rank or type depends
    VALUES = 2


_current: ContextVar[Scope | None] = ContextVar("scope", default=None)


class Scope:
    """The state of one graph while it is imported: the model's, a branch or a loop's body."""

    def __init__(
        self, seen: Observations, parent: Scope | None = None, is_entered: bool = True
    ) -> None:
        """`is_entered` says whether the parent's example values lead here."""
        self.seen, self.parent = seen, parent
        self.guards: Guards = Guards(parent.guards) if parent else guards.current() or Guards()
        self.guessed: Guessed = parent.guessed if parent else Guessed.NOTHING
        self.is_reached: bool = not parent or (is_entered and parent.is_sure)
        self.path = ""  # of the node that is being converted. Its sites are named after it
        self.guess = GUESSES[0]
        self.control: list[Layer] = []
        self.sites: dict[str, tuple[SymDim, ...]] = {}
        self.captured: dict[Value, Value] = {}  # the parent's tensors, and the inputs for them here
        self.keys: list[Value] = []
        self._numbers: Iterator[int] = parent._numbers if parent else itertools.count(_FIRST_NUMBER)
        self._known: dict[Value, Elements] = {}
        self.shared: dict[Hashable, object] = {}  # what `once` has built
        self._copies: dict[Value, Value] = {}  # of the parent's constants

    @property
    def is_sure(self) -> bool:
        """Whether a run is known to get here, with the values that the examples have."""
        return self.is_reached and not self.guessed

    @property
    def defined_symbols(self) -> set[SymDim]:
        """The symbols that get their values in this graph."""
        return {symbol for symbols in self.sites.values() for symbol in symbols}

    def used_captures(self, graph: Graph) -> list[Value]:
        """Returns those of the parent's tensors that `graph`, made in this scope, reads."""
        return [outer for outer, own in self.captured.items() if own.uses or graph.is_output(own)]

    @contextmanager
    def entered(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            with guards.recording(self.guards):
                yield
        finally:
            _current.reset(token)

    @contextmanager
    def attempt(self) -> Iterator[Callable[[], None]]:
        """Gives a function that forgets the sites which have been added since."""
        tables = self.sites, self._known, self.shared
        guessed, counts = self.guessed, [len(x) for x in (self.control, *tables)]

        def undo() -> None:
            self.guessed = guessed
            del self.control[counts[0] :]
            added: Any
            for added, count in zip(tables, counts[1:], strict=True):
                while len(added) > count:
                    added.popitem()

        yield undo

    def new_sizes(self, site: str, examples: Sequence[int], guessed: Guessed) -> tuple[SymDim, ...]:
        """Makes a symbol for each of a site's sizes. Observed values replace the `examples`."""
        values = self._examples(site, examples, guessed)
        made = self.sites[site] = tuple(new_symbol(next(self._numbers), each) for each in values)
        return made

    def _examples(self, site: str, examples: Sequence[int], guessed: Guessed) -> Sequence[int]:
        observed = self.seen.values.get(site)
        if observed is not None and len(observed) == len(examples):
            return observed
        self.guessed = max(self.guessed, guessed if examples else Guessed.NOTHING)
        return examples

    def known_elements(self, value: Value) -> Elements | None:
        """Returns the tensor's elements if they can be told without reading any more data."""
        return _followed(value, self._known, None, _DEEPEST)

    def elements(self, value: Value) -> Elements:
        """Returns the tensor's elements, and reads as few tensors as it can for them."""
        found = _followed(value, self._known, self._read, _DEEPEST)
        assert found is not None
        return found

    def _read(self, value: Value) -> Elements:
        count, dtype = int(value.type.size), value.type.dtype
        if (contents := _example_contents(value, _DEEPEST)) is not None:
            return self.read(value, _as_integers(contents), Guessed.NOTHING)
        guess = np.array(self.guess(count)) if dtype.kind in "iu" else np.ones(count)
        return self.read(value, _as_integers(guess.astype(dtype)), Guessed.VALUES)

    def read(
        self, value: Value, examples: Sequence[int], guessed: Guessed, low: int | None = None
    ) -> Elements:
        """Adds a site at which the step table reads `value`, whose elements are `low` or more."""
        dtype, site = value.type.dtype, self._new_site()
        is_number = dtype.kind in "biu"
        least, most = map(int, value_range(dtype)) if is_number else (0, 0)
        least = max(least, -LARGEST_SYMBOL) if low is None else low
        most = min(most, LARGEST_SYMBOL)
        symbols, elements = [], []
        for number in self._examples(site, examples, guessed):
            if is_number and least <= number <= most:
                symbol = new_symbol(next(self._numbers), number, least, most)
                if dtype.itemsize == 8 or low is not None:  # its type does not keep it in range
                    self.guards.add(symbol - least, Relation.NONNEGATIVE)
                    self.guards.add(most - symbol, Relation.NONNEGATIVE)
                elements.append(symbol if least < most else least)
            else:  # a float's bits, or a number too large to do arithmetic on
                symbol = new_symbol(next(self._numbers), number, -(2**63), 2**63 - 1)
                elements.append(int(symbol))
            symbols.append(symbol)
        self.sites[site] = tuple(symbols)
        self.control.append(Layer(ReadSizes(tuple(symbols)), [value], value.name))
        found = self._known[value] = tuple(elements)
        return found

    def _new_site(self) -> str:
        names = (f"{self.path}#{number}" for number in itertools.count())
        return next(name for name in names if name not in self.sites)

    def capture(self, value: Value) -> Value:
        """Returns what stands here for one of the parent's tensors."""
        assert self.parent is not None
        if isinstance(value, TensorList):
            return TensorList([self.capture(each) for each in value.items])
        if value.constant is not None:
            return copy_constant(value, self._copies)
        if holds_sizes(value) and (elements := self.parent.known_elements(value)) is not None:
            return sizes_tensor(elements, value.shape, value.type.dtype)
        if value not in self.captured:
            self.captured[value] = Value(value.type, value.name)
        return self.captured[value]

    def new_key(self) -> Value:
        """Returns the key for one more random operator."""
        if self.parent is not None:
            return self.capture(self.parent.new_key())
        self.keys.append(Value(KEY, "random key"))
        return self.keys[-1]

    def graph(self, inputs: Sequence[Value], outputs: dict[str, Value] | None) -> Graph:
        """Makes the graph, which is incomplete without `outputs`."""
        graph = Graph(inputs, outputs or {}, self.control)
        graph.guards, graph.sites, graph.is_complete = self.guards, self.sites, outputs is not None
        graph.is_reached, graph.is_certain = self.is_reached, self.guessed < Guessed.VALUES
        return graph


def depends_on_data(*sizes: int | None) -> bool:
    """Returns whether any of these follows a site, and not only the inputs' shapes."""
    return any(each.operands[0] >= _FIRST_NUMBER for each in symbols_in(sizes))


def run_time_elements(value: Value) -> Elements | None:
    """Returns the elements of a tensor that is no constant. Only an importer can read data."""
    scope = _current.get()
    return _followed(value, {}, None, _DEEPEST) if scope is None else scope.elements(value)


def read_count(count: Value, most: int) -> int:
    """Reads how many results an operator has found, which is never more than `most`."""
    scope = _current.get()
    assert scope is not None
    return scope.read(count, [min(example(most), TYPICAL_SIZE)], Guessed.SIZES, low=0)[0]


def once(build: Callable[..., T], *arguments: Hashable) -> T:
    """Returns `build(*arguments)`, which all the nodes of one graph that ask for it then share."""
    scope = _current.get()
    assert scope is not None
    if (key := (build, *arguments)) not in scope.shared:
        scope.shared[key] = build(*arguments)
    return cast(T, scope.shared[key])


def expected_flag(flag: Value) -> int:
    """Reads a boolean that is nearly always true, as a size."""
    scope = _current.get()
    assert scope is not None
    return (scope.known_elements(flag) or scope.read(flag, [1], Guessed.SIZES))[0]


def _followed(
    value: Value, known: dict[Value, Elements], read: Callable[[Value], Elements] | None, depth: int
) -> Elements | None:
    """Follows a tensor back through shape arithmetic. `read` gets the tensors where that ends."""
    if (found := known.get(value)) is not None:
        return found
    if value.constant is not None:
        return tuple(map(int, value.constant.array().ravel().tolist()))
    layer = value.producer
    if depth and layer is not None and shape_arithmetic.is_followed(layer):
        inputs = []
        for each in layer.inputs:
            if (elements := _followed(each, known, read, depth - 1)) is None:
                return None
            inputs.append(elements)
        if (results := shape_arithmetic.evaluate(layer, inputs)) is not None:
            known.update(zip(layer.outputs, results, strict=True))
            return known[value]
    return None if read is None else read(value)


def _example_contents(
    value: Value, depth: int, done: dict[Value, Any] | None = None
) -> Array | None:
    """Computes a small tensor at the example sizes, if only sizes and constants decide it."""
    done = {} if done is None else done
    if value in done or example(value.type.size) > SMALL:
        return done.get(value)
    if value.constant is not None:
        return value.constant.array()
    done[value], layer = None, value.producer
    if layer is None or not depth or layer.op.needs_declared_types:
        return None
    inputs = [_example_contents(each, depth - 1, done) for each in layer.inputs]
    arrays = [each for each in inputs if each is not None]
    if len(arrays) == len(inputs):
        op, types = substituted((layer.op, [each.type for each in layer.outputs]), {})
        with suppress(SartorError):
            done.update(zip(layer.outputs, op.evaluate(arrays, types), strict=True))
    return done[value]  # type: ignore[no-any-return]


def _as_integers(array: Array) -> list[int]:
    """Returns the elements as `Assembler.load` reads them."""
    has_sign = array.dtype.kind == "i" or array.dtype.itemsize == 8
    flat = np.ascontiguousarray(array).reshape(-1)
    return flat.view(f"{'i' if has_sign else 'u'}{array.dtype.itemsize}").tolist()  # type: ignore[no-any-return]
