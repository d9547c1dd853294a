"""Searches for input shapes that a model takes. Each refusal shows how to mend the guess."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from sartor.frontends.importer.parsed import Observations, ParsedModel
from sartor.ir import Graph, Shape, SymDim, TensorInfo
from sartor.ir.guards import Guards, Relation
from sartor.ir.symbolic import value_of
from sartor.runtime.shape_inference import graph_for, symbolic_shapes
from sartor.support.errors import LimitError, ModelError

Axis = tuple[int, int]  # the number of an input, and one of its axes

_SPARE_TRIALS = 4  # graphs that may be built, beyond one for each free axis


def accepted_graphs(
    parsed: ParsedModel,
    inputs: Sequence[TensorInfo],
    outputs: Sequence[str],
    guess: Sequence[Shape],
    free: Sequence[Axis],
    least: int = 0,
    seen: Observations | None = None,
) -> Iterator[Graph]:
    """Yields graphs whose examples are `guess`, with the `free` axes mended to `least` or more."""
    solved: dict[Axis, int] = {}
    alike: dict[Axis, int] = {}
    tried = []
    for _ in range(len(free) + _SPARE_TRIALS):
        tried.append(shapes := with_sizes(guess, alike | solved))
        symbolic, assumed, graph = symbolic_shapes(parsed, inputs, shapes), Guards(), None
        with suppress(ModelError, LimitError):
            graph = graph_for(parsed, symbolic, outputs, assumed, seen)
        if graph is not None:
            yield graph
        for symbol, size in _solutions(assumed, {symbolic[n][axis] for n, axis in free}):
            found = {(n, axis): size for n, axis in free if symbolic[n][axis] is symbol}
            if size >= least and with_sizes(guess, alike | solved | found) not in tried:
                break
        else:
            return
        # The caches of a model's layers are declared alike, and probably have the same sizes.
        declared = {(inputs[n].shape, axis) for n, axis in found}
        alike |= {(n, axis): size for n, axis in free if (inputs[n].shape, axis) in declared}
        solved |= found


def root(size: SymDim, symbol: SymDim, values: Mapping[SymDim, int]) -> int | None:
    """Returns the value of `symbol` that makes `size` zero, if a straight line leads to it.

    The other symbols have their `values`, or else their examples.
    """
    start = value_of(size, {**values, symbol: 0})
    if slope := value_of(size, {**values, symbol: 1}) - start:
        found = -start // slope
        if value_of(size, {**values, symbol: found}) == 0:
            return found
    return None


def _solutions(assumed: Guards, unknown: set[int]) -> Iterator[tuple[SymDim, int]]:
    """Yields values of the `unknown` symbols that make two sizes equal which were found to differ.

    The latest comparison comes first, since that is most likely what the model was refused for.
    """
    for difference, relation in reversed(assumed.anywhere):
        if relation is Relation.NONZERO:
            symbols = sorted(difference.symbols & unknown, key=lambda x: (-x.example, x.operands))
            for symbol in symbols:
                if (size := root(difference, symbol, {})) is not None:
                    yield symbol, size


def with_sizes(shapes: Sequence[Shape], sizes: Mapping[Axis, int]) -> list[Shape]:
    return [
        tuple(sizes.get((number, axis), size) for axis, size in enumerate(shape))
        for number, shape in enumerate(shapes)
    ]
