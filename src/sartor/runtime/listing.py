"""The machine code that a model would get, on this processor or another."""

from __future__ import annotations

from collections.abc import Callable

from sartor.backends import start
from sartor.backends.cpu import features
from sartor.backends.cpu.listing import Listed, ListingBackend
from sartor.runtime.model import Model, Source, parsed_source
from sartor.runtime.options import checked_options, warn_if_not_half


def listing(
    source: Source,
    target: str | None = None,
    *,
    precision: str = "single",
    prepare: Callable[[Model], object] = lambda model: model.prepare({}),
) -> list[Listed]:
    """The distinct kernels, in order of first use. `prepare` gives the model its input shapes."""
    options = checked_options(1, precision=precision)
    backend = ListingBackend(options, features.host() if target is None else features.named(target))
    warn_if_not_half([backend])
    prepare(Model(parsed_source(source), [backend, start("reference", options)], {}, None))
    return list(backend.kernels.values())
