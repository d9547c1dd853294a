"""Writes docs/reference/operators.md: `make operators`.

It builds each operator's graph for the cases of the tests and of the onnx package, with their own
types and with others in their place, and asks for each layer whether it has a kernel.
"""

import importlib
import struct
import warnings
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

from sartor import SartorError, UnsupportedError
from sartor.compiler.passes import optimise
from sartor.frontends import parse
from sartor.frontends.importer.nodes import Weights
from sartor.frontends.onnx.converters import CONVERTERS as ONNX_CONVERTERS
from sartor.frontends.onnx.registry import schema_of
from sartor.frontends.tflite import table as tflite_table
from sartor.frontends.tflite.operators import operator as tflite_operators
from sartor.ir import Layout
from sartor.ops.lowering import lower
from tests.frontends.harness import floats
from tests.frontends.onnx.writer import Case as OnnxCase
from tests.frontends.tflite.quantized_writer import Case, Tensor, on_grid, plain, reals
from tests.frontends.tflite.test_quantized import detector
from tests.frontends.tflite.writer import Options

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs/reference/operators.md"
FORMATS = {"TFLite": tflite_operators, "ONNX": ONNX_CONVERTERS}
MOST_CASES = 3  # for each operator and set of types
F32 = np.dtype(np.float32)
IN_PLACE = {"float32": ["integer", "bool"], "int8": ["uint8", "int16"], "uint8": ["int8"]}
DTYPES = {"integer": np.dtype("int32")} | {
    n: np.dtype(n) for n in ("bool", "int8", "uint8", "int16")
}
TYPES = ["float", "integer", "bool", "complex", "int8", "uint8", "int16", "8-bit weights"]
COMPARISONS = ("EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL", "NOT_EQUAL")
ALL = "cpu, opencl"

INTRODUCTION = f"""\
# Operators

`make operators` writes this page from the importers, here with onnx {onnx.__version__}.

`reference` runs every operator. The last column says which other back ends have kernels for it.
"in part" marks an operator with a type, an option or a step that only `reference` runs.

The types are those of the data that an operator was found to take. `float` is float32; kernels also
take float16, and float64 runs on `reference`. `int8`, `uint8` and `int16` are TFLite's quantized
forms, and `8-bit weights` is its dynamic-range form. A dash marks an operator with subgraphs, which
decide its types and kernels, or one on sequences, which takes any type and leaves only copies.

An operator, type or option that Sartor lacks is an `UnsupportedError`, which lists them all.

| In a TFLite file | Sartor |
|---|---|
| Weights that are sparse, float16, int4, uint4 or int2, or lie after the flatbuffer | Reads them. Sparse ones are expanded at load, and so are those of less than a byte, unless they are in blocks. |
| Weights in an external buffer | Reads them from the file that the buffer's group names, in the model's folder. Load such a model by its path. |
| An output of another type than its operator gives | A `ModelError`, except where LiteRT's kernel sets the type too, as in ADD, GATHER and the comparisons. `Model.outputs` then has the true type. |
| A complex tensor | A real one, with a last axis of size 2, also as an input or output |
| Quantized COS, L2_POOL_2D, LOCAL_RESPONSE_NORMALIZATION, POW, SIN, SQUARE | Goes by way of the real values, as Arm NN does. LiteRT refuses them. |
| Weights with a scale and a zero point for each block | In EMBEDDING_LOOKUP and FULLY_CONNECTED. See [quantized models](quantization.md#weights-of-less-than-a-byte). |
| LOCAL_RESPONSE_NORMALIZATION | As TensorFlow and LiteRT's default kernel. LiteRT's reference kernel has a window one too short. |
| Strings, hash tables, bfloat16 and 8-bit floats, inputs or computed values of less than a byte, scales along several axes | Unsupported |
"""  # noqa: E501


def case_files():
    """Of every table of cases among the importers' tests."""
    for path in sorted(ROOT.glob("tests/frontends/**/test_*.py")):
        module = importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
        for name, table in sorted(vars(module).items()):
            for case in table if name.isupper() and isinstance(table, list) else ():
                if hasattr(case, "write"):
                    yield case.write()[0]


def further_files():
    """For the operators whose tests are in no table."""
    x, pairs = reals(1, 4, 4, 2), Tensor(np.zeros(4, np.complex64))
    real, window = plain(0, F32), struct.pack("<6i", 1, 2, 2, 2, 2, 0)
    norm = Options("LocalResponseNormalization", radius=1, bias=1.0, alpha=1.0, beta=0.5)
    names = ("REAL", "IMAG", "COMPLEX_ABS", "FlexReal", "FlexImag", "FlexComplexAbs")
    cases = [Case(name, [pairs], [real]) for name in names]
    for name, lengths in (("RFFT2D", [4, 2]), ("FlexRFFT2D", [4, 2]), ("FlexRFFT", [2])):
        cases.append(Case(name, [x, plain(lengths)], [pairs]))
    for each in (x, on_grid(np.int8, 4, 0, (1, 4, 4, 2))):
        cases.append(Case("LOCAL_RESPONSE_NORMALIZATION", [each], [each], norm))
        cases += [Case(name, [each], [each]) for name in ("COS", "DENSIFY", "SIN", "SQUARE")]
        cases.append(Case("POW", [each, each], [each]))
        cases += [Case(name, [each, each], [plain(0, bool)]) for name in COMPARISONS]
    box = {"padding": "VALID", "ksize": [1, 2, 2, 2, 1], "strides": [1] * 5}
    for each in (reals(1, 3, 3, 3, 2), on_grid(np.int8, 4, 0, (1, 3, 3, 3, 2))):
        cases += [Case(name, [each], [each], box) for name in ("AveragePool3D", "MaxPool3D")]
    cases += [
        Case("FlexErf", [x], [x]),
        Case("MaxPoolingWithArgmax2D", [x], [x, x], window),
        Case("MaxUnpooling2D", [x, x], [x], window),
        Case("Convolution2DTransposeBias", [x, x.stored, reals(1).stored], [x], window),
        detector(F32, False, 1, 1),
        detector(np.uint8, False, 1, 1),
    ]
    boxes = [reals(3, 4), reals(3), plain(2), real, real]
    cases += [
        Case("MULTINOMIAL", [reals(1, 3), plain(2)], [plain(0, np.int64)]),
        Case("NON_MAX_SUPPRESSION_V4", boxes, [plain(0)] * 2),
        Case("NON_MAX_SUPPRESSION_V5", [*boxes, real], [plain(0), real, plain(0)]),
        Case("RANDOM_STANDARD_NORMAL", [plain([2])], [real]),
        Case("RANDOM_UNIFORM", [plain([2])], [real]),
        Case("UNIQUE", [reals(4)], [real, plain(0)]),
        Case("WHERE", [x], [plain(0, np.int64)]),
    ]
    matrix = floats(1, 3)
    cases += [OnnxCase(name, matrix) for name in ("RandomNormalLike", "RandomUniformLike")]
    cases += [OnnxCase(name, shape=[2]) for name in ("RandomNormal", "RandomUniform")]
    cases += [OnnxCase("Multinomial", matrix), OnnxCase("ConstantFill", matrix, opset=7)]
    return [each.write()[0] for each in cases]


def node_test_files():
    """Each has its further inputs stored, as a real model would."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = sorted(load_model_tests(kind="node"), key=lambda case: case.name)
    for case in cases:
        model, graph = case.model, case.model.graph
        if len(graph.node) == 1 and "_expanded" not in case.name:
            model = onnx.ModelProto.FromString(model.SerializeToString())
            for info, array in list(zip(graph.input, case.data_sets[0][0], strict=False))[1:]:
                if isinstance(array, np.ndarray | np.generic) and array.dtype.kind in "biuf":
                    tensor = numpy_helper.from_array(np.asarray(array), info.name)
                    model.graph.initializer.append(tensor)
            yield model.SerializeToString()


def plain_name(name):
    for prefix in (tflite_table.QUANTIZED, tflite_table.COMPLEX, tflite_table.BLOCKWISE):
        name = name.removeprefix(prefix)
    return name.removesuffix(" to complex").replace("custom operator ", "custom ").replace("'", "`")


def main_node(model):
    """The only one that the file has, beside those that the reader adds for its variables."""
    own = [node for node in model.body.nodes if node.operator in set(model.converters)]
    return own[-1] if len(own) == 1 or (own and model.variables) else None


def type_of(model, node):
    if node.operator.startswith(tflite_table.COMPLEX):
        return "complex"
    if node.operator.startswith(tflite_table.QUANTIZED):
        stored = [each for each in (*model.inputs, *node.declared) if each.quantization]
        return stored[0].dtype.name if stored else "8-bit weights"
    tensors = [*model.inputs, *(each.type for each in model.body.weights.values())]
    if node.declared and any(each.dtype == F32 for each in tensors):
        return "float"
    first = next((each.dtype for each in (*model.inputs, *node.declared)), F32)
    return {"f": "float", "i": "integer", "u": "integer", "b": "bool"}.get(first.kind)


def retyped(model, source, target):
    """With one type in place of another, unless the format rules that out."""
    if model.converters is ONNX_CONVERTERS:
        schema = schema_of(model.body.nodes[0])
        allowed = schema.inputs[0].types if schema and schema.inputs else ()
        if source != F32 or f"tensor({target})" not in allowed:
            return None

    def changed(each):
        if each.dtype != source:
            return each
        scales = each.quantization
        scales = scales and replace(scales, zero_point=(0,) * len(scales.scale))
        return replace(each, dtype=target, quantization=scales)

    weights = {
        name: Weights.of(each.constant.array().astype(target), changed(each.type).quantization)
        for name, each in model.body.weights.items()
        if each.type.dtype == source
    }
    nodes = [replace(n, declared=list(map(changed, n.declared))) for n in model.body.nodes]
    body = replace(model.body, nodes=nodes, weights={**model.body.weights, **weights})
    return replace(model, inputs=tuple(map(changed, model.inputs)), body=body)


def variants(model, known):
    """Of the types that are not yet `known` to load."""
    for source, names in IN_PLACE.items():
        if not model.variables and any(each.dtype == source for each in model.inputs):
            for name in names:
                if name not in known and (other := retyped(model, np.dtype(source), DTYPES[name])):
                    yield other


def has_kernel(layer):
    layouts = ([Layout.dense(x.shape) for x in side] for side in (layer.inputs, layer.outputs))
    try:
        lower(layer, *layouts)
    except UnsupportedError:
        return False
    return True


def kernels(model):
    """For each layer, whether it has one. None if the model does not load."""
    shapes = [tuple(n if isinstance(n, int) else 1 for n in each.shape) for each in model.inputs]
    try:
        graph = model.build(shapes, [y.name for y in model.outputs])
        optimise(graph)
    except SartorError:
        return None
    return [has_kernel(layer) for layer in graph.layers() if layer not in graph.control]


def survey():
    """By format and operator, the types that load, and whether each case has all its kernels."""
    found, tried = defaultdict(lambda: (set(), set())), Counter()
    for data in (*case_files(), *further_files(), *node_test_files()):
        try:
            model = parse(data)
        except SartorError:
            continue
        dtypes = [each.dtype for each in model.inputs]
        if len(model.body.nodes) > 1 and not main_node(model):
            continue
        if any(each.kind not in "biuf" or each == np.float64 for each in dtypes):
            continue
        kind = "ONNX" if model.converters is ONNX_CONVERTERS else "TFLite"
        key = (kind, plain_name((main_node(model) or model.body.nodes[0]).operator))
        for each in (model, *variants(model, found[key][0] if key in found else ())):
            name = type_of(each, main_node(each) or each.body.nodes[0])
            if name in TYPES and tried[key, name] < MOST_CASES:
                layers = kernels(each)
                if layers is not None:
                    tried[key, name] += 1
                    found[key][0].add(name)
                    found[key][1].add(all(layers))
    return found


def page():
    found, lines = survey(), [INTRODUCTION]
    for kind, table in FORMATS.items():
        names = {*map(plain_name, table), *(name for each, name in found if each == kind)}
        lines += [f"## {kind}", "", f"{len(names)} operators.", ""]
        lines += ["| Operator | Types | Kernels |", "|---|---|---|"]
        for name in sorted(names):
            types, whole = found.get((kind, name), ((), ()))
            listed = ", ".join(each for each in TYPES if each in types) or "-"
            backends = (f"{ALL}, in part" if False in whole else ALL) if True in whole else "none"
            lines.append(f"| {name} | {listed} | {backends if whole else '-'} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page())
