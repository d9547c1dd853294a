"""Reads settings from the environment that the other engines' interfaces have no way to pass."""

from __future__ import annotations

import os


def backends() -> list[str] | None:
    """Returns the back ends that SARTOR_BACKENDS lists, or None for the default."""
    names = (name.strip() for name in os.environ.get("SARTOR_BACKENDS", "").split(","))
    return [name for name in names if name] or None
