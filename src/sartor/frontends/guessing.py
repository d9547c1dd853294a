"""What the outputs of a model with cuts are like, before there is any data."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from sartor.frontends.parsed import Part
from sartor.ir import TensorType
from sartor.support.errors import SartorError


@dataclass(frozen=True)
class Guess:
    types: list[TensorType]
    is_sure: bool  # whether the sizes that are not open hold for any data


def guessed_types(part: Part) -> Guess | None:
    """Builds on as if every value that is asked for were 1, and every loop ran once.

    Gives None if the model does not take that.
    """
    is_sure = True
    while (cut := part.cut) is not None:
        is_sure &= cut.only_sizes
        types: list[TensorType] = []
        try:
            for loop, entering in zip(cut.loops, cut.entering, strict=True):
                inner = guessed_types(loop.begin([each.shape for each in entering]))
                if inner is None:
                    return None
                carried, rows = inner.types[1 : 1 + len(entering)], inner.types[1 + len(entering) :]
                types += [*carried, *(each.with_shape((1, *each.shape)) for each in rows)]
            answers = [np.ones(each.shape, each.dtype) for each in cut.asked.values()]
            part = cut.resume(answers, types)
        except (SartorError, MemoryError):
            return None
    return Guess([value.type for value in part.graph.outputs.values()], is_sure)
