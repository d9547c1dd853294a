"""What the outputs of a model with cuts are like, before there is any data."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from sartor.frontends.importer.parsed import Cut, Part
from sartor.ir import Array, TensorType
from sartor.support.errors import LimitError, ModelError, SartorError, UnsupportedError


@dataclass(frozen=True)
class Guess:
    types: list[TensorType]
    is_sure: bool  # whether the sizes that are not open hold for any data


def guessed_types(part: Part) -> Guess | None:
    """Builds on with made-up values for all that is asked, and as if every loop ran once.

    Gives None if the model takes none of them.
    """
    is_sure = True
    while (cut := part.cut) is not None:
        is_sure &= cut.only_sizes
        if (following := _after(cut, is_sure)) is None:
            return None
        part = following
    return Guess([value.type for value in part.graph.outputs.values()], is_sure)


def _after(cut: Cut, is_sure: bool) -> Part | None:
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
    distinct = {}
    for make in (_counting, np.ones, _all_in_the_first):
        answers = [make(t.size).astype(t.dtype).reshape(t.shape) for t in cut.asked.values()]
        distinct[tuple(each.tobytes() for each in answers)] = answers
    return list(distinct.values())[: 1 if cut.only_sizes else None]


def _counting(size: int) -> Array:
    """It suits a list of axes. A lone number is 1, which suits a count or a condition too."""
    return np.arange(size) + (size == 1)


def _all_in_the_first(size: int) -> Array:
    """A shape that any tensor can take."""
    return np.where(np.arange(size), 1, -1)
