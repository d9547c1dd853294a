"""The Sartor models behind a session, and ONNX Runtime's rules for what a run may be given."""

from __future__ import annotations

import mmap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import sartor
from sartor.compat.onnxruntime import errors
from sartor.compat.onnxruntime.copying import write_copy
from sartor.compat.onnxruntime.header import Dimension, Header, NodeArg, read_header
from sartor.compat.onnxruntime.options import RunOptions, SessionOptions, load_arguments
from sartor.ir import Array
from sartor.ir.conversion import checked_cast
from sartor.runtime import signature
from sartor.runtime.pickling import Recipe
from sartor.support import forks

Ranks = tuple[int, ...]


class Engine:
    """An input that is declared as a scalar, or without a shape, takes arrays of any rank.

    Each set of ranks has a model of its own, which the first run with them loads.
    """

    def __init__(self, source: Path | bytes, options: SessionOptions) -> None:
        self._source = source
        self.header = _read(source)
        self._recipe = Recipe(source, {})  # once it has digests, every load gives the same weights
        self._arguments = load_arguments(options)
        self.profiler = sartor.Profiler() if options.enable_profiling else None
        self.inputs = [_with_sizes(each, options._sizes) for each in self.header.inputs]
        self.outputs = [_with_sizes(each, options._sizes) for each in self.header.outputs]
        self.input_names = [each.name for each in self.inputs]
        self._output_names = [each.name for each in self.outputs]
        self._models: dict[Ranks, sartor.Model] = {}
        self._lock = forks.lock()
        self._latest: sartor.Model | None = None
        if self.header.shapeless.isdisjoint(self.input_names):
            self._latest = self._model(tuple(len(each.shape) for each in self.inputs))
            found = {info.name: info.shape for info in self._latest.outputs}
            self.outputs = [self._merged(each, found[each.name]) for each in self.outputs]
            self._recipe = Recipe.of_model(self._latest)
        else:
            try:
                self._recipe = Recipe.of_file(source)
            except sartor.SartorError as error:
                raise errors.translated(error) from None

    def run(
        self, names: Sequence[str] | None, feed: Mapping[str, Any], options: RunOptions | None
    ) -> list[Array]:
        if options is not None and options.terminate:
            raise errors.Fail("the run's options say to terminate")
        if isinstance(names, str) and names:
            raise TypeError(f"the outputs' names must be a list, not the string {names!r}")
        results = None
        if (model := self._latest) is not None:
            try:
                results = model.run(feed)
            except sartor.InputError:
                pass  # ONNX Runtime takes more than Sartor does, and tells more faults apart
            except sartor.SartorError as error:
                raise errors.translated(error) from None
        if results is None:
            results = self._run_checked(feed)
        try:
            return [results[name] for name in names or self._output_names]
        except KeyError as error:
            raise errors.InvalidArgument(
                f"the model has no output {error}; its outputs are {self._output_names}"
            ) from None

    def stop_profiling(self) -> None:
        with self._lock:
            self.profiler = None
            for model in self._models.values():
                model.profiler = None

    def copy_to(self, path: str) -> None:
        write_copy(self._source, self._recipe.side_files or (), Path(path))

    def _run_checked(self, feed: Mapping[str, Any]) -> dict[str, Array]:
        if missing := [name for name in self.input_names if name not in feed]:
            raise errors.BadValueError(f"the inputs {missing} are missing from {list(feed)}")
        if unknown := [name for name in feed if name not in self.input_names]:
            raise errors.InvalidArgument(
                f"the model has no input {unknown[0]!r}; its inputs are {self.input_names}"
            )
        given = [feed[name] for name in self.input_names]
        try:
            pairs = zip(self.inputs, given, strict=True)
            ranks = tuple(len(each.shape) or np.ndim(item) for each, item in pairs)
            model = self._model(ranks)
            arrays = signature.checked_arrays(
                model.inputs,
                [
                    checked_cast(item, info.dtype) if isinstance(item, list) else item
                    for info, item in zip(model.inputs, given, strict=True)
                ],
            )
            signature.opened(model.inputs, [array.shape for array in arrays])
        except (sartor.InputError, OverflowError, TypeError, ValueError) as error:
            raise errors.InvalidArgument(str(error)) from None
        self._latest = model
        try:
            return model.run(arrays)
        except sartor.SartorError as error:
            raise errors.translated(error) from None

    def _model(self, ranks: Ranks) -> sartor.Model:
        with self._lock:
            if ranks not in self._models:
                self._models[ranks] = self._load(ranks)
            return self._models[ranks]

    def _load(self, ranks: Ranks) -> sartor.Model:
        shapes = {
            own.name: shape
            for own, declared, rank in zip(self.inputs, self.header.inputs, ranks, strict=True)
            if (shape := own.shape or [None] * rank) != declared.shape
            or own.name in self.header.shapeless
        }
        recipe = self._recipe.with_options(shapes=shapes or None, **self._arguments)
        try:
            model: sartor.Model = recipe.load()
        except sartor.SartorError as error:
            raise errors.translated(error) from None
        model.profiler = self.profiler
        return model

    def _merged(self, declared: NodeArg, found: Sequence[Dimension]) -> NodeArg:
        """A size that is inferred wins. Otherwise the file's word does."""
        if len(found) != len(declared.shape):
            is_inferred = found or declared.name in self.header.shapeless
            return declared._reshaped(found) if is_inferred else declared
        pairs = zip(found, declared.shape, strict=True)
        return declared._reshaped([a if isinstance(a, int) or b is None else b for a, b in pairs])


def _with_sizes(argument: NodeArg, sizes: Mapping[Any, int]) -> NodeArg:
    return argument._reshaped([sizes.get(each, each) for each in argument.shape])


def _read(source: Path | bytes) -> Header:
    if isinstance(source, bytes):
        return read_header(source, "the model's bytes")
    label = repr(str(source))
    try:
        if not source.stat().st_size:
            return read_header(b"", label)
        with (
            source.open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
        ):
            return read_header(data, label)
    except (FileNotFoundError, NotADirectoryError):
        raise errors.NoSuchFile(f"cannot load {label}: there is no such file") from None
    except IsADirectoryError:
        raise errors.InvalidProtobuf(f"cannot load {label}: it is a directory") from None
    except (OSError, ValueError) as error:
        raise errors.Fail(f"cannot load {label}: {error}") from None
