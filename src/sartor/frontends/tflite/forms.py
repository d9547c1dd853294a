"""Makes a node of each operator, in the form that its tensors call for, such as quantized."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sartor.frontends.importer.nodes import Node
from sartor.frontends.importer.scales import checked
from sartor.frontends.tflite.records import OperatorRecord, TensorRecord, at
from sartor.frontends.tflite.table import BLOCKWISE, COMPLEX, QUANTIZED, READS_SCALES

NARROW = (np.int8, np.uint8, np.int16, np.uint16)
# These have no meaning on plain narrow integers, so a missing scale is a fault of the file.
_NEED_SCALES = {
    *("BATCH_MATMUL", "CONV_2D", "CONV_3D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "L2_POOL_2D"),
    *("DEQUANTIZE", "LOGISTIC", "MEAN", "QUANTIZE", "SOFTMAX", "TANH", "TRANSPOSE_CONV"),
}


def without_idle_scales(
    tensors: Sequence[TensorRecord], operators: Sequence[OperatorRecord]
) -> list[TensorRecord]:
    """Drops the quantization of the tensors whose scale of 0 only means that they have none.

    Converters write a scale of 0 for plain integers, and also for a dead tensor, whose real values
    are all 0. A tensor is the latter if an operator that works with scales has it beside a tensor
    of real values.
    """
    idle = {
        index
        for index, each in enumerate(tensors)
        if each.type.quantization and not any(each.type.quantization.scale)
    }

    def is_real(index: int) -> bool:
        type = at(tensors, index, "tensor").type
        return type.dtype.kind == "f" or (type.quantization is not None and index not in idle)

    for entry in operators if idle else ():
        touched = {*entry.inputs, *entry.outputs} - {-1}
        if entry.name in READS_SCALES and any(map(is_real, touched)):
            idle -= touched
    return [
        replace(each, type=replace(each.type, quantization=None)) if index in idle else each
        for index, each in enumerate(tensors)
    ]


def node(entry: OperatorRecord, tensors: Sequence[TensorRecord]) -> Node:
    def optional(index: int) -> TensorRecord | None:
        return None if index == -1 else at(tensors, index, "tensor")

    name, attributes = entry.name, dict(entry.options)
    inputs = list(map(optional, entry.inputs))
    outputs = [at(tensors, index, "tensor") for index in entry.outputs]
    if name in ("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM"):  # these hold scales of the integer form
        inner = entry.intermediates
        attributes["intermediates"] = tuple(at(tensors, index, "tensor").type for index in inner)
    narrow = [each for each in (*inputs, *outputs) if each and each.type.dtype in NARROW]
    scaled = [
        checked(x.type.quantization, x.type.dtype, x.type.shape, x.name, allows_zero=True)
        for x in narrow  # nothing reads the scales of a bias, and converters leave odd ones
        if x.type.quantization is not None
    ]
    if scaled or (narrow and name in _NEED_SCALES):
        name = QUANTIZED + name
    takes, gives = (any(each and each.is_complex for each in side) for side in (inputs, outputs))
    if name == "CAST" and gives:
        name = f"{COMPLEX * takes}CAST to complex"
    elif takes or gives:
        name = COMPLEX + name
    for number, each in enumerate(list(inputs)):
        if each and (blocks := each.blocks):
            name = BLOCKWISE + name.removeprefix(QUANTIZED)
            inputs[:0] = [at(tensors, blocks.scales, "tensor"), optional(blocks.zero_points)]
            attributes |= {"block_size": blocks.size, "block_shape": blocks.shape}
            attributes["blocks_in_input"] = number
    return Node(
        name,
        outputs[0].name if outputs else name,
        [each.name if each else "" for each in inputs],
        [each.name for each in outputs],
        attributes,
        declared=[each.type for each in outputs],
        custom_options=entry.custom_options,
    )
