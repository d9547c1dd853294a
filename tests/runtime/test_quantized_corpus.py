"""Published quantized TFLite models, tensor by tensor against LiteRT's reference kernels."""

import os

import numpy as np
import pytest

import sartor
from benchmarks.corpus import select
from benchmarks.engines import relative_error
from sartor.frontends import parse

ENTRIES = select(["quantized"]) if os.environ.get("SARTOR_CORPUS") else []
MODELS = [each for each in ENTRIES if str(each.source).endswith(".tflite")] or [None]


def litert_tensors(entry):
    """What each operator gave, by name."""
    litert = pytest.importorskip("ai_edge_litert.interpreter")
    engine = litert.Interpreter(
        str(entry.fetch()),
        experimental_op_resolver_type=litert.OpResolverType.BUILTIN_REF,
        experimental_preserve_all_tensors=True,
    )
    engine.allocate_tensors()
    for details, array in zip(engine.get_input_details(), entry.arrays(), strict=True):
        engine.set_tensor(details["index"], array)
    engine.invoke()
    indices = {each["name"]: each["index"] for each in engine.get_tensor_details()}
    names = [name for node in parse(entry.fetch()).body.nodes for name in node.outputs]
    return {name: engine.get_tensor(indices[name]) for name in names}


@pytest.mark.sampled(8)
@pytest.mark.parametrize("entry", MODELS, ids=lambda entry: entry.name if entry else "corpus")
def test_every_tensor_agrees(corpus, entry):
    """The last load has only the model's own outputs, and so fuses as users get it."""
    expected = litert_tensors(entry)
    for backends, outputs in (
        (["reference"], list(expected)),
        (["cpu", "reference"], list(expected)),
        (["cpu", "reference"], None),
    ):
        model = sartor.load(entry.fetch(), backends=backends, outputs=outputs)
        for name, array in model.run(entry.arrays()).items():
            if array.dtype.kind == "f":
                assert relative_error([array], [expected[name]]) <= entry.tolerance, name
            else:
                np.testing.assert_array_equal(array, expected[name], err_msg=name, strict=True)
