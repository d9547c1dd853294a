"""The discrete Fourier transform."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from sartor.ir import Array, Op, TensorType
from sartor.ops.base import require, require_kind


@dataclass(frozen=True)
class Fourier(Op):
    """The discrete Fourier transform along the second-to-last axis.

    The last axis holds the real part and, if it has size 2, the imaginary part. The result has
    both.

    It has no kernel, so it runs on the `reference` back end only. Short forward transforms of
    float32 do not use it: `frontends/importer/compose/signals.py` turns them into a matrix product.
    """

    inverse: bool = False

    def infer(self, x: TensorType) -> TensorType:
        require_kind("f", x)
        require(x.rank >= 2 and x.shape[-1] in (1, 2), "the last axis must have size 1 or 2")
        require(x.shape[-2] > 0, "the signal is empty")
        return x.with_shape((*x.shape[:-1], 2))

    def reference(self, x: Array) -> Array:
        """Computes in the input's precision, since ONNX's expected results include its rounding."""
        signal = x[..., 0] + (x[..., 1] if x.shape[-1] == 2 else 0) * np.complex64(1j)
        result = np.fft.ifft(signal) if self.inverse else np.fft.fft(signal)
        return np.stack([result.real, result.imag], -1)
