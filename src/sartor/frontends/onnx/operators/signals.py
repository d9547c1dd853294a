"""Fourier transforms, and the matrix that turns their bins into mel bands."""

import numpy as np

from sartor.frontends.importer.compose.arithmetic import without_overflow
from sartor.frontends.importer.compose.operands import integer, iota, number, resolve_axis
from sartor.frontends.importer.compose.shapes import concatenate, gather, reshape, sliced, unsqueeze
from sartor.frontends.importer.compose.signals import crop_or_pad, fourier
from sartor.frontends.importer.nodes import TypeName
from sartor.frontends.onnx.operators.formulas import add, multiply, tabulated
from sartor.frontends.onnx.registry import operator
from sartor.ir import Array, Value
from sartor.ops.base import require


def _real_inverse(x: Value, axis: int, length: int) -> Value:
    """Inverts a one-sided spectrum. Each bin that stands for its mirror image too counts twice."""
    bins = crop_or_pad(x, axis, length // 2 + 1)
    mirrored = sliced(bins, {axis: slice(1, (length + 1) // 2)})
    parts = sliced(bins, {axis: slice(1)}), sliced(bins, {axis: slice((length + 1) // 2, None)})
    spectrum = concatenate([parts[0], multiply(mirrored, 2), parts[1]], axis)
    return sliced(fourier(crop_or_pad(spectrum, axis, length), axis, inverse=True), {-1: slice(1)})


@operator("DFT")
def dft_by_attribute(
    x: Value, length: Value | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Value:
    axis = resolve_axis(axis, x.type.rank)
    size = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    size = size if length is None else integer(length, "the length")
    if inverse and onesided:
        return without_overflow(lambda x: _real_inverse(x, axis, size), x)
    return fourier(crop_or_pad(x, axis, size), axis, inverse=bool(inverse), onesided=bool(onesided))


@operator("DFT", since=20)
def dft(
    x: Value,
    length: Value | None = None,
    axis: Value | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Value:
    along = -2 if axis is None else integer(axis, "the axis")
    return dft_by_attribute(x, length, axis=along, inverse=inverse, onesided=onesided)


@operator("STFT")
def stft(
    x: Value,
    step: Value,
    window: Value | None = None,
    length: Value | None = None,
    *,
    onesided: int = 1,
) -> Value:
    x = unsqueeze(x, [2]) if x.type.rank == 2 else x  # as PyTorch writes a real signal
    require(x.type.rank == 3, f"{x.type} is no batch of signals")
    size = x.shape[1] if window is None else window.type.size
    size = size if length is None else integer(length, "the frame length")
    hop = integer(step, "the frame step")
    require(hop > 0 and 0 < size <= x.shape[1], f"{x.type} has no frames of {size} every {hop}")
    shape = ((x.shape[1] - size) // hop + 1, size)
    frames = gather(x, add(multiply(iota(shape, 0), hop), iota(shape, 1)), 1)
    frames = frames if window is None else multiply(frames, reshape(window, (size, 1)))
    return fourier(frames, 2, onesided=bool(onesided))


def _mel_weights(bands: int, length: int, rate: int, low: float, high: float) -> Array:
    """Returns triangular filters with corners on whole bins, evenly spaced on the mel scale."""
    logs = np.linspace(np.log1p(low / 700), np.log1p(high / 700), bands + 2, endpoint=False)
    corners = (length + 1) * 700 * np.expm1(logs) // rate
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    bins = np.arange(length // 2 + 1)[:, None]
    slopes = np.where(bins < peak, (bins - left) / (peak - left), (right - bins) / (right - peak))
    return np.where(bins == peak, 1, np.maximum(slopes, 0))


@operator("MelWeightMatrix")
def mel_weight_matrix(
    bands: Value,
    length: Value,
    rate: Value,
    low: Value,
    high: Value,
    *,
    output_datatype: TypeName = "float32",
) -> Value:
    count, size, samples = (integer(each, "a size") for each in (bands, length, rate))
    edges = number(low, "the lower edge"), number(high, "the upper edge")
    require(min(count, size, samples) > 0, "the sizes and the rate must be positive")
    require(0 <= edges[0] <= edges[1], "the edges must be frequencies in rising order")
    shape, dtype = (size // 2 + 1, count), np.dtype(output_datatype)
    return tabulated(shape, dtype, _mel_weights, count, size, samples, *edges)
