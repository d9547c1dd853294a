"""The builder's LSTM, held against LiteRT's operators on the same tensors."""

import numpy as np
import pytest

import sartor
import sartor.compat.pyarmnn as ann
from tests.compat.script import Script, Spec
from tests.frontends import recurrent_cases
from tests.frontends.harness import assert_same, run_litert
from tests.frontends.recurrent_cases import CELLS, DEPTH, Variable, uniform


def zeros_of(tensor):
    return tensor.holding(np.full(tensor.array.shape, tensor.quantization.zero_point[0]))


def test_an_int8_lstm_gives_the_bits_of_litert():
    case, net = recurrent_cases.integer_lstm(True, False, 2), sartor.Network()
    x, *others = (zeros_of(t.tensor) if isinstance(t, Variable) else t for t in case.operands)
    given = [net.constant(each.array, quantization=each.quantization) for each in others]
    *gates, inner = (each.quantization for each in case.intermediates)
    y, _, _ = net.lstm(
        net.input("x", x.array.shape, x.array.dtype, quantization=x.quantization),
        given[:4],
        given[4:8],
        given[11:15],
        peepholes=given[8:11],
        projection=given[15],
        projection_bias=given[16],
        state=given[17:19],
        layer_norm=given[19:],
        layer_norm_scales=[each.scale[0] for each in gates],
        unprojected=inner,
        cell_clip=0.9,
        projection_clip=0.8,
    )
    net.output(y)
    assert y.quantization == case.outputs[0].quantization
    model = sartor.load(net, backends=["reference"])
    assert_same(list(model.run(x.array).values()), run_litert(*case.write()))


def test_pyarmnns_quantized_lstm_gives_the_bits_of_litert():
    """Arm NN's own reference back end lacks this layer."""
    case, script = recurrent_cases.basic_lstm(True), Script(ann, "CpuRef")
    x, hidden, weights, bias, cell = (getattr(each, "tensor", each) for each in case.operands)
    case.operands = [x, hidden, weights, bias, cell]

    def constant(tensor, array):
        kind = {"uint8": "QAsymmU8", "int16": "QSymmS16", "int32": "Signed32"}[array.dtype.name]
        spec = Spec(array.shape, kind, *tensor.quantization.scale, *tensor.quantization.zero_point)
        return spec, ann.ConstTensor(script.info(spec), np.ascontiguousarray(array))

    parameters = ann.QuantizedLstmInputParams()
    for number, gate in enumerate(("Input", "Cell", "Forget", "Output")):
        rows = slice(number * CELLS, (number + 1) * CELLS)
        for name, tensor, array in (
            (f"InputTo{gate}Weights", weights, weights.array[rows, :DEPTH]),
            (f"RecurrentTo{gate}Weights", weights, weights.array[rows, DEPTH:]),
            ("CellBias" if gate == "Cell" else f"{gate}GateBias", bias, bias.array[rows]),
        ):
            setattr(parameters, f"m_{name}", constant(tensor, array)[1])
    specs, inputs = zip(*(constant(each, each.array) for each in (x, cell, hidden)), strict=True)
    script.run("QuantizedLstm", [parameters], inputs, specs[1:])
    assert_same(list(script.results.values()), run_litert(*case.write())[1::-1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weights": [uniform(4, 3)] * 2}, "3 or 4 gates"),
        ({"recurrent": [uniform(4, 5)] * 4}, r"recurrent weights must have shape \[4, 4\]"),
        ({"peepholes": [uniform(4)] * 4}, "peepholes must have 3"),
        ({"biases": []}, "needs 4 biases"),
        ({"state": (uniform(3, 4), uniform(2, 4))}, "does not fit a batch of 2"),
        ({"state": (uniform(2, 4), uniform(2, 1))}, "do not fit a cell"),
        ({"activation": "gelu"}, "must be one of"),
    ],
)
def test_a_mistake_is_named(change, message):
    net = sartor.Network()
    shapes = {"weights": (4, 3), "recurrent": (4, 4), "biases": (4,)}
    given = {name: [uniform(*shape)] * 4 for name, shape in shapes.items()}
    with pytest.raises(sartor.ModelError, match=message):
        net.lstm(net.input("x", (2, 5, 3)), **given | change)
