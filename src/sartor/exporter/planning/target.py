"""`Target`: the machine that a library is for."""

from __future__ import annotations

import sys
from dataclasses import dataclass, replace

from sartor.backends.cpu import CpuBackend
from sartor.backends.cpu.targets import features
from sartor.backends.cpu.targets.architectures import ARCHITECTURES
from sartor.backends.cpu.targets.isa import Isa
from sartor.backends.interface import Options
from sartor.backends.steps.table import StepTable
from sartor.runtime.options import checked_options, warn_if_not_half
from sartor.support.errors import InputError
from sartor.support.limits import Limits, checked_limits

HOST = "host"
_USUAL_CORES = 4  # of a board


class CrossBackend(CpuBackend):
    """Compiles for a processor that runs Linux, and loads nothing into this process."""

    def __init__(self, options: Options, processor: features.Processor) -> None:
        super().__init__(options, processor)
        # Code for this very system keeps its triple, and so shares the disk cache with `load`.
        self.is_native = (sys.platform, features.host().architecture) == (
            "linux",
            processor.architecture,
        )
        if not self.is_native:
            self.isa = replace(self.isa, system=ARCHITECTURES[processor.architecture].linux)

    def runner(self, table: StepTable) -> None:
        return None


@dataclass(frozen=True)
class Target:
    name: str
    backend: CrossBackend
    limits: Limits

    @staticmethod
    def named(
        name: str, threads: int | None, precision: str, spin: bool, limits: Limits | None
    ) -> Target:
        """Checks the options of `export` that describe the machine."""
        if name == HOST and sys.platform != "linux":
            raise InputError("exported libraries are for Linux, so name a target other than host")
        processor = features.host() if name == HOST else features.named(name)
        options = checked_options(threads, precision=precision, spin=spin)
        planned = threads or (options.threads if name == HOST else _USUAL_CORES)
        backend = CrossBackend(replace(options, threads=int(planned)), processor)
        warn_if_not_half([backend])

        limits = checked_limits(limits)
        most = 2 ** (8 * ARCHITECTURES[processor.architecture].pointer_bytes - 1) - 1
        tensor, arena = min(limits.tensor_bytes, most), min(limits.arena_bytes, most)
        return Target(name, backend, replace(limits, tensor_bytes=tensor, arena_bytes=arena))

    @property
    def isa(self) -> Isa:
        return self.backend.isa

    @property
    def pointer_bytes(self) -> int:
        return ARCHITECTURES[self.isa.architecture].pointer_bytes
