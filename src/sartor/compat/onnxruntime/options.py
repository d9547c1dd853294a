"""SessionOptions and RunOptions, and the settings that apply to the whole process."""

from __future__ import annotations

import enum
import operator
from dataclasses import dataclass, field
from typing import Any, NoReturn

from sartor.compat import environment
from sartor.compat.onnxruntime import errors
from sartor.compat.onnxruntime.errors import LibraryError


class _NamedIntEnum(enum.IntEnum):
    """An IntEnum that prints as its name, as ONNX Runtime's enums do."""

    __str__ = enum.Enum.__str__


class GraphOptimizationLevel(_NamedIntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(_NamedIntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(_NamedIntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True, eq=False)
class _Options:
    logid: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    _entries: dict[str, str] = field(default_factory=dict)

    def __setattr__(self, name: str, value: Any) -> None:
        """Requires a value of the default's type, as ONNX Runtime's native classes do."""
        kind = type(getattr(self, name, value))
        if kind is int or kind is bool:
            value = kind(operator.index(value) if kind is int else value)
        elif not isinstance(value, kind):
            raise TypeError(f"{name} must be a {kind.__name__}, not {value!r}")
        object.__setattr__(self, name, value)

    def _entry(self, key: str) -> str:
        if key not in self._entries:
            raise LibraryError(f"the options have no entry {key!r}")
        return self._entries[key]


@dataclass(slots=True, eq=False)
class RunOptions(_Options):
    terminate: bool = False
    only_execute_path_to_fetches: bool = False

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return self._entry(key)


@dataclass(slots=True, eq=False)
class SessionOptions(_Options):
    intra_op_num_threads: int = 0
    use_per_session_threads: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    _sizes: dict[str, int] = field(default_factory=dict)
    # The rest have no effect.
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return self._entry(key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._sizes[name] = operator.index(size)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        """Does nothing, so the dimension stays open."""

    def has_providers(self) -> bool:
        return False

    def register_custom_ops_library(self, path: str) -> NoReturn:
        raise errors.Fail(f"cannot load {path!r}: Sartor runs no libraries of operators")

    def add_initializer(self, *arguments: Any) -> NoReturn:
        raise errors.NotImplemented("Sartor takes a model's weights only from its files")

    add_external_initializers = add_external_initializers_from_files_in_memory = add_initializer


@dataclass
class _Process:
    threads: int = 0
    seed: int | None = None


_PROCESS = _Process()


def set_seed(seed: int) -> None:
    """Sets the seed for the random operators of sessions that are created later."""
    _PROCESS.seed = operator.index(seed) % 2**64


def set_global_thread_pool_sizes(
    intra_op_num_threads: int = 0, inter_op_num_threads: int = 0
) -> None:
    """Sets the thread count for later sessions that turn `use_per_session_threads` off."""
    _PROCESS.threads = operator.index(intra_op_num_threads)


def load_arguments(options: SessionOptions) -> dict[str, Any]:
    """Translates a session's options into the keywords of `sartor.load`."""
    threads = options.intra_op_num_threads if options.use_per_session_threads else _PROCESS.threads
    return {
        "backends": environment.backends(),
        "threads": threads if threads > 0 else None,
        "spin": options._entries.get("session.intra_op.allow_spinning") != "0",
        "seed": _PROCESS.seed,
    }
