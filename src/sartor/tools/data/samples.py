"""Inputs for the commands that care more about a model than about its data."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from sartor import InputError, Model, TensorInfo
from sartor.ir import Array
from sartor.tools import terminal
from sartor.tools.data import inputs

_MADE_UP = _NOISE, _ZEROS = "noise", "zeros"


@dataclass(frozen=True)
class Fed:
    """For a report: what one input was given."""

    name: str
    source: str
    dtype: str
    shape: tuple[int, ...]


def sources(model: Model, input_files: Sequence[str] | None) -> dict[str, inputs.Source]:
    return inputs.read(model.inputs, input_files or [], made_up)


def made_up(info: TensorInfo) -> inputs.Source:
    """A batch of one. Wide integers are often indices, and zero is an index into anything."""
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
def owning_up(feeds: dict[str, inputs.Feed]) -> Iterator[None]:
    """If the model refuses its inputs, the error says which of them were made up."""
    try:
        yield
    except InputError as error:
        made = [repr(n) for n, feed in feeds.items() if feed.account.split(",")[0] in _MADE_UP]
        if not made:
            raise
        hint = f"The values of {', '.join(made)} were made up; give files, as NAME=FILE."
        raise InputError(f"{error}\n{hint}") from None


def arrays(feeds: dict[str, inputs.Feed]) -> dict[str, Array]:
    return {name: feed.array for name, feed in feeds.items()}


def described(feeds: dict[str, inputs.Feed]) -> list[Fed]:
    return [Fed(name, f.account, str(f.array.dtype), f.array.shape) for name, f in feeds.items()]


def show(fed: Sequence[Fed]) -> None:
    for each in fed:
        terminal.say(f"Input {each.name}: {each.source}")
