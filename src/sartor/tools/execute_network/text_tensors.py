"""Reads and writes ExecuteNetwork's tensor files, which are flat lists of numbers as text."""

import math
import re
from decimal import Decimal
from pathlib import Path

import ml_dtypes
import numpy as np
import numpy.typing as npt

from sartor import InputError, TensorInfo
from sartor.ir import Array, DType, Shape
from sartor.support.atomic_write import replacing
from sartor.tools import terminal
from sartor.tools.data import array_files

# An output file starts with "name: ", or in later releases of Arm NN with "name, Float32 : ".
_HEADING = re.compile(r"([^\r\n]*?):\s")
_WORD = re.compile(r'[^\s,:;"]+')
_NUMBER = re.compile(r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf(inity)?|nan)", re.I | re.ASCII)


def read(path: Path, info: TensorInfo, shape: Shape, quantize: bool = False) -> Array:
    """Reads a tensor from text or from a .npy file, and refuses numbers that its type cannot hold.

    With `quantize`, the file holds real values, which are quantized for the tensor.
    """
    data, count = array_files.read_bytes(path), math.prod(shape)
    if (arrays := array_files.numpy_arrays(path, data)) is None:
        numbers = _numbers(path, array_files.decoded(str(path), data), count)
    elif len(arrays) == 1 and (only := next(iter(arrays.values()))).dtype.kind in "biuf":
        _check_order_of_axes(path, only.shape, info, shape)
        numbers = only.ravel().tolist()
    else:
        raise InputError(f"{path} must hold one array of numbers")
    if len(numbers) != count:
        raise InputError(
            f"{path} has {len(numbers)} numbers, but {info.name!r} is {list(shape)} "
            f"and so needs {count}"
        )
    if (limits := _integer_limits(info.dtype)) is None:
        return _floats(path, numbers, info).reshape(shape)
    if quantize and info.quantization is not None:
        reals = np.array(numbers, np.float64)
        _refuse_any(path, np.isnan(reals), numbers, info)
        return _quantized(reals.reshape(shape), info)
    invalid = [not limits[0] <= each <= limits[1] or each != int(each) for each in numbers]
    _refuse_any(
        path, invalid, numbers, info, "; -q quantizes real values" * bool(info.quantization)
    )
    return np.array(list(map(int, numbers)), info.dtype).reshape(shape)


def _check_order_of_axes(path: Path, found: Shape, info: TensorInfo, shape: Shape) -> None:
    """Refuses an array with the right sizes in another order, which would be read scrambled."""
    given, needed = ([size for size in each if size != 1] for each in (found, shape))
    if given != needed and sorted(given) == sorted(needed):
        raise InputError(
            f"{path} is {list(found)}, but {info.name!r} is {list(shape)}; transpose the array"
        )


def _numbers(path: Path, text: str, count: int) -> list[int | float]:
    """Parses the numbers in a text, after the tensor's name if the text starts with one."""
    start = 0
    if heading := _HEADING.match(text):
        # A tensor's name may be a number, but colons may also separate the values. They are taken
        # as separators if there are several, and the count is right with the first word included.
        is_name = not all(map(_NUMBER.fullmatch, _WORD.findall(heading[1])))
        separates_numbers = text.count(":") > 1 and len(_WORD.findall(text)) == count
        start = heading.end() if is_name or not separates_numbers else 0
    if ";" in text[start:] and "," in text[start:]:
        raise InputError(f"{path} has both semicolons and commas; write decimals with a point")
    numbers: list[int | float] = []
    for word in _WORD.finditer(text, start):
        try:
            numbers.append(_number(word[0]))
        except ValueError as error:
            line = len(re.findall(r"\r\n?|\n", text[: word.start()])) + 1
            raise InputError(f"{path}, line {line}: {word[0][:40]!r} {error}") from None
    return numbers


def _number(word: str) -> int | float:
    """Parses a number. A whole number of up to 64 bits stays exact, however it is spelled."""
    if not _NUMBER.fullmatch(word):
        raise ValueError("is not a number")
    value = float(word)
    if math.isinf(value) and "inf" not in word.lower():
        raise ValueError("is too large for any type")
    return int(Decimal(word)) if 2**53 <= abs(value) <= 2**64 else value


def _quantized(reals: Array, info: TensorInfo) -> Array:
    """Quantizes as Arm NN does, which divides in float32 and rounds ties away from zero."""
    assert info.quantization is not None
    if info.quantization.axis is not None:
        return info.quantize(reals)
    scale = info.quantization.scale[0]
    with np.errstate(over="ignore"):
        steps = (reals.astype(np.float32) / np.float32(scale)).astype(np.float64)
    return info.quantize(np.trunc(steps + np.copysign(0.5, steps)) * scale)


def _integer_limits(dtype: DType) -> tuple[int, int] | None:
    """Returns an integer type's least and greatest value, even for int4. Floats give None."""
    if dtype.kind == "b":
        return 0, 1
    if "int" not in dtype.name:
        return None
    limits = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
    return int(limits.min), int(limits.max)


def _floats(path: Path, numbers: list[int | float], info: TensorInfo) -> Array:
    """Rounds the numbers to the tensor's float type, and refuses any beyond its range."""
    reals = np.array(numbers, np.float64)
    limits = ml_dtypes.finfo(info.dtype)  # type: ignore[no-untyped-call]
    with np.errstate(over="ignore", invalid="ignore"):
        rounded = reals.astype(info.dtype)
    # A narrow type may lack infinities or NaN, and then saturates or gives something else.
    lost = (np.isfinite(reals) != np.isfinite(rounded)) | (np.isnan(reals) != np.isnan(rounded))
    too_large = np.abs(reals) / (1 + float(limits.eps)) > float(limits.max)
    _refuse_any(path, lost | (too_large & np.isfinite(reals)), numbers, info)
    return rounded


def _refuse_any(
    path: Path, invalid: npt.ArrayLike, numbers: list[int | float], info: TensorInfo, hint: str = ""
) -> None:
    """Raises an error that names the first number for which `invalid` is true, if there is one."""
    if (places := np.flatnonzero(invalid)).size:
        number = str(numbers[places[0]]).removesuffix(".0")
        raise InputError(
            f"{path}: number {places[0] + 1} is {number}, which {info.name!r} of {info.dtype} "
            f"cannot hold{hint}"
        )


def formatted(array: Array) -> str:
    """Formats the numbers as C's printf does with %d or %f, with a space after each."""
    if array.dtype.kind in "biu":
        return "".join(f"{each:d} " for each in array.ravel().tolist())
    return "".join(f"{each:f} " for each in array.ravel().astype(np.float64).tolist())


def write(path: Path, name: str, array: Array) -> None:
    """Writes a tensor as text, or as NumPy's format if the name ends in .npy.

    Floats get as many digits as it takes to read them back exactly.
    """
    if path.suffix.lower() == ".npy":
        array_files.write_arrays(path, {name: array})
        return
    is_float = array.dtype.kind not in "biu"
    numbers = "".join(f"{each!s} " for each in array.ravel()) if is_float else formatted(array)
    with replacing(path) as file:
        file.write(f"{terminal.printable(name)}: {numbers}".encode())
