"""Writes small TFLite files.

writer = Writer()
x = writer.input("x", (1, 4), np.float32)
(y,) = writer.operator("SOFTMAX", [x], [np.float32], Options("Softmax", beta=1.0))
data = writer.finish([y])
"""

from dataclasses import dataclass

import flatbuffers
import numpy as np
import tflite
from flatbuffers import flexbuffers

from sartor import Quantization

_ENUMERATIONS = (tflite.ActivationFunctionType, tflite.MirrorPadMode, tflite.Padding)


class Options:
    """Any options table, by its name without "Options". Enumerations may be given by name."""

    def __init__(self, table, **fields):
        self.table, self.fields = f"{table}Options", fields

    def __repr__(self):
        return ",".join(f"{name}={value}" for name, value in self.fields.items())


@dataclass
class Tensor:
    name: str
    shape: tuple
    type: int
    buffer: int = 0
    quantization: Quantization | None = None
    signature: tuple | None = None
    is_variable: bool = False
    blocks: tuple | None = None  # the tensors of their scales and zero points, and their size
    sparsity: tuple | None = None  # the order, the blocked axes, and a size or CSR for each level


@dataclass
class Operator:
    code: int
    inputs: list
    outputs: list
    options: Options | dict | None  # a custom operator's are a dict
    intermediates: list | None = None


def type_code(dtype):
    """Takes a NumPy type, or the schema's name for any other."""
    return getattr(
        tflite.TensorType, dtype if isinstance(dtype, str) else np.dtype(dtype).name.upper()
    )


class Writer:
    """Tensors are known by their indices. The lists may be edited, to make a damaged file."""

    def __init__(self):
        self.tensors, self.operators, self.inputs = [], [], []
        self.buffers, self.codes = [b""], []
        self.graphs, self.outputs, self.index = [self], [], 0

    def tensor(self, dtype, shape=(), name=None, **details):
        name = f"t{len(self.tensors)}" if name is None else name
        self.tensors.append(Tensor(name, tuple(shape), type_code(dtype), **details))
        return len(self.tensors) - 1

    def input(self, name, shape, dtype=np.float32, **details):
        self.inputs.append(self.tensor(dtype, shape, name, **details))
        return self.inputs[-1]

    def constant(self, array, **details):
        self.buffers.append(array.tobytes())
        return self.tensor(array.dtype, array.shape, buffer=len(self.buffers) - 1, **details)

    def operator(self, name, inputs, outputs, options=None, version=1):
        """An output is a tensor's index, or the type of a new one. Other names are custom ones."""
        if (name, version) not in self.codes:
            self.codes.append((name, version))
        outputs = [each if isinstance(each, int) else self.tensor(each) for each in outputs]
        self.operators.append(
            Operator(self.codes.index((name, version)), list(inputs), outputs, options)
        )
        return outputs

    def subgraph(self):
        """A writer for a further graph. Set its `outputs`, and refer to it by its `index`."""
        other = Writer()
        other.buffers, other.codes, other.graphs = self.buffers, self.codes, self.graphs
        other.index = len(self.graphs)
        self.graphs.append(other)
        return other

    def _graph(self, builder):
        return _table(
            builder,
            "SubGraph",
            tensors=_tables(builder, [_tensor(builder, each) for each in self.tensors]),
            inputs=self.inputs,
            outputs=list(self.outputs),
            operators=_tables(builder, [_operator(builder, each) for each in self.operators]),
        )

    def finish(self, outputs, signatures=None, metadata=None):
        """`signatures` gives the index of a graph for each key, and `metadata` of a buffer."""
        builder, self.outputs = flatbuffers.Builder(1024), outputs
        signed = [
            _signature(builder, key, index, self.graphs)
            for key, index in (signatures or {}).items()
        ]
        notes = [_table(builder, "Metadata", name=k, buffer=v) for k, v in (metadata or {}).items()]
        model = _table(
            builder,
            "Model",
            version=3,
            operator_codes=_tables(builder, [_code(builder, *each) for each in self.codes]),
            subgraphs=_tables(builder, [each._graph(builder) for each in self.graphs]),
            metadata=_tables(builder, notes) if notes else None,
            signature_defs=_tables(builder, signed) if signed else None,
            buffers=_tables(builder, [_buffer(builder, each) for each in self.buffers]),
        )
        builder.Finish(model, b"TFL3")
        return bytes(builder.Output())


def _table(builder, table, **fields):
    """A list is a vector of int32, and None is left out."""
    values = {}
    for name, value in fields.items():
        if isinstance(value, list | tuple):
            value = np.array(value, np.int32)
        if isinstance(value, np.ndarray):
            value = builder.CreateNumpyVector(value)
        elif isinstance(value, str):
            value = builder.CreateString(value)
        if value is not None:
            values[name.title().replace("_", "")] = value
    getattr(tflite, f"{table}Start")(builder)
    for name, value in values.items():
        getattr(tflite, f"{table}Add{name}")(builder, value)
    return builder.EndObject()


def _tables(builder, offsets):
    builder.StartVector(4, len(offsets), 4)
    for offset in reversed(offsets):
        builder.PrependUOffsetTRelative(offset)
    return builder.EndVector()


def _signature(builder, key, index, graphs):
    """Its inputs and outputs have their tensors' names."""
    ports = {}
    for graph in graphs[index : index + 1]:
        for side, numbers in (("inputs", graph.inputs), ("outputs", graph.outputs)):
            named = [(graph.tensors[number].name, number) for number in numbers]
            maps = [_table(builder, "TensorMap", name=name, tensor_index=n) for name, n in named]
            ports[side] = _tables(builder, maps)
    return _table(builder, "SignatureDef", signature_key=key, subgraph_index=index, **ports)


def _buffer(builder, data):
    """A range stands for those bytes of the file."""
    if isinstance(data, range):
        return _table(builder, "Buffer", offset=data.start, size=len(data))
    builder.Prep(16, len(data))
    return _table(builder, "Buffer", data=np.frombuffer(data, np.uint8) if data else None)


def _code(builder, name, version):
    custom = not hasattr(tflite.BuiltinOperator, name)
    code = getattr(tflite.BuiltinOperator, "CUSTOM" if custom else name)
    return _table(
        builder,
        "OperatorCode",
        deprecated_builtin_code=min(code, 127),
        builtin_code=code,
        version=version,
        custom_code=name if custom else None,
    )


def _tensor(builder, tensor):
    quantization = tensor.quantization and _table(
        builder,
        "QuantizationParameters",
        scale=np.array(tensor.quantization.scale, np.float32),
        zero_point=np.array(tensor.quantization.zero_point, np.int64),
        quantized_dimension=tensor.quantization.axis,
    )
    if tensor.blocks:
        builder.StartObject(3)
        for slot, number in enumerate(tensor.blocks):
            builder.PrependInt32Slot(slot, number, 0)
        details = builder.EndObject()
        quantization = _table(builder, "QuantizationParameters", details_type=2, details=details)
    return _table(
        builder,
        "Tensor",
        name=tensor.name,
        shape=tensor.shape,
        type=tensor.type,
        buffer=tensor.buffer,
        quantization=quantization,
        shape_signature=tensor.signature,
        is_variable=tensor.is_variable,
        sparsity=tensor.sparsity and _sparsity(builder, *tensor.sparsity),
    )


def _sparsity(builder, order, blocked, levels):
    def level(given):
        if isinstance(given, int):
            return _table(builder, "DimensionMetadata", dense_size=given)
        fields = {}
        for name, array in zip(("array_segments", "array_indices"), given, strict=True):
            kind = f"{array.dtype.name.title()}Vector"
            fields[name] = _table(builder, kind, values=array)
            fields[f"{name}_type"] = getattr(tflite.SparseIndexVector, kind)
        return _table(builder, "DimensionMetadata", format=1, **fields)

    metadata = _tables(builder, [level(each) for each in levels])
    fields = {"traversal_order": order, "block_map": blocked, "dim_metadata": metadata}
    return _table(builder, "SparsityParameters", **fields)


def _enumerated(value):
    if isinstance(value, str):
        return next((getattr(each, value) for each in _ENUMERATIONS if hasattr(each, value)), value)
    return value


def _operator(builder, operator):
    union = {}
    if isinstance(options := operator.options, dict):
        union["custom_options"] = np.frombuffer(flexbuffers.Dumps(options), np.uint8)
    elif isinstance(options, bytes):
        union["custom_options"] = np.frombuffer(options, np.uint8)
    elif options:
        fields = {name: _enumerated(value) for name, value in options.fields.items()}
        first = hasattr(tflite.BuiltinOptions, options.table)
        kinds = tflite.BuiltinOptions if first else tflite.BuiltinOptions2
        field = "builtin_options" if first else "builtin_options_2"
        union[field] = _table(builder, options.table, **fields)
        union[f"{field}_type"] = getattr(kinds, options.table)
    return _table(
        builder,
        "Operator",
        opcode_index=operator.code,
        inputs=operator.inputs,
        outputs=operator.outputs,
        intermediates=operator.intermediates or None,
        **union,
    )
