"""Writes small models, exports them, and builds C programs on the libraries."""

import importlib.util
import shutil
import subprocess

import pytest
from onnx import parser

import sartor

# For each target: its C compiler, and the emulator that runs its programs.
TOOLS = {
    "host": ("cc", []),
    "cortex-a53": ("aarch64-linux-gnu-gcc", ["qemu-aarch64", "-cpu", "cortex-a53"]),
    "neoverse-v1": ("aarch64-linux-gnu-gcc", ["qemu-aarch64", "-cpu", "max"]),
    "cortex-a7": ("arm-linux-gnueabihf-gcc", ["qemu-arm", "-cpu", "cortex-a7"]),
    "rv64gcv": ("riscv64-linux-gnu-gcc", ["qemu-riscv64", "-cpu", "rv64,v=true,vext_spec=v1.0"]),
}
STRICT = ["-O1", "-Wall", "-Wextra", "-Werror", "-pedantic"]


def onnx_bytes(text):
    header = '<ir_version: 8, opset_import: ["" : 17]>'
    return parser.parse_model(f"{header} {text}").SerializeToString()


def need(*programs):
    if missing := [each for each in programs if not shutil.which(each)]:
        pytest.skip(f"{' and '.join(missing)} must be installed")


def run(*command, cwd=None):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, cwd=cwd)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build(target, output, *words):
    """Compiles and links a C program, and returns the command that runs it."""
    compiler, emulator = TOOLS[target]
    need(compiler, *emulator[:1])
    static = ["-static"] if emulator else []
    run(compiler, "-std=c99", *STRICT, *static, *words, "-lm", "-pthread", "-o", output)
    return [*emulator, output]


def exported(source, folder, **options):
    """Exports a shared library, and returns the Python module that runs it."""
    need("cc")
    sartor.export(source, folder, name="net", shared=True, **options)
    specification = importlib.util.spec_from_file_location("net", folder / "net.py")
    module = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return module
