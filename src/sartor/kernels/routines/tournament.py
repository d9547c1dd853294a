"""A priority queue for kernels, from which top-k and non-max suppression take the best first.

Both need only the first few of many elements. A tournament tree is built in one vectorised pass,
and then gives each next element in a logarithmic number of steps, whatever the order of the data.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from sartor.ir import ceil_div
from sartor.kernels.expr import (
    Expr,
    Size,
    bitcast,
    broadcast,
    cast,
    equal,
    lane,
    literal,
    maximum,
    minimum,
    select,
    unequal,
)
from sartor.kernels.routines.base import LANES, ScratchArray, Space, across_lanes, blocks_of
from sartor.kernels.scalar import Scalar

_SIGN = -(1 << 31)
_NAN_KEY = 0x7F800001  # one more than the bits of infinity


def key_type(element: Scalar) -> Scalar:
    """Returns the type that `to_key` gives for this type of element."""
    return Scalar.INT64 if element.bits == 64 else Scalar.INT32


def to_key(x: Expr) -> Expr:
    """Returns a signed integer that sorts as `x` does. NaN is greatest, and -0.0 equals 0.0."""
    key = key_type(x.type)
    if x.type.is_float:
        bits = bitcast(x, key)
        magnitude = bits & ~_SIGN
        return select(magnitude >= _NAN_KEY, _NAN_KEY, select(bits < 0, -magnitude, magnitude))
    if x.type.is_signed or x.type.bits < key.bits:
        return cast(x, key)
    return bitcast(x, key) ^ key.lowest


def float_of_key(key: Expr) -> Expr:
    """Undoes `to_key` for a float."""
    return bitcast(select(key < 0, -key | _SIGN, key), Scalar.FLOAT32)


class Tournament:
    """Holds an integer key for each index below `count`, and gives the indices greatest key first.

    Among equal keys the lowest index comes first. The key `absent`, which is the lowest of its
    type, marks an index that is not in the queue.

    The keys lie in blocks of `LANES`. Above them is a complete binary tree, in which node `n` holds
    the greater of nodes `2n` and `2n + 1`. Node 1 is the root, and each leaf holds the greatest key
    of one block.
    """

    @staticmethod
    def space(key: Scalar, count: Any) -> Space:
        """Returns the memory that it needs. The tree has fewer than four nodes for each block."""
        return Space(key, ceil_div(count, LANES) * (LANES + 4) + 2)

    @staticmethod
    def cycles(count: Any, pops: Any) -> Any:
        """Estimates the time to fill a queue of `count` keys, and to take `pops` of them."""
        return count + 150 * pops

    def __init__(self, memory: ScratchArray, count: Size) -> None:
        k = self._k = memory.k
        self.absent = literal(memory.element.lowest, memory.element)
        self._count, self._blocks = count, k.let((count + (LANES - 1)) // LANES)
        self._keys, self._tree = memory, memory.after(self._blocks * LANES)
        self._leaves = k.variable(1)
        with k.repeat_while(self._leaves < self._blocks):
            k.assign(self._leaves, self._leaves * 2)
        for spare in k.range(self._blocks, self._leaves):
            self._tree[self._leaves + spare] = self.absent
        # A variable that holds the greatest key in the queue.
        self.best = k.variable(self.absent)

    @property
    def has_more(self) -> Expr:
        return unequal(self.best, self.absent)

    def fill(self, key_at: Callable[[Expr], Expr]) -> None:
        """Sets all the keys. `key_at` gives those for a vector of indices."""
        for first, at, is_inside in blocks_of(self._k, self._count):
            self._set_block(first, select(is_inside, key_at(at), self.absent))
        self._build_tree()

    def update(self, changed: Callable[[Expr, Expr], Expr]) -> None:
        """Changes the keys that are still in the queue to `changed(indices, keys)`."""
        for first, at, _ in blocks_of(self._k, self._count):
            with self._k.when(unequal(self._tree[self._leaves + first // LANES], self.absent)):
                old = self._keys[first + lane(LANES)]
                self._set_block(first, select(equal(old, self.absent), old, changed(at, old)))
        self._build_tree()

    def pop(self) -> Expr:
        """Removes the index whose key is `best`, and returns it. `count` must not be 0."""
        k, tree, best = self._k, self._tree, self.best
        node = k.variable(1)
        with k.repeat_while(node < self._leaves):
            k.assign(node, node * 2 + cast(unequal(tree[node * 2], best), Scalar.INDEX))
        first = k.let((node - self._leaves) * LANES)
        keys, places = self._keys[first + lane(LANES)], cast(lane(LANES), best.type)
        place = k.let(across_lanes(minimum, select(equal(keys, best), places, LANES)))

        k.assign(best, self._set_block(first, select(equal(places, place), self.absent, keys)))
        with k.repeat_while(node > 1):
            k.assign(best, maximum(best, tree[node ^ 1]))
            k.assign(node, node >> 1)
            tree[node] = best
        return first + cast(place, Scalar.INDEX)

    def _set_block(self, first: Expr, keys: Expr) -> Expr:
        """Stores a block's keys and its leaf, and returns the leaf's value."""
        keys = self._k.let(broadcast(keys, LANES))
        greatest = self._k.let(across_lanes(maximum, keys))
        self._keys[first + lane(LANES)] = keys
        self._tree[self._leaves + first // LANES] = greatest
        return greatest

    def _build_tree(self) -> None:
        for step in self._k.range(1, self._leaves):
            node = self._leaves - step
            self._tree[node] = maximum(self._tree[node * 2], self._tree[node * 2 + 1])
        self._k.assign(self.best, self._tree[1])


def in_order(
    memory: ScratchArray, element: Callable[[Expr], Expr], size: Size, count: Size, least: bool
) -> Iterator[tuple[Expr, Expr]]:
    """Writes a loop over the `count` greatest, or `least`, of `size` elements of any type.

    It yields the rank and the index. Among equals the lowest index comes first. `memory` is the
    space of a `Tournament`.
    """

    def key_at(at: Expr) -> Expr:
        return ~to_key(element(at)) if least else to_key(element(at))

    k, queue = memory.k, Tournament(memory, size)
    queue.fill(key_at)
    searched = k.variable(0)
    for rank in k.range(0, count):
        is_exhausted = k.let(~queue.has_more)
        found = k.variable(queue.pop())
        # The worst value of a wide integer type has the key that the queue takes for "absent".
        # Such elements come last, in the order of their indices.
        if (scalar := element(rank).type).bits >= 32 and not scalar.is_float:
            with k.when(is_exhausted):
                with k.repeat_while(unequal(key_at(searched), queue.absent)):
                    k.assign(searched, searched + 1)
                k.assign(found, searched)
                k.assign(searched, searched + 1)
        yield rank, k.let(found)
