"""Turns functions into machine code, keeps that in the disk cache, and loads it."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import llvmlite.binding as llvm

from sartor.backends.cpu.runner.abi import Function
from sartor.backends.cpu.targets.isa import Isa
from sartor.support import cache, forks
from sartor.support.cores import usable_cores

FUNCTIONS_A_HELPER = 4  # starting a process takes as long as compiling one or two
MOST_HELPERS = 4  # one thread prints no faster than these compile


class Code:
    """One function as an object file. Its key names it there, and in the disk cache."""

    address: int  # once it has been through `load`
    library: Library | None = None

    def __init__(self, key: str, image: bytes) -> None:
        self.key, self.image = key, image

    def __reduce__(self) -> Any:
        return _shared, (self.key, self.image)


_known: weakref.WeakValueDictionary[str, Code] = weakref.WeakValueDictionary()

# llvmlite takes this lock for each call, its finalizers' included.
_llvm: Any = getattr(getattr(llvm.ffi.lib, "_lock", None), "_lock", None) or forks.lock()
forks.wait_for(_llvm)


def _shared(key: str, image: bytes) -> Code:
    return _known.setdefault(key, Code(key, image))


@functools.cache
def toolchain() -> tuple[object, ...]:
    """What machine code depends on, beside its source and its instruction set."""
    return llvm.llvm_version_info, llvm.get_process_triple()


def key_of(description: str, isa: Isa) -> str:
    return cache.key("kernel", description, isa, toolchain())


def _target(isa: Isa) -> tuple[str, str, str]:
    return isa.architecture, isa.processor, ",".join(f"+{x}" for x in (*isa.needs, *isa.tuning))


def assembly(functions: Sequence[Function], isa: Isa) -> str:
    """For any instruction set, on any machine."""
    from sartor.backends.cpu.llvm.codegen import translate
    from sartor.backends.cpu.llvm.printer import print_module

    return str(translate(print_module(functions, isa), _target(isa), "emit_assembly"))


def compiled(writers: Mapping[str, Callable[[], Function]], isa: Isa) -> dict[str, Code]:
    """The code for each key. A function is written only if neither memory nor disk has it."""
    store, found = cache.current(), {}
    for key in writers:
        if (code := _known.get(key)) is not None:
            found[key] = code
        elif (image := store.read(key)) is not None:
            found[key] = _shared(key, bytes(image))
    if new := [key for key in writers if key not in found]:
        functions = (replace(writers[key](), name=_symbol(key)) for key in new)
        for key, translated in zip(new, _translated(functions, len(new), isa), strict=True):
            store.write(key, [translated])
            found[key] = _shared(key, translated)
    return found


def _translated(functions: Iterable[Function], count: int, isa: Isa) -> list[bytes]:
    from sartor.backends.cpu.llvm.codegen import translate_all
    from sartor.backends.cpu.llvm.printer import print_module  # a warm start does without these

    helpers = min(count // FUNCTIONS_A_HELPER, MOST_HELPERS, usable_cores())
    texts = (print_module([each], isa) for each in functions)
    return translate_all(texts, _target(isa), helpers if helpers > 1 else 0)


def _symbol(key: str) -> str:
    return key.replace("-", "_")


def load(codes: Iterable[Code]) -> None:
    """Those that have no address yet go into one library."""
    with _llvm:
        if new := [code for code in dict.fromkeys(codes) if code.library is None]:
            library = Library(new)
            for code in new:
                code.address, code.library = library.address(code), library


class Library:
    """Functions in executable memory, which is freed with this object."""

    def __init__(self, codes: Sequence[Code]) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        builder = llvm.JITLibraryBuilder()
        for code in codes:
            builder.add_object_img(code.image).export_symbol(_symbol(code.key))
        # JITLink puts a function and its constants in one mapping, and calls outside symbols
        # through stubs. The default linker maps them apart, and aborts the process when a large
        # array lies between them. llvmlite has no JITLink on Windows.
        linker = llvm.create_lljit_compiler(use_jit_link=sys.platform != "win32")
        # Each library has its own JIT, because closing one library of a shared JIT leaks. The
        # tracker keeps the JIT alive.
        self._tracker = builder.link(linker, "kernels")

    def address(self, code: Code) -> int:
        return int(self._tracker[_symbol(code.key)])
