"""How many cores this process may really use."""

import math
import os
from collections.abc import Iterator
from pathlib import Path


def usable_cores() -> int:
    """The cores in the affinity mask, or fewer where a container has a CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([cores or 1, *cpu_quotas(Path("/sys/fs/cgroup"), _own_cgroup())])


def cpu_quotas(root: Path, group: Path) -> Iterator[int]:
    """The quota, in whole cores, of each control group from `group` up that has one."""
    for folder in (group, *group.parents):
        version_2 = [root / folder / "cpu.max"]
        version_1 = [root / "cpu" / folder / f"cpu.cfs_{name}_us" for name in ("quota", "period")]
        for files in (version_2, version_1):
            try:
                quota, period = (int(word) for file in files for word in file.read_text().split())
            except (OSError, ValueError):  # no such group, or its quota is "max"
                continue
            if quota > 0:
                yield math.ceil(quota / period)


def _own_cgroup() -> Path:
    try:
        lines = Path("/proc/self/cgroup").read_text().splitlines()
    except OSError:
        return Path()
    groups = {
        controller: path
        for _, controllers, path in (line.split(":", 2) for line in lines)
        for controller in controllers.split(",")
    }
    return Path(groups.get("cpu", groups.get("", "")).lstrip("/"))
