"""Draws Sartor's lead on each model."""

from collections.abc import Mapping
from pathlib import Path

TICKS = (0.5, 0.7, 1, 1.3, 2, 3, 5, 8, 12)


def draw(leads: Mapping[int, Mapping[str, float]], path: Path) -> None:
    """`leads` are by thread count, and then by model."""
    import matplotlib
    from matplotlib.figure import Figure

    first = next(iter(leads.values()))
    names = sorted(first, key=first.__getitem__)
    figure = Figure(figsize=(7.5, 1.2 + 0.2 * len(names)), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="Sartor's speed over the fastest peer's")
    for (threads, by_model), marker in zip(leads.items(), "oDs^v", strict=False):
        shown = [name for name in names if name in by_model]
        label = f"{threads} thread{'s' * (threads > 1)}"
        axes.plot([by_model[name] for name in shown], shown, marker, markersize=5, label=label)
    axes.axvline(1, color="black", linewidth=1)
    low, high = axes.get_xlim()
    ticks = [each for each in TICKS if low <= each <= high]
    axes.set_xticks(ticks, [f"{each:g}" for each in ticks])
    axes.minorticks_off()
    axes.margins(y=0.02)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "sartor"}):
        figure.savefig(path, metadata={"Date": None})
