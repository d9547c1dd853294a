import errno
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

REFERENCE = ("--backends", "reference")


def rows(text):
    return [line.split() for line in text.splitlines()]


def test_a_picture_is_fitted_and_the_output_says_how(sartor, write_model):
    Image.new("RGB", (20, 10), (0, 51, 255)).save("my café.JPG", "PNG")
    done = sartor("run", write_model([1, 3, 4, 4]), "my café.JPG", "--std", 255, "-o", "y.npy")
    assert "my café.JPG, 20x10 resized to 4x4, RGB, NCHW, (pixel - 0) / 255" in done.out
    np.testing.assert_allclose(np.load("y.npy")[0, :, 2, 2], (0, 0.2, 1), rtol=1e-6)


def test_a_size_that_the_model_refuses_becomes_a_multiple_of_32(sartor, write_model):
    model = write_model([1, 3, "H", "W"], "SpaceToDepth", blocksize=4)
    Image.new("RGB", (70, 33)).save("p.png")
    assert "70x33 resized to 64x32" in sartor("run", model, "p.png", *REFERENCE).out


@pytest.mark.parametrize(
    "arguments",
    [
        ["five.npy", "two.npy"],
        ["b=c=two.npy", "a=five.npy"],
        ["two.pb", "five.npy"],
        ["five.npy", "unnamed.pb"],
        ["named.npz"],
        ["in_order.npz"],
        ["a=named.npz", "lr=2.npy"],
    ],
)
def test_files_find_their_inputs(sartor, write_model, write_array, arguments):
    five, two = np.float32([5]), np.float32([2])
    for name, array in {"five.npy": five, "two.npy": two, "lr=2.npy": two}.items():
        write_array(name, array)
    np.savez("named.npz", **{"b=c": two, "a": five})
    np.savez("in_order.npz", five, two)
    onnx.save_tensor(onnx.numpy_helper.from_array(two, "b=c"), "two.pb")
    onnx.save_tensor(onnx.numpy_helper.from_array(two), "unnamed.pb")
    done = sartor("run", write_model([1], "Sub", ["a", "b=c"]), *arguments, *REFERENCE)
    assert "Output y: float32[1], values 3\n" in done.out


def test_the_best_classes_are_listed(sartor, write_model, write_array):
    Path("labels.txt").write_text("ant\nbee\ncat\n")
    scores = write_array("x.npy", [[0, np.log(6), np.log(3)]])
    done = sartor("run", write_model([1, 3]), scores, "--labels", "labels.txt", "--top", 2)
    assert rows(done.out)[-2:] == [["1", "1.7918", "60.0%", "bee"], ["2", "1.0986", "30.0%", "cat"]]


def test_each_item_of_a_batch_has_its_classes(sartor, write_model, write_array):
    scores = write_array("x.npy", np.reshape([0.25, 0.75, 0.9, 0.1], (2, 2, 1, 1)))
    lines = rows(sartor("run", write_model(["N", 2, 1, 1]), scores, "--top", 1, *REFERENCE).out)
    assert (lines[-5], lines[-1]) == (["1", "0.7500"], ["0", "0.9000"])


def test_names_stay_text(sartor, write_model, write_array):
    name, shown = "[red]a[/b] :cat: \x1b[2J\u202e", r"[red]a[/b] :cat: \x1b[2J\u202e"
    Path("labels.txt").write_bytes(f"{name}\nb\n".encode())
    model = write_model([2], inputs=[name], outputs=[f"{name}!"])
    done = sartor("run", model, write_array("x.npy", [1, 0]), "--labels", "labels.txt", *REFERENCE)
    assert done.out.count(shown) == 3
    assert sartor("run", model, name, *REFERENCE).is_refusal(shown)


def test_outputs_of_any_name_are_saved(sartor, write_model, write_array):
    names = ["file", "allow_pickle", "a/b:0"]
    model = write_model([2], "Neg", outputs=names)
    assert sartor("run", model, write_array("x.npy", [1, 2]), "-o", "y.NPZ", *REFERENCE).status == 0
    with np.load("y.NPZ") as saved:
        assert {key: saved[key].tolist() for key in saved} == {name: [-1, -2] for name in names}


def test_a_failed_save_leaves_the_earlier_file(sartor, write_model, write_array, monkeypatch):
    def full_disk(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    arguments = [write_model([1]), write_array("x.npy", [1]), "-o", write_array("y.npy", [7])]
    monkeypatch.setattr(os, "fsync", full_disk)
    assert sartor("run", *arguments, *REFERENCE).is_refusal("y.npy", "No space left")
    assert np.load("y.npy").tolist() == [7]
    assert sorted(path.name for path in Path().iterdir()) == ["m.onnx", "x.npy", "y.npy"]


def test_saving_keeps_a_link_and_the_permissions(sartor, write_model, write_array):
    Path("link.npy").symlink_to(write_array("y.npy", [7]))
    Path("y.npy").chmod(0o600)
    sartor("run", write_model([1]), write_array("x.npy", [1]), "-o", "link.npy", *REFERENCE)
    assert np.load("y.npy").tolist() == [1]
    assert Path("y.npy").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("absent.onnx x.npy", "absent.onnx"),
        ("empty x.npy", "empty"),
        ("m.onnx", "no file was given for input 'x'; the model takes 'x' float32[1, 3, 2, 2]"),
        ("m.onnx x.npy x.npy", "no input is left"),
        ("m.onnx x=x.npy x=x.npy", "given twice"),
        ("m.onnx z=x.npy", "no input 'z'"),
        ("m.onnx absent.npy", "No such file"),
        ("m.onnx .", "directory"),
        ("m.onnx empty", "is empty"),
        ("m.onnx words.txt", "is not a picture"),
        ("m.onnx m.onnx", "is not a picture"),
        ("m.onnx cut.npy", "cannot read cut.npy"),
        ("m.onnx cut.npz", "cannot read cut.npz"),
        ("m.onnx cut.png", "cannot read the picture cut.png"),
        ("m.onnx pickled.npy", "Object arrays"),
        ("m.onnx strangers.npz", "holds 'p'"),
        ("m.onnx external.pb", "another file"),
        ("m.onnx double.npy", "must be float32, not float64"),
        ("m.onnx flat.npy", "must have shape [1, 3, 2, 2], not [12]"),
        ("m.onnx x.npy --mean 1", "no input is a picture"),
        ("m.onnx x.npy --top 1", "row of class scores"),
        ("m.onnx x.npy --threads 0", "threads"),
        ("m.onnx x.npy --device 0", "must list opencl"),
        ("m.onnx x.npy --backends npu", "no back end 'npu'"),
        ("m.onnx x.npy -o y.txt", ".npz or .npy"),
        ("m.onnx x.npy -o y.npy", "2 outputs"),
        ("m.onnx x.npy -o absent/y.npz", "cannot write absent/y.npz"),
    ],
)
def test_a_mistake_is_named_in_a_few_lines(sartor, write_model, write_array, arguments, cause):
    write_model([1, 3, 2, 2], "Neg", outputs=["y", "z"])
    zeros = np.zeros((1, 3, 2, 2))
    write_array("x.npy", zeros)
    write_array("double.npy", zeros, np.float64)
    write_array("flat.npy", zeros.ravel())
    write_array("pickled.npy", [{}], object)
    np.savez("strangers.npz", p=zeros, q=zeros)
    Image.effect_noise((32, 32), 50).save("whole.png")
    for whole in map(Path, ("x.npy", "strangers.npz", "whole.png")):
        whole.with_stem("cut").write_bytes(whole.read_bytes()[:150])
    onnx.save_tensor(onnx.TensorProto(data_type=1, data_location="EXTERNAL"), "external.pb")
    Path("empty").touch()
    Path("words.txt").write_text("some words\n")
    done = sartor("run", *REFERENCE, *arguments.split())
    assert done.is_refusal(cause), done.err


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "sartor", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split()[-1] for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"PIL", "llvmlite", "onnx", "pyopencl", "tflite"}


def test_a_run_imports_only_what_it_needs(corpus, write_array):
    script = (
        "import sys, atexit; atexit.register(lambda: print(*sys.modules));"
        "from sartor.cli import main; main()"
    )
    arguments = [corpus / "models/tiny_ad_int8.tflite", write_array("x.npy", [[0] * 640], "i1")]
    command = [sys.executable, "-c", script, "run", *arguments, *REFERENCE]
    imported = set(subprocess.check_output(command, text=True).splitlines()[-1].split())
    assert "sartor.cli.run" in imported
    assert not imported & {"PIL", "llvmlite", "onnx", "pyopencl", "rich", "sartor.cli.bench"}


def test_json_has_the_outputs_and_the_classes(sartor, write_model, write_array):
    Path("labels.txt").write_text("ant\nbee\ncat\n")
    arguments = [write_model([1, 3]), write_array("x.npy", [[0.25, 0.75, np.nan]]), *REFERENCE]
    found = sartor("run", *arguments, "--labels", "labels.txt", "--top", 1, "--json").json
    assert found["outputs"][0]["values"] == [0.25, 0.75, None]
    assert found["classes"][0]["items"] == [[{"class": 1, "score": 0.75, "label": "bee"}]]
    assert (found["inputs"][0]["shape"], found["layers"][0]["backend"]) == ([1, 3], "reference")


def test_a_published_model_knows_a_parrot(sartor, corpus):
    model, photo = corpus / "models/mobilenet_v1_025_224_f32.tflite", corpus / "photos/parrot.jpg"
    done = sartor("run", model, photo, "--labels", corpus / "imagenet_labels.txt", "--top", 1)
    assert rows(done.out)[-1][-1] == "macaw"


def test_a_label_outside_the_locale_is_spelled_out(write_model, write_array):
    Path("labels.txt").write_bytes("café\nb\n".encode())
    arguments = [write_model([2]), write_array("x.npy", [1, 0]), "--labels", "labels.txt"]
    command = [sys.executable, "-m", "sartor", "run", *arguments, *REFERENCE]
    environment = {**os.environ, "PYTHONIOENCODING": "ascii"}
    assert rb"caf\xe9" in subprocess.check_output(command, env=environment)


def test_a_quantized_model_shows_real_scores(sartor, corpus):
    model, photo = corpus / "models/mobilenet_v2_224_int8.tflite", corpus / "photos/parrot.jpg"
    done = sartor("run", model, photo, "--labels", corpus / "imagenet_labels.txt", "--top", 1)
    *_, score, label = done.out.split()
    assert label == "macaw"
    assert 0.5 < float(score) < 1
    assert "uint8[1, 1001], dequantized from 0 to 0." in done.out


def test_a_tensor_file_is_read_without_the_onnx_package(write_model):
    onnx.save_tensor(onnx.numpy_helper.from_array(np.float32([1, 2])), "x.pb")
    script = """
import atexit, sys, sartor.cli
atexit.register(lambda: print("onnx" in sys.modules))
sartor.cli.main()
"""
    command = [sys.executable, "-c", script, "run", write_model([2], "Neg"), "x.pb", *REFERENCE]
    assert subprocess.check_output(command, text=True).endswith("values -1 -2\nFalse\n")


def test_saved_outputs_keep_names_apart_that_a_zip_file_would_cut(sartor, write_model, write_array):
    model = write_model([1], "Neg", outputs=["y\0a", "y\0b"])
    sartor("run", model, write_array("x.npy", [1]), "-o", "y.npz", *REFERENCE)
    assert list(np.load("y.npz")) == [r"y\x00a", r"y\x00b"]
