"""Recurrent operators in both formats."""

from dataclasses import dataclass, replace

import numpy as np

from sartor import Quantization
from tests.frontends.harness import Weight, run_reference
from tests.frontends.onnx import writer as onnx_writer
from tests.frontends.tflite.quantized_writer import F32, I8, I16, I32, U8, Tensor, on_grid
from tests.frontends.tflite.writer import Options, Writer

STEPS, BATCH, DEPTH, CELLS, WIDTH = 5, 2, 7, 8, 6
_random = np.random.default_rng(0)


def uniform(*shape):
    return _random.uniform(-1, 1, shape).astype(F32)


def onnx_case(name, lengths=None, given=Weight, bare=False, **attributes):
    gates, is_lstm = {"RNN": 1, "GRU": 3, "LSTM": 4}[name], name == "LSTM"
    ways = 2 if attributes.get("direction") == "bidirectional" else 1
    x, state = (STEPS, 3, DEPTH), (ways, 3, CELLS)
    if attributes.get("layout"):  # which ONNX Runtime lacks
        x, state, attributes["peer"] = (3, STEPS, DEPTH), (3, ways, CELLS), run_reference
    operands = [uniform(*x), *(given(uniform(ways, gates * CELLS, n)) for n in (DEPTH, CELLS))]
    if not bare:
        operands += [given(uniform(ways, 2 * gates * CELLS)), lengths, uniform(*state)]
        operands += [uniform(*state), given(uniform(ways, 3 * CELLS))] * is_lstm
    return onnx_writer.Case(name, *operands, outputs=2 + is_lstm, hidden_size=CELLS, **attributes)


def onnx_cases():
    lengths = np.array([STEPS, 0, 2], I32)
    for name in ("RNN", "GRU", "LSTM"):
        yield onnx_case(name, lengths, direction="bidirectional", clip=0.9)
        yield onnx_case(name, bare=True, layout=1, given=np.asarray)
    yield onnx_case("GRU", Weight(lengths), direction="reverse", linear_before_reset=1)
    yield onnx_case("LSTM", input_forget=1)
    for names, alphas, betas in (
        (["HardSigmoid", "Softsign", "LeakyRelu"], [0.3, 0.1], [0.4]),
        (["Sigmoid", "ScaledTanh", "Affine"], [0.7, 0.5], [1.5, 0.1]),
        (["Sigmoid", "Softplus", "Elu"], [0.6], [0.0]),
        (["Sigmoid", "ThresholdedRelu", "Relu"], [0.2], [0.0]),
    ):
        yield onnx_case("LSTM", activations=names, activation_alpha=alphas, activation_beta=betas)


@dataclass(frozen=True)
class Variable:
    tensor: Tensor


@dataclass
class Case:
    """One TFLite operator. A tensor that is not stored is an input of the model."""

    name: str
    operands: list
    outputs: list
    options: Options
    intermediates: tuple = ()

    def __str__(self):
        types = (getattr(each, "tensor", each).array.dtype for each in self.operands[:4] if each)
        return f"{self.name}-{'-'.join(map(str, dict.fromkeys(types)))}"

    def write(self):
        writer, arrays = Writer(), []

        def declared(tensor, **details):
            array = tensor.array
            return writer.tensor(
                array.dtype, array.shape, quantization=tensor.quantization, **details
            )

        def operand(each):
            if each is None:
                return -1
            if isinstance(each, Variable):
                return declared(each.tensor, is_variable=True)
            if each.is_stored:
                return writer.constant(each.array, quantization=each.quantization)
            arrays.append(each.array)
            writer.inputs.append(declared(each))
            return writer.inputs[-1]

        inputs, outputs = list(map(operand, self.operands)), list(map(declared, self.outputs))
        writer.operator(self.name, inputs, outputs, self.options)
        writer.operators[-1].intermediates = list(map(declared, self.intermediates))
        return writer.finish(outputs), arrays


def real(*shape):
    return Tensor(uniform(*shape))


def stored(*shape):
    return real(*shape).stored


def narrow(*shape, dtype=I8):
    tensor = on_grid(dtype, _random.uniform(1, 2), 0, shape)
    return tensor.holding(np.maximum(tensor.array, -np.iinfo(dtype).max)).stored


def wide(*shape, scale=1.0):
    return Tensor(_random.integers(-9000, 9000, shape, I32), Quantization((scale,), (0,)), True)


def lstm_weights(matrix, vector, bias, full, coupled=False):
    """The 17 operands before the states. A `full` one has peepholes and a projection."""
    width = WIDTH if full else CELLS
    operands = [matrix(CELLS, n) for n in (DEPTH, width) for _ in range(4)]
    operands += [vector(CELLS) if full else None for _ in range(3)]
    operands += [bias(CELLS) for _ in range(4)]
    operands += [matrix(width, CELLS), bias(width)] if full else [None, None]
    return [None if coupled and n in (0, 4, 8, 11) else each for n, each in enumerate(operands)]


def states(*widths):
    return [Variable(real(BATCH, width)) for width in widths]


def float_cases(matrix, **hybrid):
    out, by_time, by_batch = [real()], real(STEPS, BATCH, DEPTH), real(BATCH, STEPS, DEPTH)
    tanh = {"fused_activation_function": "TANH", **hybrid}
    relu = {"fused_activation_function": "RELU6", **hybrid}
    clips = {"cell_clip": 0.8, "proj_clip": 0.9}

    def weights(full, coupled=False):
        return lstm_weights(matrix, matrix, stored, full, coupled)

    operands = [real(BATCH, DEPTH), *weights(False, True), *states(CELLS, CELLS)]
    yield Case("LSTM", operands, out, Options("LSTM", **relu))
    operands = [by_batch, *weights(True), *states(WIDTH, CELLS), *(stored(CELLS) for _ in range(4))]
    options = Options("UnidirectionalSequenceLSTM", **tanh, **clips)
    yield Case("UNIDIRECTIONAL_SEQUENCE_LSTM", operands, out, options)

    def rnn():
        return [matrix(CELLS, DEPTH), matrix(CELLS, CELLS), stored(CELLS), *states(CELLS)]

    yield Case("RNN", [real(BATCH, DEPTH), *rnn()], out, Options("RNN", **relu))
    options = Options("SequenceRNN", **tanh)
    yield Case("UNIDIRECTIONAL_SEQUENCE_RNN", [by_batch, *rnn()], out, options)
    for merge in (False, True):
        other, outputs = real(STEPS, BATCH, DEPTH), out * (2 - merge)
        more = [matrix(CELLS, DEPTH) if merge else None for _ in range(8)]
        both = {"time_major": True, "merge_outputs": merge, **tanh}
        operands = [by_time, *weights(False), *weights(False), *states(*[CELLS] * 4), other, *more]
        options = Options("BidirectionalSequenceLSTM", **both)
        yield Case("BIDIRECTIONAL_SEQUENCE_LSTM", operands, outputs, options)
        if matrix is not stored:  # `test_recurrent` has a test of its own for this
            continue
        operands = [by_time, *rnn(), *rnn(), other, *more[:2]]
        yield Case(
            "BIDIRECTIONAL_SEQUENCE_RNN",
            operands,
            outputs,
            Options("BidirectionalSequenceRNN", **both),
        )
    operands = [real(BATCH, DEPTH), matrix(6, DEPTH), matrix(6, 2), stored(3), *states(12)]
    yield Case("SVDF", operands, out, Options("SVDF", rank=2, **relu))


def integer_lstm(full, coupled, cell_span, single=False, offset=11):
    x = on_grid(I8, 4.3, -7, (BATCH, DEPTH) if single else (BATCH, STEPS, DEPTH))
    hidden = on_grid(I8, 2.1, 3, (BATCH, WIDTH if full else CELLS))
    weights = lstm_weights(narrow, lambda n: narrow(n, dtype=I16), wide, full, coupled)
    if full:  # LiteRT's peepholes are right only if the cell is as wide as the output
        hidden = on_grid(I8, 2.1, 3, (BATCH, CELLS))
        weights[4:8] = [each and narrow(CELLS, CELLS) for each in weights[4:8]]
        weights[15:] = narrow(CELLS, CELLS), wide(CELLS)
    gains = [narrow(CELLS, dtype=I16) if full and n >= coupled else None for n in range(4)]
    cell = on_grid(I16, cell_span, 0, (BATCH, CELLS))
    operands = [x, *weights, Variable(hidden), Variable(cell), *gains]
    inner = [on_grid(I16, 20 + n) for n in range(4)] + [
        on_grid(I8, 1.9, offset) if full else hidden
    ]
    options = {"fused_activation_function": "TANH", "cell_clip": 0.9 * full, "proj_clip": 0.8}
    table, name = (
        ("LSTM",) * 2 if single else ("UnidirectionalSequenceLSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM")
    )
    return Case(name, operands, [hidden], Options(table, **options), inner)


def basic_lstm(is_quantized):
    shapes = [(BATCH, DEPTH), (BATCH, CELLS), (4 * CELLS, DEPTH + CELLS), (4 * CELLS,)]
    x, hidden, weights, bias = (real(*shape) for shape in shapes)
    cell, sums = real(BATCH, CELLS), real()
    if is_quantized:
        x, hidden, weights = (on_grid(U8, 2, 9 * (n == 2), shapes[n]) for n in range(3))
        bias, cell, sums = (
            wide(4 * CELLS, scale=1.37e-5),
            on_grid(I16, 32, 0, shapes[1]),
            on_grid(I16, 16),
        )
    operands = [x, Variable(hidden), weights.stored, bias.stored, Variable(cell)]
    options = Options("LSTM", fused_activation_function="TANH", kernel_type=1)
    return Case("LSTM", operands, [hidden, cell, replace(x), sums], options)


def tflite_cases():
    yield from float_cases(stored)
    yield from float_cases(narrow, asymmetric_quantize_inputs=True)
    yield next(float_cases(narrow))
    yield integer_lstm(False, False, 16)
    yield integer_lstm(True, False, 2)
    yield integer_lstm(True, True, 128, single=True, offset=-128)
    yield from map(basic_lstm, (False, True))
    operands = [
        on_grid(I8, 4, 5, (BATCH, DEPTH)),
        narrow(6, DEPTH),
        narrow(6, 2, dtype=I16),
        wide(3),
    ]
    state = Variable(on_grid(I16, 30, 0, (BATCH, 12)))
    options = Options("SVDF", rank=2, fused_activation_function="RELU")
    yield Case("SVDF", [*operands, state], [on_grid(I8, 9, -20)], options)
