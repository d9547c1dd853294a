"""Generates inputs for commands such as `bench`, which can work without the user's data."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from sartor import InputError, Model, TensorInfo
from sartor.runtime.signature import example_array, takes_noise
from sartor.tools import terminal
from sartor.tools.data import inputs

_GENERATED = _NOISE, _ZEROS = "noise", "zeros"


def read_or_generate(model: Model, input_files: Sequence[str] | None) -> dict[str, inputs.Source]:
    """Reads the given files, and generates a source for each input that has none."""
    return inputs.read(model.inputs, input_files or [], generate)


def generate(info: TensorInfo) -> inputs.Source:
    """Makes an input, with a batch size of 1 if that is left open."""
    if not all(isinstance(size, int) for size in info.shape[1:]):
        raise InputError(
            f"input {info.name!r} is {terminal.tensor_type(info)}, with sizes left open; "
            "give a file for it, or its --shape"
        )
    shape = [size if isinstance(size, int) else 1 for size in info.shape]
    array = example_array(info, tuple(shape))
    return inputs.Source(_NOISE if takes_noise(info) else _ZEROS, array)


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
