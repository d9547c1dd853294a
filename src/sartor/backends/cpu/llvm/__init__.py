"""Turns a kernel's statements into LLVM IR, and that into loaded machine code.

`printer.py` prints statements, with `expressions.py`, `memory.py` and `text.py` below it.
`codegen.py` has LLVM compile the text, and `jit.py` caches and loads the result.
"""
