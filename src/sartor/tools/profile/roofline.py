"""Measures a device's roofline: its peak rate of multiply-adds and its memory bandwidth."""

from __future__ import annotations

import importlib

import numpy as np

from sartor.backends import start
from sartor.backends.handles import Context
from sartor.backends.interface import Backend
from sartor.backends.peaks import Arithmetic
from sartor.ir import Layer, TensorType, Value
from sartor.ir.symbolic import new_symbol
from sartor.ops import Clamp

_PEAKS = {"cpu": "sartor.backends.cpu.peak", "opencl": "sartor.backends.opencl.peak"}
_LEAST_BYTES, _MOST_BYTES = 2**14, 2**27  # from within the first cache to beyond the last
_COPIES = 8
_FLOAT = np.dtype(np.float32)


class Roofline:
    """The peak rates of one back end's device. Each is measured when it is first asked for."""

    def __init__(self, backend: Backend) -> None:
        self._backend = start(backend.name, backend.options)  # not the model's own instance
        self.peaks: dict[Arithmetic, float] = {}
        self.bandwidths: dict[int, float] = {}  # by the bytes read and written

    @staticmethod
    def supports(backend: Backend) -> bool:
        return backend.name in _PEAKS

    def peak(self, arithmetic: Arithmetic) -> float:
        """Returns the most multiply-adds a second that the device does in this number type."""
        if arithmetic not in self.peaks:
            module = importlib.import_module(_PEAKS[self._backend.name])
            self.peaks[arithmetic] = module.measure(self._backend, arithmetic)
        return self.peaks[arithmetic]

    def bandwidth(self, nbytes: int) -> float:
        """Returns the bytes a second that a copy of about this size reads and writes.

        The size decides which cache holds the data, as it does for a layer.
        """
        size = min(max(1 << max(nbytes - 1, 0).bit_length(), _LEAST_BYTES), _MOST_BYTES)
        if size not in self.bandwidths:
            self.bandwidths[size] = size / self._copy_seconds(size // 2)
        return self.bandwidths[size]

    def _copy_seconds(self, nbytes: int) -> float:
        """Times the fastest of several copies. The size is symbolic, so one kernel serves all."""
        backend, context = self._backend, Context()
        kind = TensorType((new_symbol(0, nbytes // _FLOAT.itemsize),), _FLOAT)
        source, target = (backend.memory.dense(kind.shape, _FLOAT) for _ in range(2))
        backend.memory.write(context, source, np.ones(kind.shape, _FLOAT))
        copy = backend.workload(Layer(Clamp(), [Value(kind)], "copy"), [source], [target])
        backend.link([copy])
        timings = backend.program([copy] * _COPIES).timed(context)
        return max(min(each.device_ns or each.duration_ns for each in timings), 1) / 1e9
