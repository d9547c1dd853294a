"""InferenceSession, the class through which ONNX Runtime's users load and run a model."""

from __future__ import annotations

import copy
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from sartor import SartorError
from sartor.compat.onnxruntime.errors import BadValueError, LibraryError
from sartor.compat.onnxruntime.metadata import ModelMetadata, NodeArg, model_metadata
from sartor.compat.onnxruntime.options import RunOptions, SessionOptions
from sartor.compat.onnxruntime.profiling import write_profile
from sartor.compat.onnxruntime.runner import SessionRunner
from sartor.compat.onnxruntime.values import IOBinding, OrtValue
from sartor.ir import Array

PROVIDER = "CPUExecutionProvider"

Providers = Sequence[str | tuple[str, dict[Any, Any]]] | None
ProviderOptions = Sequence[dict[Any, Any]] | None


class InferenceSession:
    """ONNX Runtime's InferenceSession. Several threads may run it at once.

    Its private attributes have the same names as the original's, so that a subclass that works with
    ONNX Runtime overwrites none of them.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Providers = None,
        provider_options: ProviderOptions = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise TypeError(f"a model is a path or bytes, not {type(path_or_bytes).__name__}")
        if not isinstance(sess_options, SessionOptions | None):
            raise TypeError(f"sess_options must be SessionOptions, not {sess_options!r}")
        _warn_of_other_providers(providers)
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._model_path = None if self._model_bytes is not None else os.fsdecode(path_or_bytes)
        self._providers = [PROVIDER]
        self._sess_options = options = copy.deepcopy(sess_options or SessionOptions())
        source = Path(self._model_path).absolute() if self._model_path else self._model_bytes or b""
        self._sess = SessionRunner(source, options)
        self._inputs_meta, self._outputs_meta = [*self._sess.inputs], [*self._sess.outputs]
        if options.optimized_model_filepath:
            self._sess.copy_to(options.optimized_model_filepath)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Array]:
        return self._sess.run(output_names, input_feed, run_options)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        feed = {name: value.numpy() for name, value in input_dict_ort_values.items()}
        return list(map(OrtValue, self._sess.run(output_names, feed, run_options)))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Array], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Runs in the background, then calls back with the results, `user_data` and any error."""
        from sartor.runtime.execution.background import executor  # it is slow to import

        def work(feed: Mapping[str, Any]) -> None:
            try:
                results, message = self._sess.run(output_names, feed, run_options), ""
            except (SartorError, TypeError) as error:
                results, message = [], str(error)
            callback(results, user_data, message)

        executor(self._sess).submit(work, dict(input_feed))

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        if iobinding._session is not self._sess:
            raise BadValueError("the binding belongs to another session")
        if not iobinding._bound_outputs:
            raise LibraryError("no output is bound")
        try:
            results = self._sess.run(list(iobinding._bound_outputs), iobinding._inputs, run_options)
        except SartorError as error:
            raise LibraryError(str(error)) from None
        iobinding._write_results(results)

    def get_inputs(self) -> list[NodeArg]:
        return self._inputs_meta

    def get_outputs(self) -> list[NodeArg]:
        return self._outputs_meta

    def get_overridable_initializers(self) -> list[NodeArg]:
        """Returns none, because Sartor treats an input with an initializer as a constant."""
        return []

    def get_modelmeta(self) -> ModelMetadata:
        return model_metadata(self._sess.metadata)

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return self._providers

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {PROVIDER: {}}

    def set_providers(
        self, providers: Providers = None, provider_options: ProviderOptions = None
    ) -> None:
        _warn_of_other_providers(providers)

    def disable_fallback(self) -> None:
        """Does nothing: the list of back ends decides where a layer may fall back to."""

    enable_fallback = disable_fallback

    def end_profiling(self) -> str:
        """Writes the profile, if there is one, and returns the file's name."""
        if (profiler := self._sess.profiler) is None:
            return ""
        self._sess.stop_profiling()
        return write_profile(profiler, self._sess_options.profile_file_prefix)


def _warn_of_other_providers(providers: Providers) -> None:
    """Warns about each provider but the CPU's. ONNX Runtime too only warns, and falls back."""
    names = [providers] if isinstance(providers, str) else providers or ()
    for name in (each[0] if isinstance(each, tuple | list) else each for each in names):
        if name != PROVIDER:
            message = f"the provider {name!r} is not used: SARTOR_BACKENDS says where models run"
            warnings.warn(message, stacklevel=3)
