"""A model's anatomy, as text."""

from collections import Counter
from collections.abc import Sequence

from sartor import Placement
from sartor.tools import placement, terminal
from sartor.tools.inspect.report import LayerFacts, ModelReport, Tensor


def show(found: ModelReport) -> None:
    _show_ends("input", found.inputs)
    _show_ends("output", found.outputs)
    if found.layers:
        _show_layers(found.layers)
    if found.nodes:
        counts = Counter(each.op for node in found.nodes for each in node.with_all_within())
        listed = ", ".join(f"{count} {op}" for op, count in counts.most_common())
        terminal.say(f"Operators in the file: {counts.total()} ({listed})")
    if found.layers is not None:
        _show_totals(found, found.layers)
    if found.unsupported:
        terminal.say()
        terminal.say("This model cannot run. It needs:", "bold red")
        rows = [(each.what, len(each.at) or "", _places(each.at)) for each in found.unsupported]
        terminal.table(["unsupported", "uses", "at"], rows, ["uses"])
    if found.remark:
        terminal.say(found.remark, "yellow")


def _places(names: Sequence[str]) -> str:
    return ", ".join([*map(terminal.shortened, names[:3]), *["..."] * (len(names) > 3)])


def _show_ends(heading: str, tensors: Sequence[Tensor]) -> None:
    rows = [(each.name, terminal.tensor_type(each), _quantization(each)) for each in tensors]
    columns = 3 if any(each.quantization for each in tensors) else 2
    terminal.table([heading, "type", "quantization"][:columns], [row[:columns] for row in rows])
    terminal.say()


def _quantization(tensor: Tensor) -> str:
    if (found := tensor.quantization) is None:
        return ""
    if found.axis is not None:
        return f"{len(found.scale)} scales along axis {found.axis}"
    return f"scale {found.scale[0]:.6g}, zero point {found.zero_point[0]}"


def _show_layers(layers: Sequence[LayerFacts]) -> None:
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


def title(layer: LayerFacts) -> str:
    times = f" ({layer.runs} times)" if layer.runs > 1 else ""
    return terminal.fusion(layer.op, layer.fused) + " (view)" * layer.is_view + times


def _more(count: int) -> str:
    return f" and {count} more" if count else ""


def _show_totals(found: ModelReport, layers: Sequence[LayerFacts]) -> None:
    declared = {each.name: each.shape for each in found.inputs}
    for name, shape in (found.shapes or {}).items():
        if shape != declared[name]:
            terminal.say(f"Sizes taken for {name}: {list(shape)} (--shape changes them)")
    placement.show([Placement(each.name, each.op, each.backend, each.reason) for each in layers])
    if fused := [len(each.fused) for each in layers if each.fused]:
        terminal.say(f"Fused: {sum(fused)} operators into {len(fused)} layer(s)")
    terminal.say(f"Multiply-adds: {terminal.count(found.multiply_adds or 0)}")
    terminal.say(f"Weights: {terminal.size(found.weight_bytes or 0)}")
    for arena in found.arenas:
        sizes = terminal.size(arena.nbytes), terminal.size(arena.scratch_nbytes)
        terminal.say(f"Arena ({arena.memory}): {sizes[0]}, and {sizes[1]} of scratch")
