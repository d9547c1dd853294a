"""Compiles a model and describes its layers, for `sartor inspect`.

The field names of the dataclasses here are the keys of its JSON.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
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
from sartor.tools.data import inputs, synthetic
from sartor.tools.observed_model import ObservedModel
from sartor.tools.planned_layer import PlannedLayer

_Shapes = Sequence[Sequence[int]]


@dataclass(frozen=True)
class Tensor:
    """An input or output of the model."""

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
    """A tensor that is not a constant, and the index of the layer that produces it, if one does."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    layer: int | None


@dataclass(frozen=True)
class LayerReport:
    """One layer of the optimised graph."""

    name: str
    op: str
    backend: str
    reason: str | None  # why it fell back to this back end
    fused: Sequence[str]
    is_view: bool
    runs: int  # how often it runs in one inference
    multiply_adds: int  # of all those runs
    weight_bytes: int
    inputs: Sequence[Operand]
    outputs: Sequence[Operand]


@dataclass(frozen=True)
class FileNode:
    """One node as the model's file has it, before any conversion."""

    name: str
    op: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    within: Sequence[FileNode]  # the nodes of its branches or its loop

    def walk(self) -> Iterator[FileNode]:
        """Yields this node and all nodes nested in it."""
        yield self
        for each in self.within:
            yield from each.walk()


@dataclass(frozen=True)
class UnsupportedFeature:
    """An operator, type or option that the model needs and Sartor lacks."""

    what: str
    at: Sequence[str]  # the names of the nodes or tensors that need it


@dataclass(frozen=True)
class ModelReport:
    """All that is known of a model. If `layers` is None, `error` or `remark` says why."""

    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    nodes: Sequence[FileNode]
    unsupported: Sequence[UnsupportedFeature] = ()
    error: str | None = None  # why it could not be compiled
    remark: str | None = None
    shapes: Mapping[str, tuple[int, ...]] | None = None  # at which the layers were planned
    layers: Sequence[LayerReport] | None = None
    multiply_adds: int | None = None
    weight_bytes: int | None = None
    arenas: Sequence[Arena] = ()


class _SyntheticInputError(InputError):
    """The model compiled, but then refused the input values that were generated for it."""


def inspect_model(
    path: Path,
    files: Sequence[str] | None,
    shapes: Shapes,
    backend_names: Sequence[str],
    options: Options,
) -> ModelReport:
    """Describes a model as far as it can be compiled.

    If input sizes are open and no files give them, it tries a few guesses in turn. A model that
    cannot be compiled still gets a report of its file's nodes, with the reason.
    """
    parsed = parsed_source(path)
    file_report = _file_report(parsed)
    try:
        observed = ObservedModel(parsed, backend_names, options, shapes)
        if files or not any(map(is_open, observed.model.inputs)):
            return _at_given_sizes(file_report, observed, files)
        failures: list[InputError] = []
        for trial in _trial_shapes(parsed, observed.model.inputs):
            try:
                return _with_layers(file_report, observed, trial, None)
            except InputError as error:
                failures.append(error)
    except UnsupportedError as error:
        return _with_unsupported(file_report, error, parsed.shapeless)
    found = replace(file_report, outputs=[*map(Tensor.of, observed.model.outputs)])
    advice, cause = "Give input files or --shape to see the layers.", failures[0]
    if any(isinstance(each, _SyntheticInputError) for each in failures):
        return replace(found, remark=f"{advice} At a guess of the sizes, {cause}")
    return replace(found, error=f"at a guess of the sizes, {cause}", remark=advice)


def _with_unsupported(
    file_report: ModelReport, error: UnsupportedError, shapeless: Collection[str]
) -> ModelReport:
    """Adds to the report what the model needs and lacks, with advice where a flag would help."""
    features, remark = [UnsupportedFeature(str(error), ())], None
    if isinstance(error, RefusalError):
        features = [UnsupportedFeature(*each) for each in error.places.items()]
        if any(name in shapeless for each in features for name in each.at):
            remark = "The file gives an input no shape; --shape gives it one."
    elif isinstance(error, NoBackendError):
        features = [UnsupportedFeature(each, ()) for each in error.problems]
        remark = "No listed back end runs these layers; add reference to --backends."
    return replace(file_report, unsupported=features, error=str(error), remark=remark)


def _file_report(parsed: ParsedModel) -> ModelReport:
    """Describes what the file alone says: its inputs, outputs and nodes."""
    nodes = _nodes(parsed.body, set()) if isinstance(parsed, FileModel) else []
    return ModelReport([*map(Tensor.of, parsed.inputs)], [*map(Tensor.of, parsed.outputs)], nodes)


def _nodes(body: Body, seen: set[Subgraph]) -> list[FileNode]:
    """Lists a graph's nodes. A subgraph that several nodes share is listed within the first."""
    found = []
    for node in body.nodes:
        within = []
        for each in node.attributes.values():
            if isinstance(each, Subgraph) and each not in seen:
                seen.add(each)
                within += _nodes(each.body, seen)
        tensors = [*filter(None, node.inputs)], [*filter(None, node.outputs)]
        found.append(FileNode(node.name, node.operator.strip(), *tensors, within))
    return found


def _at_given_sizes(
    file_report: ModelReport, observed: ObservedModel, files: Sequence[str] | None
) -> ModelReport:
    """Describes the layers at the sizes of the input files, or at the model's fixed sizes."""
    model = observed.model
    if files:
        feeds = inputs.prepare(model, synthetic.read_or_generate(model, files))
        shapes = [feeds[info.name].array.shape for info in model.inputs]
        return _with_layers(file_report, observed, shapes, feeds)
    try:
        return _with_layers(file_report, observed, example_shapes(model.inputs), None)
    except _SyntheticInputError as error:
        remark = f"Give input files to see the layers. On made-up values, {error}"
        return replace(file_report, remark=remark)


def _trial_shapes(parsed: ParsedModel, infos: Sequence[TensorInfo]) -> Iterator[_Shapes]:
    """Yields guesses at the open input sizes.

    First all open sizes are large, then only the last of each input, and then they are as the file
    suggests.
    """
    yield (usual := example_shapes(infos))
    yield [
        (*(s if isinstance(s, int) else 1 for s in info.shape[:-1]), *shape[-1:])
        for info, shape in zip(infos, usual, strict=True)
    ]
    if suggested := parsed.default_shapes():
        yield suggested


def _with_layers(
    file_report: ModelReport,
    observed: ObservedModel,
    shapes: _Shapes,
    feeds: dict[str, inputs.Feed] | None,
) -> ModelReport:
    """Compiles the model for these shapes, and adds its layers to the report.

    The model is run, once, only if data decides its shapes, branches or loops.
    """
    model, remark = observed.model, None
    model.prepare(shapes)
    runs = Counter(observed.planned().keys())
    if observed.depends_on_data:
        if feeds is None:
            pairs = zip(model.inputs, shapes, strict=True)
            arrays = [synthetic.generate(replace(i, shape=tuple(s))).content for i, s in pairs]
            try:
                model.run(arrays)
            except (InputError, LimitError) as error:
                raise _SyntheticInputError(str(error)) from None
        else:
            model.run(inputs.arrays(feeds))
        events = (each for each in observed.profiler.events if each.phase is Phase.EXECUTE)
        runs = Counter(each.workload.guid for each in events if each.workload)
        data = "made-up values; input files may give others" if feeds is None else "these inputs"
        remark = f"Data decides its shapes, branches or loops. These layers are those for {data}."

    ran = [(each, runs[guid]) for guid, each in observed.planned().items() if runs[guid]]
    layers = list(_layers(observed, ran))
    weights = {value.constant: value.type.nbytes for each, _ in ran for value in each.weights}
    return replace(
        file_report,
        inputs=[*map(Tensor.of, model.inputs)],
        outputs=[*map(Tensor.of, model.outputs)],
        remark=remark,
        shapes={info.name: tuple(s) for info, s in zip(model.inputs, shapes, strict=True)},
        layers=layers,
        multiply_adds=sum(each.multiply_adds for each in layers),
        weight_bytes=int(sum(weights.values())),
        arenas=model.arenas,
    )


def _layers(
    observed: ObservedModel, ran: Sequence[tuple[PlannedLayer, int]]
) -> Iterator[LayerReport]:
    """Describes the layers that ran, each of which comes with how often it did."""
    wiring, producers = observed.wiring(), dict[Value, int]()

    def operand(layer: PlannedLayer, value: Value) -> Operand:
        origins = wiring.origins(value)
        origin = next((each for each in origins if each in producers), origins[0])
        # The importer makes a name unique by adding a suffix after a NUL.
        name = wiring.names.get(origin, origin.name.partition("\0")[0])
        return Operand(name, str(value.type.dtype), layer.shape_of(value), producers.get(origin))

    for number, (each, times) in enumerate(ran):
        layer = each.layer
        read = [operand(each, x) for x in dict.fromkeys(layer.inputs) if not x.constant]
        producers |= dict.fromkeys(layer.outputs, number)
        yield LayerReport(
            layer.name,
            layer.op.name,
            each.backend.name,
            each.reason,
            each.fused,
            each.is_view,
            times,
            times * each.multiply_adds,
            sum(map(each.nbytes_of, each.weights)),
            read,
            [operand(each, x) for x in each.outputs],
        )
