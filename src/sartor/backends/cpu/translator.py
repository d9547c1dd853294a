"""Turns LLVM IR into machine code, in this process or in helper processes.

llvmlite has one lock for all its calls, so only processes compile side by side. A helper runs this
file as a script, which is why it imports nothing of Sartor's.
"""

from __future__ import annotations

import contextlib
import functools
import marshal
import os
import subprocess
import sys
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

Target = tuple[str, str, str]  # the architecture, the processor and its features

_compiling = threading.Lock()  # a target machine serves one module at a time


@functools.cache
def _machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    architecture, processor, features = target
    _, system = llvm.get_process_triple().split("-", 1)
    kind = llvm.Target.from_triple(f"{architecture}-{system}")
    return kind.create_target_machine(processor, features, 2, reloc="pic", codemodel="small")


def translate(text: str, target: Target, emit: str = "emit_object") -> Any:
    # A context of its own, because the global one keeps some of every module.
    with _compiling, llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        machine = _machine(target)
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        return getattr(machine, emit)(module)


def translate_all(texts: Iterable[str], target: Target, helpers: int) -> list[bytes]:
    """Helpers work while `texts` are still being written. What one fails to do is done here."""
    is_python = Path(sys.executable or "").name.startswith("python") and Path(__file__).is_file()
    if not helpers or not is_python or getattr(sys, "frozen", False):
        return [translate(text, target) for text in texts]
    started: dict[int, subprocess.Popen[bytes]] = {}

    def ask(text: str) -> bytes:
        try:
            if (helper := started.get(threading.get_ident())) is None:
                helper = started[threading.get_ident()] = _start_helper()
            assert helper.stdin and helper.stdout
            _send((text, target), helper.stdin)
            return bytes(marshal.load(helper.stdout))
        except (OSError, EOFError, TypeError, ValueError):
            return bytes(translate(text, target))

    threads = ThreadPoolExecutor(helpers)
    try:
        return list(threads.map(ask, texts))
    finally:
        threads.shutdown(cancel_futures=True)
        for helper in started.values():
            with contextlib.suppress(OSError), helper:
                helper.kill()


def _start_helper() -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", "-S", __file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env={**os.environ, "PYTHONPATH": str(Path(llvm.__file__).parents[2])},
        start_new_session=True,  # Ctrl-C is for the parent, which then ends its helpers
    )


def _send(message: Any, pipe: Any) -> None:
    pipe.write(marshal.dumps(message))
    pipe.flush()


if __name__ == "__main__":
    with contextlib.suppress(EOFError):
        while True:
            _send(translate(*marshal.load(sys.stdin.buffer)), sys.stdout.buffer)
