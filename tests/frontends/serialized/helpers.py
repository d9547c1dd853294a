"""Converts models, and takes `.sartor` files apart with the `safetensors` package."""

import json
from pathlib import Path

import safetensors.numpy

from sartor import frontends
from sartor.frontends.serialized import calls
from sartor.frontends.serialized.conversion import converted

FIRST_VERSION = Path(__file__).parents[2] / "stored" / "version-1"


def convert(source):
    return b"".join(converted(frontends.read(source)))


def network_bytes(network):
    """Unlike `sartor.save`, this also takes a network without outputs."""
    return b"".join(calls.pieces(network._calls))


def edited(kind, change=lambda graph: None, **metadata):
    """One of the first version's files, after `change` has worked on its graph."""
    with safetensors.safe_open(FIRST_VERSION / f"{kind}.sartor", "np") as file:
        entries, arrays = file.metadata(), {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    change(graph := json.loads(entries["graph"]))
    return safetensors.numpy.save(arrays, entries | {"graph": json.dumps(graph)} | metadata)
