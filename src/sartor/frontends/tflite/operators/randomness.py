"""Converters for operators that draw random numbers."""

from __future__ import annotations

from sartor.frontends.importer.compose.operands import integer, integers
from sartor.frontends.importer.nodes import Node
from sartor.frontends.tflite.table import operator
from sartor.ir import Value, apply
from sartor.ops.core.randomness import Distribution, Multinomial, Random

_DISTRIBUTIONS = {
    "RANDOM_UNIFORM": Distribution.UNIFORM,
    "RANDOM_STANDARD_NORMAL": Distribution.NORMAL,
}


def _seed(*seeds: int) -> tuple[int, ...]:
    """Combines an operator's seeds. As in TensorFlow, it is unseeded if both are 0."""
    return tuple(each % 2**64 for each in seeds) if any(seeds) else ()


@operator("RANDOM_UNIFORM")
@operator("RANDOM_STANDARD_NORMAL")
def draw(shape: Value, *, node: Node, random_key: Value, seed: int = 0, seed2: int = 0) -> Value:
    sizes, dtype = integers(shape, "the shape"), node.declared[0].dtype
    op = Random(_DISTRIBUTIONS[node.operator], sizes, dtype, _seed(seed, seed2))
    return apply(op, random_key)


@operator("MULTINOMIAL")
def multinomial(
    logits: Value, count: Value, *, node: Node, random_key: Value, seed: int = 0, seed2: int = 0
) -> Value:
    op = Multinomial(integer(count, "the count"), node.declared[0].dtype, _seed(seed, seed2))
    return apply(op, random_key, logits)
