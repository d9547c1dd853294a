"""From a source and options to a model."""

from __future__ import annotations

import os
import pickle
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeAlias

from sartor.backends import start
from sartor.compiler.observation import DebugCallback, checked_debug
from sartor.frontends import NO_SIGNATURES, Given, parse, read
from sartor.frontends.custom import Operator, with_operators
from sartor.frontends.importer.parsed import ParsedModel
from sartor.runtime.cache.snapshots import NO_SNAPSHOTS, Snapshots
from sartor.runtime.cache.sources import KnownFile
from sartor.runtime.model import Model
from sartor.runtime.options import (
    DEFAULT_BACKENDS,
    checked_options,
    require_no_idle_option,
    warn_if_not_half,
)
from sartor.runtime.pickling import Recipe
from sartor.runtime.preprocessing import Preprocess, Preprocessed
from sartor.runtime.signature import Shapes, shapes_by_name
from sartor.runtime.state import checked_seed
from sartor.support import cache
from sartor.support.errors import InputError
from sartor.support.limits import Limits, checked_limits, enforced
from sartor.support.profiler import Profiler

if TYPE_CHECKING:
    from sartor.frontends.network import Network

Source: TypeAlias = "Given | Network | ParsedModel"
_FILES = (str, os.PathLike, bytes, bytearray, memoryview)


def load(
    source: Source,
    *,
    backends: Sequence[str] | None = None,
    threads: int | None = None,
    device: Any = None,
    precision: str = "single",
    cores: Iterable[int] | None = None,
    spin: bool = True,
    tuning: str | None = None,
    signature: str | None = None,
    shapes: Shapes | None = None,
    outputs: Sequence[str] | None = None,
    preprocess: Preprocess | Mapping[str, Preprocess] | None = None,
    operators: Mapping[str, Operator] | None = None,
    seed: int | None = None,
    debug: DebugCallback | None = None,
    profiler: Profiler | None = None,
    limits: Limits | None = None,
) -> Model:
    """Reads a TFLite or ONNX model, or a `Network`, and compiles it if its input shapes are fixed.

    `backends` are in order of preference. `threads` defaults to the cores that the process may
    use. `device` picks an OpenCL device by name or index. `shapes` overrides the file's input
    shapes, and `outputs` names the tensors to return in place of the file's outputs.
    `preprocess` makes image inputs take uint8 frames. `debug` is called with every layer's output,
    and `profiler` records events from the load on. `precision="half"` multiplies in float16 where
    the processor can. `cores` pins the threads, and `spin=False` lets them sleep at once.
    `seed` makes random operators give the same sequence every time. `signature` picks one of a
    TFLite file's. `operators` are Python functions for operators of your own, by name.
    `tuning="rapid"` or `"exhaustive"` times OpenCL kernels, and keeps the fastest in the cache.
    `device` and `tuning` are an InputError unless a listed back end can take them.
    `limits` bound what the model may ask for, in this call and in its runs.
    """
    given = {name: each for name, each in locals().items() if name not in ("source", "profiler")}
    names = DEFAULT_BACKENDS if backends is None else _listed(backends, "backends")
    options = checked_options(threads, device, precision, cores, spin, tuning)
    require_no_idle_option(options, names)
    with enforced(checked_limits(limits)):
        store = cache.current()
        known = KnownFile(read(source), signature, store) if isinstance(source, _FILES) else None
        parsed = known or parsed_source(source, outputs is None, signature)
        if scalars := _said_to_be_scalars(parsed, shapes):
            file: Any = known.parsed if known else parsed
            parsed = replace(file, shapeless=set(parsed.shapeless) - scalars)
        if operators is not None:
            parsed = with_operators(known.parsed if known is parsed else parsed, operators)
        is_as_known = parsed is known
        started = [start(name, options) for name in names]
        warn_if_not_half(started)
        if preprocess is not None:
            parsed = Preprocessed(parsed, preprocess)
        snapshots = NO_SNAPSHOTS
        identities = [(each.name, each.identity) for each in started if each.identity is not None]
        if known and is_as_known and debug is None and len(identities) == len(started):
            frames = dict(preprocess) if isinstance(preprocess, Mapping) else preprocess
            snapshots = Snapshots(store, (known.facts, identities, pickle.dumps(frames)), started)
        model = Model(
            parsed,
            started,
            {} if shapes is None else shapes,
            None if outputs is None else _listed(outputs, "outputs"),
            checked_debug(debug),
            profiler,
            checked_seed(seed),
            snapshots,
            calls_back=debug is not None or operators is not None,
        )
        if known and model._engine.parsed is not None:
            known.keep_for_later()
    model._engine.recipe = Recipe.of(source, known, given | {"cores": options.cores or None})
    return model


def parsed_source(
    source: Source, needs_outputs: bool = True, signature: str | None = None
) -> ParsedModel:
    from sartor.frontends.network import Network  # which a file's load does without

    if signature is not None and isinstance(source, Network | ParsedModel):
        raise InputError(NO_SIGNATURES)
    if isinstance(source, Network):
        return source._recording(needs_outputs)
    return source if isinstance(source, ParsedModel) else parse(source, signature)


def _said_to_be_scalars(parsed: ParsedModel, shapes: Shapes | None) -> set[str]:
    """Among the inputs of unknown rank, whose shapes alone would not show that they were given."""
    given = shapes_by_name(parsed.inputs, shapes) if parsed.shapeless and shapes else {}
    return {name for name in parsed.shapeless if given.get(name) == ()}


def _listed(names: Sequence[str], what: str) -> list[str]:
    listed = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    if not all(isinstance(name, str) for name in listed):
        raise InputError(f"{what} must be a list of names, not {names!r}")
    if not listed:
        raise InputError(f"{what} must name at least one")
    return [str(name) for name in dict.fromkeys(listed)]
