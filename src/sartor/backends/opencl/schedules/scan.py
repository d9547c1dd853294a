"""The schedule for `Scan`, the primitive behind running sums, scatters and NonZero."""

from __future__ import annotations

from dataclasses import dataclass

from sartor.backends.opencl.codegen.grid import GroupBuilder, Kernel, work_item_index
from sartor.backends.opencl.device.traits import Traits
from sartor.backends.opencl.schedules.candidates import Candidates, KernelProblem
from sartor.backends.scanning import write_scan
from sartor.kernels.primitives import Scan


def scan_candidates(scan: Scan) -> Candidates:
    schedules = [ScanSchedule(scan)]
    return Candidates(ScanProblem(), lambda _: schedules, lambda: schedules)


@dataclass(frozen=True)
class ScanProblem(KernelProblem):
    """There is only one schedule, so there is nothing to tune."""

    def choices(self, traits: Traits) -> list[str]:
        return ["in order"]

    def cost(self, choice: str, traits: Traits) -> float:
        return 1


@dataclass(frozen=True)
class ScanSchedule:
    """Each work-item takes all the steps for one index of the unordered axes."""

    scan: Scan

    def kernel(self) -> Kernel:
        b = GroupBuilder()
        at, items = work_item_index(b, self.scan.sizes_that(False))
        write_scan(b, self.scan, at)
        return Kernel("scan", b.body, items)
