"""Merges a primitive's axes wherever its addresses allow.

That makes the loops longer, and lets layers of different shapes share a kernel.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from sartor.ir import is_one
from sartor.ir.symbolic import hint, known_equal
from sartor.kernels.blocked.contract import BlockedContract
from sartor.kernels.expr import Expr, Kind, Size, linear
from sartor.kernels.primitives import Contract, Fold, Map, Primitive, Reduce, WindowAxis, axis
from sartor.kernels.rewrite import Rewriter, walk
from sartor.kernels.routines.scan import Scan
from sartor.kernels.tensor import Tensor


def simplify(primitive: Primitive) -> Primitive:
    """Returns an equivalent primitive with as few axes as possible."""
    match primitive:
        case Map(shape, store):
            order = _by_stride(store.at, len(shape))
            shape, _, rewrite = _coalesce(shape, order, [False] * len(shape), store.at, store.value)
            return Map(shape, store.rewritten(rewrite))
        case Reduce(shape, reduced, folds, store):
            exprs = (store.at, store.value, *(fold.term for fold in folds))
            shape, reduced, rewrite = _coalesce(shape, range(len(shape)), reduced, *exprs)
            folds = tuple(Fold(fold.combine, rewrite(fold.term)) for fold in folds)
            return Reduce(shape, reduced, folds, store.rewritten(rewrite))
        case Scan(shape, ordered, stores, condition, fold, last):
            exprs = tuple(primitive.expressions)
            shape, ordered, rewrite = _coalesce(shape, range(len(shape)), ordered, *exprs)
            stores = tuple(each.rewritten(rewrite) for each in stores)
            fold, last = (
                fold and Fold(fold.combine, rewrite(fold.term)),
                last and last.rewritten(rewrite),
            )
            return Scan(shape, ordered, stores, rewrite(condition), fold, last)
        case Contract():
            return _merge_pixels(primitive)
        case BlockedContract(rows, encoding, weights, store, source, scale, total, zero_point):
            given = [each for each in (source, scale, total, zero_point) if each is not None]
            exprs = (store.at, store.value, *given)
            rows, _, rewrite = _coalesce(rows, range(len(rows)), [False] * len(rows), *exprs)
            store = store.rewritten(rewrite)
            return BlockedContract(rows, encoding, weights, store, *map(rewrite, given))
    return primitive


def _by_stride(at: Expr, rank: int) -> list[int]:
    """Returns the axes in the order in which the output lies in memory, outermost first."""
    terms, _ = linear(at)
    return sorted(range(rank), key=lambda number: -abs(hint(terms.get(axis(number), 0))))


def _sums(*exprs: Expr) -> list[dict[Expr, int]]:
    """Returns the terms of every index that may hold an axis: each sum, and each bare symbol."""
    nodes = list(walk(*exprs))
    bare = [arg for each in nodes if each.kind is not Kind.SUM for arg in each.args]
    indices = [each for each in (*exprs, *bare) if each.kind is Kind.SYMBOL]
    return [linear(each)[0] for each in (*indices, *(n for n in nodes if n.kind is Kind.SUM))]


def _continues(outer: int, inner: int, size: int, sums: Sequence[dict[Expr, int]]) -> bool:
    """Whether, in every index, one step on axis `outer` is the same as `size` on `inner`."""
    long, short = axis(outer), axis(inner)
    return all(
        known_equal(terms.get(long, 0), terms.get(short, 0) * size)
        for terms in sums
        if long in terms or short in terms
    )


def _coalesce(
    shape: Sequence[int], order: Sequence[int], labels: Sequence[bool], *exprs: Expr
) -> tuple[tuple[Any, ...], tuple[bool, ...], Rewriter]:
    """Merges the neighbours in `order` that have the same label, and drops the axes of size 1.

    Returns the new shape, its labels, and the rewrite of expressions from the old axes to the new.
    """
    renamed: dict[Expr, Size] = {axis(number): 0 for number in order}
    sums = _sums(*exprs)
    groups: list[tuple[int, int]] = []  # the innermost axis of each, and its whole size
    for number in (number for number in order if not is_one(shape[number])):
        size = shape[number]
        if groups:
            outer, outer_size = groups[-1]
            if labels[outer] == labels[number] and _continues(outer, number, size, sums):
                groups.pop()
                size *= outer_size
        groups.append((number, size))
    renamed.update((axis(number), axis(new)) for new, (number, _) in enumerate(groups))
    sizes = tuple(size for _, size in groups)
    return sizes, tuple(labels[number] for number, _ in groups), Rewriter(renamed)


def _merge_pixels(contract: Contract) -> Contract:
    """Merges the rows of a pointwise convolution, and then its images, into one long row."""
    if not known_equal((contract.rows, contract.columns), (WindowAxis(), WindowAxis())):
        return contract
    if not known_equal(contract.source.shape[:3], contract.shape[:3]):
        return contract
    for outer in (1, 0):
        shape, source, store = list(contract.shape), contract.source, contract.store
        if is_one(shape[outer]):
            continue
        if outer == 0 and not (is_one(contract.weights.shape[0]) and is_one(shape[1])):
            break
        strides = list(source.strides)
        if is_one(shape[2]):
            strides[2] = strides[outer]
            rewrite = Rewriter({axis(outer): axis(2)})
        elif known_equal(strides[outer], strides[2] * shape[2]) and _continues(
            outer, 2, shape[2], _sums(store.at, store.value)
        ):
            rewrite = Rewriter({axis(outer): 0})
        else:
            break
        shape[outer], shape[2], strides[outer] = 1, shape[outer] * shape[2], 0
        merged = Tensor(
            source.pointer, source.element, (*shape[:3], *source.shape[3:]), (*strides,)
        )
        contract = replace(contract, shape=(*shape,), source=merged, store=store.rewritten(rewrite))
    return contract
