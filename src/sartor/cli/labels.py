"""Reads a file of class names, and lines it up with a model's classes."""

import ast
import functools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sartor import InputError
from sartor.cli import files

_JSON = re.compile(r'\s*(\{\s*["}]|\[\s*["\[{\]\d])')  # a plain label may be "[PAD]"
_PYTHON = re.compile(r"""\s*(\{\s*(\d+\s*:|'[^']*'\s*:)|\[\s*'[^']*'\s*,)""")
_NUMBERED = re.compile(r'"?(\d{1,9})"?(?:\s*[:.,;)=]\s*|\s+|$)(.*)')
_QUOTED = re.compile(r'"((?:[^"]|"")+)"[,;]*')  # a cell of a spreadsheet
_BACKGROUND = re.compile(r"[\W_]*(background|dummy|unlabell?ed|\?\?\?)[\W_]*", re.IGNORECASE)


@dataclass(frozen=True)
class Labels:
    names: Sequence[str]  # one for each class
    remark: str = ""  # what was assumed to make them fit


@dataclass(frozen=True)
class LabelFile:
    origin: str
    data: bytes
    names_values: bool = False  # whether the output holds the numbers of classes, not scores


@functools.lru_cache(maxsize=8)  # a batch asks for each of its files
def read(file: LabelFile, classes: int | None = None) -> Labels:
    """Without a number of classes, there is one for each line."""
    origin, text = file.origin, files.decoded(file.origin, file.data)
    if classes is None:
        return Labels(_lines(text))
    if _JSON.match(text) or _PYTHON.match(text):
        found = _from_json(origin, text)
    else:
        found = _from_lines(text, classes)
    if isinstance(found, Mapping):
        if not _is_a_run(list(found)):
            return _with_gaps(origin, found, classes)
        found = [found[number] for number in sorted(found)]
    return _fitted(origin, found, classes)


def _lines(text: str) -> list[str]:
    return [line.strip() for line in re.split(r"\r\n?|\n", text.rstrip())]


def _from_lines(text: str, classes: int) -> list[str] | dict[int, str]:
    lines = _lines(text)
    filled = [line for line in lines if line]
    # In a full list, numbers that do not count the classes are part of the names, as in "20 mph".
    if (numbered := _numbered(filled)) and (_is_a_run(list(numbered)) or len(filled) < classes):
        return numbered
    # After a table's headings, they count from 0 or have too many lines to be names.
    numbered = _numbered(filled[1:])
    if numbered and _is_a_run(list(numbered)) and (0 in numbered or len(filled) > classes):
        return numbered
    # An empty line is a class without a name only where the count needs it to be.
    return [*map(_unquoted, lines if len(lines) == classes else filled)]


def _numbered(lines: Sequence[str]) -> dict[int, str]:
    """Empty unless each has its own number, and what follows tells them apart, unlike "2 euro"."""
    matches = filter(None, map(_NUMBERED.fullmatch, lines))
    names = {int(match[1]): _unquoted(match[2]) for match in matches}
    differ = any(names.values()) and len({*names.values()}) >= min(len(names), 2)
    return names if len(names) == len(lines) and differ else {}


def _unquoted(name: str) -> str:
    return quoted[1].replace('""', '"') if (quoted := _QUOTED.fullmatch(name)) else name


def _from_json(origin: str, text: str) -> list[str] | dict[int, str]:
    """Or from a dict or list as Python prints it."""
    form = "Python" if _PYTHON.match(text) else "JSON"
    try:
        value = json.loads(text if form == "JSON" else json.dumps(ast.literal_eval(text.strip())))
    except (ValueError, RecursionError, SyntaxError, TypeError, MemoryError) as error:
        raise InputError(f"{origin} is not valid {form}: {error}") from None
    if isinstance(value, list):
        return [_name(origin, item) for item in value]
    value = value.get("id2label", value)
    if isinstance(value, dict) and value:
        if all(re.fullmatch(r"\d{1,9}", key) for key in value):
            return {int(key): _name(origin, item) for key, item in value.items()}
        if all(type(number) is int and number >= 0 for number in value.values()):
            return {number: name.strip() for name, number in value.items()}
    raise InputError(f'{origin} must hold a list of names, names by class number, or "id2label"')


def _name(origin: str, item: object) -> str:
    match item:
        case str(name) | [str(), str(name)]:  # Keras pairs a WordNet id with each name
            return name.strip()
        case int():
            return str(item)
    raise InputError(f"{origin} has {json.dumps(item)[:40]} where the name of a class should be")


def _is_a_run(numbers: Sequence[int]) -> bool:
    """Whether they count from 0 or from 1, with none left out."""
    first = min(numbers)
    return first in (0, 1) and max(numbers) - first + 1 == len(numbers)


def _with_gaps(origin: str, names: Mapping[int, str], classes: int) -> Labels:
    if max(names) >= classes:
        raise InputError(f"{origin} names class {max(names)}, but the model has {classes} classes")
    return Labels([names.get(number, "") for number in range(classes)])


def _fitted(origin: str, names: Sequence[str], classes: int) -> Labels:
    """Models and label files each come with or without a first class for the background."""
    if len(names) == classes:
        return Labels(names)
    has_background = bool(names and _BACKGROUND.fullmatch(names[0]))
    counts = f"{origin} has {len(names)} labels, and the model has {classes} classes"
    if len(names) == classes + 1 and has_background:
        return Labels(names[1:], f"{counts}: {names[0]!r} is left out")
    if len(names) == classes - 1 and not has_background:
        return Labels(["background", *names], f"{counts}: class 0 is taken for the background")
    raise InputError(counts + (f"; the first label is {names[0][:40]!r}" if names else ""))
