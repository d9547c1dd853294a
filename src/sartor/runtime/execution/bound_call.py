"""Repeats a run on like arrays with as little Python as can be, which tiny models notice."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from itertools import starmap
from typing import Any

import numpy as np

from sartor.backends.steps.machine import ARRAY_DATA, pointer_at
from sartor.backends.steps.table import Opcode, Register, StepTable, slot_register
from sartor.runtime.execution.arena_pool import ArenaPool
from sartor.runtime.execution.loaded import LoadedExecutable
from sartor.runtime.execution.working_memory import WorkingMemory

BoundCall = Callable[[Any], dict[str, Any] | None]

_facts_of = operator.attrgetter("__class__", "dtype", "shape", "flags.num")


def unbound(inputs: Any) -> None:
    return None


def _first_with_effect(table: StepTable) -> int:
    """Returns the first instruction that does more than work out and check a run's sizes."""
    effects = Opcode.KERNEL, Opcode.MOVE, Opcode.JUMP, Opcode.LOAD, Opcode.SWAP, Opcode.HOST
    return int((table.code[:, :1] == (*effects, Opcode.END)).any(1).argmax())


def _continue_on_device(
    loaded: LoadedExecutable, memory: WorkingMemory, arrays: list[Any], at: int
) -> bool:
    """Goes on from a program that queues work on a device. Returns whether it got to the end."""
    machine, context, programs = memory.bound_machine, memory.context, loaded.programs
    registers, end = machine.registers, len(loaded.table.code) - 1
    context.buffers = machine.buffers_by_slot()
    context.buffers[: len(arrays)] = arrays
    context.sizes = {symbol: registers[x] for symbol, x in loaded.executable.symbols.items()}
    try:
        while at in programs or (at < 0 and not registers[Register.FAILED]):
            if at >= 0:
                programs[at].run(context)
                at += 1
            if at not in programs:
                at = machine.interpret(at)
    except MemoryError:
        pass
    finally:
        if at != end:
            for each in loaded.memories.values():
                each.finish_quietly(context)
        context.buffers = []
    return at == end


def bound_call(
    loaded: LoadedExecutable,
    pool: ArenaPool,
    names: tuple[Sequence[str], Sequence[str]],
    example: tuple[Sequence[Any], Sequence[Any]],
    token: object,
) -> BoundCall:
    """Binds a run whose sizes follow from its inputs' shapes, and whose kernels are generated.

    A working memory whose `bound_to` is `token` still has that run's sizes and buffers, so only the
    addresses of the arrays change. In any other case the call returns None, and the general way
    takes over. So it does on a failure, unless a device has reported that.
    """
    (inputs, outputs), expected = names, [*map(_facts_of, example[0])]
    types, empty = [(each.shape, each.dtype) for each in example[1]], np.empty
    first_place, width = slot_register(0), slot_register(1) - slot_register(0)
    start = _first_with_effect(loaded.table)
    idle, end, failed = pool.idle, len(loaded.table.code) - 1, int(Register.FAILED)
    only = outputs[0] if len(outputs) == 1 else None
    threaded = loaded.runner if loaded.table.most_threads > 1 else None

    def run(given: Any) -> dict[str, Any] | None:
        kind = type(given)
        if kind is dict:
            arrays = [*map(given.get, inputs)] if len(given) == len(inputs) else []
        else:
            arrays = [*given] if kind is list else [given]
        try:
            if [*map(_facts_of, arrays)] != expected:
                return None
            results = [*starmap(empty, types)]
            memory = idle.pop()
        except (AttributeError, IndexError, MemoryError):
            return None
        try:
            if memory.bound_to is not token:
                return None
            machine = memory.bound_machine
            registers, place = machine.registers, first_place
            for array in arrays + results:
                registers[place] = pointer_at(id(array) + ARRAY_DATA).value  # `address_of`, inlined
                place += width
            if threaded is not None:
                threaded.start_workers()
            at = machine.interpret(start)
            while at != end:
                if at >= 0 or registers[failed]:
                    if at in loaded.programs and _continue_on_device(
                        loaded, memory, arrays + results, at
                    ):
                        break
                    return None
                at = machine.interpret(at)
        finally:
            idle.append(memory)
            if pool.is_contended:
                pool.hand_over()
        return dict(zip(outputs, results, strict=True)) if only is None else {only: results[0]}

    return run
