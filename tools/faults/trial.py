"""Loads and runs one file that may be damaged, with its memory between pages that trap."""

import contextlib
import ctypes
import itertools
import math
import mmap
import traceback
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from unittest import mock

import numpy as np

import sartor
from sartor.backends.handles import ALIGNMENT, HostMemory
from sartor.ir import TensorType
from sartor.ir.types import require_possible
from sartor.support.errors import UNFORESEEN
from sartor.support.limits import enforced

RAN, REFUSED = "ran", "refused"
OPEN_SIZE = 4

_libc = ctypes.CDLL(None)
_turns = itertools.count()


def fenced(nbytes: int, alignment: int) -> np.ndarray:
    """Bytes that touch a page which traps: in turn the one after them, and the one before."""
    page = mmap.PAGESIZE
    inner = -(-nbytes // page) * page
    try:
        whole = np.frombuffer(mmap.mmap(-1, inner + 2 * page, mmap.MAP_PRIVATE), np.uint8)
    except OSError as error:
        raise MemoryError(error.strerror) from None
    for start in (0, page + inner):
        _libc.mprotect(ctypes.c_void_p(whole.ctypes.data + start), ctypes.c_size_t(page), 0)
    first = page + (inner - nbytes) // alignment * alignment * (next(_turns) % 3 > 0)
    return whole[first : first + nbytes]


def fenced_like(array: np.ndarray) -> np.ndarray:
    copy = fenced(array.nbytes, array.itemsize).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@contextlib.contextmanager
def fences() -> Iterator[None]:
    """Meanwhile arenas, scratch and weights on the host are `fenced`."""
    with mock.patch.object(HostMemory, "allocate", lambda _, nbytes: fenced(nbytes, ALIGNMENT)):
        yield


def inputs_for(
    model: sartor.Model, seed: int, examples: Sequence[np.ndarray] = ()
) -> Iterator[list[np.ndarray]]:
    """Tame values, and then some from the ends of each type.

    `examples` are inputs of the sound model. They give the open sizes and the tame values.
    """
    random, tame = np.random.default_rng(seed), []
    for info, example in itertools.zip_longest(model.inputs, examples[: len(model.inputs)]):
        fits = example is not None and example.ndim == len(info.shape)
        usual = example.shape if fits else [OPEN_SIZE] * len(info.shape)
        shape = tuple(
            s if isinstance(s, int) else u for s, u in zip(info.shape, usual, strict=True)
        )
        dtype = np.dtype(np.uint8) if info.dtype.hasobject else info.dtype
        require_possible(TensorType(shape, dtype), "an input")
        count = min(math.prod(shape), 1021)
        values = random.normal(size=count) if dtype.kind == "f" else random.choice(2, count)
        with np.errstate(all="ignore"):
            tame.append(np.resize((example if fits else values).astype(dtype), shape))
    yield tame
    wild = [each.copy() for each in tame]
    for array in wild:
        if array.dtype.kind in "iu":
            whole = np.iinfo(array.dtype)
            ends = np.array([whole.min, whole.max, max(whole.min, -1), 0, 3, 100], array.dtype)
        else:
            ends = np.array([np.nan, np.inf, -np.inf, 0, -60000, 1])
        some = array.reshape(-1)[:: random.integers(1, 4)][:4096]
        with np.errstate(all="ignore"):
            some[:] = random.choice(ends, some.size)
    yield wild


def trial(
    data: bytes,
    limits: sartor.Limits,
    backends: Sequence[str] | None = None,
    examples: Sequence[np.ndarray] = (),
) -> str:
    """Whether it `RAN` or was `REFUSED`. Anything that it raises is a fault of Sartor's."""
    outcome = REFUSED
    try:
        with fences():
            model = sartor.load(data, backends=backends, threads=1, limits=limits)
            with enforced(limits):
                tame, wild = inputs_for(model, zlib.crc32(data), examples)
            outputs = model.run([*map(fenced_like, tame)])
            outcome = RAN
            out = [*map(fenced_like, outputs.values())]
            is_settled = all(isinstance(n, int) for info in model.outputs for n in info.shape)
            model.run([*map(fenced_like, wild)], out if is_settled else None)
    except sartor.SartorError as error:
        if UNFORESEEN in str(error):  # it is refused, but by no check that names the cause
            raise
    return outcome


def described(error: BaseException) -> str:
    """The first cause, and the last line of Sartor's that it came through."""
    chain = [error]
    while isinstance(chain[-1], sartor.SartorError) and (
        inner := chain[-1].__cause__ or chain[-1].__context__
    ):
        chain.append(inner)
    frames = traceback.extract_tb(chain[-1].__traceback__)
    frame = next((each for each in frames[::-1] if "/sartor/" in each.filename), frames[-1])
    place = "/".join(Path(frame.filename).parts[-2:])
    return f"{type(chain[-1]).__name__} at {place}:{frame.lineno}: {str(chain[-1])[:100]!r}"
