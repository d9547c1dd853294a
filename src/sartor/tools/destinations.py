"""Keeps a command from writing over its own inputs, or from writing two results to one file.

Every command that writes or removes files calls `check` before it changes any. Files are compared
by what they are and not by their names, so links and relative paths make no difference.
"""

import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

from sartor import InputError, frontends
from sartor.runtime.cache.sources import CachedModelFile
from sartor.support import cache

_Identity = tuple[int, int] | str


def check(
    destinations: Iterable[Path | None], model: Path, others: Iterable[Path | None] = ()
) -> None:
    """Refuses a destination that is the model, its weights, another input or another destination.

    `others` are the files that the command reads besides the model. None stands for a flag that
    was not given.
    """
    planned: dict[_Identity, Path] = {}
    for path in filter(None, destinations):
        if (identity := _identity(path)) is None:
            continue
        if identity in planned:
            also = "" if planned[identity] == path else f", also as {planned[identity]}"
            raise InputError(f"{path} is named twice{also}; give each result a file of its own")
        planned[identity] = path
    if all(isinstance(identity, str) for identity in planned):
        return  # no destination exists yet, so the model need not be read to find its weights
    for source, role in _sources(model, others):
        if (identity := _identity(source)) in planned and not isinstance(identity, str):
            raise InputError(
                f"cannot replace {planned[identity]}: it is {role}; write to another place"
            )


def weight_files(model: Path) -> list[Path]:
    """Returns the files beside a model that hold its weights, such as ONNX's external data."""
    if not os.path.isfile(model):  # noqa: PTH113 - Path.is_file raises for some names
        return []  # a pipe can be read only once, and has nothing beside it
    known = CachedModelFile(frontends.read(model), None, cache.current())
    return [model.parent / location for location in known.side_files]


def _sources(model: Path, others: Iterable[Path | None]) -> Iterator[tuple[Path, str]]:
    """Yields each file that the command reads, with the words that describe it in a message."""
    yield model, "the model itself"
    for path in filter(None, others):
        yield path, f"{path}, which this command reads"
    for path in weight_files(model):
        yield path, f"{path}, which holds the model's weights"


def _identity(path: Path) -> _Identity | None:
    """Returns a file's device and inode, or its real path if it does not exist yet.

    It returns None for what writing cannot harm, such as /dev/null, a pipe or an impossible name.
    """
    try:
        status = path.stat()
    except OSError:
        return os.path.realpath(path)
    except ValueError:
        return None
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None
