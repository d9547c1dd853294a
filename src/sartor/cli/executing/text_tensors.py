"""Tensors as ExecuteNetwork's text files have them: flat lists of numbers."""

import math
import re
from pathlib import Path

import numpy as np

from sartor import InputError, TensorInfo
from sartor.cli import files, terminal
from sartor.ir import Array, Shape
from sartor.support.replacing import replacing

# An output file starts with "name: ", or in later releases of Arm NN with "name, Float32 : ".
_HEADING = re.compile(r"([^\r\n]*?):\s")
_WORD = re.compile(r'[^\s,:;"]+')
_NUMBER = re.compile(r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf(inity)?|nan)", re.I | re.ASCII)
_WHOLE = re.compile(r"[+-]?\d{1,20}", re.ASCII)


def read(path: Path, info: TensorInfo, shape: Shape, quantize: bool = False) -> Array:
    """From text or from a .npy file. With `quantize`, the numbers are real values."""
    data, count = files.read_bytes(path), math.prod(shape)
    if (arrays := files.numpy_arrays(path, data)) is None:
        numbers = _numbers(path, files.decoded(str(path), data), count)
    elif len(arrays) == 1 and (only := next(iter(arrays.values()))).dtype.kind in "biuf":
        numbers = only.ravel().tolist()
    else:
        raise InputError(f"{path} must hold one array of numbers")
    if len(numbers) != count:
        raise InputError(
            f"{path} has {len(numbers)} numbers, but {info.name!r} is {list(shape)} "
            f"and so needs {count}"
        )
    if info.dtype.kind not in "biu":
        with np.errstate(over="ignore"):
            return np.array(numbers, np.float64).astype(info.dtype).reshape(shape)
    if quantize and info.quantization is not None:
        return _quantized(np.array(numbers, np.float64).reshape(shape), info)
    return _integers(path, numbers, info).reshape(shape)


def _numbers(path: Path, text: str, count: int) -> list[int | float]:
    start = 0
    if heading := _HEADING.match(text):  # a name may be a number, and a colon parts numbers too
        is_name = not all(map(_NUMBER.fullmatch, _WORD.findall(heading[1])))
        start = heading.end() if is_name or len(_WORD.findall(text)) != count else 0
    if ";" in text[start:] and "," in text[start:]:
        raise InputError(f"{path} has both semicolons and commas; write decimals with a point")
    numbers: list[int | float] = []
    for word in _WORD.finditer(text, start):
        if not _NUMBER.fullmatch(word[0]):
            line = len(re.findall(r"\r\n?|\n", text[: word.start()])) + 1
            raise InputError(f"{path}, line {line}: {word[0][:40]!r} is not a number")
        numbers.append(int(word[0]) if _WHOLE.fullmatch(word[0]) else float(word[0]))
    return numbers


def _quantized(reals: Array, info: TensorInfo) -> Array:
    """As in Arm NN, it divides in float32, and ties round away from zero."""
    assert info.quantization is not None
    if info.quantization.axis is not None:
        return info.quantize(reals)
    scale = info.quantization.scale[0]
    with np.errstate(over="ignore"):
        steps = (reals.astype(np.float32) / np.float32(scale)).astype(np.float64)
    return info.quantize(np.trunc(steps + np.copysign(0.5, steps)) * scale)


def _integers(path: Path, numbers: list[int | float], info: TensorInfo) -> Array:
    limits = None if info.dtype == bool else np.iinfo(info.dtype)
    low, high = (limits.min, limits.max) if limits else (0, 1)
    for place, number in enumerate(numbers, 1):
        if not low <= number <= high or number != int(number):
            hint = "; -q quantizes real values" if info.quantization else ""
            raise InputError(
                f"{path}: number {place} is {number}, which {info.name!r} of {info.dtype} "
                f"cannot hold{hint}"
            )
    return np.array(list(map(int, numbers)), info.dtype)


def printed(array: Array) -> str:
    """As C's printf would, with a space after each."""
    if array.dtype.kind in "biu":
        return "".join(f"{each:d} " for each in array.ravel().tolist())
    return "".join(f"{each:f} " for each in array.ravel().astype(np.float64).tolist())


def write(path: Path, name: str, array: Array) -> None:
    """Floats get as many digits as it takes to read them back. A .npy name gets that format."""
    if path.suffix.lower() == ".npy":
        files.write_arrays(path, {name: array})
        return
    is_float = array.dtype.kind == "f"
    numbers = "".join(f"{each!s} " for each in array.ravel()) if is_float else printed(array)
    with replacing(path) as file:
        file.write(f"{terminal.printable(name)}: {numbers}".encode())
