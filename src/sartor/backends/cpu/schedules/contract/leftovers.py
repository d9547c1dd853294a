"""Keeps exact a product that adds pairs of byte products in 16 bits, as x86's `pmaddubsw` does.

A pair cannot saturate if its weights add up to no more than 128 either way. Where they do, the
second is packed as 0 and *left over* for a further step, which follows the tile's regular ones.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from sartor.backends.cpu.schedules.contract.sum_steps import SumSteps
from sartor.ir import Array, ceil_div, is_one
from sartor.kernels.builder import Builder
from sartor.kernels.expr import Expr, Size, cast, load
from sartor.kernels.scalar import Scalar

MOST_PAIR = 128  # 255 times this is below 2**15
MOST_UNSAFE_SHARE = 0.004  # of pairs. A step of 16 channels then has a leftover one time in eight
HEAD = 3  # words of a record: the step's row, run and word. Its weights follow
_SAMPLE = 20_000


def has_few(weights: Array) -> bool:
    """A guess from a sample, however the weights will be paired. No result depends on it."""
    sample = weights.flat[:: max(weights.size // _SAMPLE, 1) | 1].astype(np.int16)
    unsafe = np.count_nonzero(abs(sample + np.roll(sample, 1)) > MOST_PAIR)
    return bool(unsafe <= MOST_UNSAFE_SHARE * sample.size)


def _left_over(packed: Array) -> Array:
    pairs = packed.reshape(-1, 2)
    left = np.zeros_like(pairs)
    unsafe = abs(np.add(pairs[:, 0], pairs[:, 1], dtype=np.int16)) > MOST_PAIR
    left[unsafe, 1] = pairs[unsafe, 1]
    return left.reshape(packed.shape)


def without_leftovers(packed: Array) -> Array:
    return np.asarray(packed - _left_over(packed))


def leftover_records(packed: Array, reduction: tuple[int, int, int], block: int) -> Array:
    """As int32s: the index at which each block's records begin and the last end, then the records.

    The blocks count through images and groups.
    """
    steps = int(np.prod(reduction))
    words = _left_over(packed).view(np.int32).reshape(-1, packed.shape[2])
    tables = []
    for of_group in words:
        for first in range(0, len(of_group), steps * block):
            rows = of_group[first : first + steps * block].reshape(steps, -1)
            (numbers,) = np.nonzero(rows.any(axis=1))
            table = np.zeros((len(numbers), HEAD + block), np.int32)
            table[:, :HEAD] = np.transpose(np.unravel_index(numbers, reduction))
            table[:, HEAD : HEAD + rows.shape[1]] = rows[numbers]
            tables.append(table.ravel())
    bounds = np.cumsum([len(tables) + 1, *map(len, tables)])
    return np.concatenate([bounds, *tables], dtype=np.int32)


def leftover_steps(
    k: Builder, records: Expr, steps: SumSteps, which: tuple[Expr, Expr, Expr], block: int
) -> Iterator[tuple[Expr, list[Size]]]:
    """A loop over the records of one block. `which` is its image, group and first channel.

    Yields the byte of `records` at which each one's weights are, and its row, run and word.
    """

    def word(at: Expr) -> Expr:
        return k.let(cast(load(records, Scalar.INT32, at), Scalar.INDEX))

    image, group, channel = which
    images, groups, *_, channels = steps.contract.weights.shape
    matrix = image * (groups if images > 1 else 0) + group * (groups > 1)
    number = matrix * ceil_div(channels, block) + channel // block
    for record in k.range(word(number), word(number + 1), HEAD + block):
        place = [0 if is_one(size) else word(record + n) for n, size in enumerate(steps.shape)]
        yield (record + HEAD) * Scalar.INT32.size, place
