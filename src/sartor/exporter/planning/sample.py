"""Runs the model once on `reference`, for the results that `main.c` checks a library against."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sartor.backends import start
from sartor.backends.interface import Options
from sartor.exporter.planning.rehearsal import Trial
from sartor.exporter.planning.subject import Subject
from sartor.ir import Array, Shape, TensorInfo
from sartor.ir.symbolic import example
from sartor.runtime import signature
from sartor.runtime.model import Model
from sartor.runtime.preprocessing import frame_inputs, with_frame_axes
from sartor.runtime.shape_search import accepted_graphs
from sartor.support.errors import InputError

SEED = 0  # of the sample's random numbers
# To try for the open axes, but for the first of each input. A lone input is mostly a picture or a
# sound, and several are mostly tokens.
_SIZES_OF_ONE, _SIZES_OF_SEVERAL = (256, 224, 64, 1), (64, 256, 1)


@dataclass(frozen=True)
class Sample:
    inputs: Sequence[Array]
    outputs: Sequence[Array]
    output_infos: Sequence[TensorInfo]
    # That run, and the following one if it finds the variables in other shapes.
    trials: Sequence[Trial]


def run_sample(subject: Subject, given: signature.Arrays | None) -> Sample:
    """Runs the model on the `given` inputs, or else on made-up ones."""
    shapes = {each.name: each.shape for each in subject.inputs}
    model = Model(
        subject.parsed, [start("reference", Options())], shapes, subject.outputs, seed=SEED
    )
    if given is not None:
        arrays = signature.checked_arrays(subject.inputs, given)
        whole = with_frame_axes(frame_inputs(subject.parsed), [each.shape for each in arrays])
        return _sample(model, [x.reshape(shape) for x, shape in zip(arrays, whole, strict=True)])
    cause = "it takes none of the usual sizes"
    for guess in _accepted_shapes(subject):
        try:
            return _sample(model, [*map(signature.example_array, subject.inputs, guess)])
        except InputError as error:
            cause = str(error)
    raise InputError(f"the model refuses made-up inputs, so give it a sample of real ones: {cause}")


def _accepted_shapes(subject: Subject) -> Iterator[Sequence[Shape]]:
    """Yields input shapes for which the model has a graph."""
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
        if graph := next(accepted_graphs(parsed, inputs, subject.outputs, guess, free, 1), None):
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


def _sample(model: Model, inputs: Sequence[Array]) -> Sample:
    engine = model._engine

    def run() -> tuple[list[Array], Trial]:
        shapes = [each.shape for each in (*inputs, *engine.state.arrays)]
        results = list(model.run(inputs).values())
        assert engine.latest is not None
        return results, Trial(shapes, engine.latest.sites)

    before = [each.shape for each in engine.state.arrays]
    outputs, first = run()
    later = [run()[1]] if before != [each.shape for each in engine.state.arrays] else []
    return Sample(inputs, outputs, model.outputs, [first, *later])
