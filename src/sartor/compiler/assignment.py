"""Which back end runs each layer, and the copies that this calls for."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast

from sartor.backends.handles import HOST, Context, Memory, TensorHandle
from sartor.backends.interface import Backend, BackendWorkload, Program
from sartor.ir import Array, Graph, Layer, Op, TensorType, Value
from sartor.ops.mac_counts import mac_counts_of
from sartor.support.errors import UnsupportedError

_FEW_LAYERS = 8
# The elements or multiply-adds that a host computes while it waits for a device, or copies a byte.
_WORK_OF_A_WAIT, _WORK_OF_A_BYTE = 100_000, 1


@dataclass(frozen=True)
class Choice:
    backend: Backend
    reason: str | None = None  # why the back ends preferred to it declined


class NoBackendError(UnsupportedError):
    problems: Sequence[str] = ()  # each an operator, and why the back ends declined it


def assign(graph: Graph, backends: Sequence[Backend]) -> dict[Layer, Choice]:
    """Gives each layer to the first back end that supports it, unless copies outweigh it."""
    choices = {}
    homeless: dict[str, list[Layer]] = {}
    for layer in graph.layers():
        objections: list[str] = []
        for backend in backends:
            if (objection := backend.objection(layer)) is None:
                choices[layer] = Choice(backend, "; ".join(objections) or None)
                break
            objections.append(f"{backend.name}: {objection}")
        else:
            homeless.setdefault(f"{layer.op.name} ({'; '.join(objections)})", []).append(layer)
    if homeless:
        lines = [
            f"  {problem}, in {layers[0].name!r}"
            + f" and {len(layers) - 1} more" * (len(layers) > 1)
            for problem, layers in homeless.items()
        ]
        advice = 'No listed back end runs these layers; add "reference" to the list:'
        error = NoBackendError("\n".join([advice, *lines]))
        error.problems = list(homeless)
        raise error
    if any(each.backend.memory is HOST for each in choices.values()):
        ends = {*graph.inputs, *graph.outputs.values()}
        for island in _islands(choices):
            if all(ends.isdisjoint((*layer.inputs, *layer.outputs)) for layer in island):
                choices |= _on_the_host(island, choices, backends)
    return choices


def _islands(choices: dict[Layer, Choice]) -> Iterator[list[Layer]]:
    """The sets of connected layers on a device."""
    left = {layer: None for layer, each in choices.items() if each.backend.memory is not HOST}
    for first in list(left):
        if first in left:
            del left[first]
            island = [first]
            for layer in island:
                for each in (*_producers(layer), *_readers(layer)):
                    if each in left:
                        del left[each]
                        island.append(each)
            yield island


def _producers(layer: Layer) -> list[Layer]:
    return [value.producer for value in layer.inputs if value.producer is not None]


def _readers(layer: Layer) -> list[Layer]:
    return [user for value in layer.outputs for user in value.uses]


def _on_the_host(
    island: list[Layer], choices: dict[Layer, Choice], backends: Sequence[Backend]
) -> dict[Layer, Choice]:
    """New choices for a few cheap layers between two that fell back. Others stay where they are."""
    if len(island) > _FEW_LAYERS:
        return {}
    taken = {x for layer in island for x in layer.inputs if x.producer not in (None, *island)}
    given = {x for layer in island for x in layer.outputs if {*x.uses} - {*island}}
    work = sum(each.count for layer in island for each in mac_counts_of(layer))
    work += sum(value.type.size for layer in island for value in layer.outputs)
    copied = sum(value.type.nbytes for value in taken | given)
    if work > _WORK_OF_A_WAIT + copied * _WORK_OF_A_BYTE:
        return {}
    moved = {}
    for layer in island:
        device, reason = choices[layer].backend, choices[layer].reason
        later = backends[backends.index(device) + 1 :]
        hosts = (each for each in later if each.memory is HOST and each.objection(layer) is None)
        if (host := next(hosts, None)) is None:
            return {}
        why = f"{device.name}: the copies to and from the device would cost more than it saves"
        moved[layer] = Choice(host, "; ".join(filter(None, [reason, why])))
    return moved


@dataclass(frozen=True)
class Transfer(Op):
    """Carries a tensor between host memory and another kind."""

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
        _transfer([self], context)


class TransferProgram(Program):
    """It waits for a device once, however many tensors come back from there."""

    def run(self, context: Context) -> None:
        _transfer(cast(Sequence[TransferWorkload], self.workloads), context)


def _transfer(workloads: Sequence[TransferWorkload], context: Context) -> None:
    reads: list[tuple[TensorHandle, Array]] = []
    for each, following in zip(workloads, (*workloads[1:], None), strict=True):
        (source,), (target,), op = each.inputs, each.outputs, each.op
        assert source is not None
        on_host = source if op.source is HOST else target
        # Without a buffer on the host, the tensor on the device is a caller's own.
        if context.buffer(on_host) is not None:
            if op.source is HOST:
                op.target.send(context, target, context.array(source))
            else:
                reads.append((source, context.array(target)))
        if reads and (following is None or following.op != op):
            op.source.read_all(context, reads)
            reads = []


def insert_transfers(
    graph: Graph, choices: dict[Layer, Choice], ends: Memory
) -> dict[Value, Memory]:
    """Copies each tensor once to each other kind of memory that needs it. Says where all lie.

    The inputs and outputs lie in `ends`.
    """
    homes: dict[Value, Memory] = dict.fromkeys(graph.inputs, ends)
    copies: dict[tuple[Value, Memory], Value] = {}

    def brought(value: Value, memory: Memory) -> Value:
        if homes[value] is memory:
            return value
        if (value, memory) not in copies:
            source = value if memory is HOST else brought(value, HOST)
            copy = Layer(Transfer(homes[source], memory), [source], value.name).output
            copies[value, memory], homes[copy] = copy, memory
        return copies[value, memory]

    for layer in graph.layers():
        memory = choices[layer].backend.memory
        for slot, value in enumerate(layer.inputs):
            if value.constant is None and homes[value] is not memory:
                graph.set_input(layer, slot, brought(value, memory))
        homes.update(dict.fromkeys(layer.outputs, memory))
    for name, value in graph.outputs.items():
        graph.set_output(name, brought(value, ends))
    return homes
