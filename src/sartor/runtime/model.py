"""Loading a model and running it."""

from __future__ import annotations

import os
import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace

from sartor.backends import start
from sartor.backends.contract import Backend, Options
from sartor.backends.handles import HOST, Context, Memory
from sartor.frontends import parse
from sartor.frontends.network import Network
from sartor.frontends.parsed import ParsedModel
from sartor.ir import Array, Shape, TensorInfo
from sartor.runtime import signature
from sartor.runtime.arena import Arena
from sartor.runtime.signature import Inputs, Shapes
from sartor.runtime.specialisation import Placement, Specialisation
from sartor.support.cores import usable_cores
from sartor.support.errors import InputError, ModelError

DEFAULT_BACKENDS = ("cpu", "reference")
MOST_SPECIALISATIONS = 256  # beyond these, the one that was made first is dropped


def load(
    source: str | os.PathLike[str] | bytes | Network | ParsedModel,
    *,
    backends: Sequence[str] | None = None,
    threads: int | None = None,
    device: str | int | None = None,
    shapes: Shapes | None = None,
    outputs: Sequence[str] | None = None,
) -> Model:
    """Reads a TFLite or ONNX model, or a `Network`, and compiles it if its input shapes are fixed.

    `backends` are in order of preference. `threads` defaults to the cores that the process may
    use. `device` picks an OpenCL device by name or index. `shapes` overrides the file's input
    shapes, and `outputs` names the tensors to return in place of the file's outputs.
    """
    names = DEFAULT_BACKENDS if backends is None else _listed(backends, "backends")
    if threads is not None and (not isinstance(threads, int) or threads < 1):
        raise InputError(f"threads must be a whole number of 1 or more, not {threads!r}")
    if isinstance(source, Network):
        source = source._recording(needs_outputs=outputs is None)
    parsed = source if isinstance(source, ParsedModel) else parse(source)
    options = Options(threads or usable_cores(), device)
    return Model(
        parsed,
        [start(name, options) for name in names],
        shapes or {},
        None if outputs is None else _listed(outputs, "outputs"),
    )


def _listed(names: Sequence[str], what: str) -> list[str]:
    listed = [names] if isinstance(names, str) else list(dict.fromkeys(names))
    if not listed:
        raise InputError(f"{what} must name at least one")
    return listed


class _WorkingMemory:
    """What one inference at a time needs. Its arenas grow to fit the largest shapes seen."""

    def __init__(self, memories: Sequence[Memory]) -> None:
        self.context = Context()
        self._memories = memories
        self._sizes = [-1] * len(memories)
        self._arenas: list[object] = [None] * len(memories)
        self._fitted: Sequence[Arena] = ()

    def arenas(self, planned: Sequence[Arena]) -> list[object]:
        if planned is not self._fitted:
            for number, (memory, arena) in enumerate(zip(self._memories, planned, strict=True)):
                if arena.nbytes > self._sizes[number]:
                    self._arenas[number] = memory.allocate(arena.nbytes)
                    self._sizes[number] = arena.nbytes
            self._fitted = planned
        return self._arenas


class Model:
    """A loaded model, made by `load`. Its methods are safe to call from several threads."""

    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]

    def __init__(
        self,
        parsed: ParsedModel,
        backends: Sequence[Backend],
        shapes: Shapes,
        outputs: Sequence[str] | None,
    ) -> None:
        overrides = signature.shapes_by_name(parsed.inputs, shapes)
        self.inputs = tuple(
            replace(info, shape=overrides.get(info.name, info.shape)) for info in parsed.inputs
        )
        self._names = list(outputs or dict.fromkeys(info.name for info in parsed.outputs))
        self._parsed: ParsedModel | None = parsed
        is_open = any(signature.is_open(info) for info in self.inputs)
        self._callers_shapes = is_open or self.inputs != parsed.inputs
        self._backends = backends
        self._memories = list(dict.fromkeys([HOST, *(backend.memory for backend in backends)]))
        self._specialisations: OrderedDict[tuple[Shape, ...], Specialisation] = OrderedDict()
        self._specialising = threading.Lock()
        self._latest: Specialisation | None = None
        self._idle: list[_WorkingMemory] = []

        if is_open:
            self.outputs = signature.infer_outputs(parsed, self.inputs, self._names)
            return
        self.prepare({})
        assert self._latest is not None
        self.outputs = tuple(
            TensorInfo(name, each.shape, each.dtype, each.quantization)
            for name, each in self._latest.output_types.items()
        )
        self._parsed = None  # no other shapes can come, so the file's copy of the weights may go

    @property
    def placement(self) -> tuple[Placement, ...]:
        """Where each layer runs, for the latest shapes. Empty until there have been any."""
        return () if self._latest is None else self._latest.placement

    @property
    def arenas(self) -> tuple[Arena, ...]:
        """The working memory of one inference at the latest shapes, for each kind of memory."""
        return () if self._latest is None else self._latest.arenas

    def prepare(self, shapes: Shapes) -> None:
        """Compiles for these input shapes now. Inputs of fixed shape may be left out."""
        given = {info.name: info.shape for info in self.inputs}
        given |= signature.shapes_by_name(self.inputs, shapes)
        self._specialise(tuple(given.values()))  # type: ignore[arg-type]

    def run(self, inputs: Inputs) -> dict[str, Array]:
        """One inference, on a dict by name, a list in order, or one array. Returns new arrays."""
        arrays = signature.checked_arrays(self.inputs, inputs)
        shapes = tuple([array.shape for array in arrays])
        ready = self._latest = self._specialisations.get(shapes) or self._specialise(shapes)
        try:
            memory = self._idle.pop()
        except IndexError:
            memory = _WorkingMemory(self._memories)
        try:
            results = ready.run(memory.context, memory.arenas(ready.arenas), arrays)
        finally:
            self._idle.append(memory)
        return dict(zip(self._names, results, strict=True))

    def reset_state(self) -> None:
        """Drops all that lasts from one run to the next, so the next run is as the first."""
        self._idle.clear()

    def _specialise(self, shapes: tuple[Shape, ...]) -> Specialisation:
        opened = signature.opened(self.inputs, shapes)
        with self._specialising:
            if shapes not in self._specialisations:
                assert self._parsed is not None
                try:
                    graph = self._parsed.build(opened, self._names)
                except ModelError as error:
                    if not self._callers_shapes:
                        raise
                    given = " and ".join(str(list(shape)) for shape in shapes)
                    raise InputError(f"the model does not take shape {given}: {error}") from None
                made = Specialisation(graph, self._backends, self._memories)
                self._specialisations[shapes] = made
                if len(self._specialisations) > MOST_SPECIALISATIONS:
                    self._specialisations.popitem(last=False)
            self._latest = self._specialisations[shapes]
            return self._latest
