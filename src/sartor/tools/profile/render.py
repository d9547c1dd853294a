"""A profile, as text."""

from sartor.tools import terminal
from sartor.tools.data import samples
from sartor.tools.profile.report import Device, Profile

_PAST_THE_PEAK = (
    "A share of the peak can pass 100%: mul-adds are counted in the plain form, "
    "and a kernel with Winograd's transforms does fewer."
)


def show(found: Profile) -> None:
    samples.show(found.inputs)
    terminal.say()
    total = found.layer_seconds or 1
    rows = [
        (
            "" if each.number is None else each.number,
            terminal.fusion(each.op, each.fused),
            each.backend,
            f"{each.seconds * 1e6:.1f}",
            f"{each.seconds / total:.1%}",
            terminal.count(each.multiply_adds) if each.multiply_adds else "",
            _percent(each.share_of_peak),
            terminal.size(each.moved_bytes) if each.moved_bytes else "",
            _percent(each.share_of_bandwidth),
            each.name,
        )
        for each in found.layers
    ]
    numeric = ["us", "time", "mul-adds", "peak", "moved", "copy"]
    terminal.layer_table(["#", "layer", "on", *numeric, "name"], rows, ["#", *numeric])
    terminal.say()
    by_op = found.seconds_by_op.items()
    terminal.say("Time by operator: " + ", ".join(f"{op} {s / total:.1%}" for op, s in by_op))
    terminal.say(
        f"Median of {found.runs} runs: {terminal.duration(found.seconds)}, "
        f"and {terminal.duration(found.layer_seconds)} in its layers"
    )
    share = f", at {found.share_of_peak:.0%} of the peak" if found.share_of_peak else ""
    terminal.say(f"Multiply-adds: {terminal.count(found.multiply_adds)}{share}")
    for each in found.devices:
        _show_device(each)
    shares = (found.share_of_peak, *(each.share_of_peak for each in found.layers))
    if any(round(each or 0, 2) > 1 for each in shares):
        terminal.say(_PAST_THE_PEAK, "dim")


def _percent(share: float | None) -> str:
    return "" if share is None else f"{share:.0%}"


def _show_device(device: Device) -> None:
    terminal.say(f"Back end {device.backend}: {device.description}")
    for arithmetic, rate in device.peaks.items():
        terminal.say(f"  peak: {terminal.count(rate)} multiply-adds a second in {arithmetic}")
    if rates := sorted(device.bandwidths.values()):
        span = dict.fromkeys(f"{each / 2**30:.1f}" for each in (rates[0], rates[-1]))
        terminal.say(f"  copy: {' to '.join(span)} GiB a second, at these layers' sizes")
