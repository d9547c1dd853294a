"""The files of an export, and those that it must leave alone."""

import shutil
import sys

import pytest

import sartor
from sartor import BackendError, InputError
from tests.exporter.libraries import need, onnx_bytes

MODEL = onnx_bytes("g (float[2] x) => (float[2] y) { y = Neg(x) }")


def contents(folder):
    return {each.name: each.read_bytes() for each in folder.iterdir()}


def test_it_needs_no_compiler_and_gives_the_same_bytes_again(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    files = sartor.export(MODEL, tmp_path / "a/b", target="raspberry-pi-4")
    first = contents(tmp_path / "a/b")
    assert [each.name for each in files] == [
        *("model.h", "libmodel.a", "model_check.bin", "main.c", "CMakeLists.txt")
    ]
    sartor.export(MODEL, tmp_path / "a/b", target="raspberry-pi-4")
    assert contents(tmp_path / "a/b") == first
    assert [*tmp_path.iterdir()] == [tmp_path / "a"]


def test_a_shared_library_needs_a_compiler(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda _: None)
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(BackendError, match=r"needs a C compiler .* `ziglang`"):
        sartor.export(MODEL, tmp_path, shared=True)


def test_a_failed_link_leaves_the_earlier_export_whole(tmp_path, monkeypatch):
    sartor.export(MODEL, tmp_path)
    before, failing = contents(tmp_path), shutil.which("false")
    monkeypatch.setattr(shutil, "which", lambda _: failing)
    with pytest.raises(BackendError, match=r"cannot link libmodel\.so"):
        sartor.export(MODEL, tmp_path, shared=True, outputs=["x"])
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["model.h", "libmodel.a", "model.py", "libmodel.so"])
def test_it_replaces_no_file_of_the_users(tmp_path, name):
    need("cc")
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match=f"cannot replace .*{name}: no export wrote it"):
        sartor.export(MODEL, tmp_path, shared=True)
    assert contents(tmp_path) == {name: b"mine"}


def test_an_edited_main_is_kept_and_a_stale_shared_library_is_not(tmp_path):
    need("cc")
    sartor.export(MODEL, tmp_path, shared=True)
    (tmp_path / "main.c").write_text("mine")
    with pytest.warns(UserWarning, match=r"main\.c has been kept"):
        sartor.export(MODEL, tmp_path)
    assert contents(tmp_path)["main.c"] == b"mine"
    assert not contents(tmp_path).keys() & {"model.py", "libmodel.so"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"name": each}, "must be a letter") for each in ("", "3d", "a-b", "é", "a\n", None)),
        *(({"name": each}, "means something else") for each in ("pthread", "numpy", "class")),
        ({"target": "z80"}, "no target 'z80'"),
        ({"threads": 0}, "threads must be"),
        ({"inputs": []}, "1 input"),
    ],
)
def test_bad_options_are_named(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        sartor.export(MODEL, tmp_path, **options)


def test_the_folder_must_be_possible(tmp_path):
    (tmp_path / "file").touch()
    for path in ("file", "file/below", "a\0b"):
        with pytest.raises(InputError, match="cannot write to"):
            sartor.export(MODEL, tmp_path / path)
