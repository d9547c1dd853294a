"""Loads machine code in a process whose free pages lie gigabytes apart, as they do beside large
arrays. A linker that cannot cope ends the process, so this runs as a script of its own.
"""

import ctypes
import mmap

import numpy as np

import sartor
from sartor.backends.cpu.llvm import codegen, jit
from sartor.backends.cpu.targets import features, isa

PAGE = mmap.PAGESIZE
GAP = 5 * 2**30  # beyond the 2 GiB that x86 reaches, and the 4 GiB of Arm's adrp
HOLES = 4

# It reads a constant of its own, and calls the C library, which lies beyond all the gaps.
FUNCTION = """
@digits = private constant [4 x [3 x i8]] [
  [3 x i8] c"11\\00", [3 x i8] c"22\\00", [3 x i8] c"33\\00", [3 x i8] c"44\\00"]
declare i32 @atoi(ptr)
define i32 @look_up(i64 %index) nounwind {
  %text = getelementptr [3 x i8], ptr @digits, i64 %index
  %number = call i32 @atoi(ptr %text)
  ret i32 %number
}
"""

libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_size_t
libc.mmap.argtypes = [ctypes.c_size_t, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
libc.munmap.argtypes = [ctypes.c_size_t, ctypes.c_size_t]


def reserve(size, address=0):
    """Takes addresses that cannot be read or written, and so no memory."""
    return libc.mmap(address, size, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)


def scatter_free_pages():
    # QEMU hands out rising addresses until one is taken. From then on they fall, as on Linux.
    reserve(PAGE, reserve(PAGE) + 2 * PAGE)
    start = reserve(HOLES * GAP)
    assert start < 2**63, "the addresses could not be reserved"
    assert any(reserve(PAGE) < start for _ in range(50_000)), "free pages above them remain"
    for number in range(HOLES):
        libc.munmap(start + number * GAP + PAGE, PAGE)


def tanh(size):
    network = sartor.Network()
    network.output(network.unary("tanh", network.input("x", [size])), "y")
    return sartor.load(network, backends=["cpu"], threads=1)


def main():
    target = jit.target_of(isa.available(features.host())[-1])
    code = jit.ObjectCode("look-up", codegen.compile_module(FUNCTION, target))
    scatter_free_pages()
    jit.load([code])
    assert ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int64)(code.address)(2) == 33

    x = np.linspace(-3, 3, 9, dtype=np.float32)
    np.testing.assert_allclose(tanh(9).run(x)["y"], np.tanh(x), atol=1e-6)
    print("loaded")


if __name__ == "__main__":
    main()
