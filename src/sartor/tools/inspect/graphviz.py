"""A model's anatomy in Graphviz's language. Names appear only in labels, never as identifiers."""

import sys
from collections.abc import Iterator, Sequence

from sartor.tools import terminal
from sartor.tools.inspect import render
from sartor.tools.inspect.report import LayerFacts, ModelReport

_COLOURS = {"cpu": "#cfe3f7", "opencl": "#d3f0d0", "reference": "#fbe7c0"}
_PLAIN, _UNSUPPORTED = "#eeeeee", "#f7b9b9"
_LONGEST_LINE = 48
# Graphviz reads its own escapes and HTML's entities in a label.
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})


def show(found: ModelReport) -> None:
    sys.stdout.flush()
    sys.stdout.buffer.write(dot(found))
    sys.stdout.buffer.flush()


def dot(found: ModelReport) -> bytes:
    """Always in UTF-8, which is what Graphviz reads whatever the locale."""
    body = _file_graph(found) if found.layers is None else _planned_graph(found, found.layers)
    lines = [
        'node [shape=box, style="rounded,filled", fillcolor=white, fontname=Helvetica];',
        "edge [fontname=Helvetica, fontsize=10];",
        *_ends(found),
        *body,
    ]
    text = "digraph model {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"
    return text.encode()


def label(*lines: str) -> str:
    """What cannot be shown is spelled out, so the picture is also sound as SVG."""
    short = (terminal.shortened(line, _LONGEST_LINE) for line in lines if line)
    spelled = ("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line) for line in short)
    return '"' + "\\n".join(line.translate(_ESCAPES) for line in spelled) + '"'


def _ends(found: ModelReport) -> Iterator[str]:
    for kind, tensors in (("input", found.inputs), ("output", found.outputs)):
        for number, each in enumerate(tensors):
            text = label(each.name, terminal.tensor_type(each))
            yield f"{kind}{number} [label={text}, shape=ellipse];"


def _planned_graph(found: ModelReport, layers: Sequence[LayerFacts]) -> Iterator[str]:
    sources = {each.name: f"input{number}" for number, each in enumerate(found.inputs)}
    givers: dict[str, str] = {}
    for number, layer in enumerate(layers):
        work = f", {terminal.count(layer.multiply_adds)} mul-adds" * bool(layer.multiply_adds)
        text = label(render.title(layer), layer.name, layer.backend + work, layer.reason or "")
        yield f'layer{number} [label={text}, fillcolor="{_COLOURS.get(layer.backend, _PLAIN)}"];'
        for each in layer.inputs:
            if each.layer is None and each.name not in sources:  # state, or what a loop hands on
                sources[each.name] = f"tensor{len(sources)}"
                yield f"{sources[each.name]} [label={label(each.name)}, style=dashed];"
            source = sources[each.name] if each.layer is None else f"layer{each.layer}"
            yield f"{source} -> layer{number} [label={label(terminal.tensor_type(each))}];"
        givers |= {each.name: f"layer{number}" for each in layer.outputs}
    yield from _to_outputs(found, sources | givers)


def _file_graph(found: ModelReport) -> Iterator[str]:
    lacks = {name: each.what for each in found.unsupported for name in each.at}
    givers = {each.name: f"input{number}" for number, each in enumerate(found.inputs)}
    givers |= {name: f"node{n}" for n, node in enumerate(found.nodes) for name in node.outputs}
    for number, node in enumerate(found.nodes):
        needs = (lacks[each.name] for each in node.with_all_within() if each.name in lacks)
        lack = next((f"unsupported: {each}" for each in needs), "")
        colour = _UNSUPPORTED if lack else _PLAIN
        yield f'node{number} [label={label(node.op, node.name, lack)}, fillcolor="{colour}"];'
        for name in dict.fromkeys(node.inputs):
            if name in givers:
                yield f"{givers[name]} -> node{number};"
    yield from _to_outputs(found, givers)


def _to_outputs(found: ModelReport, givers: dict[str, str]) -> Iterator[str]:
    for number, each in enumerate(found.outputs):
        if each.name in givers:
            yield f"{givers[each.name]} -> output{number};"
