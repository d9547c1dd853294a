"""The properties of a device that the choice of kernels depends on."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from sartor.backends.opencl.device.discovery import Device, pyopencl

# A small GPU may run no more work-items than this in a group, whatever limit it reports.
SAFE_GROUP = 64
_LARGEST_GROUP = 512
_MOST_LOCAL_BYTES = 47 << 10  # NVIDIA's driver takes a few of its 48 KiB for itself


def power_of_two(most: int) -> int:
    """Returns the largest power of two up to `most`. All work-group sizes are powers of two."""
    return 1 << most.bit_length() - 1


class Family(Enum):
    """The kinds of device that call for different kernels."""

    PROCESSOR = "processor"  # work-items are iterations of a loop, so cooperation gains nothing
    MOBILE = "mobile"  # its local memory is no faster than the rest
    DESKTOP = "desktop"  # a GPU with its own memory, and fast local memory


@dataclass(frozen=True)
class Traits:
    family: Family
    units: int  # compute units
    group_limit: int  # the largest work-group for kernels whose work-items cooperate
    local_bytes: int  # the local memory that one work-group may use

    @staticmethod
    def of(device: Device) -> Traits:
        native = device.native
        has_own_local = native.local_mem_type == pyopencl().device_local_mem_type.LOCAL
        if device.kind == "cpu":
            family = Family.PROCESSOR
        else:
            family = Family.DESKTOP if has_own_local and not device.is_unified else Family.MOBILE
        wanted = _LARGEST_GROUP if family is Family.DESKTOP else SAFE_GROUP
        limit = min(wanted, native.max_work_group_size, native.max_work_item_sizes[0])
        local_bytes = min(native.local_mem_size, _MOST_LOCAL_BYTES)
        return Traits(family, device.compute_units, power_of_two(limit), local_bytes)

    @property
    def is_gpu(self) -> bool:
        return self.family is not Family.PROCESSOR

    @property
    def usual_group(self) -> int:
        """The work-group size for kernels that can run in groups of any size."""
        return min(128 if self.family is Family.DESKTOP else SAFE_GROUP, self.group_limit)
