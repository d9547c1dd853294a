"""Writes the loops of a `Scan`. Back ends differ only in how they share out its unordered axes."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace

from sartor.kernels.builder import Builder
from sartor.kernels.expr import TRUE, Expr, Size
from sartor.kernels.primitives import Scan, axis, folded
from sartor.kernels.rewrite import Rewriter
from sartor.kernels.summation import RunningFold


def write_scan(k: Builder, scan: Scan, at: Sequence[Expr]) -> None:
    """Writes all the steps for the index `at` of the unordered axes, whose last may be a vector."""
    bound: dict[Expr, Size] = dict(zip(map(axis, scan.axes_that(False)), at, strict=False))
    ordered, running = scan.axes_that(True), None
    if (fold := scan.fold) is not None:
        running = RunningFold(k, fold.combine, fold.term.type, at[-1].lanes if at else 1)
        bound[folded(fold.term.type)] = running.result

    for step in k.grid([scan.shape[number] for number in ordered]):
        rewrite = Rewriter(bound | dict(zip(map(axis, ordered), step, strict=True)))
        with nullcontext() if scan.condition is TRUE else k.when(rewrite(scan.condition)):
            stores = [each.rewritten(rewrite) for each in scan.stores]
            values = [k.let(each.value) for each in stores]  # before any store changes memory
            for store, value in zip(stores, values, strict=True):
                k.store(replace(store, value=value))
            if fold is not None and running is not None:
                running.take(rewrite(fold.term))
    if scan.last is not None:
        k.store(scan.last.rewritten(Rewriter(bound)))
