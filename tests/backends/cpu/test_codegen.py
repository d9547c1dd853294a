"""Helper processes compile as this one does, and are not needed."""

import sys

import pytest

from sartor.backends.cpu.llvm import codegen

TARGET = ("aarch64-unknown-linux-gnu", "generic", "", "")
TEXTS = [f"define i64 @f() {{ ret i64 {number} }}" for number in range(5)]


def test_helpers_give_the_same_code_in_order(monkeypatch):
    expected = codegen.compile_modules(TEXTS, TARGET, 0)
    monkeypatch.delattr(codegen, "compile_module")
    assert codegen.compile_modules(iter(TEXTS), TARGET, 2) == expected


@pytest.mark.parametrize("script", [None, "#!/bin/sh\nexit 1\n", "#!/bin/sh\necho '?'\n"])
def test_what_a_helper_fails_at_is_done_here(tmp_path, monkeypatch, script):
    monkeypatch.setattr(sys, "executable", str(python := tmp_path / "python"))
    if script:
        python.write_text(script)
        python.chmod(0o755)
    assert codegen.compile_modules(TEXTS, TARGET, 2) == codegen.compile_modules(TEXTS, TARGET, 0)
