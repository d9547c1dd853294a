"""Says where a model's layers run."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from sartor import Placement
from sartor.tools import terminal


def counted(layers: Iterable[Placement]) -> dict[str, int]:
    """By back end."""
    return dict(Counter(each.backend for each in layers))


def show(layers: Sequence[Placement]) -> None:
    """How many each back end runs, and why any fell back."""
    show_counts(counted(layers))
    show_fallbacks(layers)


def show_counts(counts: Mapping[str, int]) -> None:
    listed = ", ".join(f"{count} on {name}" for name, count in counts.items())
    terminal.say(f"Layers: {listed or 'none'}")


def show_fallbacks(layers: Iterable[Placement]) -> None:
    fallen = Counter((each.op, each.reason) for each in layers if each.reason)
    for (op, reason), count in fallen.items():
        terminal.say(f"  {count} {op} fell back: {reason}", "dim")
