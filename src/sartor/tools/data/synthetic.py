"""Generates inputs for commands such as `bench`, which can work without the user's data."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from sartor import InputError, Model, TensorInfo
from sartor.tools import terminal
from sartor.tools.data import inputs

_GENERATED = _NOISE, _ZEROS = "noise", "zeros"


def read_or_generate(model: Model, input_files: Sequence[str] | None) -> dict[str, inputs.Source]:
    """Reads the given files, and generates a source for each input that has none."""
    return inputs.read(model.inputs, input_files or [], generate)


def generate(info: TensorInfo) -> inputs.Source:
    """Makes an input, with a batch size of 1 if that is left open.

    Floats, bytes and quantized integers get noise. Other integers are often indices, so they get
    zeros, which are in range for any tensor.
    """
    if not all(isinstance(size, int) for size in info.shape[1:]):
        raise InputError(
            f"input {info.name!r} is {terminal.tensor_type(info)}, with sizes left open; "
            "give a file for it, or its --shape"
        )
    shape = [size if isinstance(size, int) else 1 for size in info.shape]
    random = np.random.default_rng(0)
    if info.dtype.kind == "f":
        return inputs.Source(_NOISE, random.random(shape).astype(info.dtype))
    if info.dtype in (np.uint8, np.int8) or info.quantization is not None:
        limits = np.iinfo(info.dtype)
        noise = random.integers(limits.min, limits.max, shape, info.dtype, endpoint=True)
        return inputs.Source(_NOISE, noise)
    return inputs.Source(_ZEROS, np.zeros(shape, info.dtype))


@contextmanager
def noted_in_errors(feeds: dict[str, inputs.Feed]) -> Iterator[None]:
    """If the model refuses its inputs, adds to the error which of them were generated."""
    try:
        yield
    except InputError as error:
        generated = [
            repr(n) for n, feed in feeds.items() if feed.description.split(",")[0] in _GENERATED
        ]
        if not generated:
            raise
        hint = f"The values of {', '.join(generated)} were made up; give files, as NAME=FILE."
        raise InputError(f"{error}\n{hint}") from None
