"""Describes one row of a program's step table, before its pointers have addresses."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass
from typing import Any

from sartor.backends.cpu.kernels import Kernel
from sartor.backends.cpu.runner.abi import ARRAY_DATA, InContext
from sartor.backends.cpu.runner.row_flow import RowFlow
from sartor.backends.handles import Band, Slot
from sartor.ir import Array

_pointer_at = ctypes.c_size_t.from_address


def address_of(array: Array) -> int:
    """Returns `array.ctypes.data`, which itself takes longer than a small model's kernels."""
    return _pointer_at(id(array) + ARRAY_DATA).value


@dataclass(frozen=True)
class Step:
    """One call of a kernel, with its arguments, its range of units and its number of threads."""

    layer: str
    kernel: Kernel
    pointers: tuple[tuple[Any, int], ...]  # each a slot, band or buffer, and an offset in bytes
    sizes: tuple[int, ...]
    units: int
    threads: int
    scratch_bytes: int
    first_unit: int = 0
    flow: RowFlow | None = None

    def arguments(self, bands: dict[Band, int]) -> list[int]:
        """Returns the kernel's ARGUMENTS. `bands` gives each band's offset in the scratch."""
        words = []
        for buffer, offset in self.pointers:
            if isinstance(buffer, Slot):
                words += [InContext.SLOTS + buffer.number, offset]
            elif isinstance(buffer, Band):
                words += [InContext.SCRATCH, bands[buffer] + offset]
            else:
                words += [InContext.NULL, address_of(buffer) + offset]
        return [*words, *self.sizes]
