"""What `sartor inspect` finds out about a model. The fields' names are those of its JSON."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from sartor import Arena, InputError, Phase, Quantization, TensorInfo, UnsupportedError
from sartor.backends.contract import Options
from sartor.cli import inputs, samples
from sartor.frontends.files import FileModel
from sartor.frontends.nodes import Body, Subgraph
from sartor.frontends.parsed import ParsedModel
from sartor.frontends.survey import RefusalError
from sartor.ir import Value
from sartor.runtime.assignment import NoBackendError
from sartor.runtime.explanation import Explained, untransferred
from sartor.runtime.loading import parsed_source
from sartor.runtime.signature import Shapes, example_shapes, is_open

_Shapes = Sequence[Sequence[int]]


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str
    shape: tuple[int | str | None, ...]
    quantization: Quantization | None = None

    @staticmethod
    def of(info: TensorInfo) -> Tensor:
        shape = tuple(int(size) if isinstance(size, int) else size for size in info.shape)
        return Tensor(info.name, str(info.dtype), shape, info.quantization)


@dataclass(frozen=True)
class Operand:
    """A tensor that is no constant, and the number of the layer that gives it, if one does."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    layer: int | None


@dataclass(frozen=True)
class LayerFacts:
    name: str
    op: str
    backend: str
    reason: str | None
    fused: Sequence[str]
    is_view: bool
    runs: int  # in one inference
    multiply_adds: int  # of all those runs
    weight_bytes: int
    inputs: Sequence[Operand]
    outputs: Sequence[Operand]


@dataclass(frozen=True)
class FileNode:
    name: str
    op: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    within: Sequence[FileNode]  # the nodes of its branches or its loop

    def with_all_within(self) -> Iterator[FileNode]:
        yield self
        for each in self.within:
            yield from each.with_all_within()


@dataclass(frozen=True)
class Lack:
    what: str
    at: Sequence[str]  # the names of the nodes or tensors that need it


@dataclass(frozen=True)
class Anatomy:
    """Where there are no layers, `unsupported` or `remark` says why."""

    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    nodes: Sequence[FileNode]
    unsupported: Sequence[Lack] = ()
    remark: str | None = None
    shapes: Mapping[str, tuple[int, ...]] | None = None  # at which the layers were planned
    layers: Sequence[LayerFacts] | None = None
    multiply_adds: int | None = None
    weight_bytes: int | None = None
    arenas: Sequence[Arena] = ()


def examine(
    path: Path, files: Sequence[str] | None, shapes: Shapes, names: Sequence[str], options: Options
) -> Anatomy:
    parsed = parsed_source(path)
    bare = _of_file(parsed)
    try:
        first = Explained(parsed, names, options, shapes)
        if files or not any(map(is_open, first.model.inputs)):
            return _at_given_sizes(bare, first, files)
        failure = None
        for trial in _trial_shapes(parsed, first.model.inputs):
            explained = first if failure is None else Explained(parsed, names, options, shapes)
            try:
                return _planned(bare, explained, trial, None)
            except InputError as error:
                failure = failure or error
        remark = (
            f"Give input files or --shape to see the layers. At a guess of the sizes, {failure}"
        )
        return replace(bare, outputs=[*map(Tensor.of, first.model.outputs)], remark=remark)
    except RefusalError as error:
        return replace(bare, unsupported=[Lack(*each) for each in error.places.items()])
    except NoBackendError as error:
        remark = "No listed back end runs these layers; add reference to --backends."
        return replace(bare, unsupported=[Lack(each, ()) for each in error.problems], remark=remark)
    except UnsupportedError as error:
        return replace(bare, unsupported=[Lack(str(error), ())])


def _of_file(parsed: ParsedModel) -> Anatomy:
    nodes = _nodes(parsed.body, set()) if isinstance(parsed, FileModel) else []
    return Anatomy([*map(Tensor.of, parsed.inputs)], [*map(Tensor.of, parsed.outputs)], nodes)


def _nodes(body: Body, seen: set[Subgraph]) -> list[FileNode]:
    """A subgraph that several nodes share is listed within the first."""
    found = []
    for node in body.nodes:
        within = []
        for each in node.attributes.values():
            if isinstance(each, Subgraph) and each not in seen:
                seen.add(each)
                within += _nodes(each.body, seen)
        ends = [*filter(None, node.inputs)], [*filter(None, node.outputs)]
        found.append(FileNode(node.name, node.operator.strip(), *ends, within))
    return found


def _at_given_sizes(bare: Anatomy, explained: Explained, files: Sequence[str] | None) -> Anatomy:
    model = explained.model
    if files:
        feeds = inputs.prepare(model, samples.sources(model, files))
        shapes = [feeds[info.name].array.shape for info in model.inputs]
        return _planned(bare, explained, shapes, feeds)
    try:
        return _planned(bare, explained, example_shapes(model.inputs), None)
    except InputError as error:
        remark = f"Give input files to see the layers. On made-up values, {error}"
        return replace(bare, remark=remark)


def _trial_shapes(parsed: ParsedModel, infos: Sequence[TensorInfo]) -> Iterator[_Shapes]:
    """Open sizes are first all large, then only the last of each input, then as the file hints."""
    yield (usual := example_shapes(infos))
    yield [
        (*(s if isinstance(s, int) else 1 for s in info.shape[:-1]), *shape[-1:])
        for info, shape in zip(infos, usual, strict=True)
    ]
    if suggested := parsed.default_shapes():
        yield suggested


def _planned(
    bare: Anatomy,
    explained: Explained,
    shapes: _Shapes,
    feeds: dict[str, inputs.Feed] | None,
) -> Anatomy:
    """A model whose data decides its shapes, branches or loops is run once. No other is."""
    model, remark = explained.model, None
    model.prepare(shapes)
    runs = Counter(explained.planned.keys())
    if explained.is_cut:
        if feeds is None:
            pairs = zip(model.inputs, shapes, strict=True)
            model.run([samples.made_up(replace(i, shape=tuple(s))).content for i, s in pairs])
        else:
            model.run(samples.arrays(feeds))
        events = (each for each in explained.profiler.events if each.phase is Phase.EXECUTE)
        runs = Counter(each.workload.guid for each in events if each.workload)
        data = "made-up values; input files may give others" if feeds is None else "these inputs"
        remark = f"Data decides its shapes, branches or loops. These layers are those for {data}."

    layers = list(_layers(explained, runs))
    planned = (each for guid, each in explained.planned.items() if runs[guid])
    weights = {value.constant: value.type.nbytes for each in planned for value in each.weights}
    return replace(
        bare,
        inputs=[*map(Tensor.of, model.inputs)],
        outputs=[*map(Tensor.of, model.outputs)],
        remark=remark,
        shapes={info.name: tuple(s) for info, s in zip(model.inputs, shapes, strict=True)},
        layers=layers,
        multiply_adds=sum(each.multiply_adds for each in layers),
        weight_bytes=int(sum(weights.values())),
        arenas=model.arenas,
    )


def _layers(explained: Explained, runs: Mapping[int, int]) -> Iterator[LayerFacts]:
    ends = explained.ends()
    givers: dict[Value | str, int] = {}  # from one part to the next, tensors go by their names

    def operand(value: Value) -> Operand:
        name = ends.get(value, value.name).partition("\0")[0]  # what follows makes it unique
        giver = givers.get(ends.get(value, value))
        return Operand(name, str(value.type.dtype), tuple(map(int, value.shape)), giver)

    pairs = zip(explained.planned.items(), explained.reasons(), strict=True)
    ran = [(runs[guid], each, reason) for (guid, each), reason in pairs if runs[guid]]
    for number, (times, each, reason) in enumerate(ran):
        layer = each.layer
        read = [operand(untransferred(x)) for x in dict.fromkeys(layer.inputs) if not x.constant]
        givers |= {ends.get(value, value): number for value in layer.outputs}
        yield LayerFacts(
            layer.name,
            layer.op.name,
            each.backend.name,
            reason,
            each.fused,
            each.is_view,
            times,
            times * each.multiply_adds,
            sum(int(value.type.nbytes) for value in each.weights),
            read,
            [*map(operand, each.outputs)],
        )
