# ruff: noqa: N818
"""ONNX Runtime's exceptions, each of which is also a `SartorError`."""

from __future__ import annotations

from sartor import BackendError, SartorError, UnsupportedError


class _StatusError(SartorError):
    """An error whose message starts with ONNX Runtime's status, which programs search for."""

    _status: str

    def __init_subclass__(cls, status: str = "") -> None:
        cls._status = status or cls._status

    def __str__(self) -> str:
        return f"[ONNXRuntimeError] : {self._status} : {super().__str__()}"


class Fail(_StatusError, status="1 : FAIL"):
    pass


class InvalidArgument(_StatusError, status="2 : INVALID_ARGUMENT"):
    pass


class NoSuchFile(_StatusError, status="3 : NO_SUCHFILE"):
    pass


class NoModel(_StatusError, status="4 : NO_MODEL"):
    pass


class EngineError(_StatusError, status="5 : ENGINE_ERROR"):
    pass


class RuntimeException(_StatusError, status="6 : RUNTIME_EXCEPTION"):
    pass


class InvalidProtobuf(_StatusError, status="7 : INVALID_PROTOBUF"):
    pass


class ModelLoaded(_StatusError, status="8 : MODEL_LOADED"):
    pass


class NotImplemented(_StatusError, status="9 : NOT_IMPLEMENTED"):
    pass


class InvalidGraph(_StatusError, status="10 : INVALID_GRAPH"):
    pass


class EPFail(_StatusError, status="11 : EP_FAIL"):
    pass


class BadValueError(SartorError, ValueError):
    """Raised where ONNX Runtime raises a plain ValueError."""


class LibraryError(SartorError, RuntimeError):
    """Raised where ONNX Runtime raises a plain RuntimeError."""


def translated(error: SartorError) -> SartorError:
    """Returns the exception that ONNX Runtime would raise in place of this one of Sartor's."""
    if isinstance(error, UnsupportedError):
        return NotImplemented(str(error))
    return EPFail(str(error)) if isinstance(error, BackendError) else Fail(str(error))
