import json
import re
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from sartor import InputError, Network, Quantization, TensorInfo, save
from sartor.tools.execute_network import text_tensors


@pytest.fixture
def execute(sartor):
    """Its model gives z = a - b, and then y = b."""
    net = Network()
    a, b = net.input("a", [2]), net.input("b", [2])
    net.output(a - b, "z:0")
    net.output(b, "y")
    save(net, "m.sartor")
    for name, text in {"1": "1 2", "2": "0.5\n0.1\n", "3": "3,4"}.items():
        Path(name).write_text(text)
    return lambda flags: sartor("execute-network", "-m", "m.sartor", *flags.split())


def tensors(outcome):
    assert outcome.status == 0, outcome.err
    return [line for line in outcome.out.splitlines() if not line.startswith("Info: ")]


def test_it_prints_as_execute_network_does(execute):
    done = execute("-c CpuAcc -c CpuRef -f tflite-binary -d 1,2 --number-of-threads=1")
    assert tensors(done) == ["y: 0.500000 0.100000 ", "z:0: 0.500000 1.900000 "]
    times = re.findall(r"^Info: (\w+) time: \d+\.\d\d ms", done.out, re.M)
    assert (times, done.err) == (["Initialization", "Optimization", "Inference"], "")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", ["y: 0.000000 0.000000 ", "z:0: 0.000000 0.000000 "]),
        ("-d 1,3 -T delegate", ["z:0: -2.000000 -2.000000 ", "y: 3.000000 4.000000 "]),
        ("-d 1,3 -i b,a -o z:0 -s 1,2:2", ["z:0: 2.000000 2.000000 "]),
        ("-d 1,1,3,3 -o y -I 3", [f"y: {n}.000000 {n + 1}.000000 " for n in (1, 3, 1)]),
        ("-N", []),
        ("-RN", []),
        ("--do-not-print-output=true", []),
        ("--do-not-print-output=false -o y", ["y: 0.000000 0.000000 "]),
    ],
)
def test_flags_pick_the_inputs_and_outputs(execute, flags, expected):
    assert tensors(execute(f"-c CpuRef {flags}")) == expected


def test_written_files_serve_to_compare_and_as_inputs(execute):
    execute("-c CpuRef -d 1,2,1,3 -I 2 -w y1,z1,y2.npy,z2")
    assert Path("z1").read_text() == "z:0: 0.5 1.9 "
    assert np.load("y2.npy").tolist() == [3, 4]
    same = ["Byte level root mean square error: 0"] * 2
    assert tensors(execute("-c CpuRef -N -d 1,2 -C y1,z1")) == same
    assert tensors(execute("-c CpuRef -N -d 1,2 -B CpuAcc")) == same
    assert tensors(execute("-c CpuRef -N -d 1,2 -A")) == same
    assert tensors(execute("-c CpuRef -d y2.npy,z2 -o z:0")) == ["z:0: 5.000000 6.000000 "]


def test_quantized_tensors(sartor):
    net = Network()
    net.output(net.input("x", [4], np.int8, quantization=Quantization((0.5,), (1,))), "y")
    save(net, "m.sartor")
    Path("reals").write_text("0.25 -0.25 1 900")
    Path("stored").write_text("y, QAsymmS8 : 2 0 3 123")

    def execute(flags):
        return sartor("execute-network", "-m", "m.sartor", "-c", "CpuRef", *flags.split())

    assert tensors(execute("-d reals -q -C stored")) == [
        "y: 2 0 3 127 ",
        "Byte level root mean square error: 2",
    ]
    assert tensors(execute("-d stored -l")) == ["y: 0.500000 -0.500000 1.000000 61.000000 "]
    assert tensors(execute("-d stored -q -y qasymms8")) == ["y: 2 0 3 123 "]
    assert execute("-d reals").is_refusal("number 1 is 0.25", "-q quantizes")


def test_open_shapes(sartor, write_model):
    flags = "execute-network", "-c", "CpuRef", "-m"
    assert tensors(sartor(*flags, write_model(["n", 2]))) == ["y: " + "0.000000 " * 2]
    assert sartor(*flags, write_model(["n", "m"])).is_refusal("-s gives its shape")
    assert tensors(sartor(*flags, "m.onnx", "-s", "2,3")) == ["y: " + "0.000000 " * 6]


def test_looking_inside(execute, monkeypatch):
    profile = json.loads("\n".join(tensors(execute("-c CpuRef -N -e -I 2"))))
    assert len(profile["ArmNN"]["inference_measurements_#1"]["Wall clock time_#1"]["raw"]) == 2
    (layer,) = map(json.loads, tensors(execute("-c CpuRef -N -p -d 1,3 -o z:0")))
    assert layer["data"] == [-2, -2]
    monkeypatch.setattr(tempfile, "tempdir", str(Path.cwd()))
    assert tensors(execute("-c CpuRef -N -F -v -d 1,3 -o z:0")) == []
    (file,) = Path().glob("ArmNN*/*")
    assert json.loads(file.read_text())["data"] == [-2, -2]
    assert Path("m.dot").read_text().startswith("digraph")


def test_what_has_no_effect_brings_a_warning(execute):
    done = execute("-c EthosNAcc,CpuRef -N --tuning-path t --tuning-level 1")
    assert done.status == 0
    assert "--tuning-path has no effect" in done.err and "no back end 'EthosNAcc'" in done.err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("-d 1", "-d has 1 file(s), and the model 2 input(s)"),
        ("-w out", "-w has 1 file(s)"),
        ("-d 1,absent", "cannot read absent"),
        ("-i a,c", "-i must name each input"),
        ("-o other", "no tensor 'other'"),
        ("-s 2", "-s has 1 shape(s)"),
        ("-s 2:-1", "-s takes sizes"),
        ("-I 0", "1 or more"),
        ("-x 1", "only subgraph 0"),
        ("-r 1e-9", "past the threshold"),
    ],
)
def test_refusals(execute, flags, cause):
    assert execute(f"-c CpuRef {flags}").is_refusal(cause)


def test_wrong_usage_and_help(execute):
    assert execute("--faster").status == 2
    assert "--quantize-input" in execute("-h").out


def read(content, dtype=np.float32):
    Path("t").write_bytes(content if isinstance(content, bytes) else content.encode())
    return text_tensors.read(Path("t"), TensorInfo("x", (3,), np.dtype(dtype)), (3,)).tolist()


@pytest.mark.parametrize(
    "content",
    [
        "1\t-2\r\n\r\n30\r\n",
        "1: -2:30,",
        '"1";"-2";"30"',
        "+1.0\u00a0-2.000e+00 3E1",
        "1 -2 30".encode("utf-8-sig"),
        "1 -2 30".encode("utf-16"),
        "a;b/c:0: 1 -2 30 ",
        "495: 1 -2 30 ",
        "y, Float32 : 1 -2 30 ",
    ],
)
def test_every_form_gives_the_same_numbers(content):
    assert read(content) == read(content, np.int8) == [1, -2, 30]


def test_numbers_are_exact():
    assert read(f"{2**63 - 1} 0 -1", np.int64) == [2**63 - 1, 0, -1]
    assert read(f"{2**53 + 1}.0 1e18 0", np.int64) == [2**53 + 1, 10**18, 0]
    assert str(read("inf -nan -0")) == "[inf, nan, -0.0]"
    assert read("3.4028235e38 0 0")[0] == np.finfo(np.float32).max
    assert read("-8 7 0", ml_dtypes.int4) == [-8, 7, 0]


@pytest.mark.parametrize(
    ("number", "dtype"),
    [
        ("1e39", np.float32),
        ("1e999", np.float64),
        ("70000", np.float16),
        ("500", ml_dtypes.float8_e4m3fn),
        ("inf", ml_dtypes.float8_e4m3fn),
        ("100", ml_dtypes.float4_e2m1fn),
        ("8", ml_dtypes.int4),
        (2**63, np.int64),
        ("2", bool),
    ],
)
def test_a_number_beyond_the_type_is_refused(number, dtype):
    with pytest.raises(InputError, match=r"number 2 is .* cannot hold|too large"):
        read(f"1 {number} 1", dtype)


def test_an_array_with_its_axes_in_another_order_is_refused():
    info = TensorInfo("x", (1, 2, 3), np.dtype(np.float32))
    np.save("flat.npy", np.arange(6))
    assert text_tensors.read(Path("flat.npy"), info, info.shape)[0, 1].tolist() == [3, 4, 5]
    np.save("turned.npy", np.zeros((3, 2)))
    with pytest.raises(InputError, match="transpose"):
        text_tensors.read(Path("turned.npy"), info, info.shape)


def test_sets_of_files_that_no_iteration_reaches_bring_a_warning(execute):
    assert "give -I 2" in execute("-c CpuRef -d 1,2,1,3").err


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("1 2", "has 2 numbers"),
        ("95: 1 2", "has 2 numbers"),
        ("1,5 2,5 3,5", "has 6 numbers"),
        ("1,5;2", "decimals with a point"),
        ("1\n2\n3_0", "line 3: '3_0' is not a number"),
        ("1 2 128", "number 3 is 128"),
        ("1 nan 3", "number 2 is nan"),
    ],
)
def test_nothing_is_passed_over(content, cause):
    with pytest.raises(InputError, match=cause):
        read(content, np.int8)


def test_a_second_start_parses_nothing(sartor, write_model, monkeypatch, tmp_path):
    monkeypatch.setenv("SARTOR_CACHE", str(tmp_path / "cache"))
    arguments = ["execute-network", "-m", write_model([2], "Exp"), "-c", "CpuRef"]
    sartor(*arguments)
    monkeypatch.delattr("sartor.frontends.ModelFile.parse")
    assert "y: 1.000000 1.000000" in sartor(*arguments).out
