"""Copies between tensors of any strides, and the test for whether two of them overlap."""

from __future__ import annotations

from collections.abc import Hashable
from types import SimpleNamespace

import numpy as np

from sartor.backends.handles import HOST, Context, Memory, TensorHandle
from sartor.backends.interface import Backend, Program
from sartor.ir import Array, Layer, TensorType, Value
from sartor.ops import Reshape

_MOST_WORK = 100_000  # candidates that NumPy may try; if that settles nothing, they overlap
_MOST_COPIES = 32  # kinds that a context keeps ready


def copy(backend: Backend, context: Context, source: TensorHandle, target: TensorHandle) -> None:
    """Within the back end's memory. On a device it is a generated kernel, and is only queued."""
    if backend.memory is HOST:
        context.array(target)[...] = context.array(source)
        return
    # Only slots take buffers with offsets, so the two go into slots for as long as this takes.
    buffers, first = context.buffers, len(context.buffers)
    programs: dict[Hashable, Program] = context.local(copy, dict)
    key = backend, first, source.dtype, source.layout, target.layout
    if key not in programs:
        if len(programs) >= _MOST_COPIES:
            programs.clear()
        layer = Layer(Reshape(source.shape), [Value(TensorType(source.shape, source.dtype))])
        workload = backend.workload(layer, [source.in_slot(first)], [target.in_slot(first + 1)])
        programs[key] = backend.link([workload])
    buffers += [context.buffer(source), context.buffer(target)]
    try:
        programs[key].run(context)
    finally:
        del buffers[first:]


def download(backend: Backend, context: Context, handle: TensorHandle) -> Array:
    """A new array with the tensor's contents."""
    if backend.memory is not HOST and not handle.layout.is_dense:
        source, handle = handle, backend.memory.dense(handle.shape, handle.dtype)
        copy(backend, context, source, handle)
    array = np.empty(handle.shape, handle.dtype)
    backend.memory.read(context, handle, array)
    return array


def upload(backend: Backend, context: Context, handle: TensorHandle, array: Array) -> None:
    """`array` is C-contiguous. No byte between the tensor's elements is touched."""
    if backend.memory is HOST or handle.layout.is_dense:
        backend.memory.write(context, handle, array)
        return
    dense = backend.memory.dense(handle.shape, handle.dtype)
    backend.memory.write(context, dense, array)
    copy(backend, context, dense, handle)


def overlap(memory: Memory, a: TensorHandle, b: TensorHandle) -> bool:
    """Whether they share a byte. Interleaved tensors, such as two sets of channels, do not."""
    first, second = memory.extent(a.buffer), memory.extent(b.buffer)
    assert first is not None and second is not None
    if first.space != second.space or not a.byte_range or not b.byte_range:
        return False
    apart = first.start - second.start
    if (
        a.byte_range.start + apart >= b.byte_range.stop
        or a.byte_range.stop + apart <= b.byte_range.start
    ):
        return False
    try:
        shadows = _shadow(a, first.start), _shadow(b, second.start)
        return bool(np.shares_memory(*shadows, max_work=_MOST_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _shadow(handle: TensorHandle, start: int) -> Array:
    """An array with the tensor's addresses, for NumPy to reason about. It must never be read."""
    interface = {
        "version": 3,
        "data": (1 + start + handle.byte_offset, True),  # NumPy refuses a null address
        "typestr": handle.dtype.str,
        "shape": handle.shape,
        "strides": tuple(step * handle.dtype.itemsize for step in handle.layout.strides),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def overlaps_itself(handle: TensorHandle) -> bool:
    """False if each axis steps over all of the finer ones, as in any slice or transpose."""
    axes = zip(handle.layout.strides, handle.shape, strict=True)
    spanned = 0
    for step, size in sorted((abs(step), size) for step, size in axes if size > 1):
        if step <= spanned:
            return 0 not in handle.shape
        spanned += step * (size - 1)
    return False
