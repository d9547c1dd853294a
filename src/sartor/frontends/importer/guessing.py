"""Estimates the output types of a model with cuts, before there is any data to run it on."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from sartor.frontends.importer.parsed import Cut, Part
from sartor.ir import Array, TensorType
from sartor.support.errors import LimitError, ModelError, SartorError, UnsupportedError


@dataclass(frozen=True)
class Guess:
    """The estimated type of each output."""

    types: list[TensorType]
    is_sure: bool  # whether the sizes that are not open hold for any data


def guessed_types(part: Part) -> Guess | None:
    """Builds the remaining parts with made-up values at each cut, as if each loop ran once.

    Returns None if the model accepts none of the made-up values.
    """
    is_sure = True
    while (cut := part.cut) is not None:
        is_sure &= cut.only_sizes
        if (following := _after(cut, is_sure)) is None:
            return None
        part = following
    return Guess([value.type for value in part.graph.outputs.values()], is_sure)


def _after(cut: Cut, is_sure: bool) -> Part | None:
    """Returns the part that follows a cut, for the first made-up values that the model accepts."""
    types: list[TensorType] = []
    for loop, entering in zip(cut.loops, cut.entering, strict=True):
        try:
            inner = guessed_types(loop.begin([each.shape for each in entering]))
        except (LimitError, ModelError, UnsupportedError):
            inner = None
        if inner is None:
            return None
        carried, rows = inner.types[1 : 1 + len(entering)], inner.types[1 + len(entering) :]
        types += [*carried, *(each.with_shape((1, *each.shape)) for each in rows)]
    for answers in _answers(cut):
        try:
            return cut.resume(answers, types)
        except UnsupportedError:
            if is_sure:  # or else the made-up values may be to blame
                raise
        except SartorError:
            continue
    return None


def _answers(cut: Cut) -> list[list[Array]]:
    """Returns the sets of made-up values to try for the tensors that a cut asks for."""
    distinct = {}
    for make in (_counting, np.ones, _all_in_the_first):
        answers = [make(t.size).astype(t.dtype).reshape(t.shape) for t in cut.asked.values()]
        distinct[tuple(each.tobytes() for each in answers)] = answers
    return list(distinct.values())[: 1 if cut.only_sizes else None]


def _counting(size: int) -> Array:
    """Returns 0, 1, 2..., which suits a list of axes. One number is 1, which suits a count."""
    return np.arange(size) + (size == 1)


def _all_in_the_first(size: int) -> Array:
    """Returns -1, 1, 1..., a shape to which any tensor can be reshaped."""
    return np.where(np.arange(size), 1, -1)
