"""Repeats a run on arrays of the same shapes with the least Python, which tiny models notice."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from itertools import starmap
from typing import Any

import numpy as np

from sartor.compiler.executable import Executable
from sartor.runtime.execution.arena_pool import ArenaPool
from sartor.support.limits import out_of_memory

Shortcut = Callable[[Any], dict[str, Any] | None]

_facts_of = operator.attrgetter("__class__", "dtype", "shape", "flags.num")


def no_shortcut(inputs: Any) -> None:
    return None


def shortcut(
    ready: Executable,
    arena_pool: ArenaPool,
    names: tuple[Sequence[str], Sequence[str]],
    example: Sequence[Any],
) -> Shortcut:
    """Returns a function that runs the executable on arrays like `example`.

    That function does nothing and returns None if the arrays differ, or if no working memory is
    idle.
    """
    (inputs, outputs), expected = names, [*map(_facts_of, example)]
    idle, types, plan, empty = arena_pool.idle, ready.outputs, ready.plan, np.empty
    (program,), only = ready.programs, outputs[0] if len(outputs) == 1 else None

    def run(given: Any) -> dict[str, Any] | None:
        kind = type(given)
        if kind is dict:
            arrays = [*map(given.get, inputs)] if len(given) == len(inputs) else []
        else:
            arrays = [*given] if kind is list else [given]
        try:
            if [*map(_facts_of, arrays)] != expected:
                return None
            results = [*starmap(empty, types)]
            memory = idle.pop()
        except (AttributeError, IndexError, MemoryError):
            return None
        try:
            if memory.bound is not program:
                memory.bind(plan, program)
            memory.call(arrays + results)
        except MemoryError as error:
            raise out_of_memory(error) from None
        finally:
            idle.append(memory)
            if arena_pool.is_contended:
                arena_pool.hand_over()
        return dict(zip(outputs, results, strict=True)) if only is None else {only: results[0]}

    return run
