"""Prints the result of `sartor compare` as text."""

from sartor.tools import placement, terminal
from sartor.tools.compare.differences import Difference
from sartor.tools.compare.report import Comparison
from sartor.tools.data import inputs

_HEADERS = ("verdict", "error", "allowed")


def show(comparison: Comparison, all_layers: bool) -> None:
    inputs.show(comparison.inputs)
    terminal.say(
        f"Compared: {','.join(comparison.backends)} against {','.join(comparison.against)}"
    )
    placement.show_fallbacks(comparison.fallbacks)
    terminal.say()
    if all_layers and comparison.layers:
        rows = [(x.op, *_cells(x.difference), x.name) for x in comparison.layers]
        terminal.layer_table(["layer", *_HEADERS, "name"], rows, _HEADERS[1:])
        terminal.say()
    output_rows = [(each.name, *_cells(each.difference)) for each in comparison.outputs]
    terminal.table(["output", *_HEADERS], output_rows, _HEADERS[1:])
    terminal.say()
    _show_conclusion(comparison)


def _cells(difference: Difference | None) -> tuple[str, str, str]:
    if difference is None:
        return "not in the files", "", ""
    if difference.mismatch:
        return f"DIFFERS: {difference.mismatch}", "", ""
    status = "DIFFERS" if not difference.same else "close" if difference.error else "equal"
    return status, _number(difference.error, 2), _number(difference.allowed, 2)


def _number(value: float | None, figures: int) -> str:
    return f"{value:.{figures}g}" if isinstance(value, float) else str(value)


def _show_conclusion(comparison: Comparison) -> None:
    """Names the first layer that differs, or else the outputs that do, or says that none does."""
    layers = comparison.layers or ()
    differing = [
        (x.name, x.difference) for x in comparison.outputs if x.difference and not x.difference.same
    ]
    if (first := comparison.first_difference) is not None:
        slot = f", output {first.slot}" if first.slot else ""
        terminal.say(f"The first layer that differs is {first.op} {first.name}{slot}", "bold red")
        terminal.say(f"  {_describe(first.difference)}")
        count = sum(not each.difference.same for each in layers)
        terminal.say(f"  {count} of {len(layers)} layer outputs differ; --all lists them")
    elif differing:
        for name, difference in differing:
            terminal.say(f"Output {name} differs", "bold red")
            terminal.say(f"  {_describe(difference)}")
        if layers:
            terminal.say("Run one by one, all layers agree: it comes from folding or fusing them.")
    else:
        checked = f"{len(layers)} layer output(s) and " if layers else ""
        count = sum(each.difference is not None for each in comparison.outputs)
        terminal.say(f"No difference in {checked}{count} output(s)", "green")


def _describe(difference: Difference) -> str:
    if difference.mismatch:
        return f"it is {difference.mismatch}"
    return (
        f"{difference.beyond} of {difference.elements} elements; most at "
        f"{list(difference.index or ())}: {_number(difference.value, 8)}, not "
        f"{_number(difference.trusted, 8)} (error {_number(difference.error, 2)}, "
        f"allowed {_number(difference.allowed, 2)})"
    )
