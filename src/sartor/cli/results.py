"""Shows a model's outputs."""

from collections.abc import Mapping, Sequence

import numpy as np

from sartor import InputError, TensorInfo
from sartor.cli import labels, terminal
from sartor.cli.labels import LabelFile
from sartor.ir import Array

DEFAULT_TOP = 5
_MOST_VALUES = 10  # a larger output is shown by its range and mean


def show_outputs(infos: Sequence[TensorInfo], outputs: Mapping[str, Array]) -> None:
    for info in infos:
        array = outputs[info.name]
        summary = _summary(array)
        if info.quantization is not None:
            summary = f"dequantized {_summary(info.dequantize(array))}"
        terminal.say(f"Output {info.name}: {array.dtype}{list(array.shape)}, {summary}")


def _summary(array: Array) -> str:
    if array.size <= _MOST_VALUES or array.dtype.kind not in "biuf":
        values = array.ravel()[:_MOST_VALUES].tolist()
        return "values " + " ".join(f"{v:.6g}" if isinstance(v, float) else str(v) for v in values)
    with np.errstate(invalid="ignore"):
        mean = array.mean(dtype=np.float64)
    return f"from {float(array.min()):.6g} to {float(array.max()):.6g}, mean {mean:.6g}"


def show_classes(
    infos: Sequence[TensorInfo], outputs: Mapping[str, Array], file: LabelFile | None, top: int
) -> None:
    """The best classes of the first output that is a row of scores, for each item of a batch."""
    reals = [(info, info.dequantize(outputs[info.name])) for info in infos]
    found = [(info, rows) for info, array in reals if (rows := _rows(array)) is not None]
    if not found:
        raise InputError("--labels and --top need an output that is a row of class scores")
    info, rows = found[0]
    names = _names(file, rows.shape[1]) if file else None
    _show_rows(info, rows, names, top, len(infos) > 1)


def show_labelled(info: TensorInfo, output: Array, file: LabelFile, top: int) -> None:
    """An output that the model has labels for: rows or a map of scores, or numbers of classes."""
    array = info.dequantize(output)
    if array.size == 0 or array.ndim == 0:
        return
    rows = _rows(array)
    classes = None if file.names_values else (array if rows is None else rows).shape[-1]
    try:
        names = _names(file, classes)
    except InputError as error:
        terminal.warn(f"the labels of {info.name} are not used: {error}")
        return
    terminal.say(f"Labels of {info.name}: {file.origin}")
    if file.names_values:
        known = dict(enumerate(names))
        values = enumerate(array.ravel()[:top].tolist())
        lines = [(str(place), f"{value:g}", known.get(value, "")) for place, value in values]
        terminal.table(["place", "class", "label"], lines, ["place", "class"])
    elif rows is not None:
        _show_rows(info, rows, names, top, False)
    else:  # a lone class is a mask of probabilities
        winners = array.argmax(-1).ravel() if len(names) > 1 else np.zeros((array > 0.5).sum(), int)
        shares = np.bincount(winners, minlength=len(names)) * len(names) / array.size
        best = [each for each in np.argsort(-shares, kind="stable")[:top] if shares[each]]
        lines = [(str(each), f"{shares[each]:.1%}", names[each]) for each in best]
        terminal.table(["class", "area", "label"], lines, ["class", "area"])


def _names(file: LabelFile, classes: int | None) -> Sequence[str]:
    found = labels.read(file, classes)
    if found.remark:
        terminal.say(found.remark, "dim")
    return found.names


def _show_rows(
    info: TensorInfo, rows: Array, names: Sequence[str] | None, top: int, titled: bool
) -> None:
    for number, scores in enumerate(rows):
        terminal.say()
        if len(rows) > 1 or titled:
            terminal.say(f"{info.name}, item {number}")
        _show_best(scores, names, top)


def _rows(array: Array) -> Array | None:
    """As [batch, classes], whatever axes of size 1 lie around the classes."""
    item = array.shape[1:] if array.ndim > 1 else array.shape
    sizes = [size for size in item if size != 1]
    if len(sizes) != 1 or array.size == 0 or array.dtype.kind not in "iuf":
        return None
    return array.reshape(-1, sizes[0]).astype(np.float64)


def _show_best(scores: Array, names: Sequence[str] | None, top: int) -> None:
    best = np.argsort(-scores, kind="stable")[:top]
    columns = {"class": list(map(str, best)), "score": [f"{s:.4f}" for s in scores[best]]}
    if np.isfinite(scores).all() and (scores.min() < 0 or scores.max() > 1):
        powers = np.exp(scores - scores.max())
        columns["softmax"] = [f"{share:.1%}" for share in powers[best] / powers.sum()]
    numeric = list(columns)
    if names is not None:
        columns["label"] = [names[index] for index in best]
    terminal.table(list(columns), zip(*columns.values(), strict=True), numeric)
