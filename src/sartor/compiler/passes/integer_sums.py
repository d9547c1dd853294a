"""Convolutions and matrix products of dequantized tensors, as sums of their integers."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from sartor.compiler.passes.matching import contents, is_fixed
from sartor.compiler.passes.rearranging import with_rank
from sartor.ir import Array, Constant, DType, Graph, Layer, TensorType, Value, apply
from sartor.ir.constant import SMALL
from sartor.ops import Binary, BinaryFunction, Cast, Dequantize, MatMul, Reshape, Transpose
from sartor.ops.core.reductions import value_range
from sartor.ops.nn.linear import Convolution

_INT8, _INT16 = np.dtype(np.int8), np.dtype(np.int16)
_MOST_SUM = 2**31 - 1


def parameter(array: Array) -> Value:
    """A constant known by its contents at any length, so that all specialisations share it."""
    recipe = Constant.derived(_from_bytes, array.tobytes(), array.dtype, array.shape)
    known = recipe if array.size > SMALL else Constant.of(np.asarray(array))
    return Value(TensorType(array.shape, array.dtype), constant=known)


def _from_bytes(data: bytes, dtype: DType, shape: tuple[int, ...]) -> Array:
    return np.frombuffer(data, dtype).reshape(shape)


def centred(x: Value, zero_point: Value) -> Value:
    """Integers less their zero point: int8 where the zero point shows that they fit, else int16."""
    numbers = set(contents(zero_point).flat) if is_fixed(zero_point) else None
    if numbers == {0} and x.type.dtype in (_INT8, _INT16):
        return x
    wide = apply(Binary(BinaryFunction.SUB), *(apply(Cast(_INT16), v) for v in (x, zero_point)))
    return apply(Cast(_INT8), wide) if numbers == {128} and x.type.dtype == np.uint8 else wide


@dataclass(frozen=True)
class Stored:
    """The integers that a float32 tensor is dequantized from, with parameters that broadcast."""

    integers: Value
    scale: Array
    zero_point: Array

    @staticmethod
    def of(value: Value) -> Stored | None:
        layer = value.producer or value.folded_from
        if layer is None or not isinstance(layer.op, Dequantize) or value.type.dtype != np.float32:
            return None
        integers, *parameters = layer.inputs
        if not all(map(is_fixed, parameters)) or integers.shape != value.shape:
            return None
        scale, zero_point = map(contents, parameters)
        return Stored(integers, scale, zero_point) if is_scale(scale) else None

    @property
    def is_per_tensor(self) -> bool:
        return self.scale.size == self.zero_point.size == 1

    def real(self, integers: Value) -> Value:
        """Other integers, of any rank if it is per tensor, dequantized alike."""
        parameters = (self.scale, self.zero_point)
        shaped = (each.reshape(()) if each.size == 1 else each for each in parameters)
        return apply(Dequantize(), integers, *map(parameter, shaped))

    def largest(self) -> int:
        """How far an integer can be from its zero point."""
        lowest, highest = value_range(self.integers.type.dtype)
        return int(max(highest - int(self.zero_point.min()), int(self.zero_point.max()) - lowest))


def is_scale(scale: Array) -> bool:
    """Whether these are so moderate that no product or quotient of a few is 0 or infinite."""
    return bool(scale.size and np.all((scale >= 2.0**-40) & (scale <= 2.0**40)))


def _stored_weights(value: Value) -> Stored | None:
    """Sees through the rearranging that an importer has folded into a constant."""
    layer = value.folded_from
    if layer is None or not isinstance(layer.op, Transpose | Reshape):
        return Stored.of(value)
    if (stored := _stored_weights(layer.inputs[0])) is None:
        return None
    integers, parameters = apply(layer.op, stored.integers), (stored.scale, stored.zero_point)
    if stored.is_per_tensor:
        return Stored(integers, *(each.reshape(()) for each in parameters))
    if isinstance(layer.op, Reshape):
        return None
    ranked = (each.reshape(with_rank(each.shape, value.type.rank)) for each in parameters)
    return Stored(integers, *(each.transpose(layer.op.permutation) for each in ranked))


def _fits_kernels(stored: Stored) -> bool:
    dtype = stored.integers.type.dtype
    return dtype.itemsize == 1 or (dtype == _INT16 and not stored.zero_point.any())


def _whole_bias(bias: Value, scale: Array, room: int) -> Value | None:
    """The bias in units of the sums, if that loses no more than float32 has lost already."""
    if not is_fixed(bias):
        return None
    units = contents(bias).astype(np.float64) / scale
    whole = np.rint(units)
    fits = np.all(np.abs(whole) <= room) and np.allclose(whole, units, rtol=2.0**-22, atol=0)
    return parameter(whole.astype(np.int32)) if fits else None


def sum_integers(graph: Graph, layer: Layer) -> Value | None:
    """The source has one scale, and the weights at most one for each output channel.

    It declines if any integers of these types could overflow the sums.
    """
    op = layer.op
    if not isinstance(op, Convolution | MatMul) or (x := Stored.of(layer.inputs[0])) is None:
        return None
    _, real_weights, *bias = layer.inputs
    weights, shape = _stored_weights(real_weights), real_weights.shape
    if weights is None or not x.is_per_tensor or not all(map(_fits_kernels, (x, weights))):
        return None
    terms = math.prod(shape[:-1]) if isinstance(op, Convolution) else shape[-2]
    room = _MOST_SUM - int(terms) * x.largest() * weights.largest()
    if room < 0 or set(weights.scale.shape[:-1]) - {1}:
        return None
    scale = x.scale.reshape(()) * weights.scale.reshape(-1 if weights.scale.size > 1 else ())
    whole = _whole_bias(bias[0], scale, room) if bias else None
    operands = [x.integers, centred(weights.integers, parameter(weights.zero_point))]
    op = replace(op, zero_point=x.zero_point.item())
    sums = apply(op, *operands, *([whole] if whole else []), name=layer.name)
    result = Stored(sums, scale, np.zeros((), np.int32)).real(sums)
    return apply(Binary(BinaryFunction.ADD), result, *bias) if bias and not whole else result
