"""`TypeHelper`, with which Optimum and others choose the types of the tensors that they bind."""

from __future__ import annotations

import importlib
from typing import Any

import numpy as np

from sartor.compat.onnxruntime import element_types
from sartor.compat.onnxruntime.errors import BadValueError, LibraryError
from sartor.compat.onnxruntime.metadata import NodeArg
from sartor.compat.onnxruntime.session import InferenceSession


class TypeHelper:
    """Converts types such as "tensor(float)". PyTorch is imported only when it is asked about."""

    @staticmethod
    def get_input_type(ort_session: InferenceSession, name: str) -> str:
        return _type_of(ort_session.get_inputs(), name, "input")

    @staticmethod
    def get_output_type(ort_session: InferenceSession, name: str) -> str:
        return _type_of(ort_session.get_outputs(), name, "output")

    @staticmethod
    def ort_type_to_onnx_type(ort_type: str) -> int:
        if (code := element_types.code_named(ort_type)) is None:
            raise BadValueError(f"{ort_type!r} is no type of a tensor")
        return code

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> type:
        try:
            dtype = element_types.numpy_type(TypeHelper.ort_type_to_onnx_type(ort_type))
        except LibraryError:
            raise BadValueError(f"a session cannot take {ort_type!r} as a NumPy array") from None
        return bool if dtype == np.bool_ else dtype.type

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        return TypeHelper.numpy_type_to_torch_type(TypeHelper.ort_type_to_numpy_type(ort_type))

    @staticmethod
    def numpy_type_to_torch_type(numpy_type: Any) -> Any:
        """The two libraries have the same names for their types."""
        name = np.dtype(numpy_type).name
        if (found := getattr(importlib.import_module("torch"), name, None)) is None:
            raise BadValueError(f"PyTorch has no type {name}")
        return found

    @staticmethod
    def torch_type_to_numpy_type(torch_type: Any) -> type:
        try:
            code = element_types.type_code(np.dtype(str(torch_type).removeprefix("torch.")))
        except (LibraryError, TypeError):
            raise BadValueError(f"a session cannot take {torch_type} as a NumPy array") from None
        return TypeHelper.ort_type_to_numpy_type(element_types.type_name(code))

    @staticmethod
    def get_io_numpy_type_map(ort_session: InferenceSession) -> dict[str, type]:
        tensors = (*ort_session.get_inputs(), *ort_session.get_outputs())
        return {each.name: TypeHelper.ort_type_to_numpy_type(each.type) for each in tensors}


def _type_of(tensors: list[NodeArg], name: str, kind: str) -> str:
    for each in tensors:
        if each.name == name:
            return each.type
    raise BadValueError(f"the model has no {kind} {name!r}")
