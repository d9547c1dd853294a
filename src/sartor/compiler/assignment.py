"""Assigns each layer to a back end, and inserts the copies between their kinds of memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast

from sartor.backends.handles import HOST, Context, Memory, TensorHandle
from sartor.backends.interface import Backend, BackendWorkload, Program
from sartor.ir import Array, Graph, Layer, Layout, Op, SymDim, TensorType, Value
from sartor.ir.substitution import substituted, symbols_in
from sartor.ir.symbolic import hint, value_of
from sartor.support.errors import UnsupportedError

_MOST_LAYERS_TO_MOVE = 8
# The cost of one wait for a device, and of copying one byte. The unit is the time that the host
# takes for one element or multiply-add.
_WORK_OF_A_WAIT, _WORK_OF_A_BYTE = 100_000, 1


@dataclass(frozen=True)
class BackendChoice:
    """The back end that runs a layer."""

    backend: Backend
    reason: str | None = None  # why the back ends preferred to it declined


class NoBackendError(UnsupportedError):
    """None of the listed back ends supports some of the graph's layers."""

    problems: Sequence[str] = ()  # each names an operator, and why the back ends declined it


def assign(graph: Graph, backends: Sequence[Backend]) -> dict[Layer, BackendChoice]:
    """Gives each layer to the first back end that supports it.

    A few cheap layers on a device, with host layers all around them, are then moved to the host,
    since the copies would take longer than they do.
    """
    choices = {}
    unsupported: dict[str, list[Layer]] = {}
    for layer in (each for each in graph.layers() if each not in graph.control):
        objections: list[str] = []
        for backend in backends:
            if (objection := objection_of(backend, layer)) is None:
                choices[layer] = BackendChoice(backend, "; ".join(objections) or None)
                break
            objections.append(f"{backend.name}: {objection}")
        else:
            unsupported.setdefault(f"{layer.op.name} ({'; '.join(objections)})", []).append(layer)
    if unsupported:
        lines = [
            f"  {problem}, in {layers[0].name!r}"
            + f" and {len(layers) - 1} more" * (len(layers) > 1)
            for problem, layers in unsupported.items()
        ]
        advice = 'No listed back end runs these layers; add "reference" to the list:'
        error = NoBackendError("\n".join([advice, *lines]))
        error.problems = list(unsupported)
        raise error
    if any(each.backend.memory is HOST for each in choices.values()):
        ends = {*graph.inputs, *graph.outputs.values()}
        for island in _device_islands(choices):
            if all(ends.isdisjoint((*layer.inputs, *layer.outputs)) for layer in island):
                choices |= _moved_to_host(island, choices, backends)
    return choices


def objection_of(backend: Backend, layer: Layer) -> str | None:
    """A back end that takes only concrete sizes is asked about the examples."""
    types = [each.type for each in layer.inputs]
    if backend.takes_symbols or not symbols_in(layer.op, types):
        return backend.objection(layer)
    pairs = zip(substituted(types, {}), layer.inputs, strict=True)
    inputs = [Value(type, each.name, each.constant) for type, each in pairs]
    return backend.objection(Layer(substituted(layer.op, {}), inputs, layer.name))


def _device_islands(choices: dict[Layer, BackendChoice]) -> Iterator[list[Layer]]:
    """Yields each connected group of layers that were assigned to a device."""
    left = {layer: None for layer, each in choices.items() if each.backend.memory is not HOST}
    for first in list(left):
        if first in left:
            del left[first]
            island = [first]
            for layer in island:
                for each in (*_producers(layer), *_consumers(layer)):
                    if each in left:
                        del left[each]
                        island.append(each)
            yield island


def _producers(layer: Layer) -> list[Layer]:
    return [value.producer for value in layer.inputs if value.producer is not None]


def _consumers(layer: Layer) -> list[Layer]:
    return [user for value in layer.outputs for user in value.uses]


def _moved_to_host(
    island: list[Layer], choices: dict[Layer, BackendChoice], backends: Sequence[Backend]
) -> dict[Layer, BackendChoice]:
    """Returns host back ends for an island that is not worth its copies, or else an empty dict."""
    from sartor.ops.mac_counts import mac_counts_of  # which a warm start does without

    if len(island) > _MOST_LAYERS_TO_MOVE:
        return {}
    entering = {x for layer in island for x in layer.inputs if x.producer not in (None, *island)}
    leaving = {x for layer in island for x in layer.outputs if {*x.uses} - {*island}}
    work = sum(each.count for layer in island for each in mac_counts_of(layer))
    work += sum(value.type.size for layer in island for value in layer.outputs)
    copied = sum(value.type.nbytes for value in entering | leaving)
    if hint(work) > _WORK_OF_A_WAIT + hint(copied) * _WORK_OF_A_BYTE:
        return {}
    moved = {}
    for layer in island:
        device, reason = choices[layer].backend, choices[layer].reason
        later = backends[backends.index(device) + 1 :]
        hosts = (
            each for each in later if each.memory is HOST and objection_of(each, layer) is None
        )
        if (host := next(hosts, None)) is None:
            return {}
        why = f"{device.name}: the copies to and from the device would cost more than it saves"
        moved[layer] = BackendChoice(host, "; ".join(filter(None, [reason, why])))
    return moved


@dataclass(frozen=True)
class Transfer(Op):
    """An operator that copies a tensor from host memory to a device's, or back."""

    source: Memory
    target: Memory

    @property
    def device(self) -> Memory:
        return self.target if self.source is HOST else self.source

    def infer(self, x: TensorType) -> TensorType:
        return x

    def reference(self, x: Array) -> Array:
        return x


class TransferWorkload(BackendWorkload):
    op: Transfer

    def run(self, context: Context) -> None:
        TransferProgram([self]).run(context)


class TransferProgram(Program):
    """Runs consecutive transfers, with one wait for all the tensors that a device sends back."""

    is_native = True

    def __init__(self, workloads: Sequence[BackendWorkload]) -> None:
        super().__init__(workloads)
        self._transfers = [
            (cast(Transfer, x.op), cast(TensorHandle, x.inputs[0]), x.outputs[0]) for x in workloads
        ]
        self.symbols = tuple(symbols_in([(x.layout, y.layout) for _, x, y in self._transfers]))
        # The symbols' values in the latest run, and the transfers at those sizes.
        self._latest = (None if self.symbols else list[int | None]()), self._transfers

    def run(self, context: Context) -> None:
        sizes, (known, transfers) = [*map(context.sizes.get, self.symbols)], self._latest
        if sizes != known:
            values = dict(context.sizes)
            transfers = [(op, _at(x, values), _at(y, values)) for op, x, y in self._transfers]
            self._latest = sizes, transfers
        reads: list[tuple[TensorHandle, Array]] = []
        for (op, source, target), following in zip(transfers, (*transfers[1:], None), strict=True):
            on_host = source if op.source is HOST else target
            # The host's slot is empty when the caller passed an array on the device. Then there is
            # nothing to copy.
            if context.buffer(on_host) is not None:
                if op.source is HOST:
                    op.target.send(context, target, context.array(source))
                else:
                    reads.append((source, context.array(target)))
            if reads and (following is None or following[0] != op):
                op.source.read_all(context, reads)
                reads = []


def _at(handle: TensorHandle, values: dict[SymDim, int]) -> TensorHandle:
    """Works out a handle's sizes, as `substituted` would in several times as long."""
    layout = handle.layout
    shape, strides = (
        [value_of(x, values) for x in part] for part in (layout.shape, layout.strides)
    )
    layout = Layout(tuple(shape), tuple(strides), value_of(layout.offset, values))
    return TensorHandle(handle.buffer, handle.dtype, layout)


def insert_transfers(
    graph: Graph, choices: dict[Layer, BackendChoice], io_memory: Memory
) -> dict[Value, Memory]:
    """Adds a `Transfer` wherever a layer reads a tensor that lies in another kind of memory.

    A tensor is copied at most once to each kind. The graph's inputs and outputs lie in `io_memory`.
    Returns the kind of memory in which each tensor lies.
    """
    memory_of: dict[Value, Memory] = dict.fromkeys(graph.inputs, io_memory)
    copies: dict[tuple[Value, Memory], Value] = {}

    def copy_in(value: Value, memory: Memory) -> Value:
        if memory_of[value] is memory:
            return value
        if (value, memory) not in copies:
            source = value if memory is HOST else copy_in(value, HOST)
            copy = Layer(Transfer(memory_of[source], memory), [source], value.name).output
            copies[value, memory], memory_of[copy] = copy, memory
        return copies[value, memory]

    for layer in graph.layers():
        memory = HOST if layer in graph.control else choices[layer].backend.memory
        for slot, value in enumerate(layer.inputs):
            if value.constant is None and memory_of[value] is not memory:
                graph.set_input(layer, slot, copy_in(value, memory))
        memory_of.update(dict.fromkeys(layer.outputs, memory))
    for name, value in graph.outputs.items():
        graph.set_output(name, copy_in(value, io_memory))
    return memory_of
