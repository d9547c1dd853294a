"""Launches kernels without events, by calling the OpenCL library directly.

PyOpenCL always asks for an event, which adds a quarter to the cost of a launch.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from sartor.backends.opencl.device.discovery import pyopencl

EventlessLaunch = tuple[Any, ...]  # the arguments of `clEnqueueNDRangeKernel`, but for the queue


@functools.cache
def eventless_enqueue() -> Any:
    """Returns the `clEnqueueNDRangeKernel` that PyOpenCL calls, or None if that is uncertain.

    Linux binds it to a library that is loaded globally if there is one, and otherwise to the one
    that PyOpenCL brings.
    """
    if sys.platform == "linux":
        for library in (None, pyopencl()._cl.__file__):
            with suppress(OSError, AttributeError):
                return ctypes.CDLL(library).clEnqueueNDRangeKernel
    return None


def eventless_launch(
    kernel: Any, global_size: Sequence[int], local_size: Sequence[int]
) -> EventlessLaunch:
    """Prepares a launch's arguments. The caller must keep the kernel alive."""
    sizes = ((ctypes.c_size_t * len(each))(*each) for each in (global_size, local_size))
    return ctypes.c_void_p(kernel.int_ptr), len(global_size), None, *sizes, 0, None, None


def resize_eventless(launch: EventlessLaunch, global_size: Sequence[int]) -> None:
    """Changes a prepared launch's number of work-items."""
    launch[3][:] = global_size


def enqueue_eventless(queue: Any, launches: Sequence[EventlessLaunch]) -> int:
    """Queues launches until one fails, and returns how many succeeded."""
    enqueue, address = eventless_enqueue(), ctypes.c_void_p(queue.int_ptr)
    for number, arguments in enumerate(launches):
        if enqueue(address, *arguments):
            return number
    return len(launches)
