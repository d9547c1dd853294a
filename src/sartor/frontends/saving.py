"""`sartor.save`, which imports the code for the `.sartor` format only when it is called."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from sartor.support.errors import InputError

if TYPE_CHECKING:
    from sartor.frontends.network import Network


def save(network: Network, path: str | os.PathLike[str]) -> None:
    """Writes a `.sartor` file, which `load` reads on any back end.

    An earlier file is replaced only once the new one is whole.
    """
    from sartor.frontends.network import Network
    from sartor.frontends.serialized import calls
    from sartor.support.atomic_write import replacing

    if not isinstance(network, Network):
        given = type(network).__name__
        raise InputError(f"save takes a Network, not {given}; `sartor convert` takes a model file")
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"a network is saved to a path, not to {type(path).__name__}")
    network._recording(needs_outputs=True)
    pieces = calls.pieces(network._calls)
    with replacing(Path(os.fsdecode(path))) as file:
        file.writelines(pieces)
