import itertools
import json
import re
import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from sartor.tools.inspect.graphviz import label
from tests.frontends.onnx.writer import onnx_model
from tests.targets import start_or_skip

node = helper.make_node
HOSTILE = [
    'a "quoted"] name; x -> y [label="',
    "ends in a backslash\\",
    r"\N \G \l \n",
    "two\nlines\r",
    "<b>{a|b}</b> &amp; &#65; &",
    "[red]\x1b[2J\u202e caf\u00e9 \uffff",
]


def ones(*shape):
    return np.ones(shape, np.float32)


def saved(nodes, inputs, **weights):
    onnx.save(onnx_model(nodes, inputs, weights=weights), "m.onnx")
    return "m.onnx"


@pytest.fixture
def small():
    nodes = [
        node("Conv", ["x", "w"], ["a"], name="stem", pads=[1] * 4),
        node("Relu", ["a"], ["b"]),
        node("Det", ["b"], ["y"], name="last"),
    ]
    return saved(nodes, {"x": (1, 3, 8, 8)}, w=ones(4, 3, 3, 3))


@pytest.fixture
def lacking():
    nodes = [
        node("Relu", ["x"], ["a"], name="fine"),
        node("Invented", ["a"], ["b"], name="first"),
        node("Invented", ["b"], ["c"], name="second"),
        node("Relu", ["c"], ["y"], name="odd", slope=2),
    ]
    return saved(nodes, {"x": (2,)})


def test_it_lists_inputs_outputs_and_layers(sartor, write_model):
    outcome = sartor("inspect", write_model(["N", 8], "Relu"))
    assert outcome.status == 0
    lines = [line.split() for line in outcome.out.splitlines()]
    assert ["x", "float32[N,", "8]"] in lines
    assert ["0", "Relu", "cpu", "float32[1,", "8]", "y"] in lines
    assert "Sizes taken for x: [1, 8]" in outcome.out


def test_it_shows_work_memory_fusion_and_reasons(sartor, small):
    found = sartor("inspect", small, "--json").json
    by_op = {each["op"]: each for each in found["layers"]}
    stem, last = by_op["Conv"], by_op["Determinant"]
    assert (stem["fused"], stem["backend"], stem["reason"]) == (["Conv", "Relu"], "cpu", None)
    assert stem["multiply_adds"] == found["multiply_adds"] == 8 * 8 * 4 * 27
    assert stem["weight_bytes"] == found["weight_bytes"] == 4 * 27 * 4
    assert (last["backend"], last["reason"]) == ("reference", "cpu: the operator has no kernel")
    assert found["arenas"][0]["nbytes"] >= 8 * 8 * 4 * 4
    text = sartor("inspect", small).out
    assert re.search(r"Conv\+Relu +cpu .* 6.91 k +432 B +stem", text)
    assert "1 Determinant fell back: cpu: the operator has no kernel" in text


@pytest.mark.parametrize(
    ("op", "shape", "weights", "attributes", "count"),
    [
        ("Conv", (2, 4, 5, 5), {"w": (4, 1, 3, 3)}, {"group": 4}, 2 * 3 * 3 * 4 * 9),
        ("ConvTranspose", (1, 2, 3, 3), {"w": (2, 5, 2, 2)}, {"strides": [2, 2]}, 9 * 2 * 5 * 4),
        ("MatMul", (3, 2, 7), {"w": (7, 5)}, {}, 3 * 2 * 7 * 5),
        ("RNN", (6, 2, 3), {"w": (1, 4, 3), "r": (1, 4, 4)}, {"hidden_size": 4}, 6 * 2 * 4 * 7),
    ],
)
def test_multiply_adds_are_counted(sartor, op, shape, weights, attributes, count):
    arrays = {name: ones(*sizes) for name, sizes in weights.items()}
    model = saved([node(op, ["x", *weights], ["y"], **attributes)], {"x": shape}, **arrays)
    found = sartor("inspect", model, "--json", "--backends", "reference").json
    assert found["multiply_adds"] == count


def test_a_loop_counts_as_often_as_it_runs(sartor):
    info, float32 = helper.make_tensor_value_info, TensorProto.FLOAT
    takes = [info("i", TensorProto.INT64, []), info("go", TensorProto.BOOL, [])]
    body = helper.make_graph(
        [node("MatMul", ["s", "w"], ["t"], name="inner"), node("Identity", ["go"], ["on"])],
        "body",
        [*takes, info("s", float32, [1, 4])],
        [info("on", TensorProto.BOOL, []), info("t", float32, [1, 4])],
    )
    loop = node("Loop", ["n", "", "x"], ["y"], body=body)
    model = saved([loop], {"x": (1, 4)}, n=np.array(50), w=ones(4, 4) / 4)
    found = sartor("inspect", model, "--json", "--backends", "reference").json
    assert found["multiply_adds"] == 50 * 16
    assert [each["op"] for each in found["nodes"][0]["within"]] == ["MatMul", "Identity"]
    assert "made-up values" in found["remark"]


@pytest.mark.parametrize(("count", "inner"), [(5, "Exp"), (0, "Neg")])
def test_layers_have_the_sizes_and_the_branch_of_the_run(sartor, write_array, count, inner):
    text = """<ir_version: 10, opset_import: ["" : 21]>
        g (float[N] x) => (float[?] y) {
            zero = Constant<value_float=0.0>()  wanted = Greater(x, zero)
            kept = Compress(x, wanted)  total = ReduceSum<keepdims=0>(kept)
            any = Greater(total, zero)
            y = If(any) <then_branch = a () => (float[?] p) { p = Exp(kept) },
                         else_branch = b () => (float[?] q) { q = Neg(kept) }> }"""
    onnx.save(onnx.parser.parse_model(text), "m.onnx")
    file = write_array("x.npy", np.arange(9) < count)
    layers = sartor("inspect", "m.onnx", file, "--backends", "cpu", "--json").json["layers"]
    (last,) = (each for each in layers if each["op"] in ("Exp", "Neg"))
    (source,), (result,) = last["inputs"], last["outputs"]
    assert (last["op"], result["name"], result["shape"]) == (inner, "y", [count])
    assert [each["shape"] for each in layers[source["layer"]]["outputs"]] == [[count]]


def test_open_sizes_come_from_a_flag_a_file_or_a_guess(sartor, write_model, write_array):
    def shapes(*arguments):
        return sartor("inspect", model, "--json", *arguments).json["shapes"]

    model = write_model([1, 3, "H", "W"], "SpaceToDepth", blocksize=3)
    assert shapes("--shape", "x=1,3,6,9") == shapes("--shape", "1x3x6x9") == {"x": [1, 3, 6, 9]}
    assert shapes(write_array("x.npy", ones(1, 3, 3, 3))) == {"x": [1, 3, 3, 3]}
    guessed = sartor("inspect", model)
    assert guessed.is_refusal("at a guess of the sizes")
    assert "float32[1, 3, H, W]" in guessed.out
    assert "Give input files or --shape" in guessed.out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--shape x=a,b", "takes sizes"),
        ("--shape x=-1,8", "takes sizes"),
        ("--shape z=1,8", "no input 'z'"),
        ("--shape x=1,8 --shape 1,8", "every --shape"),
        ("--shape x=1,8 --shape x=2,8", "twice"),
        ("--dot --json", "only one"),
        ("--asm --backends opencl", "--asm goes with"),
        ("--backends ,", "at least one"),
    ],
)
def test_a_mistake_is_named(sartor, write_model, arguments, cause):
    assert sartor("inspect", write_model(["N", 8], "Relu"), *arguments.split()).is_refusal(cause)


def test_what_is_unsupported_is_listed_and_drawn(sartor, lacking):
    found = sartor("inspect", lacking, "--json").json
    assert found["layers"] is None
    assert found["unsupported"] == [
        {"what": "Invented", "at": ["first", "second"]},
        {"what": "Relu with attribute 'slope'", "at": ["odd"]},
    ]
    done = sartor("inspect", lacking)
    assert done.is_refusal(found["error"], "Invented (at 'first' and 1 more)")
    assert re.search("Invented +2 +first, second", done.out)
    drawn = sartor("inspect", lacking, "--dot")
    assert (drawn.status, drawn.out.count("unsupported: "), drawn.out.count(" -> ")) == (1, 3, 5)


def test_made_up_values_that_the_model_refuses_are_no_error(sartor, monkeypatch):
    monkeypatch.setenv("SARTOR_LIMITS", "loop_trips=3")
    text = """<ir_version: 10, opset_import: ["" : 21]>
        g (float[N] x, bool stop) => (float[N] y) {
            go = Not(stop)
            y = Loop(, go, x) <body = c (int64 i, bool on, float[N] v) => (bool on, float[N] w) {
                w = Neg(v) }> }"""
    onnx.save(onnx.parser.parse_model(text), "m.onnx")
    for flags in ([], ["--shape", "x=2"]):
        done = sartor("inspect", "m.onnx", "--backends", "reference", "--json", *flags)
        assert (done.status, done.json["error"], done.json["layers"]) == (0, None, None)
        assert "loop_trips=3" in done.json["remark"]


def test_a_model_may_have_no_inputs(sartor):
    model = saved([node("Relu", ["w"], ["y"])], {}, w=ones(2, 3))
    found = sartor("inspect", model, "--json").json
    assert (found["outputs"][0]["shape"], len(found["layers"])) == ([2, 3], 1)
    assert sartor("inspect", model, "--asm").status == 0


def test_an_input_of_unknown_rank_takes_a_shape(sartor, write_model):
    arguments = ["inspect", write_model(None, "Relu"), "--backends", "reference"]
    assert "--shape gives it one" in sartor(*arguments).out
    assert sartor(*arguments, "--shape", "2,3").status == 0


def test_the_drawing_joins_ends_of_any_name(sartor, write_model):
    model = write_model([2], "Relu", ["x\0x"], ["y\0y"])
    drawn = sartor("inspect", model, "--dot", "--backends", "reference").out
    assert re.findall(r"\w+ -> \w+", drawn) == ["input0 -> layer0", "layer0 -> output0"]


def test_an_operators_name_adds_no_line_to_an_error(sartor, write_model):
    assert sartor("inspect", write_model([2], "A\nerror: B")).err.count("\n") == 2


def test_a_layer_that_no_listed_back_end_runs_is_listed(sartor, small):
    [lack] = sartor("inspect", small, "--backends", "cpu", "--json").json["unsupported"]
    assert lack["what"] == "Determinant (cpu: the operator has no kernel)"


@pytest.mark.parametrize("backends", ["reference", "opencl"])
def test_the_drawing_follows_the_tensors_and_not_their_names(sartor, backends):
    start_or_skip(backends)
    nodes = [
        node("Softmax", ["x"], ["a"], name="same"),
        node("MatMul", ["a", "x"], ["y"], name="same"),
    ]
    drawn = sartor("inspect", saved(nodes, {"x": (2, 2)}), "--dot", "--backends", backends).out
    assert re.findall(r"\w+ -> \w+", drawn) == [
        "input0 -> layer0",
        "layer0 -> layer1",
        "input0 -> layer1",
        "layer1 -> output0",
    ]


def hostile(op):
    ends = [*HOSTILE, "y"]
    nodes = [node(op, [a], [b], name=a) for a, b in itertools.pairwise(ends)]
    return saved(nodes, {HOSTILE[0]: (2,)})


def spelled(name):
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in name)


@pytest.mark.parametrize("name", HOSTILE)
def test_a_label_is_one_string_with_no_escape_of_its_own(name):
    inside = re.fullmatch(r'"((?:[^"\\&]|\\["\\]|&amp;)*)"', label(name))[1]
    assert re.sub(r"\\(.)|(&)amp;", r"\1\2", inside) == spelled(name)


@pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")
@pytest.mark.parametrize("op", ["Softmax", "Invented"])
def test_graphviz_shows_names_as_they_are(sartor, op):
    drawn = sartor("inspect", hostile(op), "--dot", "--backends", "reference").out
    done = subprocess.run(["dot", "-Tjson"], input=drawn.encode(), capture_output=True, check=True)
    assert not done.stderr
    shown = {x.get("text") for each in json.loads(done.stdout)["objects"] for x in each["_ldraw_"]}
    assert shown >= set(map(spelled, HOSTILE))
    ElementTree.fromstring(subprocess.check_output(["dot", "-Tsvg"], input=drawn.encode()))


@pytest.mark.parametrize("op", ["Softmax", "[b]\x1b[0m"])
def test_names_stay_text_in_the_terminal(sartor, op):
    arguments = ["inspect", hostile(op), "--backends", "reference"]
    assert sartor(*arguments).out.replace("\n", "").replace("\uffff", "").isprintable()
    done = sartor(*arguments, "--json")
    assert done.out.isascii()
    assert [each["name"] for each in done.json["nodes"]] == HOSTILE


def test_it_prints_code_for_another_processor(sartor, write_model, monkeypatch):
    monkeypatch.delenv("SARTOR_ISA", raising=False)
    model = write_model([4, 8], "Add", inputs=("a", "b"))
    assert "fadd\tv" in sartor("inspect", model, "--asm", "--target", "cortex-a76").out
    assert "zmm" in sartor("inspect", model, "--asm", "--target", "x86-64-v4").out


def test_it_says_when_half_precision_is_not_to_be_had(sartor, write_model, monkeypatch):
    monkeypatch.delenv("SARTOR_ISA", raising=False)
    options = ("--asm", "--target", "cortex-a53", "--precision", "half")
    outcome = sartor("inspect", write_model([8], "Relu"), *options)
    assert outcome.status == 0
    assert "keeps float32" in outcome.err


def test_a_target_needs_to_be_known_and_used(sartor, write_model):
    model = write_model([8], "Relu")
    assert sartor("inspect", model, "--asm", "--target", "z80").is_refusal("z80", "cortex-a76")
    assert sartor("inspect", model, "--target", "cortex-a76").is_refusal("--asm")
