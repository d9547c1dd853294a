"""What `sartor inspect` finds out about a model. The fields' names are those of its JSON."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from sartor import Arena, InputError, LimitError, Phase, Quantization, TensorInfo, UnsupportedError
from sartor.backends.interface import Options
from sartor.compiler.assignment import NoBackendError
from sartor.frontends.importer.file_model import FileModel
from sartor.frontends.importer.nodes import Body, Subgraph
from sartor.frontends.importer.parsed import ParsedModel
from sartor.frontends.importer.support_check import RefusalError
from sartor.ir import Value
from sartor.runtime.loading import parsed_source
from sartor.runtime.signature import Shapes, example_shapes, is_open
from sartor.tools.data import inputs, samples
from sartor.tools.explanation import Explained, untransferred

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
class ModelReport:
    """Where there are no layers, `error` or `remark` says why."""

    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    nodes: Sequence[FileNode]
    unsupported: Sequence[Lack] = ()
    error: str | None = None  # why it could not be compiled
    remark: str | None = None
    shapes: Mapping[str, tuple[int, ...]] | None = None  # at which the layers were planned
    layers: Sequence[LayerFacts] | None = None
    multiply_adds: int | None = None
    weight_bytes: int | None = None
    arenas: Sequence[Arena] = ()


class _MadeUpError(InputError):
    """The model compiles, and then refuses the values that were made up for it."""


def examine(
    path: Path, files: Sequence[str] | None, shapes: Shapes, names: Sequence[str], options: Options
) -> ModelReport:
    parsed = parsed_source(path)
    bare, explain = _of_file(parsed), partial(Explained, parsed, names, options, shapes)
    try:
        first = explain()
        if files or not any(map(is_open, first.model.inputs)):
            return _at_given_sizes(bare, first, files)
        failures: list[InputError] = []
        for trial in _trial_shapes(parsed, first.model.inputs):
            try:
                return _planned(bare, explain() if failures else first, trial, None)
            except InputError as error:
                failures.append(error)
    except UnsupportedError as error:
        return _refused(bare, error, parsed.shapeless)
    found = replace(bare, outputs=[*map(Tensor.of, first.model.outputs)])
    advice, cause = "Give input files or --shape to see the layers.", failures[0]
    if any(isinstance(each, _MadeUpError) for each in failures):
        return replace(found, remark=f"{advice} At a guess of the sizes, {cause}")
    return replace(found, error=f"at a guess of the sizes, {cause}", remark=advice)


def _refused(bare: ModelReport, error: UnsupportedError, shapeless: Collection[str]) -> ModelReport:
    lacks, remark = [Lack(str(error), ())], None
    if isinstance(error, RefusalError):
        lacks = [Lack(*each) for each in error.places.items()]
        if any(name in shapeless for each in lacks for name in each.at):
            remark = "The file gives an input no shape; --shape gives it one."
    elif isinstance(error, NoBackendError):
        lacks = [Lack(each, ()) for each in error.problems]
        remark = "No listed back end runs these layers; add reference to --backends."
    return replace(bare, unsupported=lacks, error=str(error), remark=remark)


def _of_file(parsed: ParsedModel) -> ModelReport:
    nodes = _nodes(parsed.body, set()) if isinstance(parsed, FileModel) else []
    return ModelReport([*map(Tensor.of, parsed.inputs)], [*map(Tensor.of, parsed.outputs)], nodes)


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


def _at_given_sizes(
    bare: ModelReport, explained: Explained, files: Sequence[str] | None
) -> ModelReport:
    model = explained.model
    if files:
        feeds = inputs.prepare(model, samples.sources(model, files))
        shapes = [feeds[info.name].array.shape for info in model.inputs]
        return _planned(bare, explained, shapes, feeds)
    try:
        return _planned(bare, explained, example_shapes(model.inputs), None)
    except _MadeUpError as error:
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
    bare: ModelReport,
    explained: Explained,
    shapes: _Shapes,
    feeds: dict[str, inputs.Feed] | None,
) -> ModelReport:
    """A model whose data decides its shapes, branches or loops is run once. No other is."""
    model, remark = explained.model, None
    model.prepare(shapes)
    runs = Counter(explained.planned.keys())
    if explained.is_cut:
        if feeds is None:
            pairs = zip(model.inputs, shapes, strict=True)
            made_up = [samples.made_up(replace(i, shape=tuple(s))).content for i, s in pairs]
            try:
                model.run(made_up)
            except (InputError, LimitError) as error:
                raise _MadeUpError(str(error)) from None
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
    ends, model = explained.ends(), explained.model
    own = {info.name for info in (*model.inputs, *model.outputs)}
    givers: dict[Value | str, int] = {}  # from one part to the next, tensors go by their names

    def operand(value: Value) -> Operand:
        if (name := ends.get(value, value.name)) not in own:
            name = name.partition("\0")[0]  # what follows makes it unique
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
