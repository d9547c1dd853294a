"""Reads a file of class names, as text or JSON, and matches it to a model's classes."""

import ast
import functools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sartor import InputError
from sartor.tools.data import array_files, label_lines

# A first bracket does not prove that a file is JSON, since a label may be "[PAD]" or "[0, 10)".
_JSON = re.compile(r'\s*(\{\s*["}]|\[\s*["\[{\]]|\[[\d\s,]*(,\s*"|\]\s*$))')
_PYTHON = re.compile(r"""\s*(\{\s*(\d+\s*:|'[^']*'\s*:)|\[\s*'[^']*'\s*,)""")
_PYTHON_BY_NUMBER = re.compile(r"\s*\{\s*\d")
_BACKGROUND = re.compile(r"[\W_]*(background|dummy|unlabell?ed|\?\?\?)[\W_]*", re.IGNORECASE)


@dataclass(frozen=True)
class Labels:
    names: Sequence[str]  # one for each class
    remark: str = ""  # what was assumed to make them fit


@dataclass(frozen=True)
class LabelFile:
    """The bytes of a label file, and the words that name it in messages."""

    origin: str
    data: bytes
    names_values: bool = False  # whether the output holds the numbers of classes, not scores
    is_embedded: bool = False  # whether it comes from a TFLite file's metadata


@functools.lru_cache(maxsize=8)  # a batch asks again for each of its input files
def read(file: LabelFile, classes: int | None = None) -> Labels:
    """Returns a name for each of `classes`. If their number is unknown, each line is one name."""
    origin, text = file.origin, array_files.decoded(file.origin, file.data)
    if classes is None:
        return Labels(label_lines.split(text))
    if _JSON.match(text) or _PYTHON.match(text):
        found = _from_json(origin, text)
    else:
        found = label_lines.parse(origin, text, classes, file.is_embedded)
    if isinstance(found, Mapping):
        if not label_lines.is_consecutive(list(found)):
            return _with_gaps(origin, found, classes)
        found = [found[number] for number in sorted(found)]
    return _match_class_count(origin, found, classes)


def _from_json(origin: str, text: str) -> list[str] | dict[int, str]:
    """Parses JSON, or a dict or list as Python prints it, into names in order or by number."""
    form = "Python" if _PYTHON.match(text) else "JSON"
    try:
        value = json.loads(text if form == "JSON" else json.dumps(ast.literal_eval(text.strip())))
    except (ValueError, RecursionError, SyntaxError, TypeError, MemoryError) as error:
        raise InputError(f"{origin} is not valid {form}: {error}") from None
    if isinstance(value, list):
        return [_name(origin, item) for item in value]
    names = value.get("id2label", value)
    if isinstance(names, dict) and names:
        by_key = all(re.fullmatch(r"\d{1,9}", key) for key in names)
        by_value = all(type(number) is int and number >= 0 for number in names.values())
        if by_key and by_value and names is value and not _PYTHON_BY_NUMBER.match(text):
            by_key = _keys_are_classes(origin, names)
        if by_key:
            return _by_class(origin, [(int(k), _name(origin, v)) for k, v in names.items()])
        if by_value:
            return _by_class(origin, [(number, name.strip()) for name, number in names.items()])
    raise InputError(f'{origin} must hold a list of names, names by class number, or "id2label"')


def _keys_are_classes(origin: str, pairs: Mapping[str, int]) -> bool:
    """Decides which side of a mapping from numbers to numbers holds the classes.

    The classes are on the side that counts from 0. If that does not decide it, it raises an error.
    """
    count = [*range(len(pairs))]
    keys_count, values_count = sorted(map(int, pairs)) == count, sorted(pairs.values()) == count
    if keys_count != values_count:
        return keys_count
    if keys_count and all(pairs.get(str(value)) == int(key) for key, value in pairs.items()):
        return True  # both readings give the same names
    raise InputError(
        f"{origin} pairs numbers with numbers, so either may be the names; "
        "give the names as a JSON list, in the order of their classes"
    )


def _by_class(origin: str, pairs: Sequence[tuple[int, str]]) -> dict[int, str]:
    """Makes a dict of the pairs, and refuses a class that has two different names."""
    names: dict[int, str] = {}
    for number, name in pairs:
        if names.setdefault(number, name) != name:
            both = f"{names[number][:40]!r} and {name[:40]!r}"
            raise InputError(f"{origin} gives class {number} two names, {both}; keep one")
    return names


def _name(origin: str, item: object) -> str:
    match item:
        case str(name) | [str(), str(name)]:  # Keras pairs a WordNet id with each name
            return name.strip()
        case int():
            return str(item)
    raise InputError(f"{origin} has {json.dumps(item)[:40]} where the name of a class should be")


def _with_gaps(origin: str, names: Mapping[int, str], classes: int) -> Labels:
    """Gives an empty name to each class that the file leaves out."""
    if max(names) >= classes:
        raise InputError(f"{origin} names class {max(names)}, but the model has {classes} classes")
    return Labels([names.get(number, "") for number in range(classes)])


def _match_class_count(origin: str, names: Sequence[str], classes: int) -> Labels:
    """Adds or drops a first class for the background, which models and label files may lack."""
    if len(names) == classes:
        return Labels(names)
    has_background = bool(names and _BACKGROUND.fullmatch(names[0]))
    counts = f"{origin} has {len(names)} labels, and the model has {classes} classes"
    if len(names) == classes + 1 and has_background:
        return Labels(names[1:], f"{counts}: {names[0]!r} is left out")
    if len(names) == classes - 1 and not has_background:
        return Labels(["background", *names], f"{counts}: class 0 is taken for the background")
    raise InputError(counts + (f"; the first label is {names[0][:40]!r}" if names else ""))
