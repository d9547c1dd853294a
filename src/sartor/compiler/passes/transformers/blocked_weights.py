"""The rule that keeps weights in blocks packed, where a file dequantizes them before their use."""

from __future__ import annotations

import numpy as np

from sartor.ir import DType, Graph, Layer, Value, apply
from sartor.kernels.blocked.encoding import Encoding
from sartor.ops import (
    Binary,
    BinaryFunction,
    BlockedGather,
    BlockedMatMul,
    Cast,
    DequantizeBlocks,
    Gather,
    MatMul,
    Transpose,
)

_F16, _F32 = np.dtype(np.float16), np.dtype(np.float32)


def _packed_source(value: Value) -> tuple[Encoding, Value, bool] | None:
    """Finds the packed matrix that a constant was dequantized from, and says if it was turned."""
    is_transposed, dtypes = False, {value.type.dtype}
    while (layer := value.folded_from) and isinstance(layer.op, Cast | Transpose):
        is_transposed ^= layer.op == Transpose((1, 0))
        (value,) = layer.inputs
        dtypes.add(value.type.dtype)
    if layer is None or not isinstance(layer.op, DequantizeBlocks):
        return None
    encoding = layer.op.encoding
    is_exact = dtypes <= ({_F16, _F32} if encoding.is_half else {_F32})
    return (encoding, layer.inputs[0], is_transposed) if is_exact else None


def read_packed_blocks(graph: Graph, layer: Layer) -> Value | None:
    """Has a product or a lookup read weights in blocks, instead of their dequantized values."""
    if isinstance(layer.op, MatMul) and (found := _packed_source(layer.inputs[1])):
        (encoding, packed, is_transposed), (x, _, *bias) = found, layer.inputs
        if not is_transposed:
            return None
        result = apply(BlockedMatMul(encoding), _converted(x, _F32), packed)
        for each in bias:
            result = apply(Binary(BinaryFunction.ADD), result, _converted(each, _F32))
    elif isinstance(layer.op, Gather) and (found := _packed_source(layer.inputs[0])):
        encoding, packed, is_transposed = found
        if is_transposed or layer.op.axis != 0:
            return None
        result = apply(BlockedGather(encoding), packed, layer.inputs[1])
    else:
        return None
    return _converted(result, layer.output.type.dtype)


def _converted(x: Value, dtype: DType) -> Value:
    return x if x.type.dtype == dtype else apply(Cast(dtype), x)


RULES = (read_packed_blocks,)
