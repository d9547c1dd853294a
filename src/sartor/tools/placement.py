"""Prints on which back ends a model's layers run."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from sartor import Placement
from sartor.tools import terminal


def count_by_backend(layers: Iterable[Placement]) -> dict[str, int]:
    """Returns the number of layers that each back end runs."""
    return dict(Counter(each.backend for each in layers))


def show(layers: Sequence[Placement]) -> None:
    """Prints how many layers each back end runs, and why any fell back to a later back end."""
    show_counts(count_by_backend(layers))
    show_fallbacks(layers)


def show_counts(counts: Mapping[str, int]) -> None:
    listed = ", ".join(f"{count} on {name}" for name, count in counts.items())
    terminal.say(f"Layers: {listed or 'none'}")


def show_fallbacks(layers: Iterable[Placement]) -> None:
    fallbacks = Counter((each.op, each.reason) for each in layers if each.reason)
    for (op, reason), count in fallbacks.items():
        terminal.say(f"  {count} {op} fell back: {reason}", "dim")
