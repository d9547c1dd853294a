"""Keeps x86's `pmaddubsw` exact, although it adds pairs of byte products in only 16 bits.

A pair cannot saturate if the sum of its two weights lies between -128 and 128. In any other pair,
the second weight is packed as 0 and becomes a *leftover*. Leftovers are multiplied in extra steps,
which follow the tile's regular ones.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from sartor.backends.cpu.schedules.contract.sum_steps import SumSteps
from sartor.ir import Array, ceil_div, is_one
from sartor.kernels.builder import Builder
from sartor.kernels.expr import Expr, Size, cast, load
from sartor.kernels.scalar import Scalar

MOST_PAIR_SUM = 128  # 255 times this is below 2**15
# The instruction is used if at most this share of pairs has a leftover. About one step in eight
# then needs an extra step, for a block of 16 channels.
MOST_UNSAFE_SHARE = 0.004
HEADER_WORDS = 3  # a record starts with its step's row, run and word, and its weights follow
_SAMPLE = 20_000


def has_few_leftovers(weights: Array) -> bool:
    """Estimates from a sample whether few pairs will have a leftover, however they are paired.

    A wrong estimate only costs speed.
    """
    sample = weights.flat[:: max(weights.size // _SAMPLE, 1) | 1].astype(np.int16)
    unsafe = np.count_nonzero(abs(sample + np.roll(sample, 1)) > MOST_PAIR_SUM)
    return bool(unsafe <= MOST_UNSAFE_SHARE * sample.size)


def _left_over(packed: Array) -> Array:
    """Returns the packed weights with all but the leftovers set to 0."""
    pairs = packed.reshape(-1, 2)
    left = np.zeros_like(pairs)
    unsafe = abs(np.add(pairs[:, 0], pairs[:, 1], dtype=np.int16)) > MOST_PAIR_SUM
    left[unsafe, 1] = pairs[unsafe, 1]
    return left.reshape(packed.shape)


def without_leftovers(packed: Array) -> Array:
    """Returns the packed weights with the leftovers set to 0."""
    return np.asarray(packed - _left_over(packed))


def leftover_records(packed: Array, reduction: tuple[int, int, int], block: int) -> Array:
    """Returns a table of int32 with a record for each step that has leftovers.

    The table starts with the index at which each block's records begin, and that at which the last
    block's end. The records follow. Blocks are numbered through all images and groups.
    """
    steps = int(np.prod(reduction))
    words = _left_over(packed).view(np.int32).reshape(-1, packed.shape[2])
    tables = []
    for of_group in words:
        for first in range(0, len(of_group), steps * block):
            rows = of_group[first : first + steps * block].reshape(steps, -1)
            (numbers,) = np.nonzero(rows.any(axis=1))
            table = np.zeros((len(numbers), HEADER_WORDS + block), np.int32)
            table[:, :HEADER_WORDS] = np.transpose(np.unravel_index(numbers, reduction))
            table[:, HEADER_WORDS : HEADER_WORDS + rows.shape[1]] = rows[numbers]
            tables.append(table.ravel())
    bounds = np.cumsum([len(tables) + 1, *map(len, tables)])
    return np.concatenate([bounds, *tables], dtype=np.int32)


def leftover_steps(
    k: Builder, records: Expr, steps: SumSteps, which: tuple[Expr, Expr, Expr], block: int
) -> Iterator[tuple[Expr, list[Size]]]:
    """Emits a loop over the records of one block. `which` is its image, group and first channel.

    It yields the byte offset of a record's weights in `records`, and its step's row, run and word.
    """

    def word(at: Expr) -> Expr:
        return k.let(cast(load(records, Scalar.INT32, at), Scalar.INDEX))

    image, group, channel = which
    images, groups, *_, channels = steps.contract.weights.shape
    matrix = image * (groups if images > 1 else 0) + group * (groups > 1)
    number = matrix * ceil_div(channels, block) + channel // block
    for record in k.range(word(number), word(number + 1), HEADER_WORDS + block):
        place = [0 if is_one(size) else word(record + n) for n, size in enumerate(steps.shape)]
        yield (record + HEADER_WORDS) * Scalar.INT32.size, place
