"""Runs a session on Sartor models, and checks its inputs by ONNX Runtime's rules."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import sartor
from sartor.compat.onnxruntime import errors
from sartor.compat.onnxruntime.metadata import Dimension, NodeArg, node_arg
from sartor.compat.onnxruntime.model_copy import write_copy
from sartor.compat.onnxruntime.opening import open_model
from sartor.compat.onnxruntime.options import RunOptions, SessionOptions, load_arguments
from sartor.ir import Array
from sartor.ir.conversion import checked_cast
from sartor.runtime import signature
from sartor.runtime.cache.sources import CachedModelFile
from sartor.runtime.pickling import Recipe
from sartor.support import forks

Ranks = tuple[int, ...]  # the rank of each input


class SessionRunner:
    """The state behind an `InferenceSession`: its loaded models and its declared tensors.

    ONNX Runtime accepts an array of any rank for an input that is declared as a scalar or without a
    shape, whereas a Sartor model has fixed ranks. So there is a model for each combination of
    ranks, which is loaded by the first run that has it.
    """

    def __init__(self, source: Path | bytes, options: SessionOptions) -> None:
        self._source = source
        file, self.metadata = open_model(source)
        # The recipe has the files' digests, so a later load gets the same weights or fails.
        self._recipe = Recipe.of(source, file, {})
        self._arguments = load_arguments(options)
        self.profiler = sartor.Profiler() if options.enable_profiling else None
        self.inputs = [_with_sizes(node_arg(each), options._sizes) for each in self.metadata.inputs]
        self.outputs = [
            _with_sizes(node_arg(each), options._sizes) for each in self.metadata.outputs
        ]
        self.input_names = [each.name for each in self.inputs]
        self._output_names = [each.name for each in self.outputs]
        self._models: dict[Ranks, sartor.Model] = {}
        self._lock = forks.lock()
        self._latest: sartor.Model | None = None
        if all(each.shape is not None for each in self.metadata.inputs):
            ranks = tuple(len(each.shape) for each in self.inputs)
            self._latest = self._models[ranks] = self._load(ranks, file)
            inferred = {info.name: info.shape for info in self._latest.outputs}
            self.outputs = [
                _with_inferred_shape(each, inferred[each.name], declared.shape is not None)
                for each, declared in zip(self.outputs, self.metadata.outputs, strict=True)
            ]

    def run(
        self, names: Sequence[str] | None, feed: Mapping[str, Any], options: RunOptions | None
    ) -> list[Array]:
        """Tries the model that ran last, and checks the inputs only if that refuses them."""
        if options is not None and options.terminate:
            raise errors.Fail("the run's options say to terminate")
        if isinstance(names, str) and names:
            raise TypeError(f"the outputs' names must be a list, not the string {names!r}")
        results = None
        if (model := self._latest) is not None:
            try:
                results = model.run(feed)
            except sartor.InputError:
                pass  # `_run_checked` accepts more, and raises ONNX Runtime's own exceptions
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
        """Validates and converts the inputs, and runs the model for their ranks."""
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
            signature.check_shapes(model.inputs, [array.shape for array in arrays])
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

    def _load(self, ranks: Ranks, file: CachedModelFile | None = None) -> sartor.Model:
        """Loads the model for inputs of these ranks. An open `file` saves reading it again."""
        shapes = {
            own.name: shape
            for own, declared, rank in zip(self.inputs, self.metadata.inputs, ranks, strict=True)
            if tuple(shape := own.shape or [None] * rank) != declared.shape
        }
        options = {"shapes": shapes or None, **self._arguments}
        try:
            if file is None:
                model = self._recipe.with_options(**options).load()
            else:
                model = sartor.load(file, **options)
        except sartor.SartorError as error:
            raise errors.translated(error) from None
        model.profiler = self.profiler
        return model


def _with_inferred_shape(
    declared: NodeArg, inferred: Sequence[Dimension], has_rank: bool
) -> NodeArg:
    """Merges an output's shapes. An inferred size wins, but a declared one beats a mere name.

    `has_rank` says whether the file declares a shape for the output at all.
    """
    if len(inferred) != len(declared.shape):
        return declared._reshaped(inferred) if inferred or not has_rank else declared
    pairs = zip(inferred, declared.shape, strict=True)
    return declared._reshaped([a if isinstance(a, int) or b is None else b for a, b in pairs])


def _with_sizes(argument: NodeArg, sizes: Mapping[Any, int]) -> NodeArg:
    """Applies the session's overrides of free dimensions, which go by name."""
    return argument._reshaped([sizes.get(each, each) for each in argument.shape])
