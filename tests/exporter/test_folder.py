"""The files of an export, and those that it must leave alone."""

import os
import shutil
import sys
import warnings
from pathlib import Path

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
        *(({"name": each}, "means something else") for each in ("pthread", "limits", "class")),
        ({"name": "random", "shared": True}, "means something else"),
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
    (tmp_path / "link").symlink_to("nowhere")
    for path in ("file", "file/below", "link", "link/below", "a\0b"):
        with pytest.raises(InputError, match="cannot write to"):
            sartor.export(b"it is refused before the model is read", tmp_path / path)


def test_a_read_only_folder_is_refused_before_the_model_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may write anywhere
    with pytest.raises(InputError, match="is read-only"):
        sartor.export(b"no model", tmp_path / "new")


def test_the_folder_may_be_a_link_and_hold_the_model(tmp_path):
    (real := tmp_path / "real").mkdir()
    (link := tmp_path / "link").symlink_to(real)
    (real / "model.onnx").write_bytes(MODEL)
    files = sartor.export(link / "model.onnx", link)
    assert link.is_symlink()
    assert contents(real) == {"model.onnx": MODEL} | {x.name: x.read_bytes() for x in files}


def test_ctrl_c_while_the_files_move_leaves_no_mixture(tmp_path, monkeypatch):
    sartor.export(MODEL, tmp_path / "whole", outputs=["x"])
    sartor.export(MODEL, tmp_path / "interrupted")
    replace = Path.replace

    def interrupted(made, path):
        replace(made, path)
        if path.name == "model.h":
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        sartor.export(MODEL, tmp_path / "interrupted", outputs=["x"])
    assert contents(tmp_path / "interrupted") == contents(tmp_path / "whole")


def test_a_warning_that_is_an_error_comes_after_all_files(tmp_path):
    (tmp_path / "main.c").write_text("mine")
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning):
        sartor.export(MODEL, tmp_path)
    assert "CMakeLists.txt" in contents(tmp_path)
