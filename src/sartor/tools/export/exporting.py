"""Turns the command's files and flags into a call of `sartor.export`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import sartor
from sartor.tools.data import inputs, synthetic
from sartor.tools.data.scaling import Scaling
from sartor.tools.loading import rereadable

_MODEL_OPTIONS = ("shapes", "outputs", "signature")


def frame_preprocess(order: str | None, scaling: Scaling | None) -> sartor.Preprocess | None:
    """Returns the preprocessing that --frames, --mean and --std ask for, if any."""
    if scaling is None:
        return None if order is None else sartor.Preprocess(frame_order=order)
    unit = 255 if scaling.is_fractional else 1
    mean, std = ([unit * each for each in numbers] for numbers in (scaling.mean, scaling.std))
    return sartor.Preprocess(mean=mean, std=std, frame_order=order)


def export_file(
    model_file: Path,
    folder: Path,
    input_files: Sequence[str] | None,
    preprocess: sartor.Preprocess | None,
    **options: Any,
) -> list[Path]:
    source, sample = rereadable(model_file), None
    if input_files:
        own = {each: options[each] for each in _MODEL_OPTIONS}
        with sartor.load(source, backends=["reference"], preprocess=preprocess, **own) as model:
            sources = synthetic.read_or_generate(model, input_files)
            sample = inputs.arrays(inputs.prepare(model, sources))
    return sartor.export(source, folder, inputs=sample, preprocess=preprocess, **options)
