"""Prints the report of `sartor profile` as text."""

from sartor.tools import terminal
from sartor.tools.data import inputs
from sartor.tools.profile.report import DeviceReport, Profile

# A layer's multiply-adds are counted as a direct convolution would do them. Winograd's algorithm
# gets the same result with fewer, so the counted rate can exceed the device's peak.
_PAST_THE_PEAK = (
    "A share of the peak can pass 100%: mul-adds are counted in the plain form, "
    "and a kernel with Winograd's transforms does fewer."
)


def show(report: Profile) -> None:
    inputs.show(report.inputs)
    terminal.say()
    total = report.layer_seconds or 1
    rows = [
        (
            "" if each.number is None else each.number,
            terminal.fused_name(each.op, each.fused),
            each.backend,
            f"{each.seconds * 1e6:.1f}",
            f"{each.seconds / total:.1%}",
            terminal.count(each.multiply_adds) if each.multiply_adds else "",
            _percent(each.share_of_peak),
            terminal.size(each.moved_bytes) if each.moved_bytes else "",
            _percent(each.share_of_bandwidth),
            each.name,
        )
        for each in report.layers
    ]
    numeric = ["us", "time", "mul-adds", "peak", "moved", "copy"]
    terminal.layer_table(["#", "layer", "on", *numeric, "name"], rows, ["#", *numeric])
    terminal.say()
    by_op = report.seconds_by_op.items()
    terminal.say("Time by operator: " + ", ".join(f"{op} {s / total:.1%}" for op, s in by_op))
    terminal.say(
        f"Median of {report.runs} runs: {terminal.duration(report.seconds)}, "
        f"and {terminal.duration(report.layer_seconds)} in its layers"
    )
    share = f", at {report.share_of_peak:.0%} of the peak" if report.share_of_peak else ""
    terminal.say(f"Multiply-adds: {terminal.count(report.multiply_adds)}{share}")
    for each in report.devices:
        _show_device(each)
    shares = (report.share_of_peak, *(each.share_of_peak for each in report.layers))
    if any(round(each or 0, 2) > 1 for each in shares):
        terminal.say(_PAST_THE_PEAK, "dim")


def _percent(share: float | None) -> str:
    return "" if share is None else f"{share:.0%}"


def _show_device(device: DeviceReport) -> None:
    terminal.say(f"Back end {device.backend}: {device.description}")
    for arithmetic, rate in device.peaks.items():
        terminal.say(f"  peak: {terminal.count(rate)} multiply-adds a second in {arithmetic}")
    if rates := sorted(device.bandwidths.values()):
        # `dict.fromkeys` drops a duplicate, so that "9.5 to 9.5" is printed as "9.5".
        span = dict.fromkeys(f"{each / 2**30:.1f}" for each in (rates[0], rates[-1]))
        terminal.say(f"  copy: {' to '.join(span)} GiB a second, at these layers' sizes")
