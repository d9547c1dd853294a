"""Fourier transforms. A complex tensor has a last axis of size 2: the real and imaginary part."""

from __future__ import annotations

import numpy as np

from sartor import ops
from sartor.frontends.importer.compose.arithmetic import matmul, without_overflow
from sartor.frontends.importer.compose.operands import resolve_axis
from sartor.frontends.importer.compose.shapes import move_axis, pad, reshape, sliced
from sartor.ir import Array, Constant, TensorType, Value, apply
from sartor.ops.base import require

# Up to this length a forward transform becomes a matrix product, for which back ends have kernels.
_LONGEST_MATMUL = 2048


def _dft_matrix(length: int, parts: int, bins: int) -> Array:
    """Returns the DFT as a real matrix. `parts` is 1 for real samples and 2 for complex ones."""
    roots = np.exp(-2j * np.pi * np.arange(length) / length).round(15)
    terms = roots[np.outer(np.arange(length), np.arange(bins)) % length]
    terms = terms[:, None] * np.array([[1], [1j]])[:parts]
    return np.asarray(terms, np.complex64).view(np.float32).reshape(length * parts, bins * 2)


def crop_or_pad(x: Value, axis: int, length: int) -> Value:
    """Brings an axis to `length`, by cropping its end or by padding that with zeros."""
    axis = resolve_axis(axis, x.type.rank)
    require(length > 0, f"the length is {length}")
    if (missing := length - x.shape[axis]) > 0:
        return pad(x, [(0, missing if each == axis else 0) for each in range(x.type.rank)])
    return sliced(x, {axis: slice(length)}) if missing else x


def fourier(x: Value, axis: int, *, inverse: bool = False, onesided: bool = False) -> Value:
    """Computes the discrete Fourier transform along `axis`.

    `x` is real if its last axis has size 1. `onesided` keeps only the bins up to half the length.
    """
    axis = resolve_axis(axis, x.type.rank)
    require(axis < x.type.rank - 1, "the last axis holds the parts of complex numbers")

    def transform(x: Value) -> Value:
        ops.Fourier(inverse).infer(x.type)
        *outer, length, parts = x.shape
        bins = length // 2 + 1 if onesided else length
        if inverse or length > _LONGEST_MATMUL or x.type.dtype != np.float32:
            return sliced(apply(ops.Fourier(inverse), x), {-2: slice(bins)})
        length, parts, bins = map(int, (length, parts, bins))  # the matrix is for one length
        basis = Value(
            TensorType((length * parts, bins * 2), x.type.dtype),
            constant=Constant.derived(_dft_matrix, length, parts, bins),
        )
        return reshape(matmul(reshape(x, (*outer, length * parts)), basis), (*outer, bins, 2))

    return move_axis(without_overflow(transform, move_axis(x, axis, -2)), -2, axis)
