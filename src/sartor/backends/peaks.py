"""What the back ends' measurements of their peaks have in common."""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum

TRIAL_SECONDS = 0.004  # long beside a launch, and short enough to pass undisturbed
TRIALS = 20
_MOST_ROUNDS = 2**30


class Arithmetic(Enum):
    """The type of a layer's factors, as the device multiplies them."""

    FLOAT32 = "float32"
    FLOAT16 = "float16"
    INT16 = "int16"
    INT8 = "int8"


def best_rate(seconds: Callable[[int], float]) -> float:
    """Rounds a second, given how long a number of rounds takes. Whatever disturbs it only slows."""
    rounds = 16
    while True:
        if seconds(rounds) >= TRIAL_SECONDS or rounds >= _MOST_ROUNDS:
            best = min(seconds(rounds) for _ in range(TRIALS))
            if best >= TRIAL_SECONDS / 2 or rounds >= _MOST_ROUNDS:  # or else the first was held up
                return rounds / best
        rounds *= 2
