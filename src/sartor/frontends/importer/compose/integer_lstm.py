"""LSTMs on 8-bit values with a 16-bit cell, in the arithmetic of LiteRT's reference kernels.

Those work out the ratios of scales in float32, and the last bit shows in the results.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import numpy.typing as npt

from sartor import ops
from sartor.frontends.importer.compose import fixed_point_activations as activations
from sartor.frontends.importer.compose.arithmetic import cast, with_number
from sartor.frontends.importer.compose.operands import scalar
from sartor.frontends.importer.compose.recurrent import (
    Cell,
    Function,
    LstmWeights,
    add,
    by_gate,
    subtract,
)
from sartor.frontends.importer.compose.shapes import concatenate, transpose_matrices
from sartor.frontends.importer.multipliers import rescaling
from sartor.ir import DType, Quantization, TensorType, Value, apply
from sartor.ops.base import require
from sartor.ops.quantized.fixed_point import HIGHEST
from sartor.support.errors import UnsupportedError

INT8, UINT8, INT16, INT32 = map(np.dtype, ("int8", "uint8", "int16", "int32"))
GATE_SCALE = 2.0**-12  # of what a gate's curve takes
_ROOMY = (-(2**30), 2**30)  # leaves room in int32 to add an int16


def scale_and_zero_point(type: TensorType, dtype: DType, what: str) -> tuple[np.float32, int]:
    """The scale and the zero point of a tensor that must have one of each."""
    if type.dtype != dtype:
        raise UnsupportedError(f"{what} must be {dtype}, not {type.dtype}")
    quantization = type.quantization
    require(quantization is not None, f"{what} must be quantized")
    assert quantization is not None
    if quantization.axis is not None:
        raise UnsupportedError(f"{what} must have one scale, not one for each channel")
    return np.float32(quantization.scale[0]), quantization.zero_point[0]


def raw_integers(x: Value) -> Value:
    return apply(ops.Relabel(None), x)


def rescaled(x: Value, ratios: npt.ArrayLike, dtype: DType = INT32, zero_point: int = 0) -> Value:
    """By one ratio, or by one for each index of the last axis."""
    limits = np.iinfo(dtype)
    bounds = _ROOMY if dtype == INT32 else (limits.min, limits.max)
    axis = x.type.rank - 1 if np.size(ratios) > 1 else None
    op = replace(rescaling(ratios), dtype=dtype, bounds=bounds, zero_point=zero_point, axis=axis)
    return apply(op, x)


def _times(a: Value, b: Value) -> Value:
    return apply(ops.CentredProduct((0, 0)), a, b)


def _scaled_product(a: Value, b: Value, multiplier: int, shift: int) -> Value:
    return apply(ops.Requantize((multiplier,), (shift,), INT32, _ROOMY), _times(a, b))


def _limited(x: Value, bounds: tuple[int, int] = (-(2**15), 2**15 - 1)) -> Value:
    return cast(apply(ops.Clamp(*bounds), x), INT16)


def _clip_bounds(clip: float, scale: np.float32, dtype: DType) -> tuple[int, int]:
    limits = np.iinfo(dtype)
    require(not math.isnan(clip), "a clip is not a number")
    with np.errstate(over="ignore"):
        steps = int(np.clip(np.float32(clip) / scale, 0, limits.max))
    return (-steps, steps) if steps else (limits.min, limits.max)


def _biases(biases: Sequence[Value]) -> list[Value]:
    require(all(each.type.dtype == INT32 for each in biases), "the biases must be int32")
    return [concatenate(list(map(raw_integers, biases)), 0)] if biases else []


def quantized_linear(
    matrices: Sequence[Value],
    source: tuple[np.float32, int],
    scales: Sequence[np.float32],
    biases: Sequence[Value] = (),
) -> Callable[..., Value]:
    """Side by side, each on its own scale. The function also takes a type and a zero point."""
    require(all(each.type.rank == 2 for each in matrices), "weights must have rank 2")
    own = [scale_and_zero_point(each.type, INT8, "the weights")[0] for each in matrices]
    with np.errstate(all="ignore"):  # an infinite ratio saturates
        ratios = np.repeat(np.array(own) * source[0] / np.array(scales), matrices[0].shape[0])
    weights = transpose_matrices(concatenate(list(map(raw_integers, matrices)), 0))
    operands = [weights, *_biases(biases)]
    return lambda x, *target: rescaled(apply(ops.MatMul(source[1]), x, *operands), ratios, *target)


@dataclass(frozen=True)
class IntegerLstm:
    """On int8 values and weights. Each product is rescaled and saturated on its own."""

    weights: LstmWeights
    hidden: TensorType
    cell: TensorType
    unprojected: Quantization  # of the hidden state before any projection
    norm_scales: Mapping[str, float]  # of each gate before its layer norm
    clips: tuple[float, float]  # of the cell's state and of the projection

    def prepared(self, x: Value) -> tuple[Cell, Value]:
        """The cell and the drive."""
        weights = self.weights
        scales = [self._gate_scale(name) for name in weights.gates]
        biases = [] if weights.gains else list(weights.biases.values())
        source, hidden = (
            scale_and_zero_point(x.type, INT8, "the input"),
            scale_and_zero_point(self.hidden, INT8, "the state"),
        )
        drive = quantized_linear(list(weights.inputs.values()), source, scales, biases)(x, INT16)
        recurrent = quantized_linear(list(weights.recurrent.values()), hidden, scales)

        def cell(drive: Value, hidden: Value, state: Value) -> list[Value]:
            sums = _limited(add(recurrent(hidden), cast(drive, INT32)))
            return self._step(by_gate(weights.gates, sums), state)

        return cell, drive

    def _gate_scale(self, name: str) -> np.float32:
        return np.float32(self.norm_scales[name] if self.weights.gains else GATE_SCALE)

    @property
    def _cell_exponent(self) -> int:
        exponent = math.log2(scale_and_zero_point(self.cell, INT16, "the cell's state")[0])
        fits = abs(exponent - round(exponent)) < 1e-3 and -15 <= round(exponent) <= -9
        require(fits, "the scale of the cell's state must be a power of 2, from 2**-15 to 2**-9")
        return round(exponent)

    def _opened(self, name: str, x: Value, state: Value) -> Value:
        weights = self.weights
        if peephole := weights.peepholes.get(name):
            scale = float(scale_and_zero_point(peephole.type, INT16, "the peepholes")[0])
            ratio = np.float32(2.0**self._cell_exponent * scale / float(self._gate_scale(name)))
            x = _limited(add(rescaled(_times(peephole, state), ratio), cast(x, INT32)))
        if gain := weights.gains.get(name):
            gain_scale, _ = scale_and_zero_point(gain.type, INT16, "the layer norm's weights")
            norm = ops.WordLayerNorm(int(np.clip(10000 * gain_scale, 1, 2**30)))
            x = rescaled(apply(norm, x, gain, weights.biases[name]), gain_scale / GATE_SCALE, INT16)
        return activations.tanh(x) if name == "c" else activations.sigmoid(x)

    def _step(self, sums: Mapping[str, Value], state: Value) -> list[Value]:
        require(state.shape == sums["c"].shape, f"the weights do not fit a cell of {state.type}")
        exponent = self._cell_exponent
        gates = {name: self._opened(name, sums[name], state) for name in "ifc" if name in sums}
        takes = gates.get("i") or subtract(scalar(activations.ONE, INT16), gates["f"])
        # The highest multiplier leaves these products as they are, so only the shift rounds.
        kept = _scaled_product(gates["f"], state, HIGHEST, 31 + 15)
        taken = _scaled_product(takes, gates["c"], HIGHEST, 31 + 30 + exponent)
        cell_scale, _ = scale_and_zero_point(self.cell, INT16, "the cell's state")
        state = _limited(add(kept, taken), _clip_bounds(self.clips[0], cell_scale, INT16))
        shown = _times(self._opened("o", sums["o"], state), activations.tanh(state, 15 + exponent))
        return [self._output(shown), state]

    def _output(self, shown: Value) -> Value:
        scale, zero_point = np.float32(self.unprojected.scale[0]), self.unprojected.zero_point[0]
        ratio, projection = np.float32(2.0**-30 / float(scale)), self.weights.projection
        if projection is None:
            return rescaled(shown, ratio, INT8, zero_point)
        # LiteRT stores these values about the opposite zero point.
        stored = rescaled(shown, ratio, INT8, -zero_point)
        if zero_point == -128:
            stored = with_number(ops.BinaryFunction.SUB, cast(stored, INT16), 128)
        source = (scale, 0 if zero_point == -128 else -zero_point)
        target, offset = scale_and_zero_point(self.hidden, INT8, "the state")
        biases = [bias] if (bias := self.weights.projection_bias) else []
        projected = quantized_linear([projection], source, [target], biases)(stored, INT8, offset)
        return apply(ops.Clamp(*_clip_bounds(self.clips[1], target, INT8)), projected)


def uint8_gate_sums(weights: Value, bias: Value) -> Function:
    """From the input and the hidden state, side by side as uint8, to the gates' sums."""
    ratio = scale_and_zero_point(bias.type, INT32, "the bias")[0] / GATE_SCALE
    zero_point = scale_and_zero_point(weights.type, UINT8, "the weights")[1]
    centred = with_number(ops.BinaryFunction.SUB, cast(weights, INT16), zero_point)
    operands = transpose_matrices(centred), raw_integers(bias)
    whole = rescaling(ratio)
    places = max(whole.shifts[0] - 31, 0)

    def sums(x: Value) -> Value:
        """Ties go up in the second rounding too."""
        first = replace(whole, shifts=(whole.shifts[0] - places,))
        total = apply(first, apply(ops.MatMul(128), x, *operands))
        nudged = with_number(ops.BinaryFunction.ADD, total, 2**places // 2)
        return _limited(with_number(ops.BinaryFunction.SHIFT_RIGHT, nudged, places))

    return sums


def uint8_lstm(
    gates: str, x: Value, sums_of: Function, hidden: TensorType, cell: TensorType
) -> tuple[Cell, Value]:
    """The cell and the drive on uint8 values, for a function from `byte_sums`."""
    for type, what in ((x.type, "the input"), (hidden, "the state")):
        require(
            scale_and_zero_point(type, UINT8, what)[1] == 128,
            f"{what} must have a zero point of 128",
        )
    scale = scale_and_zero_point(cell, INT16, "the cell's state")[0]
    require(abs(scale * 2**11 - 1) < 1e-3, "the cell's state must have a scale of 2**-11")

    def step(x: Value, hidden: Value, state: Value) -> list[Value]:
        sums = by_gate(gates, sums_of(concatenate([x, hidden], 1)))
        takes, keeps, shows = (activations.sigmoid(sums[name]) for name in "ifo")
        # Each product is rounded to 15 bits, and then to its own scale.
        taken = _scaled_product(takes, activations.tanh(sums["c"]), 2**16, 31 + 4)
        state = _limited(add(_scaled_product(keeps, state, 2**16, 31), taken))
        shown = _times(shows, activations.tanh(state, factor=2))
        return [apply(ops.Requantize((2**16,), (31 + 8,), UINT8, (0, 255), 128), shown), state]

    return step, raw_integers(x)
