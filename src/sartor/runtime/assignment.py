"""Which back end runs each layer, and the copies that this calls for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from sartor.backends.contract import Backend, BackendWorkload
from sartor.backends.handles import HOST, Context, Memory
from sartor.ir import Array, Graph, Layer, Op, TensorType, Value
from sartor.support.errors import UnsupportedError


@dataclass(frozen=True)
class Choice:
    backend: Backend
    reason: str | None = None  # why the back ends preferred to it declined


class NoBackendError(UnsupportedError):
    problems: Sequence[str] = ()  # each an operator, and why the back ends declined it


def assign(graph: Graph, backends: Sequence[Backend]) -> dict[Layer, Choice]:
    """Gives each layer to the first back end that supports it."""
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
    return choices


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
        (source,), (target,) = self.inputs, self.outputs
        assert source is not None
        on_host = source if self.op.source is HOST else target
        # Without a buffer on the host, the tensor on the device is a caller's own.
        if 0 in source.shape or context.buffer(on_host) is None:
            return
        if self.op.source is HOST:
            self.op.target.write(context, target, context.array(source))
        else:
            self.op.source.read(context, source, context.array(target))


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
