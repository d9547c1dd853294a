"""Works out what is true of a library's outputs in all of its variants."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from sartor.exporter.planning.subject import Subject
from sartor.exporter.planning.variants import Variant
from sartor.ir import TensorInfo
from sartor.ir.symbolic import example


def ranks_of(name: str, variants: Sequence[Variant]) -> set[int]:
    return {len(each.executable.outputs[name].shape) for each in variants}


def common_info(info: TensorInfo, subject: Subject, variants: Sequence[Variant]) -> TensorInfo:
    """Opens each size of an output that some variant contradicts, since callers size buffers by it.

    `info` describes the output as the sample has it. Where the ranks differ, it gets the highest.
    """
    if (ranks := ranks_of(info.name, variants)) != {len(info.shape)}:
        return replace(info, shape=(None,) * max(ranks))
    shape = list(info.shape)
    for executable in (each.executable for each in variants):
        named = {
            name: example(size)
            for declared, own in zip(subject.inputs, executable.inputs, strict=False)
            for name, size in zip(declared.shape, own, strict=True)
            if isinstance(name, str)
        }
        for axis, size in enumerate(map(example, executable.outputs[info.name].shape)):
            claimed = shape[axis]
            if size != (named.get(claimed, size) if isinstance(claimed, str) else claimed):
                shape[axis] = None
    return replace(info, shape=tuple(shape))
