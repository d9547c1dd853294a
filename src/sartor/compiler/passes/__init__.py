"""Rewrites that make a graph cheaper without changing what it computes."""

from __future__ import annotations

from sartor.compiler.passes import (
    folding,
    layout,
    quantization,
    rearranging,
    simplification,
    softmax,
    volumes,
)
from sartor.compiler.passes.driver import Driver, Rewrite
from sartor.ir import Graph

RULES = (*simplification.RULES, *rearranging.RULES, *folding.RULES, *quantization.RULES)
MOST_ROUNDS = 8  # each is linear in the layers; the graph is sound wherever they stop


def optimise(graph: Graph, limit: int | None = None) -> list[Rewrite]:
    """Rewrites `graph` in place, and returns what was done, in order.

    It stops after `limit` rewrites, so a search over that number finds the one that does harm.
    """
    driver = Driver(graph, limit)
    driver.run_to_fixpoint(quantization.FIRST_RULES)
    driver.run_to_fixpoint((*RULES, *softmax.RULES))
    driver.run_to_fixpoint(volumes.RULES)
    for _ in range(MOST_ROUNDS):
        done = len(driver.rewrites)
        layout.choose_layouts(driver)
        driver.run_to_fixpoint(RULES)
        if len(driver.rewrites) == done:
            break
    return driver.rewrites
