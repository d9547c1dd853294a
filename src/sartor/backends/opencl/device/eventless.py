"""Launches without events. PyOpenCL always asks for one, which adds a quarter to their cost."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from sartor.backends.opencl.device.discovery import pyopencl

SilentLaunch = tuple[Any, ...]  # the arguments of `clEnqueueNDRangeKernel`, but for the queue


@functools.cache
def silent_enqueue() -> Any:
    """The very function that PyOpenCL calls, or None where it cannot be told which that is.

    Linux binds it to a library that the whole process sees, and else to the one that it brings.
    """
    if sys.platform == "linux":
        for library in (None, pyopencl()._cl.__file__):
            with suppress(OSError, AttributeError):
                return ctypes.CDLL(library).clEnqueueNDRangeKernel
    return None


def silent_launch(
    kernel: Any, global_size: Sequence[int], local_size: Sequence[int]
) -> SilentLaunch:
    """It holds no reference to the kernel."""
    sizes = ((ctypes.c_size_t * len(each))(*each) for each in (global_size, local_size))
    return ctypes.c_void_p(kernel.int_ptr), len(global_size), None, *sizes, 0, None, None


def launch_silently(queue: Any, launches: Sequence[SilentLaunch]) -> int:
    """Stops at the first that fails, and gives the number of those before it."""
    enqueue, address = silent_enqueue(), ctypes.c_void_p(queue.int_ptr)
    for number, arguments in enumerate(launches):
        if enqueue(address, *arguments):
            return number
    return len(launches)
