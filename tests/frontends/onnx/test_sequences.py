"""Sequences of tensors inside an ONNX model, beside ONNX Runtime."""

import numpy as np
import onnx.parser
import pytest

import sartor
from sartor import LimitError, Limits, ModelError, UnsupportedError
from tests.frontends.harness import assert_same, floats, run_onnxruntime
from tests.frontends.serialized.helpers import convert

CONSTANTS = """int64 zero = {0}, int64 one = {1}, int64 two = {2}, int64 last = {-1},
    int64 nine = {9}, int64[3] sizes = {1, 0, 3}, bool yes = {1}, float[1] half = {0.5}"""


def model(nodes, output="float y", functions="", rows="N"):
    """Its inputs are `x`, with rows of 4, and the integer `n`."""
    parsed = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 21, "own": 1]>
        g (float[{rows}, 4] x, int64 n) => ({output}) <{CONSTANTS}> {{ {nodes} }} {functions}"""
    )
    if parsed.graph.output[0].type.HasField("tensor_type"):
        parsed.graph.output[0].type.tensor_type.ClearField("shape")
    return parsed.SerializeToString()


ROWS = "rows = SplitToSequence<keepdims=0>(x)"
PARTS = "parts = SplitToSequence<axis=-1>(x, sizes)"
MODELS = {
    "unbind": f"{ROWS} a = SequenceAt(rows, zero) b = SequenceAt(rows, last) y = Sub(a, b)",
    "kept axis": "s = SplitToSequence<axis=1>(x) y = SequenceAt(s, two)",
    "a short last part": "s = SplitToSequence(x, two) y = SequenceAt(s, last)",
    "listed sizes": f"{PARTS} s = SequenceErase(parts, zero) y = ConcatFromSequence<axis=1>(s)",
    "a computed size": "m = Add(n, one) s = SplitToSequence(x, m) y = SequenceAt(s, zero)",
    "stack": f"{ROWS} s = Identity(rows) y = ConcatFromSequence<axis=-1, new_axis=1>(s)",
    "length": f"{ROWS} s = SequenceErase(rows) c = SequenceLength(s) y = Cast<to=1>(c)",
    "insertions": """e = SequenceEmpty() a = SequenceInsert(e, x) m = Neg(x) r = Relu(x)
        b = SequenceInsert(a, m, zero) c = SequenceInsert(b, r, last) d = SequenceInsert(c, x, n)
        y = ConcatFromSequence<axis=0>(d)""",
    "an input as an item": "s = SequenceConstruct(half, x) y = SequenceAt(s, one)",
    "a computed position": f"{ROWS} y = SequenceAt(rows, n)",
    "a computed position among unlike items": f"{PARTS} y = SequenceAt(parts, n)",
    "branches": f"""{ROWS} c = Equal(n, zero) s = If(c) <
        then_branch = a () => (seq(float[4]) fewer) {{ fewer = SequenceErase(rows, zero) }},
        else_branch = b () => (seq(float[4]) same) {{ same = Identity(rows) }}>
        y = ConcatFromSequence<axis=0>(s)""",
    "a function": "s = own.Halves(x) y = SequenceAt(s, last)",
    "a loop that reads one": f"""{ROWS} first = SequenceAt(rows, zero) c = SequenceLength(rows)
        mixed = SequenceInsert(rows, half) total = Loop(c, yes, first) <body =
            step (int64 i, bool go, float[4] sum) => (bool on, float[4] next) {{
                row = SequenceAt(rows, i) k = SequenceAt(mixed, last) scaled = Mul(sum, k)
                next = Add(scaled, row) on = Identity(go) }}>
        end = SequenceAt(rows, last) y = Sub(total, end)""",
    "a scan that reads one": f"""{ROWS} y = Scan(x) <num_scan_inputs=1, body =
        step (float[4] row) => (float[4] out) {{ k = SequenceAt(rows, one) out = Mul(row, k) }}>""",
}
HALVES = """<domain: "own", opset_import: ["": 21]>
    Halves (t) => (s) { k = Constant<value_int=2>() s = SplitToSequence<axis=1>(t, k) }"""
# fmt: off
SEQUENCE_NAMES = {
    "ConcatFromSequence", "SequenceAt", "SequenceConstruct", "SequenceEmpty", "SequenceErase",
    "SequenceInsert", "SequenceLength", "SplitToSequence",
}
# fmt: on


@pytest.mark.parametrize("name", MODELS)
def test_agrees_with_onnx_runtime_also_when_converted(name):
    data = model(MODELS[name], functions=HALVES * (name == "a function"))
    for loaded in (sartor.load(data), sartor.load(convert(data), backends=["reference"])):
        for rows, n in ((3, 0), (5, 2), (3, 2)):
            arrays = [floats(rows, 4), np.array(n)]
            assert_same(loaded.run(arrays).values(), run_onnxruntime(data, arrays))


def run(data, **options):
    return sartor.load(data, backends=["reference"], **options).run([floats(3, 4), np.array(0)])


def test_a_sequence_cannot_leave_the_model():
    data = model("y = SplitToSequence(x)", output="seq(float[1, 4]) y")
    for refuse in (run, convert):
        with pytest.raises(UnsupportedError, match="a sequence that leaves the model"):
            refuse(data)
    with pytest.raises(UnsupportedError, match=r"an output that is a sequence \(at 'rows'\)"):
        run(model(MODELS["unbind"]), outputs=["rows"])


GROWING = """e = SequenceEmpty() s = Loop(n, yes, e) <body =
    step (int64 i, bool go, seq(float[N, 4]) old) => (bool on, seq(float[N, 4]) new) {
        new = SequenceInsert(old, x) on = Identity(go) }>
    y = ConcatFromSequence<axis=0>(s)"""


@pytest.mark.parametrize(
    ("nodes", "error", "cause"),
    [
        (GROWING, UnsupportedError, "Loop: it carries a sequence"),
        (f"{PARTS} y = Add(parts, x)", UnsupportedError, "Add: it takes no sequence"),
        (
            f"{PARTS} s = SequenceConstruct(parts) y = SequenceAt(s, zero)",
            UnsupportedError,
            "no seq",
        ),
        ("y = SequenceAt(x, zero)", ModelError, "must be a sequence"),
        (f"{PARTS} y = SequenceAt(parts, nine)", ModelError, "9 is outside a sequence of 3"),
        (f"{PARTS} s = SequenceInsert(parts, n) y = SequenceAt(s, one)", ModelError, "in type"),
        ("s = SplitToSequence(x, zero) y = SequenceAt(s, zero)", ModelError, "size of a part is 0"),
        ("s = SequenceEmpty() y = ConcatFromSequence<axis=0>(s)", ModelError, "is empty"),
    ],
    ids=range(8),
)
def test_what_cannot_run_is_named(nodes, error, cause):
    with pytest.raises(error, match=cause):
        run(model(nodes, rows=3))


def test_an_operator_of_the_users_is_given_no_sequence():
    operators = {"own.First": sartor.Operator(lambda rows: rows[0], [((4,), np.float32)])}
    with pytest.raises(UnsupportedError, match="of your own takes no sequence"):
        run(model(f"{ROWS} y = own.First(rows)"), operators=operators)


def test_the_limit_on_layers_holds_for_items():
    with pytest.raises(LimitError, match="1000000000 or more parts"):
        sartor.load(
            model(MODELS["unbind"]), shapes={"x": (10**9, 4)}, limits=Limits(tensor_bytes=2**40)
        )
    copies = " ".join(f"s{n + 1} = SequenceInsert(s{n}, x)" for n in range(900))
    with pytest.raises(LimitError, match="layers=1000"):
        run(
            model(f"s0 = SequenceEmpty() {copies} y = SequenceAt(s900, one)"),
            limits=Limits(layers=1000),
        )
