"""Guesses at input shapes that a model with open dimensions takes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from sartor.exporter.planning.subject import Subject
from sartor.frontends.importer.parsed import Observations
from sartor.ir import Shape, TensorInfo
from sartor.ir.symbolic import example
from sartor.runtime import signature
from sartor.runtime.shape_search import accepted_graphs

# To try for the open axes, but for the first of each input. A lone input is mostly a picture or a
# sound, and several are mostly tokens.
_SIZES_OF_ONE, _SIZES_OF_SEVERAL = (256, 224, 64, 1, 512, 16000), (64, 256, 1, 512, 1024)


def accepted_shapes(
    subject: Subject, seen: Observations | None = None
) -> Iterator[Sequence[Shape]]:
    """Yields input shapes for which the model has a graph, with this data if there is any."""
    parsed, inputs, free = subject.parsed, subject.inputs, subject.open_axes
    sizes = _SIZES_OF_ONE if len(inputs) == 1 else _SIZES_OF_SEVERAL
    guesses = [_with_sums(inputs, signature.example_shapes(inputs, size)) for size in sizes]
    guesses.append([tuple(x if isinstance(x, int) else 64 for x in each.shape) for each in inputs])
    if not free:
        yield guesses[0]
        return
    if (suggested := parsed.default_shapes()) and inputs == parsed.inputs:
        guesses.insert(0, list(suggested))
    for guess in guesses:
        for graph in accepted_graphs(parsed, inputs, subject.outputs, guess, free, 1, seen):
            yield [tuple(map(example, each.shape)) for each in graph.inputs[: len(inputs)]]


def _with_sums(inputs: Sequence[TensorInfo], shapes: Sequence[Shape]) -> list[Shape]:
    """Works out dimensions with names such as "past + new", which exporters give to a mask."""
    pairs = [[*zip(x.shape, shape, strict=True)] for x, shape in zip(inputs, shapes, strict=True)]
    named = {name: size for each in pairs for name, size in each}

    def summed(name: object, size: int) -> int:
        parts = [each.strip() for each in name.split("+")] if isinstance(name, str) else []
        terms = [named.get(each, int(each) if each.isdecimal() else None) for each in parts]
        return sum(filter(None, terms)) if len(terms) > 1 and None not in terms else size

    return [tuple(summed(*pair) for pair in each) for each in pairs]
