"""A comparison, as text."""

from sartor.tools import placement, terminal
from sartor.tools.compare.differences import Difference
from sartor.tools.compare.report import Comparison
from sartor.tools.data import samples

_HEADERS = ("verdict", "error", "allowed")


def show(found: Comparison, every: bool) -> None:
    samples.show(found.inputs)
    terminal.say(f"Compared: {','.join(found.backends)} against {','.join(found.against)}")
    placement.show_fallbacks(found.fallbacks)
    terminal.say()
    if every and found.layers:
        rows = [(x.op, *_cells(x.difference), x.name) for x in found.layers]
        terminal.layer_table(["layer", *_HEADERS, "name"], rows, _HEADERS[1:])
        terminal.say()
    ends = [(each.name, *_cells(each.difference)) for each in found.outputs]
    terminal.table(["output", *_HEADERS], ends, _HEADERS[1:])
    terminal.say()
    _show_verdict(found)


def _cells(difference: Difference | None) -> tuple[str, str, str]:
    if difference is None:
        return "not in the files", "", ""
    if difference.mismatch:
        return f"DIFFERS: {difference.mismatch}", "", ""
    verdict = "DIFFERS" if not difference.same else "close" if difference.error else "equal"
    return verdict, _number(difference.error, 2), _number(difference.allowed, 2)


def _number(value: float | None, figures: int) -> str:
    return f"{value:.{figures}g}" if isinstance(value, float) else str(value)


def _show_verdict(found: Comparison) -> None:
    layers = found.layers or ()
    apart = [
        (x.name, x.difference) for x in found.outputs if x.difference and not x.difference.same
    ]
    if (first := found.first_difference) is not None:
        slot = f", output {first.slot}" if first.slot else ""
        terminal.say(f"The first layer that differs is {first.op} {first.name}{slot}", "bold red")
        terminal.say(f"  {_account(first.difference)}")
        count = sum(not each.difference.same for each in layers)
        terminal.say(f"  {count} of {len(layers)} layer outputs differ; --all lists them")
    elif apart:
        for name, difference in apart:
            terminal.say(f"Output {name} differs", "bold red")
            terminal.say(f"  {_account(difference)}")
        if layers:
            terminal.say("Run one by one, all layers agree: it comes from folding or fusing them.")
    else:
        checked = f"{len(layers)} layer output(s) and " if layers else ""
        count = sum(each.difference is not None for each in found.outputs)
        terminal.say(f"No difference in {checked}{count} output(s)", "green")


def _account(difference: Difference) -> str:
    if difference.mismatch:
        return f"it is {difference.mismatch}"
    return (
        f"{difference.beyond} of {difference.elements} elements; most at "
        f"{list(difference.index or ())}: {_number(difference.value, 8)}, not "
        f"{_number(difference.trusted, 8)} (error {_number(difference.error, 2)}, "
        f"allowed {_number(difference.allowed, 2)})"
    )
