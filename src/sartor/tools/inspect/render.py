"""Prints the report of `sartor inspect` as text."""

from collections import Counter
from collections.abc import Sequence

from sartor import Placement
from sartor.tools import placement, terminal
from sartor.tools.inspect.report import LayerReport, ModelReport, Tensor


def show(report: ModelReport) -> None:
    _show_tensors("input", report.inputs)
    _show_tensors("output", report.outputs)
    if report.layers:
        _show_layers(report.layers)
    if report.nodes:
        counts = Counter(each.op for node in report.nodes for each in node.walk())
        listed = ", ".join(f"{count} {op}" for op, count in counts.most_common())
        terminal.say(f"Operators in the file: {counts.total()} ({listed})")
    if report.layers is not None:
        _show_totals(report, report.layers)
    if report.unsupported:
        terminal.say()
        terminal.say("This model cannot run. It needs:", "bold red")
        rows = [
            (each.what, len(each.at) or "", _first_names(each.at)) for each in report.unsupported
        ]
        terminal.table(["unsupported", "uses", "at"], rows, ["uses"])
    if report.remark:
        terminal.say(report.remark, "yellow")


def _first_names(names: Sequence[str]) -> str:
    return ", ".join([*map(terminal.shortened, names[:3]), *["..."] * (len(names) > 3)])


def _show_tensors(heading: str, tensors: Sequence[Tensor]) -> None:
    rows = [(each.name, terminal.tensor_type(each), _quantization(each)) for each in tensors]
    columns = 3 if any(each.quantization for each in tensors) else 2
    terminal.table([heading, "type", "quantization"][:columns], [row[:columns] for row in rows])
    terminal.say()


def _quantization(tensor: Tensor) -> str:
    if (quantization := tensor.quantization) is None:
        return ""
    if quantization.axis is not None:
        return f"{len(quantization.scale)} scales along axis {quantization.axis}"
    return f"scale {quantization.scale[0]:.6g}, zero point {quantization.zero_point[0]}"


def _show_layers(layers: Sequence[LayerReport]) -> None:
    rows = [
        (
            number,
            title(each),
            each.backend,
            terminal.tensor_type(each.outputs[0]) + _more(len(each.outputs) - 1),
            terminal.count(each.multiply_adds) if each.multiply_adds else "",
            terminal.size(each.weight_bytes) if each.weight_bytes else "",
            each.name,
        )
        for number, each in enumerate(layers)
    ]
    headers = ["#", "layer", "back end", "output", "mul-adds", "weights", "name"]
    terminal.layer_table(headers, rows, ["#", "mul-adds", "weights"])
    terminal.say()


def title(layer: LayerReport) -> str:
    """Names a layer by its operators, and notes if it is a view or runs several times."""
    times = f" ({layer.runs} times)" if layer.runs > 1 else ""
    return terminal.fused_name(layer.op, layer.fused) + " (view)" * layer.is_view + times


def _more(count: int) -> str:
    return f" and {count} more" if count else ""


def _show_totals(report: ModelReport, layers: Sequence[LayerReport]) -> None:
    declared = {each.name: each.shape for each in report.inputs}
    for name, shape in (report.shapes or {}).items():
        if shape != declared[name]:
            terminal.say(f"Sizes taken for {name}: {list(shape)} (--shape changes them)")
    placement.show([Placement(each.name, each.op, each.backend, each.reason) for each in layers])
    if fused := [len(each.fused) for each in layers if each.fused]:
        terminal.say(f"Fused: {sum(fused)} operators into {len(fused)} layer(s)")
    terminal.say(f"Multiply-adds: {terminal.count(report.multiply_adds or 0)}")
    terminal.say(f"Weights: {terminal.size(report.weight_bytes or 0)}")
    for arena in report.arenas:
        sizes = terminal.size(arena.nbytes), terminal.size(arena.scratch_nbytes)
        terminal.say(f"Arena ({arena.memory}): {sizes[0]}, and {sizes[1]} of scratch")
