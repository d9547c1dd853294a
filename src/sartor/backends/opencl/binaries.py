"""Builds OpenCL programs, from the disk cache's binaries where it has them."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from sartor.backends.opencl.devices import pyopencl, reporting
from sartor.backends.opencl.memory import DeviceMemory
from sartor.backends.opencl.printer import preamble
from sartor.support import cache
from sartor.support.cores import usable_cores

_building = threading.Lock()  # it guards the process's warning filters while they are changed


@dataclass(frozen=True)
class Built:
    native: Any
    key: str | None  # to keep its binary under, unless that is where it came from


class Builds:
    def __init__(self, memory: DeviceMemory, caches: bool) -> None:
        self._memory, self._store = memory, cache.current() if caches else cache.Cache(None)
        features, flags = memory.device.native.single_fp_config, pyopencl().device_fp_config
        self._preamble = preamble(has_fma=bool(features & flags.FMA))
        self._options = ["-cl-std=CL1.2", "-w"]
        if features & flags.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            self._options.append("-cl-fp32-correctly-rounded-divide-sqrt")

    def programs(self, texts: Sequence[str]) -> list[Built]:
        cl = pyopencl()
        with _building, reporting("build a kernel"), warnings.catch_warnings():
            warnings.simplefilter("ignore", cl.CompilerWarning)  # some drivers always say something
            if len(texts) == 1:
                return [self._program(*texts)]
            pool = ThreadPoolExecutor(usable_cores())
            try:
                try:
                    built = pool.map(self._program, texts)
                except RuntimeError:  # no executor takes work once the main thread has ended
                    built = map(self._program, texts)
                return list(built)
            finally:
                pool.shutdown(cancel_futures=True)

    def keep(self, built: Built) -> None:
        """For after its kernels have been launched, which adds to some drivers' binaries."""
        if built.key is None:
            return
        cl = pyopencl()
        with suppress(cl.Error):  # a driver need not give binaries
            devices = built.native.get_info(cl.program_info.DEVICES)
            binaries = built.native.get_info(cl.program_info.BINARIES)
            if binary := binaries[devices.index(self._memory.device.native)]:
                self._store.write(built.key, [binary])

    def _program(self, text: str) -> Built:
        cl, context, device = pyopencl(), self._memory.native, self._memory.device
        text, key = self._preamble + text, None
        if self._store.folder is not None:
            key = cache.key("opencl", text, self._options, device.identity)
            if (binary := self._store.read(key)) is not None:
                with suppress(cl.Error):  # a driver may refuse what it once gave
                    program = cl.Program(context, [device.native], [bytes(binary)])
                    return Built(program.build(self._options, [device.native]), None)
        program = cl.Program(context, text)
        return Built(program.build(self._options, [device.native], cache_dir=False), key)
