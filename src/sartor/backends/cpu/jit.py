"""Turns functions into machine code, and loads it."""

from __future__ import annotations

import functools
import threading
from collections.abc import Sequence
from typing import Any

import llvmlite.binding as llvm

from sartor.backends.cpu.abi import Function
from sartor.backends.cpu.isa import Isa
from sartor.backends.cpu.printer import print_module

_compiling = threading.Lock()  # a target machine serves one module at a time


@functools.cache
def _machine(isa: Isa) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    _, system = llvm.get_process_triple().split("-", 1)
    target = llvm.Target.from_triple(f"{isa.architecture}-{system}")
    features = ",".join(f"+{each}" for each in (*isa.needs, *isa.tuning))
    return target.create_target_machine(isa.processor, features, 2, reloc="pic", codemodel="small")


def _translate(functions: Sequence[Function], isa: Isa, emit: str) -> Any:
    text = print_module(functions, isa)
    # A context of its own, because the global one keeps some of every module.
    with _compiling, llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        machine = _machine(isa)
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        return getattr(machine, emit)(module)


def assembly(functions: Sequence[Function], isa: Isa) -> str:
    """For any instruction set, on any machine."""
    return str(_translate(functions, isa, "emit_assembly"))


class Library:
    """Functions in executable memory, which is freed with this object."""

    def __init__(self, functions: Sequence[Function], isa: Isa) -> None:
        builder = llvm.JITLibraryBuilder().add_object_img(_translate(functions, isa, "emit_object"))
        for function in functions:
            builder.export_symbol(function.name)
        # Its own JIT, because closing one library of a shared JIT leaks. The tracker holds it.
        self._tracker = builder.link(llvm.create_lljit_compiler(), "kernels")

    def address(self, name: str) -> int:
        return int(self._tracker[name])
