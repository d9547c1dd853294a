"""Converts Einsum to transposes, sums and matrix products, taking its terms from left to right."""

import math
import re
from collections.abc import Collection, Sequence

from sartor.frontends.importer.compose.arithmetic import matmul, reduce
from sartor.frontends.importer.compose.operands import iota
from sartor.frontends.importer.compose.shapes import gather, reshape, squeeze, transpose, unsqueeze
from sartor.frontends.onnx.operators.formulas import multiply
from sartor.frontends.onnx.registry import operator
from sartor.ir import Value
from sartor.ir.symbolic import example, is_one
from sartor.ops import Reduction
from sartor.ops.base import require

# An axis is labelled with a letter or, inside an ellipsis, with its position from that one's end.
Label = str | int
Term = tuple[Value, list[Label]]  # a tensor, and the label of each of its axes


def _labels(term: str, ellipsis_rank: int) -> list[Label]:
    """Returns a label for each axis of a term, whose ellipsis stands for `ellipsis_rank` axes."""
    require(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", term), f"{term!r} is no term")
    before, dots, after = term.partition("...")
    return [*before, *range(-ellipsis_rank if dots else 0, 0), *after]


def _ordered(term: Term, order: Sequence[Label]) -> Value:
    x, labels = term
    return transpose(x, map(labels.index, order))


def _without_repeats(x: Value, labels: list[Label]) -> Term:
    """Takes the diagonal wherever a label comes twice."""
    for first, label in enumerate(labels):
        if label in labels[first + 1 :]:
            second = labels.index(label, first + 1)
            size, rest = x.shape[first], [n for n in range(len(labels)) if n not in (first, second)]
            require(size == x.shape[second], f"the axes of {label!r} differ in size")
            x = transpose(x, [*rest, first, second])
            rows = reshape(x, (*x.shape[:-2], size * size))
            diagonal = gather(rows, multiply(iota((size,), 0), size + 1), -1)
            return _without_repeats(diagonal, [*(labels[n] for n in rest), label])
    return x, labels


def _summed(term: Term, kept: Collection[Label]) -> Term:
    """Sums over the axes whose labels are not in `kept`."""
    x, labels = term
    gone = [axis for axis, label in enumerate(labels) if label not in kept]
    return reduce(Reduction.SUM, x, gone, keep=False), [each for each in labels if each in kept]


def _without_broadcast_axes(term: Term, other: Term) -> Term:
    """Drops the axes of size 1 that broadcast against a larger axis of the other term."""
    (x, labels), sizes = term, dict(zip(other[1], other[0].shape, strict=True))

    def is_stretched(size: int, wanted: int) -> bool:
        return not is_one(wanted) if is_one(size) else example(size) == 1 != example(wanted)

    gone = [n for n, label in enumerate(labels) if is_stretched(x.shape[n], sizes.get(label, 1))]
    return squeeze(x, gone), [label for n, label in enumerate(labels) if n not in gone]


def _contracted(a: Term, b: Term, kept: Collection[Label]) -> Term:
    """Multiplies two terms as batches of matrices, summing over the labels not in `kept`."""
    a, b = _without_broadcast_axes(a, b), _without_broadcast_axes(b, a)
    a, b = _summed(a, {*kept, *b[1]}), _summed(b, {*kept, *a[1]})
    sizes: dict[Label, int] = {}
    for x, labels in (a, b):
        for label, size in zip(labels, x.shape, strict=True):
            require(sizes.setdefault(label, size) == size, f"the axes of {label!r} differ in size")
    batch = [each for each in a[1] if each in b[1] and each in kept]
    inner = [each for each in a[1] if each not in kept]
    rows, columns = [e for e in a[1] if e not in b[1]], [e for e in b[1] if e not in a[1]]

    def matrices(term: Term, *groups: list[Label]) -> Value:
        x = _ordered(term, [label for group in groups for label in group])
        return reshape(x, [math.prod(sizes[label] for label in group) for group in groups])

    left, right = matrices(a, batch, rows, inner), matrices(b, batch, inner, columns)
    if inner and left.type.dtype.kind == "f":
        result = matmul(left, right)
    else:
        result = reduce(Reduction.SUM, multiply(unsqueeze(left, [3]), unsqueeze(right, [1])), [2])
    labels = [*batch, *rows, *columns]
    return reshape(result, [sizes[label] for label in labels]), labels


@operator("Einsum")
def einsum(first: Value, *rest: Value, equation: str) -> Value:
    left, arrow, right = equation.replace(" ", "").partition("->")
    texts = left.split(",")
    require(len(texts) == 1 + len(rest), "the equation must have one term for each input")
    terms, largest_ellipsis = [], 0
    for x, text in zip((first, *rest), texts, strict=True):
        ellipsis_rank = x.type.rank - len(_labels(text, 0))
        labels = _labels(text, ellipsis_rank)
        require(len(labels) == x.type.rank, f"{text!r} does not fit {x.type}")
        terms.append(_without_repeats(x, labels))
        largest_ellipsis = max(largest_ellipsis, ellipsis_rank)
    if not arrow:
        right = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    wanted = _labels(right, largest_ellipsis)
    known = {label for _, labels in terms for label in labels}
    require(len(known & set(wanted)) == len(wanted), f"the result cannot be {right!r}")
    result = terms.pop(0)
    while terms:
        term = terms.pop(0)
        result = _contracted(result, term, {*wanted, *(e for _, labels in terms for e in labels)})
    return _ordered(_summed(result, wanted), wanted)
