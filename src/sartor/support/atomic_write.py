"""Writes a file atomically, so that a failure leaves the earlier one whole."""

import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from sartor.support.errors import InputError

_PARTIAL = ".sartor-"  # the prefix of a file that is still being written


def is_partial(path: Path) -> bool:
    """Whether the name is that of a temporary file, which a killed `replacing` leaves behind."""
    return re.fullmatch(re.escape(_PARTIAL) + "[0-9a-f]{16}", path.name) is not None


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Opens a temporary file, which is renamed to `path` only once it is complete.

    Symbolic links are followed. A device or a pipe, such as /dev/null, is written to directly. Any
    failure to write is an InputError.
    """
    if "\0" in str(path):
        raise InputError(f"cannot write {str(path)!r}: no file can have that name")
    try:
        if path.exists() and not path.is_file():
            with path.open("wb") as stream:
                yield stream
            return
        target = Path(os.path.realpath(path))
        if target.exists():
            # `realpath` leads "missing/../file" to a file that the system does not find by that
            # name, so a caller's checks of `path` have not seen it. This raises for such a name.
            path.stat()
        partial = target.with_name(_PARTIAL + secrets.token_hex(8))
        file = partial.open("xb")
        try:
            with file:
                if target.is_file():
                    shutil.copymode(target, partial)
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from None
