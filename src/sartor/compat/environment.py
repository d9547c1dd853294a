"""What the environment says about programs that cannot say it themselves."""

from __future__ import annotations

import os


def backends() -> list[str] | None:
    """Those that SARTOR_BACKENDS lists, or None for the default."""
    names = (name.strip() for name in os.environ.get("SARTOR_BACKENDS", "").split(","))
    return [name for name in names if name] or None
