"""Finds which cores this process may really use, and which of them are the fast ones."""

import contextlib
import ctypes
import math
import os
import sys
from collections.abc import Collection, Iterator
from pathlib import Path

# A fast core has at least this share of the fastest one's capacity. Little cores have about 0.4,
# and middle ones 0.8.
FAST_SHARE = 0.6


def allowed_cores() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def usable_cores() -> int:
    """Returns the default thread count: the fast cores, within a container's CPU quota."""
    count = len(fast_cores(allowed_cores()))
    if sys.platform == "darwin":
        count = sysctl(ctypes.CDLL(None), "hw.perflevel0.logicalcpu") or count
    return min(count, most_threads())


def most_threads() -> int:
    """Returns how many threads can run at once, counting slow cores, within the CPU quota."""
    return min([len(allowed_cores()), *cpu_quotas(Path("/sys/fs/cgroup"), _own_cgroup())])


def fast_cores(cores: Collection[int], root: Path = Path("/sys/devices/system/cpu")) -> set[int]:
    """Returns these cores, less any that Linux rates as much slower than the fastest."""
    try:
        rated = {core: int((root / f"cpu{core}/cpu_capacity").read_text()) for core in cores}
    except (OSError, ValueError):
        return set(cores)
    return {core for core in cores if rated[core] >= FAST_SHARE * max(rated.values())}


def pin_thread(cores: Collection[int]) -> None:
    """Keeps this thread on these cores, where the system allows that."""
    if hasattr(os, "sched_setaffinity"):
        with contextlib.suppress(OSError):  # they have gone offline, or left the process's set
            os.sched_setaffinity(0, cores)


def sysctl(libc: ctypes.CDLL, name: str) -> int:
    """Returns one of macOS's integer settings, or 0 if there is none of this name."""
    value, size = ctypes.c_int(0), ctypes.c_size_t(ctypes.sizeof(ctypes.c_int))
    places = ctypes.byref(value), ctypes.byref(size)
    return 0 if libc.sysctlbyname(name.encode(), *places, None, ctypes.c_size_t(0)) else value.value


def cpu_quotas(root: Path, group: Path) -> Iterator[int]:
    """Yields the CPU quota of `group` and of each cgroup above it, to the nearest core.

    A spinning thread uses up the quota too, so a small fraction of a core is not worth a thread.
    """
    for folder in (group, *group.parents):
        version_2 = [root / folder / "cpu.max"]
        version_1 = [root / "cpu" / folder / f"cpu.cfs_{name}_us" for name in ("quota", "period")]
        for files in (version_2, version_1):
            try:
                quota, period = (int(word) for file in files for word in file.read_text().split())
            except (OSError, ValueError):  # no such group, or its quota is "max"
                continue
            if quota > 0:
                yield max(math.floor(quota / period + 0.5), 1)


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
