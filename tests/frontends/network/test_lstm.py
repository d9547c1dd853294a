"""The builder's LSTM and PyArmNN's layers on it, held against LiteRT's operators."""

import numpy as np
import pytest

import sartor
import sartor.compat.pyarmnn as ann
from tests.compat.pyarmnn.script import Script, Spec
from tests.frontends import recurrent_cases
from tests.frontends.harness import assert_same, run_litert
from tests.frontends.recurrent_cases import CELLS, DEPTH, Variable, uniform


def zeros_of(tensor):
    return tensor.holding(np.full(tensor.array.shape, tensor.quantization.zero_point[0]))


def constant(script, tensor, array=None):
    """Its description and its ConstTensor."""
    array = tensor.array if array is None else array
    kinds = {"uint8": "QAsymmU8", "int8": "QAsymmS8", "int16": "QSymmS16", "int32": "Signed32"}
    grid = (*tensor.quantization.scale, *tensor.quantization.zero_point)
    spec = Spec(array.shape, kinds[array.dtype.name], *grid)
    return spec, ann.ConstTensor(script.info(spec), np.ascontiguousarray(array))


@pytest.mark.parametrize("kind", ["QLstm", "UnidirectionalSequenceLstm"])
def test_an_int8_lstm_gives_the_bits_of_litert(kind):
    is_step, script = kind == "QLstm", Script(ann, "CpuRef")
    case = recurrent_cases.integer_lstm(True, False, 2, single=is_step)
    x, *others = (zeros_of(t.tensor) if isinstance(t, Variable) else t for t in case.operands)
    gates = ("Input", "Forget", "Cell", "Output")
    names = [f"{source}To{gate}Weights" for source in ("Input", "Recurrent") for gate in gates]
    names += [f"CellTo{gate}Weights" for gate in gates if gate != "Cell"]
    names += ["InputGateBias", "ForgetGateBias", "CellBias", "OutputGateBias"]
    names += ["ProjectionWeights", "ProjectionBias", *(f"{g}LayerNormWeights" for g in gates)]
    parameters = ann.LstmInputParams()
    for name, tensor in zip(names, others[:17] + others[19:], strict=True):
        setattr(parameters, f"m_{name}", constant(script, tensor)[1])

    *scaled, inner = (each.quantization for each in case.intermediates)
    fields = {f"{g}IntermediateScale": q.scale[0] for g, q in zip(gates, scaled, strict=True)}
    fields |= {f"{part}Enabled": True for part in ("Peephole", "Projection", "LayerNorm")}
    fields |= {"HiddenStateScale": inner.scale[0], "HiddenStateZeroPoint": inner.zero_point[0]}
    if is_step:
        fields |= {"CellClip": 0.9, "ProjectionClip": 0.8}
    else:
        fields |= {"ClippingThresCell": 0.9, "ClippingThresProj": 0.8, "ActivationFunc": 4}
    descriptor = script.descriptor(kind, CifgEnabled=False, **fields)
    (_, hidden, cell), inputs = zip(
        *(constant(script, t) for t in (x, *others[17:19])), strict=True
    )
    output = hidden.shaped(*x.array.shape[:-1], CELLS)
    script.run(kind, [descriptor, parameters], inputs, [hidden, cell, output])
    assert_same(list(script.results.values())[2:], run_litert(*case.write()))


def test_pyarmnns_quantized_lstm_gives_the_bits_of_litert():
    """Arm NN's own reference back end lacks this layer."""
    case, script = recurrent_cases.basic_lstm(True), Script(ann, "CpuRef")
    x, hidden, weights, bias, cell = (getattr(each, "tensor", each) for each in case.operands)
    case.operands = [x, hidden, weights, bias, cell]

    parameters = ann.QuantizedLstmInputParams()
    for number, gate in enumerate(("Input", "Cell", "Forget", "Output")):
        rows = slice(number * CELLS, (number + 1) * CELLS)
        for name, tensor, array in (
            (f"InputTo{gate}Weights", weights, weights.array[rows, :DEPTH]),
            (f"RecurrentTo{gate}Weights", weights, weights.array[rows, DEPTH:]),
            ("CellBias" if gate == "Cell" else f"{gate}GateBias", bias, bias.array[rows]),
        ):
            setattr(parameters, f"m_{name}", constant(script, tensor, array)[1])
    specs, inputs = zip(*(constant(script, each) for each in (x, cell, hidden)), strict=True)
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
